"""Confidence, what it can automate, and what a review makes of failures."""

import json
import math
import runpy

import numpy as np
import pytest
import torch
from datasets import load_dataset
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import evals
from evals.analysis.confidence import Ranking, certified_count
from evals.analysis.mistakes import answer_of
from evals.execution import execute
from evals.reports.training_rows import write_dataset
from evals.runs.plan import make_plan
from evals.runs.rerun import plan_in_folder
from evals.runs.rescoring import review
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from evals.types.spec import Spec
from handler_core.errors import RequestError
from tests.evals.fakes import Scripted, context_of, questions, run_into, write_rows, written
from tests.evals.test_cli import cli
from tests.helpers import always_write, reply
from tests.models import tiny_model, tiny_tokenizer

CLASSES = ["fox", "dog", "owl"]


def test_confidence_is_the_answers_probability_under_its_constraint(tiny_dir):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    sets = {"free": {"max_new_tokens": 3, "ignore_eos": True}, "held": {"regex": "[0-4][5-9]"}}
    outputs = evals.evaluate(["the red"], sets, model=tiny_dir, dtype="float32", mode="raw", progress=False).outputs
    digits = [tokenizer.convert_tokens_to_ids([*group]) for group in ("01234", "56789")]
    for allowed, confidence in zip(([slice(None)] * 3, digits), outputs["confidence"], strict=True):
        ids, expected = tokenizer.encode("the red"), 1.0
        for among in allowed:
            with torch.no_grad():
                probability, at = model(torch.tensor([ids])).logits[0, -1, among].softmax(-1).max(-1)
            ids.append(int(at) if isinstance(among, slice) else among[at])
            expected *= float(probability)
        assert confidence == pytest.approx(expected, rel=1e-3)


def test_reasoning_does_not_count(core):
    always_write(core, "<think>hm</think>ok</s>")
    found = reply(core, "a")
    found.tokens = [type(token)(token.id, token.text, token.special, -1.0) for token in found.tokens]
    assert core.confidence(found, "a") == pytest.approx(math.exp(-len(core.vocabulary.encode("ok</s>"))))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [100, 400, 2000])
@pytest.mark.parametrize(("best", "slope"), [(0.949, 0), (1, 0.2), (0.97, 0.1)])
def test_the_promised_accuracy_fails_at_most_5_times_in_100(rows, best, slope):
    """An answer with confidence c is right with probability best - slope * (1 - c)."""
    rng, broken, covered = np.random.default_rng(0), 0, 0
    for _ in range(200):
        confidences = np.sort(rng.random(rows))[::-1]
        if count := certified_count(
            Ranking(confidences, rng.random(rows) < best - slope * (1 - confidences), np.arange(rows)), 0.95
        ):
            broken += best - slope * (1 - confidences[count - 1]) / 2 < 0.95
            covered += count / rows
    assert broken <= 10 and (covered / 200 > 0.25 or (rows, best) != (2000, 1))


@pytest.mark.slow
def test_the_best_accuracy_that_can_be_shown_holds_although_many_were_tried():
    rng, broken = np.random.default_rng(0), 0
    for _ in range(500):
        ranking = Ranking(np.sort(rng.random(200))[::-1], rng.random(200) < 0.849, np.arange(200))
        broken += any(certified_count(ranking, percent / 100) for percent in range(85, 90))
    assert broken <= 33  # a true rate of 5% stays within this 19 times in 20


class Confident(Scripted):
    """Right and sure, but for every tenth row."""

    def generate(self, tasks, stop):
        for task in tasks:
            number = int(task.prompt.messages[-1]["content"].split()[-1])
            is_lost = number % 10 == 9
            confidence = 0.4 if is_lost else 0.999 - (number * 37 % 100) / 2000
            yield task, written(CLASSES[(number + is_lost) % 3], finish_reason="stop", confidence=confidence)


def run_of(path, count=150, mislabelled=()):
    rows = [{"text": f"animal {n}", "label": CLASSES[(n + (n in mislabelled)) % 3], "farm": n} for n in range(count)]
    spec = Spec.of({"data": write_rows(path / "rows.jsonl", rows)})
    execute(plan_in_folder(spec, RunFolder(path / "run")), context_of(path / "run", Confident()))
    return path / "run"


def reported(run, *flags):
    return json.loads(cli("report", run, "--format", "json", *flags).stdout)


