"""The corrected file is the user's own, and a decision counts whenever it is made."""

import json
from contextlib import nullcontext

import pyarrow.json
import pytest

from evals.execution import execute
from evals.reports import write_dataset
from evals.runs.rerun import plan_in_folder
from evals.runs.rescoring import review
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from evals.types.spec import Spec
from handler_core.errors import HandlerError
from tests.evals.fakes import Scripted, context_of, plan_of, questions, write_rows
from tests.helpers import user

OPTIONS = {"choices": ["red", "green", "blue"]}


def said(text):
    return [*user("x"), {"role": "assistant", "content": "x"}, *user("y"), {"role": "assistant", "content": text}]


def reviewed(home, rows, case_id, references, **options):
    spec = Spec.of({"data": write_rows(home / "rows.jsonl", rows)} | options)
    execute(plan_in_folder(spec, RunFolder(home / "run")), context_of(home / "run", Scripted(lambda task: "{}")))
    review(context_of(home / "run", None), case_id, references)


def corrected(home):
    run = StoredRun(RunFolder(home / "run"))
    notes = write_dataset(run, "corrected", run.set_names[0], file := home / "corrected.jsonl")
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    assert pyarrow.json.read_json(file).num_rows == len(rows)
    return rows, " ".join(notes)


@pytest.mark.parametrize(
    ("cells", "options", "decided", "changed"),
    [
        ({"answer": 1}, {}, ["7"], {"answer": 7}),
        ({"answer": True}, {}, ["false"], {"answer": False}),
        (OPTIONS | {"answer": "b"}, {}, ["C"], {"answer": "c"}),
        (OPTIONS | {"answer": "green"}, {}, ["C"], {"answer": "blue"}),
        (OPTIONS | {"answer": 1}, {"answer_as": "index0"}, ["C"], {"answer": 2}),
        (OPTIONS | {"answer": "1"}, {"answer_as": "index1"}, ["C"], {"answer": "3"}),
        ({"answers": ["a", "b"]}, {}, ["a", "b", "c"], {"answers": ["a", "b", "c"]}),
        ({"labels": ["a", "b"]}, {}, ["c, a"], {"labels": ["c", "a"]}),
        ({"labels": "a|b"}, {}, ["c, a"], {"labels": "c|a"}),
        ({"answer": {"n": 1}}, {}, ['{"n": 2}'], {"answer": {"n": 2}}),
        ({"a": "x", "n": "1"}, {"mapping": {"record": ["a", "n"]}}, ['{"a": "x", "n": 2}'], {"n": "2"}),
        ({"t": {"de": "x", "fr": "x"}}, {"reference_field": "t.de"}, ["y"], {"t": {"de": "y", "fr": "x"}}),
        ({"messages": said("x"), "question": None}, {}, ["z"], {"messages": said("z")}),
    ],
)
def test_a_correction_is_written_as_the_file_writes_its_answers(tmp_path, cells, options, decided, changed):
    rows = [{"question": f"Which of {n}?", "n_": n} | cells for n in range(3)]
    rows[1] |= {"messages": [*user("other"), *said("x")[1:]]} if "messages" in cells else {}
    reviewed(tmp_path, rows, "2", decided, **options)
    wanted = rows[1] | ({"messages": [*user("other"), *said("z")[1:]]} if "messages" in cells else changed)
    assert corrected(tmp_path)[0] == [rows[0], wanted, rows[2]]


@pytest.mark.parametrize(("old", "decided", "cell"), [("a", ["a", "b"], "a"), (1, ["none at all"], None)])
def test_answers_that_the_column_cannot_hold_get_one_of_their_own(tmp_path, old, decided, cell):
    rows = [{"question": f"q{n}", "answer": old} for n in range(3)]
    reviewed(tmp_path, rows, "1", decided, scorers=["exact"], limit=2)
    found, notes = corrected(tmp_path)
    assert found == [
        rows[0] | {"answer": cell, "references": decided},
        *(row | {"references": [str(old)]} for row in rows[1:]),
    ]
    assert "cannot hold all right answers of these cases: 1." in notes


def test_the_examples_and_the_rows_past_the_limit_are_there_too(tmp_path):
    rows = [{"question": f"q{n}", "answer": f"a{n}"} for n in range(6)]
    reviewed(tmp_path, rows, "3", ["new"], shots=2, limit=2)
    rows[2]["answer"] = "new"
    assert corrected(tmp_path)[0] == rows
    (tmp_path / "rows.jsonl").unlink()
    found, notes = corrected(tmp_path)
    assert found == rows[:4] and "could not be read again" in notes


@pytest.mark.parametrize("ending", [None, "stopped", "failed"])
def test_a_decision_that_is_made_while_the_run_goes_counts(tmp_path, ending):
    def write(task):
        if task.case_id == "2":
            review(context_of(tmp_path, None), "0", ["no"])
            if ending == "failed":
                raise HandlerError("The model is gone.")
            if ending:
                context.stop.set()
        return "no"

    context = context_of(tmp_path, Scripted(write))
    with pytest.raises(HandlerError, match="gone") if ending == "failed" else nullcontext():
        execute(plan_of(questions(4), "a", scorers=["exact"], folder=tmp_path), context)
    run = StoredRun(RunFolder(tmp_path))
    assert run.state.ending == ending and [output.scores["exact"] for output in run.outputs[:2]] == [1, 0]
