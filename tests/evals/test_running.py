import errno
import json
from itertools import count
from pathlib import Path

import pytest
import torch

from evals.analysis.basis import gaps_in
from evals.backends.local import LocalBackend
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder, StorageError
from evals.types.cases import Case, FollowUp
from evals.types.outputs import Turn
from handler_core.core import Core
from handler_core.errors import HandlerError, RequestError
from handler_core.prompts.recipe import Recipe
from handler_core.settings import Settings
from handler_core.wording import Hint, as_flag
from tests.evals.fakes import Scripted, notes_of, questions, rescore, run_into, texts
from tests.helpers import assert_drained, reply, user
from tests.models import GPT2, SMOL, real_reply, reference_model

CASES = questions(4)


@pytest.mark.slow
def test_outputs_equal_transformers_for_chat_raw_and_several_turns(smol, tmp_path):
    cases = [
        Case(id="raw", prompt="The capital of France is", parameters={"max_new_tokens": 99}),
        Case(id="turns", messages=user("Name a fruit."), follow_ups=[FollowUp(content="Another.")]),
    ]
    run_into(tmp_path, LocalBackend(smol), cases, "a:temperature=0,max_new_tokens=6")
    first = real_reply(SMOL, user("Name a fruit."), 6)
    second = real_reply(SMOL, [*user("Name a fruit."), {"role": "assistant", "content": first}, *user("Another.")], 6)
    assert texts(tmp_path) == {("raw", "a", 0): real_reply(SMOL, cases[0].prompt, 6), ("turns", "a", 0): second}


def test_a_run_is_one_batched_job_whose_seeds_reproduce_each_output(core, tmp_path):
    folder = run_into(
        tmp_path, LocalBackend(core), questions(30), "a:top_k=9,max_tokens=8", "b:top_p=0.9,max_tokens=8", repeats=2
    )
    assert core.engine.counters.largest_batch > 32 and len(folder.outputs()) == 120
    output = next(each for each in folder.outputs() if each.set == "a")
    assert (
        reply(core, questions(30)[int(output.case_id)].to_send(Recipe()), top_k=9, max_tokens=8, seed=output.seed).text
        == output.text
    )
    assert_drained(core)


def test_a_seed_belongs_to_a_case_and_repeat_and_greedy_work_is_done_once(tmp_path):
    backend = Scripted()
    sets = ["a:top_k=5", "b:top_k=6", "own:top_k=6,seed=1", "greedy:temperature=0", "same:do_sample=false,top_p=0.5"]
    outputs = run_into(tmp_path, backend, CASES, *sets, repeats=3).outputs()
    seeds = {
        name: {(each.case_id, each.repeat): each.seed for each in outputs if each.set == name}
        for name in ("a", "b", "own")
    }
    assert seeds["a"] == seeds["b"] and len({*seeds["a"].values(), *seeds["own"].values()}) == 24
    assert len(outputs) == 60 and len(backend.asked) == 36 + 4


def test_one_more_set_generates_only_that_set_and_an_earlier_one_stays(tmp_path):
    run_into(tmp_path, Scripted(), CASES, "a:top_k=5")
    before = texts(tmp_path)
    run_into(tmp_path, backend := Scripted(), CASES, "b:top_k=6", keep_other_sets=True)
    assert [task.parameters["top_k"] for task in backend.asked] == [6] * 4
    assert texts(tmp_path).items() > before.items() and StoredRun(RunFolder(tmp_path)).set_names == ["a", "b"]


@pytest.mark.parametrize(
    "change",
    [
        {"spec": "a:temperature=0.9"},
        {"spec": "a:top_k=5,system=Other"},
        {"spec": "a:top_k=5,adapter_scale=0.5"},
        {"seed": 1},
        {"cases": [case.model_copy(update={"prefill": "x"}) for case in CASES]},
        *({"info": {name: "other"}} for name in ("model", "revision", "dtype", "template")),
        {"info": {"adapters": {"x": "retrained"}}},
        {"info": {"defaults": {"top_p": 0.5}}},
    ],
    ids=str,
)
def test_nothing_stale_is_reused_and_nothing_is_lost(tmp_path, change):
    """An output's key must cover everything that decides its text."""

    def run(text, spec="a:top_k=5", cases=CASES, seed=0, info=()):
        backend = Scripted(lambda task: text, **{"adapters": {"x": "first"}, "default_adapter": "x"} | dict(info))
        run_into(tmp_path, backend, cases, spec, seed=seed)
        return list(texts(tmp_path).values())

    assert run("first") == ["first"] * 4
    assert run("second", **change) == ["second"] * 4
    assert run("third") == ["first"] * 4