def test_a_report_says_what_can_be_automated_or_how_many_rows_that_needs(tmp_path):
    found = reported(run_of(tmp_path), "--accuracy", 0.95)
    assert found["automation"]["threshold"] > 0.9 and 0.8 < found["automation"]["coverage"] <= 0.9
    assert f"of {found['automation']['threshold']} or more" in found["automation"]["message"]
    assert found["confidence"] == {
        "accuracy_by_coverage": {"default": {"25%": 1, "50%": 1, "75%": 1, "100%": 0.9}},
        "notes": [],
    }
    assert [(group["label"], len(group["case_ids"])) for group in found["failure_groups"]] == [
        (f"{wanted} taken for {named}", 5) for wanted, named in (("fox", "dog"), ("dog", "owl"), ("owl", "fox"))
    ]
    few = reported(run_of(tmp_path, 40), "--accuracy", 0.95)["automation"]
    assert few["threshold"] is None and 19 < few["more_rows"] < 100
    assert reported(run_of(tmp_path, 40 + few["more_rows"]), "--accuracy", 0.95)["automation"]["threshold"]


def test_an_exported_handler_abstains_below_the_threshold(tmp_path, tiny_dir):
    rows, common = [f"row {n}" for n in range(40)], {"regex": "[0-9]"}
    first = evals.evaluate(rows, model=tiny_dir, common=common, progress=False).outputs
    is_sure = first["confidence"] >= first["confidence"].median()
    labelled = [
        {"question": row, "answer": text if sure else "x"}
        for row, text, sure in zip(rows, first["text"], is_sure, strict=True)
    ]
    evals.evaluate(labelled, model=tiny_dir, common=common, scorers="exact", out=tmp_path / "run", progress=False)
    threshold = reported(tmp_path / "run", "--accuracy", 0.7)["automation"]["threshold"]
    assert (
        cli("export", tmp_path / "run", "--set", "default", "--accuracy", 0.7, "--out", tmp_path / "ship").exit_code
        == 0
    )
    replies = runpy.run_path(str(tmp_path / "ship/handler.py"))["EndpointHandler"](str(tmp_path / "ship"))(
        {"inputs": rows}
    )
    assert [item["confidence"] for item in replies] == pytest.approx(list(first["confidence"]))
    assert [item["abstain"] for item in replies] == list(first["confidence"] < threshold) != [False] * 40


def test_a_review_corrects_suspect_references_and_can_be_undone(tmp_path):
    run = run_of(tmp_path, mislabelled=(0, 30))
    file = (tmp_path / "rows.jsonl").read_bytes()
    assert [(found["case_id"], found["answer"]) for found in reported(run)["suspect_references"]] == [
        ("1", "fox"),
        ("31", "fox"),
    ]

    def mean_after(case_id, references):
        review(context_of(run, None), case_id, references)
        return round(150 * StoredRun(RunFolder(run)).means("label")["default"])

    assert [mean_after("1", ["fox"]), mean_after("31", ["dog", "fox"]), mean_after("31", None)] == [134, 135, 134]
    assert mean_after("31", ["dog"]) == 134 and not reported(run)["suspect_references"]
    with pytest.raises(RequestError):
        mean_after("2", [" "])
    found = reported(run_of(tmp_path, mislabelled=(0, 30)))
    assert round(150 * found["summary"]["default"]["mean"]) == 134 and "1 reference was corrected" in " ".join(
        found["notes"]
    )
    cli("dataset", run, "--to", "corrected", "--out", tmp_path / "corrected.jsonl")
    assert (tmp_path / "corrected.jsonl").read_bytes() == file.replace(b'"dog"', b'"fox"', 1)
    assert (tmp_path / "rows.jsonl").read_bytes() == file


def test_a_models_habit_is_no_suspect_reference(tmp_path):
    """It takes every dog for an owl, and only row 1 has a wrong label."""

    class Confused(Scripted):
        def generate(self, tasks, stop):
            for task in tasks:
                yield task, written("owl" if (int(task.case_id) - 1) % 3 else "fox", confidence=0.9)

    labels = ["dog", *(("fox", "dog", "owl")[n % 3] for n in range(1, 60))]
    rows = [{"text": f"Examples\nanimal {n}", "label": label} for n, label in enumerate(labels)]
    spec = Spec.of({"data": rows})
    execute(make_plan(spec, spec.settings()), context_of(tmp_path, Confused()))
    assert [found["case_id"] for found in reported(tmp_path)["suspect_references"]] == ["1"]
    printed = cli("report", tmp_path, "--details").stdout
    assert "such as case 2: 'animal 1'" in printed
    assert "20 references, but that looks like the model's habit. Cases: 2, 5," in printed


def test_a_result_says_when_its_sets_are_too_weak_to_doubt_a_reference(tmp_path):
    found = reported(run_of(tmp_path, mislabelled=range(80)))
    assert not found["suspect_references"] and "no set gets 50% of the rows right" in found["suspect_notes"][0]


