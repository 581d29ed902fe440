"""The callback in the real Trainer and SFTTrainer."""

import json
import os
import random
import subprocess
import sys

import pytest
import torch
import transformers as hf
import trl
from datasets import Dataset
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trl import SFTConfig, SFTTrainer

import evals
from evals.backends.local import LocalBackend
from handler_core.errors import HandlerError
from handler_core.models.devices import keep_4bit_layout
from tests.evals.fakes import write_rows
from tests.evals.test_cli import cli
from tests.helpers import ROOT, free_port, user
from tests.models import generate, save_tiny, tiny_tokenizer

ROWS = [{"question": f"q{n}", "answer": "fox" if n % 2 else "dog"} for n in range(8)]
CHATS = [[*user(row["question"]), {"role": "assistant", "content": row["answer"]}] for row in ROWS]
COMMON = {"max_new_tokens": 6}
ARGUMENTS = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.02, "use_cpu": True}
ARGUMENTS |= {"per_device_train_batch_size": 4, "bf16": False, "disable_tqdm": True}
BEST = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "score", "load_best_model_at_end": True}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), hidden_size=64, intermediate_size=128, attention_dropout=0.1)


def model_of(base, kind="lora"):
    hf.set_seed(0)
    quantized = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    options = {"quantization_config": quantized, "device_map": "cpu"} if kind == "4bit" else {}
    model = hf.AutoModelForCausalLM.from_pretrained(base, **options)
    keep_4bit_layout(model)
    whole = {"modules_to_save": ["lm_head"]} if kind == "head" else {}
    lora = LoraConfig(r=4, lora_dropout=0.1, target_modules="all-linear", task_type="CAUSAL_LM", **whole)
    return model if kind == "full" else get_peft_model(model, lora)


def trainer_of(model, folder, *callbacks, encode=None, **arguments):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    encode = encode or (lambda chat: tokenizer.apply_chat_template(chat)["input_ids"])
    rows = [{"input_ids": encode(chat), "labels": encode(chat)} for chat in CHATS]
    return hf.Trainer(
        model,
        hf.TrainingArguments(str(folder), **ARGUMENTS | arguments),
        hf.DataCollatorForSeq2Seq(tokenizer),
        rows,
        rows[:2],
        processing_class=tokenizer,
        callbacks=list(callbacks),
    )


def scores_of(trainer):
    return {entry["step"]: entry["eval_score"] for entry in trainer.state.log_history if "eval_score" in entry}


def replies_of(model):
    tokenizer = tiny_tokenizer()
    prompts = [tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"] for chat in CHATS]
    texts = [tokenizer.decode(generate(model.eval(), ids, 6), skip_special_tokens=True) for ids in prompts]
    return [text.rstrip("\ufffd") for text in texts]


def texts_of(run, name):
    return [text.rstrip("\ufffd") for text in run.outputs.query("set == @name")["text"]]


def draws(reply, row):
    return random.random() * 0 + torch.rand(1).item() * 0 + len(reply) / 100


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "full", "4bit", "head"])
def test_the_training_does_not_notice_and_its_checkpoints_need_no_more_work(tmp_path, base, kind, monkeypatch):
    weights = []
    for name in ("without", "with"):
        callbacks = [evals.EvalCallback(ROWS, common=COMMON, scorers=["f1", draws], out=tmp_path / "run")]
        trainer = SFTTrainer(
            model_of(base, kind),
            SFTConfig(str(tmp_path / name), **ARGUMENTS, gradient_checkpointing=True, neftune_noise_alpha=1),
            train_dataset=Dataset.from_dict({"messages": CHATS}),
            processing_class=tiny_tokenizer(),
            callbacks=callbacks if name == "with" else [],
        )
        trainer.train()
        weights.append(trainer.model.state_dict())
    assert all(torch.equal(weight, weights[1][name]) for name, weight in weights[0].items())
    run = evals.load_run(tmp_path / "run")
    assert list(run.summary.index) == ["base", "checkpoint-2", "checkpoint-4"]
    assert scores_of(trainer) == pytest.approx(dict(zip([0, 2, 4], run.summary["mean"], strict=True)))
    assert texts_of(run, "checkpoint-4") == replies_of(trainer.model) != texts_of(run, "base")

    said = cli("export", tmp_path / "run", "--set", "checkpoint-2", "--out", tmp_path / "ship")
    assert said.exit_code == 0, said.output
    monkeypatch.delattr(LocalBackend, "generate")
    test = write_rows(tmp_path / "test.jsonl", ROWS)
    done = cli("checkpoints", tmp_path / "with", test, "--scorer", "f1", "--out", tmp_path / "run")
    assert done.exit_code == 0, done.output