def test_sets_choose_adapters(tiny_dir, adapter_dirs, tmp_path):
    core = Core(Settings(model=tiny_dir, adapters=adapter_dirs, dtype="float32"))
    sets = [
        f"{name}:max_tokens=8,{spec}"
        for name, spec in {"base": "adapter=base", "a": "adapter=a", "off": "adapter=a,adapter_scale=0"}.items()
    ]
    run_into(tmp_path, LocalBackend(core), CASES[:1], *sets)
    made = {name: text for (_, name, _), text in texts(tmp_path).items()}
    assert made["base"] == made["off"] != made["a"]
    with pytest.raises(RequestError, match=r"set 'c'.*not a loaded adapter"):
        run_into(tmp_path / "new", LocalBackend(core), CASES, "c:adapter=c")
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_a_prompt_past_the_context_fails_its_row_and_a_long_reply_is_clamped(gpt2, tmp_path):
    """Without a chat template, a lone question goes as raw text."""
    cases = [
        Case(id="long", prompt=" a" * 1024),
        Case(id="tight", prompt=" a" * 1022),
        Case(id="chat", messages=user("The sky")),
    ]
    results = StoredRun(run_into(tmp_path, LocalBackend(gpt2), cases, "a:max_new_tokens=5"))
    long, tight, chat = results.outputs
    assert "context" in long.error and not long.scores
    assert (tight.finish_reason, tight.new_tokens) == ("length", 2) and "only 2" in tight.warnings[0]
    assert chat.text == real_reply(GPT2, "The sky", 5)
    assert "raw text" in " ".join(notes_of(results)) and "1 output failed" in " ".join(notes_of(results))


def test_rescoring_needs_no_model_and_a_changed_reference_is_scored_again(tmp_path):
    folder = run_into(tmp_path, Scripted(lambda task: "yes indeed"), CASES, "a", scorers=["exact"])
    rescore(folder, ["contains"])
    assert [each.scores for each in folder.outputs()] == [{"contains": 1, "clean": 1}] * 4
    run_into(tmp_path, backend := Scripted(), questions(4, "no"), "a", scorers=["contains"])
    assert not backend.asked and {each.scores["contains"] for each in folder.outputs()} == {0}


def test_two_runs_cannot_write_to_one_folder(tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(StorageError, match="Another run"):
        run_into(tmp_path, Scripted(), CASES, "a")
    assert len(run_into(tmp_path, Scripted(), CASES, "a").outputs()) == 4


def test_a_full_disk_loses_nothing(core, tmp_path, monkeypatch):
    real_open, appends = Path.open, []

    def filling(path, mode="r", *arguments, **options):
        if mode == "a+b":
            appends.append(path)
        if len(appends) > 3 and mode in ("a+b", "w"):
            with real_open(path, "ab") as file:
                file.write(b'{"case_id": "half')
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, mode, *arguments, **options)

    def run():
        return run_into(tmp_path, LocalBackend(core), questions(8), "a:top_k=9,max_tokens=8")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", filling)
        for _ in range(2):
            with pytest.raises(StorageError, match="No space left"):
                run()
    finished = texts(tmp_path)
    assert_drained(core)
    assert len(finished) == 3 and len(run().outputs()) == 8 and texts(tmp_path).items() > finished.items()


def test_a_folder_that_is_not_ours_is_left_alone(tmp_path):
    (tmp_path / "results.jsonl").write_text("mine")
    with pytest.raises(StorageError, match="overwritten"):
        run_into(tmp_path, Scripted(), CASES, "a")
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(StorageError, match="newer"):
        run_into(tmp_path, Scripted(), CASES, "a")
    assert (tmp_path / "results.jsonl").read_text() == "mine"


