"""Rows that repeat an input, or share a passage or a parent, are no independent evidence."""

import json
import random

import numpy as np
import pytest
from scipy import stats

import evals
from evals.statistics.intervals import estimate, paired
from tests.evals.mock_server import completion, mock_server, question_of
from tests.evals.test_cli import cli

SETS = {"old": {"replies": "a"}, "new": {"replies": "b"}}


def passage(number):
    words = random.Random(number).choices(["río", "molino", "puente", "año", "ciudad", "viejo", "norte"], k=40)
    return " ".join(words[:20]) + ". " + " ".join(words[20:]) + "."


def summary_of(rows, **options):
    rows = [{"answer": "sí", "a": "sí", "b": "no"} | row for row in rows]
    return evals.evaluate(rows, SETS, scorers="exact", progress=False, **options).to_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "options", "clusters"),
    [
        (lambda n: {"question": f"q{n}"}, {}, 60),
        (lambda n: {"question": f"Q{n // 3} ".lower() if n % 2 else f"Q{n // 3}"}, {}, 20),
        (lambda n: {"context": f"doc {n // 10}", "question": f"q{n}"}, {}, 6),
        (lambda n: {"prompt": f"Lee esto: {passage(n // 10)} Pregunta: q{n}"}, {}, 6),
        (lambda n: {"system": passage(n // 5), "question": f"q{n}"}, {}, 12),
        (lambda n: {"context": passage(0), "question": f"q{n}"}, {}, 60),
        (lambda n: {"prompt": f"{passage(n % 2)}\nq{n}"}, {}, 60),
        (
            lambda n: {
                "system": f"You help team {n % 3} of Acme Ltd. Give the number alone, {n % 3}. " * 2,
                "question": f"q{n}",
            },
            {},
            60,
        ),
        (lambda n: {"question": f"q{n}", "Cliente": n // 4}, {"cluster": "cliente"}, 15),
        (lambda n: {"context": f"doc {n // 10}", "question": f"q{n}"}, {"cluster": "none"}, 60),
        (lambda n: {"texto": passage(n // 6), "p": f"q{n}"}, {"template": "{texto}\n{p}"}, 10),
    ],
)
def test_the_clusters_are_found_and_counted(row, options, clusters):
    found = summary_of([*map(row, range(60))], **options)
    assert found["verdicts"][0]["clusters"] == clusters
    assert (f"in {clusters} clusters" in found["recommendation"]) == (clusters < 60)


def test_nested_rows_are_one_cluster_for_each_parent(tmp_path):
    parents = [
        {"items": [{"question": f"q{n}.{m}", "answer": "x", "a": "x", "b": "y"} for m in range(5)]} for n in range(7)
    ]
    evals.evaluate(parents, SETS, rows="items", out=tmp_path, progress=False)
    assert evals.load_run(tmp_path).to_dict()["verdicts"][0]["clusters"] == 7


def test_a_verdict_on_few_clusters_does_not_ask_for_more_of_their_rows():
    rows = [{"context": f"doc {n % 3}", "question": f"q{n}", "b": "sí" if n % 2 else "no"} for n in range(60)]
    assert "only 3 clusters" in str(summary_of(rows)["verdicts"])


def test_a_column_that_no_row_has_is_refused():
    with pytest.raises(ValueError, match="cluster: no row has 'customer'"):
        summary_of([{"question": "q"}], cluster="customer")


def test_equal_clusters_give_the_intervals_of_their_means():
    generator, clusters = np.random.default_rng(0), np.repeat(np.arange(20), 10)
    values = generator.normal(size=20)[clusters] + generator.normal(size=200)
    reference = stats.ttest_1samp(values.reshape(20, 10).mean(1), 0).confidence_interval()
    found = estimate(values, clusters, is_share=False)
    assert (found.low, found.high) == pytest.approx(tuple(reference))
    one, other = generator.random((2, 20)) < 0.6
    assert paired(one[clusters], other[clusters], clusters).p == pytest.approx(paired(one, other).p)


@pytest.mark.parametrize(
    ("sizes", "is_repeat"), [([2] * 100, True), ([5] * 40, True), ([10] * 20, False), ([60, 30, 10] + [1] * 100, True)]
)
def test_equal_sets_are_rarely_told_apart(sizes, is_repeat):
    generator, clusters, claims = np.random.default_rng(1), np.repeat(np.arange(len(sizes)), sizes), 0
    for _ in range(1000):
        skill = generator.beta(1, 0.5, (2, len(sizes)))[:, clusters]
        luck = generator.random((2, len(sizes)))[:, clusters] if is_repeat else generator.random(skill.shape)
        claims += paired(*(luck < skill), clusters).p < 0.04
    assert claims <= 50


@pytest.mark.parametrize("score", ["label", "macro_f1"])
def test_three_wins_pasted_ten_times_ship_nothing(tmp_path, score):
    classes = ["alfa", "beta"]
    rows = [
        {"text": f"t{n}", "label": classes[n % 2], "a": classes[(n + (n < 3)) % 2], "b": classes[n % 2]}
        for n in range(12)
    ]
    evals.evaluate(rows * 10, SETS, out=tmp_path, progress=False)
    assert json.loads(cli("report", tmp_path, "--format", "json", "--score", score).stdout)["recommended"] is None
    assert cli("compare", tmp_path, "--fail-on", "not-better", "--score", score).exit_code == 1
    assert evals.evaluate(rows * 10, SETS, until_sure=True, progress=False).to_dict()["recommended"] is None


@pytest.mark.slow
@pytest.mark.parametrize(("different", "is_certified"), [(6, False), (60, True)])
def test_a_threshold_needs_different_rows(tmp_path, different, is_certified):
    rows = [{"question": f"q{n % different}", "answer": f"q{n % different}"} for n in range(60)]
    with mock_server(lambda body: completion(question_of(body), logprob=-0.01)) as server:
        evals.evaluate(rows, endpoint=server.url, scorers="exact", out=tmp_path, progress=False)
    found = json.loads(cli("report", tmp_path, "--format", "json", "--accuracy", 0.95).stdout)["automation"]
    assert (found["threshold"] is not None) == is_certified


@pytest.mark.slow
def test_a_search_keeps_a_passage_on_one_side_and_its_rows_count_toward_no_promise(tmp_path):
    rows = [{"context": f"doc {n // 2}", "question": f"q{n}", "answer": f"q{n}"} for n in range(80)]
    with mock_server(lambda body: completion(question_of(body).split()[-1], logprob=-0.01)) as server:
        options = {"endpoint": server.url, "scorers": "exact", "out": tmp_path, "progress": False}
        held_back = evals.evaluate(rows, tune={"space": {"top_p": [0.5, 0.9]}}, **options).outputs
        assert set(held_back.query("set == 'tuned'")["context"].value_counts()) == {2}
        again = evals.evaluate(rows, {"default": {}, "tuned": {"top_p": 0.5}}, **options).to_dict()
    assert again["summary"]["tuned"]["prompts"] == again["verdicts"][0]["prompts"] == 40
    said = json.loads(cli("report", tmp_path, "--format", "json", "--accuracy", 0.9, "--set", "tuned").stdout)
    assert said["automation"]["threshold"] is None and "40 rows in 20 clusters" in said["automation"]["message"]
