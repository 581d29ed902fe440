"""The cascade: what it predicts, what it does, and whether its promise holds."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from evals import evaluate
from evals.analysis import analyze
from evals.analysis.cascade import Outcomes, are_unlike, cascade_of
from evals.analysis.confidence import Ranking, certified_count
from evals.reports import as_dict
from evals.reports.cascade import prediction_text
from evals.types.outputs import Generated
from handler_core.errors import HandlerError
from tests.evals.applying import CLASSES, Model, applied, class_of, evaluated, text_of, tickets
from tests.evals.fakes import page_of, write_rows, written
from tests.evals.mock_server import completion, mock_server, question_of


def reply_of(text, is_large):
    """The small model is right as often as it says. The large one is right nine times in ten, and says nothing."""
    sureness, luck, other_luck = np.random.default_rng(int(text.split()[1])).random(3)
    confidence = 1 - 0.8 * sureness ** (0.3 if text.startswith("odd") else 4)
    is_right = other_luck < 0.9 if is_large else luck < confidence
    return CLASSES[CLASSES.index(class_of(text)) - (not is_right)], None if is_large else float(confidence)


def write(task):
    text, confidence = reply_of(text_of(task), task.prompt.messages[0]["content"] == "large")
    return written(text, finish_reason="stop", confidence=confidence)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cascade")
    return evaluated(folder, Model(write), tickets(range(400)), "small", "large:system=large")


def table_of(run):
    rows = [(output.case_id, output.set, output.confidence, output.scores["label"]) for output in run.outputs]
    return pd.DataFrame(rows, columns=["id", "set", "confidence", "right"]).pivot(index="id", columns="set")


def test_the_prediction_and_the_curve_are_those_of_the_stored_rows(run):
    table, report = table_of(run), analyze(run, chosen="small", fallback="large", accuracy=0.9)
    for point in (report.cascade.prediction, *report.curve.points):
        stays = table["confidence", "small"] >= (point.threshold or 2)
        is_right = table["right", "small"].where(stays, table["right", "large"])
        for found, outcomes in ((point.share, stays), (point.accuracy, is_right)):
            interval = stats.binomtest(int(outcomes.sum()), 400).proportion_ci(method="wilson")
            assert (found.mean, found.low, found.high) == pytest.approx((outcomes.mean(), *interval))
    assert [round(point.share.mean, 1) for point in report.curve.points] == [step / 10 for step in range(11)]
    assert report.cascade.alone == pytest.approx(table["right", "small"].mean())
    assert "does not help" not in prediction_text(report.cascade)
    assert "does not help" in prediction_text(replace(report.cascade, alone=0.99))
    assert report.cascade.prediction.threshold == report.automation.threshold
    assert json.loads(json.dumps(as_dict(report), allow_nan=False))["cascade"]["chosen"]["fallback"] == "large"
    assert "small keeps its most confident rows, and large answers the others" in page_of(run)


def test_unsure_rows_go_to_the_fallback_or_are_marked_and_the_prediction_holds(tmp_path, run):
    file, out, model = (
        write_rows(tmp_path / "new.jsonl", tickets(range(1000, 2000))),
        tmp_path / "out.csv",
        Model(write),
    )
    predicted = cascade_of(run, "small", "large", "label", 0.9).prediction
    said = applied(run, model, file, out, "small", 0.9, "large")
    table = pd.read_csv(out)
    is_sure = table["text"].map(lambda text: reply_of(text, False)[1] >= predicted.threshold)
    assert [*table["answered_by"]] == [*is_sure.map({True: "small", False: "large"})]
    assert [*table["answer"]] == [reply_of(*row)[0] for row in zip(table["text"], ~is_sure, strict=True)]
    assert len(model.asked) == 1000 + (~is_sure).sum()
    is_right = table["answer"] == table["label"]
    for before, now in ((predicted.share, is_sure), (predicted.accuracy, is_right)):
        count = round(400 * before.mean)
        assert stats.fisher_exact([[count, 400 - count], [now.sum(), (~now).sum()]]).pvalue > 0.01
    assert is_right[is_sure].mean() >= 0.9
    assert f"predict that {predicted.share.mean:.1%}" in said and "unlike" not in said

    applied(run, model, file, out, "small", 0.9)
    assert [*pd.read_csv(out)["needs_review"]] == [*~is_sure]
    assert len(model.asked) == 1000 + (~is_sure).sum()


def test_only_a_whole_and_clear_answer_stays(tmp_path, run):
    replies = {
        "unclear": written("billing or defect", finish_reason="stop", confidence=1),
        "cut": written("billing", finish_reason="length", confidence=1, new_tokens=1),
        "unknown": written("billing", finish_reason="stop"),
        "broken": Generated(error="it broke"),
        "sure": written("billing", finish_reason="stop", confidence=1),
    }

    def answer(task):
        is_large = task.prompt.messages[0]["content"] == "large"
        return "defect" if is_large and text_of(task) != "broken" else replies[text_of(task)]

    file = write_rows(tmp_path / "new.jsonl", [{"text": text} for text in (*replies, "")])
    applied(run, Model(answer), file, tmp_path / "out.csv", "small", 0.9, "large")
    assert pd.read_csv(tmp_path / "out.csv", keep_default_na=False)[
        ["answer", "answered_by", "needs_review"]
    ].values.tolist() == [
        *[["defect", "large", False]] * 3,
        ["", "large", True],
        ["billing", "small", False],
        ["", "", True],
    ]


def test_rows_that_are_unlike_the_tested_ones_are_named(tmp_path, run):
    file = write_rows(tmp_path / "new.jsonl", [{"text": f"odd {number}"} for number in range(100)])
    said = applied(run, Model(write), file, tmp_path / "out.csv", "small", 0.9)
    assert re.search(r"unsure of \d+% of these rows.*unlike the tested ones, so the promise of 90% may not hold", said)


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        (("small", None, "large"), "accuracy=0.95"),
        (("large", 0.9, "large"), "cannot be its own fallback.*set='small'"),
        (("large", 0.9, "small"), "needs a confidence"),
        (("small", 0.9, "other"), "has no set 'other'"),
        (("small", 0.999, "large"), "No answers of small are shown to be at least 99.9% right"),
    ],
)
def test_a_cascade_that_cannot_work_is_refused(tmp_path, run, choice, cause):
    with pytest.raises(HandlerError, match=cause):
        applied(run, Model(write), write_rows(tmp_path / "new.jsonl", tickets([1])), tmp_path / "out.csv", *choice)


def test_each_set_reaches_its_own_server_and_a_key_without_a_host_goes_to_neither(tmp_path, monkeypatch):
    def answering(is_large):
        def answer(body):
            text, confidence = reply_of(question_of(body), is_large)
            return completion(text, logprob=confidence and float(np.log(confidence)))

        return answer

    with mock_server(answering(False)) as small, mock_server(answering(True)) as large:
        options = {"out": tmp_path, "progress": False, "common": {"temperature": 0}}
        evaluate(tickets(range(60)), {"small": {}}, endpoint=small.url, **options)
        run = evaluate(
            tickets(range(60)), {"large": {}}, endpoint=large.url.replace("127.0.0.1", "localhost"), **options
        )
        monkeypatch.setenv("HANDLER_ENDPOINT_KEY", "of-one-host")
        found = run.apply(pd.DataFrame(tickets(range(100, 140))), set="small", accuracy=0.8, fallback="large")
    assert {*found["answered_by"]} == {"small", "large"}
    for name, server in (("small", small), ("large", large)):
        assert {*found["text"][found["answered_by"] == name]} <= {*map(question_of, server.bodies)}
        assert not any("of-one-host" in str(headers) for headers in server.headers)


def simulated(rows, promise, trials):
    """Draw many runs of one pair of models. Return how often the promise, each interval and the warning are wrong."""
    random, wrong = np.random.default_rng(0), []
    for _ in range(trials):
        sureness = np.sort(random.random(rows))
        confidences = 1 - 0.8 * sureness**4
        is_right, clusters = random.random(rows) < confidences, np.arange(rows)
        if not (count := certified_count(Ranking(confidences, is_right, clusters), promise)):
            wrong.append([False] * 4)
            continue
        found = Outcomes(confidences, is_right, random.random(rows) < 0.9, clusters).at(confidences[count - 1])
        share = sureness[count - 1]
        of_staying = 1 - 0.8 * share**4 / 5  # the integral of the confidence
        whole = share * of_staying + (1 - share) * 0.9
        wrong.append(
            [
                of_staying < promise,
                not found.share.low <= share <= found.share.high,
                not found.accuracy.low <= whole <= found.accuracy.high,
                are_unlike(found.share, random.binomial(2000, share), 2000),
            ]
        )
    return dict(zip(("promise", "share", "accuracy", "warning"), np.mean(wrong, axis=0), strict=True))


def test_the_promise_and_the_intervals_hold_in_a_simulation():
    wrong = simulated(rows=300, promise=0.9, trials=300)
    assert wrong["promise"] <= 0.05 and wrong["warning"] <= 0.01
    assert 0 < wrong["share"] < 0.09 and 0 < wrong["accuracy"] < 0.09  # 5%, and three standard errors


def sure(write):
    return Model(lambda task: written(write(text_of(task)), finish_reason="stop", confidence=0.9))


def answered(run, model, tmp_path, texts, **options):
    said = applied(
        run,
        model,
        write_rows(tmp_path / "new.jsonl", [{"text": text} for text in texts]),
        tmp_path / "out.jsonl",
        **options,
    )
    return said, [*map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())]


def test_apply_names_a_slice_for_which_the_promise_fails(tmp_path):
    rows = [row | {"lang": "de" if n < 8 else "en"} for n, row in enumerate(tickets(range(200)))]
    german = {row["text"] for row in rows[:8]}
    model = sure(lambda text: CLASSES[CLASSES.index(class_of(text)) - (text in german)])
    said, _ = answered(evaluated(tmp_path / "run", model, rows), model, tmp_path, ["new"], accuracy=0.85)
    assert "does not hold for lang = de (0 of 8 right)" in said


def test_a_record_without_any_of_the_fields_is_an_error_and_no_class_is_an_answer(tmp_path):
    model = sure(lambda text: '{"error": "no"}' if text == "odd" else '{"size": 1}')
    run = evaluated(tmp_path / "a", model, [{"text": f"t{n}", "answer": {"size": 1}} for n in range(3)])
    assert [bool(row["error"]) for row in answered(run, model, tmp_path, ["odd", "plain"])[1]] == [True, False]

    (tmp_path / "out.jsonl").unlink()
    model = sure(lambda text: "none")
    run = evaluated(tmp_path / "b", model, [{"text": f"t{n}", "labels": ["x", "y"][:n]} for n in range(3)])
    assert [(row["answer"], row["error"]) for row in answered(run, model, tmp_path, ["new"])[1]] == [("", None)]


def test_a_frame_keeps_a_large_integer_beside_a_null(tmp_path):
    rows = [{"text": "a", "answer": {"order": 2**53 + 1}}, {"text": "b", "answer": {"order": None}}]
    replies = {row["text"]: json.dumps(row["answer"]) for row in rows}
    with mock_server(lambda body: replies[question_of(body)]) as server:
        run = evaluate(rows, endpoint=server.url, out=tmp_path, progress=False)
        assert run.apply(pd.DataFrame({"text": ["a", "b"]}))["order"].tolist() == [2**53 + 1, None]


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_new_row_with_more_options_may_pick_each(tmp_path, is_listed):
    def row(*options):
        lines = "".join(f"\n{letter}. {text}" for letter, text in zip("ABCDE", options, strict=False))
        return {"question": f"Which?{lines}"} if is_listed else {"question": "Which?", "choices": [*options]}

    model = Model(lambda task: task.parameters["choices"][-1])
    run = evaluated(tmp_path / "run", model, [row(*"xyz") | {"answer": "B"}], constrain=True)
    applied(run, model, write_rows(tmp_path / "new.jsonl", [row(*"vwxyz")]), tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["answer"] == "E"