@pytest.mark.slow
def test_the_score_stops_a_training_picks_its_best_and_reaches_a_tracker(tmp_path, base, capsys):
    values = iter([0.1] * 8 + [0.9] * 8 + [0.2] * 99)
    callback = evals.EvalCallback(ROWS, common=COMMON, scorers=lambda reply, row: next(values), out=tmp_path / "run")
    trainer = trainer_of(
        model_of(base), tmp_path, callback, hf.EarlyStoppingCallback(2), max_steps=20, report_to="tensorboard", **BEST
    )
    trainer.train()
    expected = {0: 0.1, 2: 0.9, 4: 0.2, 6: 0.2}
    assert scores_of(trainer) == pytest.approx(expected) and trainer.state.best_model_checkpoint.endswith("-2")
    events = EventAccumulator(str(next(tmp_path.rglob("events.out*")).parent)).Reload().Scalars("eval/score")
    assert {event.step: event.value for event in events} == pytest.approx(expected)
    assert capsys.readouterr().out.count("replies of base hit the limit") == 1

    before = (tmp_path / "run/results.jsonl").read_bytes()
    assert "eval_score" in trainer.evaluate() and (tmp_path / "run/results.jsonl").read_bytes() == before
    saved = PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained(base), tmp_path / "checkpoint-2")
    assert texts_of(evals.load_run(tmp_path / "run"), "checkpoint-2") == replies_of(saved)


def test_bad_data_fails_at_once_and_early_stopping_works_in_any_order(tmp_path, base):
    with pytest.raises(HandlerError):
        evals.EvalCallback(tmp_path / "missing.jsonl")
    callbacks = hf.EarlyStoppingCallback(1), evals.EvalCallback(ROWS, common=COMMON, scorers=lambda reply, row: 1)
    trainer = trainer_of(model_of(base), tmp_path, *callbacks, max_steps=8, **BEST)
    trainer.train()
    assert trainer.state.global_step == 4


@pytest.mark.parametrize(
    ("failing", "saving", "kept", "loaded"),
    [
        ({0, 2, 4, 6}, "steps", [2, 4, 6], 6),
        ({4, 6}, "steps", [2, 4, 6], 6),
        ({4, 6}, "best", [2, 4, 6], 6),
        ({4}, "steps", [2, 4, 6], 2),
        ({0}, "steps", [2], 2),
    ],
)
def test_a_missing_score_ends_no_training_and_chooses_or_deletes_no_checkpoint(
    tmp_path, base, capsys, failing, saving, kept, loaded
):
    def falling(reply, row):
        is_failing = trainer.state.global_step in failing and (row["question"] == "q1" or 0 in failing)
        return (10 - trainer.state.global_step) / (not is_failing)

    callbacks = evals.EvalCallback(ROWS, common=COMMON, scorers=falling), hf.EarlyStoppingCallback(2)
    arguments = BEST | {"max_steps": 6, "save_total_limit": 1, "save_strategy": saving}
    trainer = trainer_of(model_of(base), tmp_path, *callbacks, **arguments)
    trainer.train()
    assert trainer.state.global_step == 6 and capsys.readouterr().out.count("the training goes on") == len(failing)
    assert sorted(int(path.name[-1]) for path in tmp_path.glob("checkpoint-*")) == kept
    saved = PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained(base), tmp_path / f"checkpoint-{loaded}")
    assert all(map(torch.equal, saved.parameters(), trainer.model.parameters()))
    assert trainer.args.save_total_limit == 1 and trainer.args.load_best_model_at_end


def test_a_model_that_we_cannot_run_is_trained_anyway(tmp_path, base, capsys):
    model = get_peft_model(model_of(base, "full"), PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"))
    trainer = trainer_of(model, tmp_path, evals.EvalCallback(ROWS, common=COMMON), **BEST)
    trainer.train()
    assert trainer.state.global_step == 4 and "adapter cannot be run" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["true", "false"])
