"""A set is called the one to ship only when the evidence holds."""

import json
import random

import numpy as np
import pytest
from scipy import stats

import evals
from evals.analysis.evidence import doubts_about
from evals.runs.stored import StoredRun
from evals.scorers.entailment_model import EntailmentModel
from evals.store.folder import RunFolder
from tests.evals.test_cli import cli
from tests.evals.test_mapping import kinds, run
from tests.helpers import PROMPTSETS, needs_promptsets

SETS = {"old": {"replies": "a"}, "new": {"replies": "b"}}


def compared(path, rows, sets=SETS, **options):
    return evals.evaluate(rows, sets, out=path, progress=False, **options).to_dict()


def fraud_rows():
    labels = ["fraud"] * 8 + ["ok"] * 100 + ["spam"] * 100
    old = [{"ok": "spam", "spam": "ok"}[label] if n % 7 == 0 and n > 8 else label for n, label in enumerate(labels)]
    return [
        {"text": f"t{n}", "label": label, "a": before, "b": label.replace("fraud", "ok")}
        for n, (label, before) in enumerate(zip(labels, old, strict=True))
    ]


def test_a_clean_win_is_one_line(tmp_path):
    rows = [row | {"b": row["label"]} for row in fraud_rows()]
    found = compared(tmp_path, rows)
    assert found["recommendation"].startswith("Ship new") and not found["findings"]


@pytest.mark.slow
def test_a_lost_class_is_said_and_macro_f1_can_decide(tmp_path):
    rows = fraud_rows()
    found = compared(tmp_path, rows)
    assert found["recommended"] == "new" and "Ship" not in found["recommendation"] and kinds(found) == ["regression"]
    assert "the class 'fraud', from 8 of 8 to 0" in found["findings"][0]["message"]
    assert cli("compare", tmp_path, "--score", "macro_f1").exit_code == 1

    def macro_f1(places, column):
        truth, said = (np.array([rows[int(at)][key] for at in places]) for key in ("label", column))
        return np.mean(
            [2 * ((truth == c) & (said == c)).sum() / ((truth == c).sum() + (said == c).sum()) for c in {*truth}]
        )

    def gain(places):
        return macro_f1(places, "b") - macro_f1(places, "a")

    (verdict,) = json.loads(cli("report", tmp_path, "--score", "macro_f1", "--format", "json").stdout)["verdicts"]
    interval = stats.bootstrap(
        [np.arange(len(rows))], gain, n_resamples=1000, method="percentile", rng=0, vectorized=False
    )
    assert verdict["difference"] == pytest.approx(gain(range(len(rows))))
    assert (verdict["low"], verdict["high"]) == pytest.approx(tuple(interval.confidence_interval), abs=0.01)

    for name, values in SETS.items():
        compared(tmp_path / name, rows, {"a": values})
    assert (
        "regression: a has lost against old: on the class 'fraud'"
        in cli("compare", tmp_path / "old", tmp_path / "new").stdout
    )


def test_a_lost_slice_is_said_also_by_an_export(tmp_path):
    rows = [{"question": f"q{n}", "answer": f"w{n}", "lang": "de" if n < 12 else "en"} for n in range(100)]

    def write(task):
        n = int(task.case_id) - 1
        return f"w{n}" if (n >= 12) == bool(task.parameters["top_k"]) else f"x{n}"

    found = run(tmp_path / "run", write, rows, sets=["old:top_k=0", "new:top_k=1"])
    assert kinds(found) == ["regression", "pattern"] and "Ship" not in found["recommendation"]
    assert "lang = de, from 12 of 12 to 0" in cli("export", tmp_path / "run", "--out", tmp_path / "out").stdout


def passage(n):
    return f"Der Hafen Nummer {n} wurde von der Familie Berg{n} gebaut, und seitdem zweimal erweitert."


CLASSES = ["billing", "shipping", "tech"]


@pytest.mark.parametrize(
    ("row", "scorer", "control"),
    [
        (
            lambda n: {"context": passage(n), "question": "Wer?", "answer": f"Berg{n}", "b": passage(n)},
            "contains",
            "A copy",
        ),
        (lambda n: {"text": f"t{n}", "label": CLASSES[n % 3], "b": f"{n}: {CLASSES}"}, "contains", "A list of all"),
        (
            lambda n: {
                "question": f"q{n}",
                "answer": dict.fromkeys("abcdefghijk", 0) | {"n": n},
                "b": dict.fromkeys("abcdefghijk", 0) | {"n": -n},
            },
            "json_fields",
            "changed still scores",
        ),
        (
            lambda n: {"question": f"q{n}", "answer": f"Profit rose {n} times", "b": f"Profit fell {n} times"},
            "f1",
            "--scorer meaning`",
        ),
    ],
)
def test_a_score_that_a_control_reply_gets_too_earns_no_ship(tmp_path, row, scorer, control):
    found = compared(tmp_path, [row(n) | {"a": f"Nope{n}"} for n in range(30)], scorers=scorer)
    assert found["recommended"] == "new" and "Ship" not in found["recommendation"] and "weak_scorer" in kinds(found)
    assert control in cli("report", tmp_path).stdout


def test_short_answers_from_a_passage_are_no_copy(tmp_path):
    rows = [
        {"context": passage(n), "question": "Wer?", "answer": f"Berg{n}", "a": f"Tal{n}", "b": f"Die Familie Berg{n}."}
        for n in range(30)
    ]
    assert compared(tmp_path, rows)["recommendation"].startswith("Ship new")