@pytest.mark.parametrize(
    ("kind", "trainer", "config", "count"), [("sft", SFTTrainer, SFTConfig, 30), ("dpo", DPOTrainer, DPOConfig, 3)]
)
def test_trl_trains_on_the_rows_as_they_are(tmp_path, tiny_dir, kind, trainer, config, count):
    file = tmp_path / "train.jsonl"
    assert "can no longer test" in cli("dataset", run_of(tmp_path, 30), "--to", kind, "--out", file).stdout
    rows = load_dataset("json", data_files=str(file), split="train", cache_dir=str(tmp_path / "cache"))
    arguments = config(str(tmp_path / "out"), max_steps=1, use_cpu=True, bf16=False, save_strategy="no")
    assert len(rows) == count and trainer(tiny_dir, args=arguments, train_dataset=rows).train().training_loss > 0


def test_rejected_replies_are_those_that_fail_the_chosen_score(tmp_path):
    folder = run_into(
        tmp_path / "run", Scripted(lambda task: "I say yes"), questions(3), "a", scorers=["contains", "exact"]
    )
    write_dataset(StoredRun(folder), "dpo", "a", file := tmp_path / "dpo.jsonl", "exact")
    assert [json.loads(line)["rejected"][0]["content"] for line in file.read_text().splitlines()] == ["I say yes"] * 3


def test_equal_sets_that_get_nothing_right_are_not_shipped(tmp_path):
    run_into(tmp_path, Scripted(lambda task: "no"), questions(3), "a:top_k=2", "b:top_k=3")
    assert reported(tmp_path)["recommendation"].startswith("Ship none of these yet")


def test_a_row_is_shown_by_the_columns_that_were_sent(tmp_path):
    rows = [{"question": "Norveç başkenti neresi?", "Ülke": "Norveç", "answer": "Oslo"}]
    for template, shown in (("Capital of {ülke}?", "Norveç"), ("{Ülke}: {question}", rows[0]["question"])):
        spec = Spec.of({"data": rows, "common": {"template": template}})
        execute(make_plan(spec, spec.settings()), context_of(tmp_path, Scripted()))
        assert StoredRun(RunFolder(tmp_path)).headline("1") == shown


def test_a_second_right_class_is_still_an_alternative_in_the_corrected_file(tmp_path):
    review(context_of(run := run_of(tmp_path, 30), None), "10", ["fox", "dog"])
    printed = cli("dataset", run, "--to", "corrected", "--out", file := tmp_path / "c.jsonl").stdout
    assert "the new column references" in printed
    spec = Spec.of({"data": file, "reference_field": "references"})
    execute(make_plan(spec, spec.settings()), context_of(tmp_path / "again", Confident()))
    assert StoredRun(RunFolder(tmp_path / "again")).means("label")["default"] == pytest.approx(28 / 30)


def test_an_extraction_is_automated_where_all_its_fields_are_right(tmp_path):
    class Extracting(Scripted):
        def generate(self, tasks, stop):
            for task in tasks:
                is_right = int(task.case_id) % 5 > 0
                text = json.dumps({"ville": "Caen", "prix": 3 if is_right else 4})
                yield task, written(text, confidence=0.9 if is_right else 0.2)

    spec = Spec.of({"data": [{"question": f"Avis {n}", "answer": {"ville": "Caen", "prix": 3}} for n in range(100)]})
    execute(make_plan(spec, spec.settings()), context_of(tmp_path, Extracting()))
    found = reported(tmp_path, "--accuracy", 0.95)["automation"]
    assert (found["threshold"], found["coverage"]) == (0.9, 0.8)


@pytest.mark.parametrize(
    ("row", "text", "answer", "unusable"),
    [
        ({"choices": ["siyah", "mavi"], "answer": "B"}, "A. siyah", "A", "Z"),
        ({"answer": {"ad": "Çağrı"}}, 'Here: {"ad": "Ali"}.', '{"ad": "Ali"}', '{"ad": Ali'),
    ],
)
def test_a_reply_that_is_accepted_scores_and_an_unusable_answer_is_refused(tmp_path, row, text, answer, unusable):
    spec = Spec.of({"data": [{"question": "Hangisi?"} | row]})
    execute(make_plan(spec, spec.settings()), context_of(tmp_path, Scripted(lambda task: text)))
    results = StoredRun(RunFolder(tmp_path))
    score = results.score_named(None)
    assert answer_of(results, results.outputs[0], score) == answer
    review(context_of(tmp_path, None), "1", [answer])
    with pytest.raises(RequestError):
        review(context_of(tmp_path, None), "1", [unusable])
    assert StoredRun(RunFolder(tmp_path)).means(score)["default"] == 1
