"""The Eval tab's questions and remedies, through the page's own events."""

import json

import pytest

from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from tests.app.driver import Driver
from tests.evals.fakes import Scripted, questions, run_into, write_rows, written
from tests.evals.test_confidence import run_of
from tests.evals.test_identity import run_on
from tests.models import tiny_core

LOG = [{"text": f"ticket {n}", "output": ("fox", "dog")[n % 2], "label": ("fox", "dog")[n % 3 % 2]} for n in range(12)]


@pytest.fixture
def me(tmp_path):
    return Driver(tiny_core(runs_dir=tmp_path), "eval")


def decided(path):
    run = StoredRun(RunFolder(path))
    return [run.cases[id].references for id in run.reviewed]


def test_a_class_is_stored_as_the_file_spells_it_and_a_new_one_is_asked_about(me, tmp_path):
    run_of(tmp_path, 60)
    me.show(run="run", section="review")
    me.click("Use it", text=" Owl.")
    me.click("Use it", text="dogg")
    assert "The file has no class dogg. Its classes are" in me.text and decided(tmp_path / "run") == [["owl"]]
    me.click("Use dog")
    me.click("Use it", text="wolf")
    me.click("Add wolf as a new class")
    me.click("Use it", text="WOLF")
    me.click("fox")
    assert decided(tmp_path / "run") == [["owl"], ["dog"], ["wolf"], ["wolf"], ["fox"]]


def test_failures_are_the_same_in_the_replies_and_in_the_review_and_a_cut_off_one_is_no_reference(me, tmp_path):
    class CutOff(Scripted):
        def generate(self, tasks, stop):
            texts = ["the red fox", "red fox runs", "a fox is an animal that", "no", "never"]
            return ((task, written(texts[int(task.case_id)], finish_reason="length")) for task in tasks)

    run_into(tmp_path / "run", CutOff(), questions(5, "the red fox"), "a:max_new_tokens=5", scorers=["f1"])
    me.show(run="run", show="failures")
    assert "3 of 5 prompts" in me.text
    me.show(section="review")
    assert "Failure 1 of 3" in me.text
    me.click("2 The reply is right too")
    assert "This reply was cut off" in me.text and not decided(tmp_path / "run")


def test_confidence_starts_from_the_best_accuracy_that_can_be_shown_and_the_task_keeps_it(me, tmp_path):
    run_of(tmp_path, 40)
    me.show(run="run", section="confidence")
    # 36 right answers in a row are likelier than 5% at an accuracy of 0.93, and not at 0.92.
    assert "92% (the best shown)" in me.text and "confidence of 0.949 or more. They are 90% of the rows" in me.text
    me.show(section="export", abstains="yes")
    me.click("Use in the playground")
    assert any('"abstain_below": 0.949' in value for value in me.values.values() if isinstance(value, str))


def test_a_finding_of_several_sets_is_shown_once_and_its_remedy_goes_with_its_file(me, tmp_path):
    sets = [f"s{n}:top_k={n}" for n in range(2, 5)]
    run_on(tmp_path / "run", [{"text": row["text"], "label": row["label"]} for row in LOG], Scripted(), sets)
    me.show(run="run")
    assert "Also found for s3, s4" in me.text and "scored 0: 12 from s2, 12 from s3, 12 from s4." in me.text
    me.click("Ask for one", at=0)
    assert "“Template” is changed in s2, s3, s4" in me.text and "Classify the text above" in me.text
    me.upload(write_rows(tmp_path / "other.jsonl", [{"question": "Who?", "answer": "Me"}]))
    assert "1 prompt from other.jsonl" in me.text and "Classify" not in json.dumps(me.sets)


def test_a_second_remedy_adds_to_the_first(me, tmp_path):
    rows = [{"text": row["text"], "label": row["label"]} for row in LOG]
    answers = Scripted(
        lambda task: (
            rows[int(task.case_id) - 1]["label"]
            if task.parameters["top_k"] == 2 and int(task.case_id) % 3 == 0
            else "Hm"
        )
    )
    run_on(tmp_path / "run", rows, answers, ["a:top_k=2", "b:top_k=3"])
    me.show(run="run")
    me.click("Ask for one", at=0)
    me.click("Prevent unclear replies")
    assert "Classify" in json.dumps(me.sets) and "constrain" in json.dumps(me.sets)


def test_logged_replies_are_offered_before_a_run_and_after_it(me, tmp_path):
    me.upload(write_rows(tmp_path / "log.jsonl", LOG))
    me.click("Reference column: label")
    me.click("Score them beside your model")
    assert me.sets[-1] == {"name": "output", "parameters": "replies=output"} and "36 outputs" in me.text
    assert "Score them beside your model" not in me.buttons
    me.upload(write_rows(tmp_path / "other.jsonl", [{"question": "Who?", "answer": "Me"}]))
    assert len(me.sets) == 3 and "1 prompt from other.jsonl" in me.text

    run_on(tmp_path / "run", LOG, Scripted(), reference_field="label")
    me.show(run="run")
    me.click("Score them beside your model")
    assert me.sets[-1] == {"name": "output", "parameters": "replies=output"} and "36 outputs" in me.text