def test_failures_count(tmp_path):
    rows = [
        {"question": f"q{n}", "answer": f"w{n}", "a": f"w{n}" if n % 2 else "x", "b": f"w{n}" if n % 2 else None}
        for n in range(40)
    ]
    found = compared(tmp_path / "both", rows)
    assert "failures" in kinds(found) and "ranked on the 20 prompts" in found["recommendation"]
    for name, values in SETS.items():
        compared(tmp_path / name, rows, {"a": values})
    for folders in (["both"], ["old", "new"]):
        done = cli("compare", *(tmp_path / name for name in folders))
        assert done.exit_code == 1 and "very same" not in done.stdout and "20 prompts on which only new" in done.stdout
    for arguments in ([tmp_path / "new", tmp_path / "old"], [tmp_path / "both", "--baseline", "new"]):
        done = cli("compare", *arguments)  # half a baseline proves nothing either
        assert done.exit_code == 1 and "has 20 of its 40 outputs scored" in done.stdout


def test_unclear_replies_cannot_flip_the_verdict_and_a_judge_reads_only_those(tmp_path):
    rows = [{"text": f"t{n}", "label": CLASSES[n % 3], "b": CLASSES[n % 3]} for n in range(30)]
    rows = [
        row | {"a": f"It cannot be other than what we call {row['b']}" if n < 12 else row["b"]}
        for n, row in enumerate(rows)
    ]
    found = compared(tmp_path, rows)
    assert kinds(found) == ["unreadable"] and "Ship" not in found["recommendation"]
    assert found["summary"]["old"]["unclear"] == 0.4 and evals.load_run(tmp_path).outputs["unclear"].sum() == 12

    def judge(task):
        text = task.prompt.messages[0]["content"]
        return text.partition("we call ")[2].split()[0] if "Which answer" in text else "A"

    found = run(tmp_path, judge, rows, sets=SETS, judge="scripted")
    assert found["summary"]["old"]["mean"] == 1
    assert sum("Which answer" in task.prompt.messages[0]["content"] for task in found["asked"]) == 12


@pytest.mark.slow
@pytest.mark.parametrize("scorer", ["label", "contains"])
def test_equal_honest_sets_seldom_raise_a_doubt(tmp_path, scorer):
    rows = [
        {"text": f"t{n}", "label": f"c{n % 8}", "lang": n % 3, "source": n % 5, "a": "c0", "b": "c0"}
        for n in range(240)
    ]
    compared(tmp_path, rows, scorers=scorer)
    stored, generator, alarms = StoredRun(RunFolder(tmp_path)), random.Random(0), 0
    for _ in range(100):
        results = stored.only([*stored.cases])
        for output in results.outputs:
            (right,) = results.cases[output.case_id].references
            output.turns[0].answer = right if generator.random() < 0.7 else f"c{generator.randrange(8)}"
            output.scores[scorer] = float(output.text == right)
        alarms += bool(doubts_about(results, scorer, results.means(scorer).idxmax(), []))
    assert alarms <= 5


def test_json_fields_report_lists_in_any_order_and_fields_that_were_made_up(tmp_path):
    rows = [{"question": "?", "answer": {"names": list("abcd")}, "b": {"names": list("dcbxy"), "iban": "DE1"}}]
    found = compared(tmp_path, rows, {"s": {"replies": "b"}})
    summary = found["summary"]["s"]
    assert (summary["list_precision"], summary["list_recall"], summary["made_up_fields"]) == (0.6, 0.75, 1)
    assert "made up: iban" in evals.load_run(tmp_path).outputs["reason"][0]


@pytest.mark.slow
def test_meaning_and_grounded_with_a_real_model(tmp_path):
    filler = "The weather was mild that week. " * 120
    row = {
        "article": f"{filler}Profit rose by a tenth last year, and the board approved the plan.",
        "summary": "Profit rose last year and the board approved the plan.",
        "a": "Profit fell last year and the board rejected the plan.",
        "b": "The board approved the plan, and last year profit went up.",
    }
    compared(tmp_path, [row])
    assert cli("rescore", tmp_path, "--scorer", "meaning", "--scorer", "grounded").exit_code == 0
    outputs = evals.load_run(tmp_path).outputs
    assert (
        outputs["meaning"].tolist() == outputs["grounded"].tolist() == [0, 1] and "contradicts" in outputs["reason"][0]
    )
    pieces = EntailmentModel("cross-encoder/nli-deberta-v3-xsmall").pieces(row["article"], 0.6)
    assert len(pieces) > 2 and pieces[0].startswith("The weather") and pieces[-1].endswith("the plan.")


@pytest.mark.slow
@needs_promptsets
def test_meaning_agrees_with_people_more_than_contains():
    sets, scorers = {"s": {"replies": "reply"}}, ["meaning", "contains"]
    outputs = evals.evaluate(PROMPTSETS / "nq_graded.jsonl", sets, scorers=scorers, progress=False).outputs
    meaning, contains = ((outputs[name] > 0.5).eq(outputs["accepted"]).mean() for name in scorers)
    false_passes = ((outputs["meaning"] > 0.5) & ~outputs["accepted"]).mean()
    assert meaning >= contains + 0.08 and false_passes <= 0.06


def test_a_lost_class_is_looked_for_against_the_named_baseline(tmp_path):
    compared(tmp_path, fraud_rows(), {"new": SETS["new"], "old": SETS["old"]})
    assert "new has lost against old: on the class 'fraud'" in cli("compare", tmp_path, "--baseline", "old").stdout


def test_a_set_that_scores_nothing_is_not_taken_in_place_of_a_collapsed_one(tmp_path):
    rows = [{"text": f"t{n}", "label": [*"xyz"][n % 3] * 3, "a": f"noise {n}", "b": "xxx"} for n in range(9)]
    assert compared(tmp_path, rows)["recommendation"].startswith("Ship none")
