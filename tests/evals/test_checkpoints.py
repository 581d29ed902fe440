import json
import shutil
import threading

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from evals import load_run
from evals.backends.local import LocalBackend
from evals.datasets import BUILT_IN_SETS
from evals.execution import execute
from evals.store.trainer_folder import Training, with_checkpoints
from handler_core.core import Core
from handler_core.errors import LoadError, RequestError
from handler_core.settings import Settings
from tests.evals.fakes import Scripted, context_of, plan_of, questions, run_into, write_rows
from tests.evals.test_cli import cli
from tests.helpers import user
from tests.models import generate, save_adapter, save_tiny, tiny_tokenizer

GENERAL = [{"question": f"the fox {n}", "answer": "dog", "max_new_tokens": 6} for n in range(4)]


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setitem(BUILT_IN_SETS, "general", write_rows(tmp_path / "general.jsonl", GENERAL))
    data = write_rows(tmp_path / "test.jsonl", [{"question": f"my dog {n}", "answer": f"hill {n}"} for n in range(5)])
    options = ["--out", tmp_path / "run", "--dtype", "float32", "--common", "max_new_tokens=4"]
    return ["checkpoints", tmp_path / "training", data, *options]


def checkpoint(tmp_path, step, save):
    save(folder := tmp_path / "training" / f"checkpoint-{step}")
    history = [{"step": at, "loss": 1 / at} for at in range(1, step + 1)]
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": history}))
    return folder


def their_drift(base, tuned):
    tokenizer, terms = tiny_tokenizer(), []
    for row in GENERAL:
        prompt = tokenizer.apply_chat_template(user(row["question"]), add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([prompt + generate(base, prompt, 6)])
        with torch.no_grad():
            one, other = (model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1) for model in (base, tuned))
        terms += (one.exp() * (one - other)).sum(-1).tolist()
    return sum(terms) / len(terms)


@pytest.mark.slow
def test_adapters_are_measured_as_peft_runs_them_and_only_new_ones_again(tiny_dir, tmp_path, command):
    folders = [checkpoint(tmp_path, step, lambda at, step=step: save_adapter(at, tiny_dir, step)) for step in (2, 10)]
    assert cli(*command).exit_code == 0
    summary = load_run(tmp_path / "run").summary
    assert list(summary.index) == ["base", "checkpoint-2", "checkpoint-10"] and summary["loss"].nunique() == 3
    assert list(summary["step"]) == [0, 2, 10] and list(summary["training_loss"][1:]) == [0.5, 0.1]
    base, other = (AutoModelForCausalLM.from_pretrained(tiny_dir) for _ in range(2))
    expected = their_drift(base, PeftModel.from_pretrained(other, folders[1]))
    assert summary.loc["checkpoint-10", "drift"] == pytest.approx(expected, rel=0.001)
    assert (tmp_path / "run" / "report.html").read_text().count("<svg") == 4

    checkpoint(tmp_path, 20, lambda at: save_adapter(at, tiny_dir, 20))
    shutil.rmtree(folders[0])  # as save_total_limit does
    (tmp_path / "training" / "checkpoint-30").mkdir()
    said = cli(*command).stderr
    assert "20 of 20 outputs · 15 reused" in said and "checkpoint-30 is left out" in said
    assert "checkpoint-10" not in said and any(
        "checkpoint-2 " in note for note in load_run(tmp_path / "run").to_dict()["notes"]
    )
    with pytest.raises(RequestError, match="checkpoint-2, which the training folder now lacks, under another prompt"):
        cli(*command, "--system", "Be brief.")
    shutil.copytree(tmp_path / "training", tmp_path / "other")
    with pytest.raises(RequestError, match="another training"):
        cli("checkpoints", tmp_path / "other", *command[2:])

    core = Core(with_checkpoints(Settings(model=str(tmp_path / "training"))))
    assert {"checkpoint-10", "checkpoint-20"} <= {*core.info.adapters}