@pytest.mark.parametrize("upcast", [("lm_head",), ("lm_head", "norm"), ("lm_head", "norm", "embed")])
def test_a_float32_output_layer_on_bfloat16_weights(tmp_path, base, upcast, kernels, monkeypatch, capsys):
    monkeypatch.setenv("HANDLER_KERNELS", kernels)
    model = hf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        weight.data = weight.data.float() if any(part in name for part in upcast) else weight.data
    model = get_peft_model(model, LoraConfig(r=4, task_type="CAUSAL_LM"))
    types = [weight.dtype for weight in model.parameters()]
    trainer = trainer_of(model, tmp_path, evals.EvalCallback(ROWS, common=COMMON, out=tmp_path / "run"), bf16=True)
    trainer.train()
    assert "failed" not in capsys.readouterr().out and types == [weight.dtype for weight in model.parameters()]
    ours = evals.load_run(tmp_path / "run").outputs.query("set == 'checkpoint-4'")["loss"]
    saved = evals.evaluate(ROWS, model=tmp_path / "checkpoint-4", dtype="float32", scorers="loss", progress=False)
    assert ours.tolist() == pytest.approx(saved.outputs["loss"].tolist(), abs=0.1)


@pytest.mark.slow
def test_under_grpo_the_prompts_are_checked_and_the_steps_scored(tmp_path, base, capsys):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    prompts = [[{"role": "system", "content": "the red"}, *chat[:1]] for chat in CHATS]
    trainer = trl.GRPOTrainer(
        model_of(base),
        lambda completions, **_: [float(len(str(completion))) for completion in completions],
        trl.GRPOConfig(str(tmp_path), **ARGUMENTS, num_generations=2, max_completion_length=4),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        processing_class=tokenizer,
        callbacks=[evals.EvalCallback(ROWS, common=COMMON)],
    )
    trainer.train()
    said = capsys.readouterr().out
    assert [*scores_of(trainer)] == [0, 2, 4] and "system prompt differs" in said and "failed" not in said
    assert texts_of(evals.load_run(tmp_path / "evals"), "checkpoint-4") == replies_of(trainer.model)