@pytest.mark.parametrize("fails_at", range(1, 9))
def test_a_change_that_is_cut_short_leaves_the_old_run_or_the_new_whole(tmp_path, monkeypatch, fails_at):
    """Each of the four files is renamed twice, and the disk fails from one of those steps on."""
    echo = Scripted(lambda task: task.prompt.messages[0]["content"])
    folder = run_into(tmp_path, echo, CASES, "a")
    edited = [CASES[0].model_copy(update={"messages": user("edited")}), *CASES[1:3]]
    real_replace, steps = Path.replace, count(1)

    def failing(path, target):
        if next(steps) >= fails_at:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(Path, "replace", failing)
        run_into(tmp_path, echo, edited, "a")
    for _ in range(2):
        results = StoredRun(folder)
        assert (len(results.cases), len(results.outputs)) == ((4, 4) if fails_at <= 4 else (3, 2))
        assert all(each.text == results.cases[each.case_id].question for each in results.outputs)
        rescore(folder, ["exact"])
    run_into(tmp_path, unused := Scripted(), CASES, "a")
    assert not unused.asked and not list(tmp_path.glob("*.next"))


def test_an_output_is_never_shown_beside_a_case_that_was_edited(tmp_path):
    folder = run_into(tmp_path, Scripted(), CASES, "a")
    folder.cases_file.write_text(folder.cases_file.read_text().replace("q0", "edited").replace('"3"', '"9"'))
    rescore(folder, ["exact"])
    assert [each.case_id for each in StoredRun(folder).outputs] == ["1", "2"] and len(folder.spare_outputs()) == 2


def test_a_set_stays_under_its_own_model_and_one_that_cannot_is_named(tmp_path):
    run_into(tmp_path, Scripted(lambda task: "no", model="checkpoint-10"), CASES, "c10")
    later = Scripted(lambda task: "yes", model="checkpoint-30")
    results = StoredRun(run_into(tmp_path, later, CASES, "c30", keep_other_sets=True))
    assert results.per_case("contains").mean().to_dict() == {"c10": 0, "c30": 1}
    assert [each.info.model for each in results.manifest.sets] == ["checkpoint-10", "checkpoint-30"]
    results = StoredRun(run_into(tmp_path, later, questions(5), "c30", keep_other_sets=True))
    assert results.set_names == ["c30"] and "The earlier set c10 lacks outputs" in " ".join(notes_of(results))


def test_a_failure_is_stored_in_its_folder_until_the_run_is_done(tmp_path):
    def failing(task):
        raise HandlerError("The server went away.", hint=Hint("Name another", "endpoint"))

    with pytest.raises(HandlerError):
        run_into(tmp_path / "run", Scripted(failing), CASES, "a")
    renamed = RunFolder((tmp_path / "run").rename(tmp_path / "renamed"))
    run_into(tmp_path / "run", Scripted(), CASES, "a")
    assert StoredRun(RunFolder(tmp_path / "run")).state.ending is None and StoredRun(renamed).state.ending == "failed"
    assert "The run failed. The server went away. Name another with --endpoint." in notes_of(
        StoredRun(renamed), as_flag
    )
    assert "The run failed. The server went away. Name another with endpoint=…." in notes_of(StoredRun(renamed))
    assert not gaps_in(StoredRun(run_into(renamed.path, Scripted(), CASES, "a")))


def test_the_logprob_of_an_answer_leaves_out_its_reasoning(smol, tmp_path):
    model, tokenizer = reference_model(SMOL)
    case = Case(id="1", prompt="The capital of France is")
    (output,) = run_into(tmp_path, LocalBackend(smol), [case], "a:temperature=0,max_new_tokens=4").outputs()
    ids = torch.tensor([tokenizer.encode(case.prompt + output.text)])
    logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    assert output.turns[0].logprob == pytest.approx(logprobs[-4:].sum().item(), abs=1e-3)
    tokens = [("<think>", -1), ("yes", -2), ("</think>", -4), ("\n\n", -8), ("yes", -16), ("<|end|>", -32)]
    assert Turn.parse("<think>yes</think>\n\nyes").with_logprob(tokens).logprob == -48