@pytest.mark.slow
def test_full_models_load_in_turn_and_one_that_is_known_does_not(tiny_dir, tmp_path, command):
    for step in (1, 2):
        checkpoint(tmp_path, step, lambda at, step=step: save_tiny(at, seed=step))
    assert cli(*command, "--base", tiny_dir).stderr.count("Loading /") == 3
    assert load_run(tmp_path / "run").summary["drift"].gt(0).tolist() == [False, True, True]
    checkpoint(tmp_path, 3, lambda at: save_tiny(at, seed=3))
    said = cli(*command, "--base", tiny_dir).stderr
    assert "checkpoint-3" in said and "checkpoint-1" not in said


def test_forgetting_can_be_switched_off_in_a_config(tiny_dir, tmp_path, command):
    checkpoint(tmp_path, 2, lambda at: save_adapter(at, tiny_dir, 2))
    (config := tmp_path / "eval.yaml").write_text("forgetting: false\nsets: {mine: {}}")
    assert "take the place of the config's sets" in cli(*command, "--config", config).stderr
    summary = load_run(tmp_path / "run").summary
    assert list(summary["step"]) == [0, 2] and "loss" in summary and "drift" not in summary


def test_forgetting_on_a_server_is_refused_before_anything_is_sent(tmp_path):
    with pytest.raises(RequestError, match="forgetting: needs the model in this process"):
        run_into(
            tmp_path / "run", backend := Scripted(), questions(2), "a", forgetting=True, endpoint="http://127.0.0.1:1"
        )
    assert not backend.asked and not (tmp_path / "run").exists()


def test_a_stop_during_the_general_set_is_no_finished_run_and_loses_nothing(core, tmp_path, command):
    stop, units = threading.Event(), []

    def stop_halfway(progress):
        if "general" in progress.unit and progress.done == 2:
            stop.set()

    plan = plan_of(questions(2), "base:max_new_tokens=2", forgetting=True)
    execute(plan, context := context_of(tmp_path / "run", LocalBackend(core), stop=stop, on_progress=stop_halfway))
    stopped = load_run(context.folder.path).to_dict()
    assert stopped["state"] == {"phases": {"generation": True, "forgetting": False}, "ending": "stopped"}
    assert stopped["recommended"] is None
    execute(
        plan, context_of(tmp_path / "run", LocalBackend(core), on_progress=lambda progress: units.append(str(progress)))
    )
    assert (
        load_run(context.folder.path).to_dict()["recommended"] == "base"
        and "4 general prompts for base · 2 reused" in units[-1]
    )


@pytest.mark.parametrize(
    ("shard", "command"),
    [
        ("pytorch_model_fsdp_0/__0_0.distcp", "accelerate merge-weights"),
        ("global_step5/zero_pp_rank_0_mp_rank_00_model_states.pt", "zero_to_fp32.py"),
    ],
)
def test_a_sharded_checkpoint_names_the_command_that_merges_it(tmp_path, shard, command):
    (file := tmp_path / "checkpoint-5" / shard).parent.mkdir(parents=True)
    file.touch()
    save_tiny(tmp_path)
    training = Training.read(tmp_path)
    assert training.checkpoints == {"final": tmp_path} and command in training.notes[0]
    with pytest.raises(LoadError, match=command):
        Core(Settings(model=str(tmp_path / "checkpoint-5")))


@pytest.mark.slow
def test_two_trainings_in_one_folder_are_not_mixed(tiny_dir, tmp_path, command):
    def saved(step):
        return checkpoint(tmp_path, step, lambda folder: save_adapter(folder, tiny_dir, step))

    first = saved(1), saved(3)
    cli(*command)
    state = saved(2) / "trainer_state.json"
    state.write_text(state.read_text().replace("1.0", "7.0"))
    assert [*Training.read(tmp_path / "training").checkpoints] == ["checkpoint-2"]
    for folder in first:
        shutil.rmtree(folder)
    with pytest.raises(RequestError, match="checkpoint-1 of another training"):
        cli(*command)