@pytest.mark.slow
def test_a_resumed_training_goes_on_and_a_deleted_checkpoint_is_not_recommended(tmp_path, base):
    def train(steps, **options):
        callback = evals.EvalCallback(ROWS, common=COMMON, scorers=lambda reply, row: 1, out=tmp_path / "run")
        trainer_of(model_of(base), tmp_path, callback, max_steps=steps, save_total_limit=2).train(**options)
        return evals.load_run(tmp_path / "run")

    train(6)
    run = train(8, resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert list(run.summary["step"]) == [0, 2, 4, 6, 8]
    best = run.summary["loss"].idxmin()
    for path in tmp_path.glob(best):
        path.rename(tmp_path / "elsewhere")
    assert (
        f"{best} scores as well or better, but is not saved"
        in evals.load_run(tmp_path / "run").to_dict()["recommendation"]
    )
    assert cli("export", tmp_path / "run", "--out", tmp_path / "ship").exit_code == 0
    assert list(train(2).summary.index) == ["base", "checkpoint-2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda text: text, None),
        (lambda text: f"<s>{text}", "BOS twice"),
        (lambda text: text.replace("<|end|>", ""), "never a label"),
        (lambda text: text.replace("[assistant]", "### Answer"), "template differs"),
        (lambda text: text.replace("[user]", "[system]\n\nBe kind.<|end|>[user]"), "system prompt differs"),
    ],
)
def test_a_batch_is_compared_with_what_we_send(tmp_path, base, capsys, change, said):
    tokenizer = tiny_tokenizer()

    def encode(chat):
        return tokenizer.encode(change(tokenizer.apply_chat_template(chat, tokenize=False)), add_special_tokens=False)

    callback = evals.EvalCallback(ROWS[:1], common=COMMON)
    trainer_of(model_of(base), tmp_path, callback, encode=encode, max_steps=1, save_strategy="no").train()
    printed = capsys.readouterr().out
    assert said in printed if said else "training" not in printed.split("base:")[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lora", "full"])
def test_a_model_in_a_notebook_is_left_as_it_was_and_never_answers_with_older_weights(tmp_path, base, kind):
    def stop(reply, row):
        raise KeyboardInterrupt

    def state():
        modules = [(module, module.training, dict(vars(module)).keys()) for module in model.modules()]
        weights = [
            (id(weight), weight.dtype, weight.requires_grad, weight.sum().item()) for weight in model.parameters()
        ]
        return modules, weights, model.config._attn_implementation, torch.get_rng_state().tolist(), random.getstate()

    model, options = model_of(base, kind).train(), {"tokenizer": tiny_tokenizer(), "common": COMMON, "out": tmp_path}
    before = state()
    with pytest.raises(KeyboardInterrupt):
        evals.evaluate(ROWS, model=model, scorers=stop, **options)
    first = texts_of(evals.evaluate(ROWS, model=model, scorers=draws, **options), "default")
    assert state() == before and first == replies_of(model)
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight += 0.1 * torch.randn_like(weight)
    assert (
        texts_of(evals.evaluate(ROWS, model=model, scorers=draws, **options), "default") == replies_of(model) != first
    )
    with pytest.raises(HandlerError, match="in memory"):
        cli("export", tmp_path, "--out", tmp_path / "ship")


def test_a_model_that_was_trained_before_is_not_taken_for_its_source(tmp_path, base):
    model = model_of(base, "full")
    trainer_of(model, tmp_path).train()
    trainer_of(model, tmp_path, evals.EvalCallback(ROWS, common=COMMON)).train()
    with pytest.raises(HandlerError, match="in memory"):
        cli("export", tmp_path / "evals", "--set", "base", "--out", tmp_path / "ship")


@pytest.mark.slow
def test_two_processes_both_get_the_metric(tmp_path, base):
    script = f"""
import json, os, evals
from tests.evals.test_callback import *
callback = evals.EvalCallback(ROWS, common=COMMON, scorers=draws)
trainer = trainer_of(model_of({base!r}), {str(tmp_path)!r}, callback, **BEST)
trainer.train()
assert trainer.args.world_size == 2
open({str(tmp_path)!r} + "/rank" + os.environ["RANK"], "w").write(json.dumps(scores_of(trainer)))
"""
    (tmp_path / "train.py").write_text(script)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    subprocess.run(
        [*launch, tmp_path / "train.py"], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True, timeout=300
    )
    first, second = (json.loads((tmp_path / f"rank{rank}").read_text()) for rank in (0, 1))
    assert first == second and list(first) == ["0", "2", "4"]


@pytest.mark.slow
def test_a_second_training_keeps_the_first_ones_run_and_each_resumes_its_own(tmp_path, base):
    def train(name, steps, rate, **options):
        callback = evals.EvalCallback(ROWS, common=COMMON, out=tmp_path / "run")
        trainer_of(model_of(base), tmp_path / name, callback, max_steps=steps, learning_rate=rate).train(**options)

    def steps(name):
        return list(evals.load_run(tmp_path / name).summary["step"])

    train("first", 4, 0.02)
    first = evals.load_run(tmp_path / "run").summary
    train("second", 2, 0.05)
    assert evals.load_run(tmp_path / "run-1").summary.equals(first) and steps("run") == [0, 2]
    train("first", 6, 0.02, resume_from_checkpoint=True)
    assert (steps("run-1"), steps("run")) == ([0, 2, 4, 6], [0, 2])


@pytest.mark.slow
def test_a_mean_over_few_rows_chooses_nothing_and_a_resume_deletes_nothing(tmp_path, base):
    def train(steps, **options):
        def strict(reply, row):
            return 0.5 if trainer.state.global_step > 2 else 1 / (row["question"] == "q0")

        callback = evals.EvalCallback(ROWS, common=COMMON, scorers=strict)
        trainer = trainer_of(model_of(base), tmp_path, callback, **BEST, max_steps=steps, save_total_limit=1)
        trainer.train(**options)
        return scores_of(trainer), sorted(path.name[-1] for path in tmp_path.glob("checkpoint-*"))

    assert train(4) == ({4: 0.5}, ["2", "4"])
    assert train(6, resume_from_checkpoint=True)[1] == ["2", "4", "6"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("a", {"system": "Be brief."}), ("a", {"limit": 7}), ("branch", {})])
def test_a_resume_that_does_not_compare_keeps_the_earlier_run_apart(tmp_path, base, name, options):
    def train(name, steps, resumed=None, **options):
        callback = evals.EvalCallback(ROWS, common=COMMON, out=tmp_path / "run", **options)
        trainer_of(model_of(base), tmp_path / name, callback, max_steps=steps).train(resumed)

    train("a", 4)
    train(name, 6, str(tmp_path / "a/checkpoint-2"), **options)
    assert [list(evals.load_run(tmp_path / run).summary["step"]) for run in ("run-1", "run")] == [[0, 2, 4], [4, 6]]


@pytest.mark.slow
def test_checkpoints_keeps_the_callbacks_base_and_its_trained_rows(tmp_path, base):
    trained, test = write_rows(tmp_path / "train.jsonl", ROWS[:3]), write_rows(tmp_path / "test.jsonl", ROWS)
    callback = evals.EvalCallback(test, common=COMMON, train=trained, embedder="none", out=tmp_path / "run")
    trainer_of(model_of(base, "full"), tmp_path / "full", callback).train()
    said = cli("checkpoints", tmp_path / "full", test, "--out", tmp_path / "run").output
    assert "3 of 8 test rows" in said and "does not name its base" not in said
    assert evals.load_run(tmp_path / "run").summary.index[0] == "base"
