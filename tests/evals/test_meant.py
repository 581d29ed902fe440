"""A reply is scored by what it means: a rating by its distance, a query as parsed, a class as stated."""

import sqlite3
from contextlib import closing

import pytest
from scipy import stats

from evals.store.folder import RunFolder
from tests.evals.fakes import write_rows
from tests.evals.test_mapping import kinds, run

SETUP = "CREATE TABLE t (a int, b text); INSERT INTO t VALUES (1, 'x'), (5, 'y'), (9, 'z');"
QUERY = "SELECT b FROM t WHERE a > 3"


def scored(tmp_path, rows, replies, **options):
    """Return the report, and the outputs in the rows' order."""
    report = run(tmp_path / "run", lambda task: replies[int(task.case_id) - 1], rows, **options)
    return report, sorted(RunFolder(tmp_path / "run").outputs(), key=lambda output: int(output.case_id))


def test_ratings_are_scored_by_distance(tmp_path):
    wanted, given = [0.0, 1.2, 3.4, 3.4, 4.8, 5.0], [0.5, 1.2, 3.5, 0.0, 4.0, 5.0]
    rows = [{"text": f"pair {letter}", "label": rating} for letter, rating in zip("abcdef", wanted, strict=True)]
    report, outputs = scored(tmp_path, rows, [f"I rate it {rating} out of 5." for rating in given])
    assert [output.scores["closeness"] for output in outputs] == pytest.approx([0.9, 1, 0.98, 0.32, 0.84, 1])
    (summary,) = report["summary"].values()
    assert summary["mean_absolute_error"] == pytest.approx(0.8)
    assert summary["spearman"] == pytest.approx(stats.spearmanr(wanted, given).statistic)


@pytest.mark.parametrize(
    ("reply", "parsed", "by_results"),
    [
        ("```sql\nselect B\n from T where A>3;\n```", 1, 1),
        ("Here it is: SELECT x.b FROM t AS x WHERE x.a > 3", 1, 1),
        ("SELECT b FROM t WHERE a < 3", 0, 0),
        ("SELECT b FROM t WHERE NOT a <= 3", 0, 1),
        ("DELETE FROM t", 0, 0),
        ("I cannot.", 0, 0),
    ],
)
def test_sql_is_compared_as_parsed_or_by_its_results(tmp_path, reply, parsed, by_results):
    with closing(sqlite3.connect(tmp_path / "shop.sqlite")) as database:
        database.executescript(SETUP)
    before = (tmp_path / "shop.sqlite").read_bytes()
    for number, (extra, score) in enumerate(
        [({}, parsed), ({"context": SETUP}, by_results), ({"db": "shop.sqlite"}, by_results)]
    ):
        file = write_rows(tmp_path / "rows.jsonl", [{"question": "Which?", "answer": QUERY} | extra])
        assert scored(tmp_path / str(number), file, [reply])[1][0].scores["sql"] == score
    assert (tmp_path / "shop.sqlite").read_bytes() == before


def test_an_endless_query_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("evals.scorers.sql_databases._SECONDS", 0.2)
    endless = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r) SELECT count(*) FROM r"
    (output,) = scored(tmp_path, [{"question": "Which?", "context": SETUP, "answer": QUERY}], [endless])[1]
    assert output.scores["sql"] == 0 and "interrupted" in output.reasons["sql"]


def test_a_scorer_that_passes_a_turned_reference_is_weak(tmp_path):
    queries = [
        f"SELECT name, city, age, land, street FROM people{n} AS p WHERE age > {n} ORDER BY name" for n in range(9)
    ]
    rows = [{"question": f"q{n}", "answer": query} for n, query in enumerate(queries)]
    assert "weak_scorer" in kinds(scored(tmp_path / "a", rows, queries, scorers=["f1"])[0])
    assert "weak_scorer" not in kinds(scored(tmp_path / "b", rows, queries)[0])


@pytest.mark.parametrize(
    ("reply", "reference", "score"),
    [("2 out of 5 stars", 5, 0), ("2 out of 5 stars", 2, 1), ("It is negative 3.", 3, 0), ("It is negative 3.", -3, 1)],
)
def test_a_scale_and_a_sign_in_words_are_read(tmp_path, reply, reference, score):
    (output,) = scored(tmp_path, [{"question": "How many?", "answer": reference}], [reply], scorers=["number"])[1]
    assert output.scores["number"] == score


def test_a_stated_class_counts_and_one_that_may_be_negated_is_unclear(tmp_path):
    texts = ["Win money now", "Habari za asubuhi rafiki yangu, tutaonana kesho sokoni", "See you at lunch"]
    rows = [{"text": text, "label": name} for text, name in zip(texts, ["spam", "spam", "ham"], strict=True)]
    replies = ["Label: spam\nIt asks for money, which ham never does.", "Ujumbe huu si spam hata kidogo.", "ham"]
    outputs = scored(tmp_path, rows, replies)[1]
    assert [(output.scores["label"], "label" in output.unclear) for output in outputs] == [
        (1, False),
        (0, True),
        (1, False),
    ]


def test_an_unanswerable_row_is_scored_and_its_right_reply_declines(tmp_path):
    rows = [{"question": f"q{n}", "answers": answers} for n, answers in enumerate([["Oslo"], [], []])]
    outputs = scored(tmp_path, rows, ["Oslo", "The text does not say.", "Lima"])[1]
    assert [output.scores["contains"] for output in outputs] == [1, 1, 0]


def test_yaml_with_a_user_key_is_clean(tmp_path):
    replies = [
        "database:\n  host: db\n  user: admin\n  port: 5432",
        "host: db\nuser: admin\nport: 5432",
        "Hi!\nUser: and you?",
    ]
    outputs = scored(tmp_path, ["Write a config.", "Write another.", "Hello"], replies)[1]
    assert [output.faults for output in outputs] == [[], [], ["leaking"]]
