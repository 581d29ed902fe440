import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from huggingface_hub import SpaceCard
from peft import PeftModel
from transformers import AutoModelForCausalLM

from evals.backends.local import LocalBackend
from evals.export import ExportSpec, export
from evals.store.folder import StorageError
from evals.types.cases import Case
from evals.types.records import RunSet
from evals.types.sets import parse_set
from handler_core.core import Core
from handler_core.settings import Settings
from handler_core.wording import as_flag
from tests.evals.fakes import questions, run_into
from tests.evals.test_cli import cli
from tests.helpers import ROOT, reply, require, user
from tests.models import GPT2, SMOL, generate, random_ids, reference_model, tiny_core, tiny_model, tiny_tokenizer

CONTAINER_PYTHON = ROOT / ".venv-container" / "bin" / "python"


@pytest.fixture(scope="module")
def backend(tiny_dir, adapter_dirs):
    return LocalBackend(Core(Settings(model=tiny_dir, adapters=adapter_dirs, dtype="float32", api_key="quince")))


def exported(backend, spec, target, folder):
    chosen = RunSet.of(*parse_set(spec)).model_copy(update={"info": backend.info, "origin": backend.origin})
    return export(ExportSpec(chosen), target, folder)


@pytest.mark.parametrize(("target", "tampered"), [("endpoint", False), ("space", False), ("endpoint", True)])
def test_verify_replays_the_run_through_the_export(backend, tmp_path, target, tampered):
    cases = [
        *questions(2),
        Case(id="raw", prompt="the"),
        Case(id="begun", messages=user("a"), prefill="the", parameters={"top_k": 9}),
    ]
    folder = run_into(
        tmp_path / "run", backend, cases, "a:max_tokens=9", "b:max_tokens=9,min_p=0.05,adapter=a,adapter_scale=0.5"
    )
    if tampered:
        folder.manifest_file.write_text(folder.manifest_file.read_text().replace("0.05", "0.9"))
    done = cli("export", folder.path, "--set", "b", "--to", target, "--out", tmp_path / "out", "--verify")
    assert (done.exit_code, "4 of 4 replayed outputs match" in done.stdout) == (tampered, not tampered), done.stdout
    assert not any(b"quince" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_a_space_has_its_front_matter_and_an_export_overwrites_nothing(backend, tmp_path):
    exported(backend, "a", "space", tmp_path)
    for folder in (tmp_path, ROOT):
        card = SpaceCard((folder / "README.md").read_text()).data
        assert (card.sdk, card.python_version) == ("gradio", "3.12") and (folder / card.app_file).is_file()
    assert (
        "torch" in (tmp_path / "requirements.txt").read_text() and (tmp_path / "playground/assets/page.css").is_file()
    )
    with pytest.raises(StorageError, match="not empty"):
        exported(backend, "a", "endpoint", tmp_path)


def test_transformers_writes_the_same_under_the_generation_config(backend, tiny_dir, tmp_path):
    spec = 'a:temperature=0,max_tokens=20,repetition_penalty=1.4,no_repeat_ngram_size=2,logit_bias={"40": 3}'
    assert exported(backend, spec, "generation-config", tmp_path / "model") == []
    shutil.copytree(
        tiny_dir, tmp_path / "model", dirs_exist_ok=True, ignore=shutil.ignore_patterns("generation_config.json")
    )
    ids = random_ids(9, 0)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "model").generate(torch.tensor([ids]))[0, 9:].tolist()
    assert theirs == reply(backend.core, ids, **parse_set(spec)[1]).ids
    (note,) = exported(
        backend, "a:top_p=0.9,stop=x,presence_penalty=1,system=Hi", "generation-config", tmp_path / "lossy"
    )
    assert note.text.endswith("the system prompt, presence_penalty, stop.")
    assert json.loads((tmp_path / "lossy/generation_config.json").read_text())["top_k"] >= len(
        backend.core.vocabulary.tokenizer
    )


def test_the_export_runs_on_the_stock_containers_libraries(smol, gpt2, adapter_dirs, tiny_dir, tmp_path):
    require(CONTAINER_PYTHON.exists(), "the second environment that `make test` installs")
    base = tiny_dir
    core = Core(Settings(model=str(base), adapters={"a": adapter_dirs["a"]}, dtype="float32"))
    exported(LocalBackend(core), "a:adapter=a,max_tokens=12", "endpoint", tmp_path / "out")

    script = Path(__file__).with_name("in_container.py")
    command = [CONTAINER_PYTHON, "-I", script, tmp_path / "out", ROOT / "tests/handler-cases.jsonl"]
    variables = {"HF_HUB_OFFLINE": "1", "NUMBA_CACHE_DIR": str(tmp_path)}  # the kernels must compile there too
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout)
    assert found["versions"] == ["4.51.3", "0.15.1"] and not found["has_gradio"] and found["wrong_cases"] == []
    assert found["runners"] == {SMOL: "batched", GPT2: "solo"} and found["constrained"] == [{"generated_text": "yes"}]
    peft, tokenizer = (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter_dirs["a"]),
        tiny_tokenizer(),
    )
    assert found["adapter_ids"] == generate(peft, tokenizer.encode("the red fox"), 12)


IN_CONTAINER = """
import json, runpy, sys
sys.path.insert(0, sys.argv[1])
found = []
for folder in sys.argv[1:]:
    handler = runpy.run_path(folder + "/handler.py")["EndpointHandler"](folder)
    messages = [{"role": "user", "content": "Tell a long story."}]
    (answer,) = handler({"inputs": messages, "parameters": {"details": True}})
    found.append([token["id"] for token in answer["details"]["tokens"]])
print(json.dumps(found))
"""


def test_a_repository_that_transformers_5_saved_writes_the_same_in_the_container(tmp_path):
    require(CONTAINER_PYTHON.exists(), "the second environment that `make test` installs")
    scaled = {"rope_type": "linear", "factor": 4.0, "rope_theta": 50.0}
    by_layer = {"full_attention": scaled, "sliding_attention": {"rope_type": "default", "rope_theta": 7.0}}
    partial = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
    ropes = {"qwen3": scaled, "gemma3": by_layer, "gpt_neox": partial}
    pairs = [
        reference_model(SMOL),
        *((tiny_model(name, rope_parameters=rope), tiny_tokenizer()) for name, rope in ropes.items()),
    ]
    folders, expected = [tmp_path / str(number) for number in range(len(pairs))], []
    for folder, (model, tokenizer) in zip(folders, pairs, strict=True):
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / "saved")
        backend = LocalBackend(Core(Settings(model=str(tmp_path / "saved"), dtype="float32")))
        exported(backend, "a:max_tokens=48,ignore_eos=true", "endpoint", folder)
        shutil.copytree(tmp_path / "saved", folder, dirs_exist_ok=True)
        shutil.rmtree(tmp_path / "saved")
        ids = tokenizer.apply_chat_template(user("Tell a long story."), add_generation_prompt=True)["input_ids"]
        expected.append(generate(model, ids, 48, eos_token_id=-1))
    done = subprocess.run(
        [CONTAINER_PYTHON, "-P", "-c", IN_CONTAINER, *folders], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert json.loads(done.stdout) == expected


def test_export_warns_of_an_architecture_that_the_container_lacks(tmp_path):
    notes = exported(LocalBackend(tiny_core("lfm2")), "a", "endpoint", tmp_path)
    assert any("lacks the architecture lfm2" in note.text and "--to space" in note.worded(as_flag) for note in notes)
