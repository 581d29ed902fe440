"""An exported model folder, read by transformers alone."""

import json
from pathlib import Path

import pytest
import torch
import trl
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import evals
from evals.export import ExportSpec
from evals.export.carried import CarriedRecipe
from evals.export.chat_templates import evaluated_text, jinja_template
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from handler_core.encoder import PromptEncoder
from handler_core.models.vocabulary import Vocabulary
from handler_core.settings import Limits
from tests.evals.test_cli import cli
from tests.evals.test_mapping import run
from tests.helpers import served, user
from tests.models import save_tiny, tiny_core, tiny_model, tiny_tokenizer

ROWS = [{"question": f"What is zebra {n}?", "topic": "sums", "answer": "yes"} for n in range(8)]
RECIPE = {
    "system": 'Say "{{ 7 * 7 }}" {% endif %} \\n é',
    "template": "Q: {question} }} {#",
    "shots": [{"question": "Why?", "answer": "So."}],
    "prefill": "A:",
    "max_new_tokens": 8,
}


def export(home, to, *flags):
    done = cli("export", home / "run", "--to", to, "--out", home / to, *flags)
    assert done.exit_code == 0, done.stdout
    return done.stdout


@pytest.mark.parametrize(
    "values",
    [
        {"adapter": "a"},
        {"adapter": "b.v2", "adapter_scale": 0.5, "mode": "raw"},
        {"adapter": "a", "quantization": "4bit"},
    ],
)
def test_a_bare_message_gets_the_evaluated_reply(tmp_path, tiny_dir, adapter_dirs, values):
    stored = evals.evaluate(
        ROWS, {"s": RECIPE | values}, model=tiny_dir, adapters=adapter_dirs, dtype="float32", out=tmp_path / "run"
    )
    assert "8 of 8 replayed" in export(tmp_path, "model", "--verify")
    folder = tmp_path / "model"
    assert not [*folder.glob("*.py"), *folder.glob("adapter*")]
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    for row, text in zip(ROWS, stored.outputs["text"], strict=True):
        ids = tokenizer.apply_chat_template(user(row["question"]), add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            reply = model.generate(**ids)[0, ids["input_ids"].shape[1] :]
        assert tokenizer.decode(reply, skip_special_tokens=True).rstrip("\ufffd") == text.rstrip("\ufffd")
    assert json.loads((folder / "generation_config.json").read_text())["temperature"] == 0


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "llama3", "gemma3", "gptoss", "phi3", "glm4moe"])
def test_a_recipe_is_written_into_each_familys_template(tmp_path, family):
    tokenizer = tiny_tokenizer(Path(trl.__file__).with_name("chat_templates").joinpath(f"{family}.jinja").read_text())
    encoder = PromptEncoder(Vocabulary(tokenizer, tiny_model()), Limits())
    run(tmp_path, lambda task: "yes", ROWS, common=RECIPE)
    spec = ExportSpec.of(StoredRun(RunFolder(tmp_path)), None)
    template = jinja_template(CarriedRecipe(spec), encoder)
    parts = [{"role": "user", "content": [{"type": "text", "text": ROWS[0]["question"]}]}]
    rendered = tokenizer.apply_chat_template(parts, chat_template=template, add_generation_prompt=True, tokenize=False)
    assert (
        rendered == evaluated_text(encoder, spec.cases[0].to_send(spec.chosen.recipe), {}) and "{{ 7 * 7 }}" in rendered
    )


@pytest.mark.parametrize("to", ["model", "endpoint", "space", "generation-config"])
def test_every_export_has_a_card_and_names_what_it_cannot_carry(tmp_path, tiny_dir, to):
    values = {"template": "{topic}: {question}", "choices": ["yes", "no"]}
    evals.evaluate(ROWS, {"s": values}, model=tiny_dir, scorers="exact", out=tmp_path / "run")
    said = cli("export", tmp_path / "run", "--to", to, "--out", tmp_path / to).stdout
    card = ModelCard.load(tmp_path / to / "README.md")
    assert card.data.eval_results[0].metric_type == "exact" and "On 8 rows" in card.text and "zebra" not in card.content
    lost = {"model": "cannot carry: choices; this template, filled in"}
    assert lost.get(to, "Exported") in said


def test_a_sampled_set_has_a_top_k_that_sglang_and_transformers_both_take(tmp_path, tiny_dir):
    evals.evaluate(ROWS, model=tiny_dir, common={"temperature": 0.7, "max_new_tokens": 2}, out=tmp_path / "run")
    export(tmp_path, "model")
    assert GenerationConfig.from_pretrained(tmp_path / "model").top_k >= 2**18


def test_layers_keep_the_names_that_converters_know(tmp_path):
    config = Path(save_tiny(tmp_path / "base", "granite4"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"layer_types": ["attention"] * 2}))
    evals.evaluate(ROWS, model=config.parent, common={"max_new_tokens": 4}, out=tmp_path / "run")
    assert "8 of 8" in export(tmp_path, "model", "--verify")
    assert json.loads((tmp_path / "model/config.json").read_text())["layer_types"] == ["attention"] * 2


def test_an_export_holds_only_the_chosen_adapter(tmp_path, adapter_dirs):
    evals.evaluate(
        ROWS,
        {"s": {"adapter": "early"}},
        model=adapter_dirs["a"],
        adapters={"early": adapter_dirs["b.v2"]},
        common={"max_new_tokens": 4},
        out=tmp_path / "run",
    )
    assert "8 of 8" in export(tmp_path, "endpoint", "--verify")
    assert [file.parent.name for file in (tmp_path / "endpoint").rglob("*.safetensors")] == ["adapter"]


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("seed", [0, 1])
def test_verify_knows_other_weights(tmp_path, tiny_dir, temperature, seed):
    common = {"max_new_tokens": 8, "temperature": temperature, "regex": "[a-z ]{20}"}
    evals.evaluate(ROWS, model=tiny_dir, common=common, out=tmp_path)
    core = tiny_core(model=tiny_model(seed=seed))
    core.info.defaults.update(common | {"do_sample": True})
    with served(core) as url:
        done = cli("verify", tmp_path, "--endpoint", f"{url}v1", "--format", "json")
    assert (done.exit_code, json.loads(done.stdout)["cause"]) == ((1, "weights") if seed else (0, None))


def test_sets_differ_in_precision_and_show_their_cost(tmp_path):
    wide = save_tiny(tmp_path, hidden_size=128, intermediate_size=256)
    sets = {"whole": {"dtype": "float32"}, "small": {"quantization": "int8"}}
    rows = [{"question": f"q{n}", "answer": "x"} for n in range(40)]
    found = evals.evaluate(
        rows, sets, model=wide, common={"max_new_tokens": 2}, scorers="regex:.?", latency=3, margin=0.1
    )
    whole, small = found.to_dict()["summary"].values()
    assert small["weights_mb"] < 0.8 * whole["weights_mb"] and 0 < small["median_seconds"] <= small["p95_seconds"]
    assert all(part in found.to_dict()["recommendation"] for part in ("small is good enough", "% of its memory"))
