"""A reply is scored by what it means: a rating by its distance, a query as parsed, a class as stated."""

import sqlite3
from contextlib import closing

import pytest
from scipy import stats

from evals.store.folder import RunFolder
from tests.evals.fakes import write_rows
from tests.evals.test_mapping import kinds, plan, run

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
        "Sure, here it is:\n\nhost: db\nuser: admin\n\nTell me if you need more.",
        "Hi!\nUser: and you?",
        "Hi, there.\n\nuser: and you?\nbot: fine",
    ]
    outputs = scored(tmp_path, [*"abcde"], replies)[1]
    assert [output.faults for output in outputs] == [[], [], [], ["leaking"], ["leaking"]]


def with_numbers(template, column, values):
    return [{"question": template.format(n=n + 2, letter=chr(97 + n)), column: value} for n, value in enumerate(values)]


@pytest.mark.parametrize(
    ("rows", "scorer"),
    [
        (with_numbers("What is half of {n}?", "answer", [1, 1.5, 2, 2.5, 3, 3.5]), "number"),
        (with_numbers("What is half of {n}?", "label", [1, 1.5, 2, 2.5, 3, 3.5]), "number"),
        (with_numbers("Convert {n}5 cm to metres", "answer", [0.25, 0.35, 0.45, 0.55]), "number"),
        (with_numbers("What is the constant {letter}?", "answer", [9.81, 3.14, 2.72, 1.62]), "number"),
        (with_numbers("From 0 to 5, how alike is pair 1{n}?", "answer", [0.4, 3.4, 4.8, 2.2]), "closeness"),
        (with_numbers("How alike are these two? {letter}", "answer", [0.4, 3.4, 4.8, 2.2]), "closeness"),
        (with_numbers("Rate this. I stayed {n} nights.", "answer", [0.5, 3.5, 4] * 4), "closeness"),
        (
            [{"text": f"Bagel, ${price} at till {n}", "answer": price} for n, price in enumerate([3.4, 2.5, 1.2])],
            "number",
        ),
        (with_numbers("Patient {letter}", "label", [11.1, 11.2, 20.4] * 4), "label"),
        (with_numbers("Review {letter}", "label", [-2.9, 2.8, 0.5, -4.0]), "closeness"),
        (with_numbers("Review {n}", "label", [72.5, 10.25, 99, 40.5]), "closeness"),
    ],
)
def test_a_near_miss_counts_only_for_a_rating(rows, scorer):
    assert plan(rows).scoring.deciding == scorer


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("1.2 on a scale from 0 to 5", 1),
        ("Similarity: 1.2 (0-5 scale)", 1),
        ("Score: 1.2\nBoth sentences mention 2 dogs.", 1),
        ("1,2 de 5", 1),
        ("1.2, where 5 means identical", 1),
        ("Sentence 1 and Sentence 2 differ. I would rate them 1.2.", 1),
        ("Grammar: 4\nContent: 5\nOverall: 1.2", 1),
        ("Clarity: 3\nI'd give it 1.2 stars.", 1),
        ("I cannot tell.", 0),
    ],
)
def test_the_rating_is_not_the_last_number(tmp_path, reply, value):
    rows = [{"text": letter, "label": rating} for letter, rating in zip("abc", [1.2, 0.0, 5.0], strict=True)]
    output = scored(tmp_path, rows, [reply, "0", "5"])[1][0]
    assert (output.scores["closeness"], "closeness" in output.unclear) == (value, not value)


@pytest.mark.parametrize(
    ("reply", "number"),
    [
        ("She spent $20 out of $50.", 20),
        ("3.5 out of 4.5", 3.5),
        ("250 out of 1 000", 250),
        ("2 of 5", 2),
        ("It is negative **3**", -3),
        ("答案是负3", -3),
        ("答案是-3", -3),
        ("минус 3", -3),
        ("10 minus 3 is 7", 7),
        ("That gives a profit in month 3 of $5,400.", 5400),
        ("Hay un total en 2023 de 10 alumnos.", 10),
        ("每人需要背负200元", 200),
    ],
)
def test_other_scales_and_signs_are_read(tmp_path, reply, number):
    (output,) = scored(tmp_path, [{"question": "How many?", "answer": number}], [reply], scorers=["number"])[1]
    assert output.scores["number"] == 1


@pytest.mark.parametrize(
    "reply", ["Spam: no", '{"spam": false}', "Is it spam? No.", "Ruled out: spam\nThe message is ham.", "Hii si spam"]
)
def test_a_class_that_is_denied_or_taken_back_is_not_the_answer(tmp_path, reply):
    rows = [{"text": "Win money now", "label": "spam"}, {"text": "See you at lunch", "label": "ham"}]
    output = scored(tmp_path, rows, [reply, "ham"])[1][0]
    assert output.scores["label"] == 0 and "label" in output.unclear


@pytest.mark.parametrize(
    ("setup", "score"),
    [
        (f"-- the shop\nBEGIN;\nDROP TABLE IF EXISTS t; {SETUP} COMMIT;", 1),
        (f"Schema:\n{SETUP}\nAnswer in SQL.", 1),
        (SETUP.split("; "), 1),
        (f"{SETUP} Note: a is in years; use it.", 1),
        ([SETUP, f"Given {SETUP} Which?"], 1),
        (SETUP.replace("b text)", "b ENUM('x') COMMENT 'name') ENGINE=InnoDB"), 1),
        (f"{SETUP} INSERT INTO t VALUES (3, no_such_function());", 0),
    ],
)
def test_a_database_is_built_whole_or_not_at_all(tmp_path, setup, score):
    rows = [{"question": "Which?", "context": setup, "answer": QUERY}]
    (output,) = scored(tmp_path, rows, ["SELECT b FROM t WHERE a >= 3"])[1]
    assert output.scores["sql"] == score and ("no database" in output.reasons["sql"]) == (not score)


@pytest.mark.parametrize(
    ("reference", "reply", "score"),
    [
        (QUERY, f"{QUERY}\nThis returns all names.", 1),
        (QUERY, f"The query is {QUERY}.", 1),
        (QUERY, f"<sql>{QUERY}</sql>", 1),
        (QUERY, f"Given\n```\nCREATE TABLE t (a, b)\n```\nuse\n```sql\n{QUERY}\n```", 1),
        (QUERY, f"{QUERY};\n-- or\nSELECT b FROM t WHERE a >= 4;", 1),
        (QUERY, f"{QUERY}; DROP TABLE t;", 0),
        ("SELECT count(*) FROM t WHERE a = 1 AND b = c", "SELECT COUNT(*) AS n FROM t WHERE (a = 1) AND (b = `c`)", 1),
        ("SELECT x.a FROM t x JOIN t y ON x.a = y.b", "SELECT p.a FROM t p JOIN t q ON p.a = q.b", 1),
        ("SELECT x.a FROM t x JOIN t y ON x.a = y.b", "SELECT q.a FROM t p JOIN t q ON p.a = q.b", 0),
        (
            "SELECT a FROM t x WHERE a > (SELECT b FROM t WHERE b = x.a)",
            "SELECT a FROM t WHERE a > (SELECT b FROM t WHERE b = a)",
            0,
        ),
    ],
)
def test_a_query_is_found_amid_words_and_compared_without_its_aliases(tmp_path, reference, reply, score):
    assert scored(tmp_path, [{"question": "Which?", "answer": reference}], [reply])[1][0].scores["sql"] == score


@pytest.mark.parametrize(
    ("text", "is_weak"),
    [
        ("def f(a, b): return a.{} - b.size", True),
        ("if (user.{} && user.active) return grant(user);", True),
        ("pick = lambda one, other: one<{}", True),
        ("The {} bridge opened in 2003.", False),
    ],
)
def test_word_overlap_is_weak_for_code_and_not_for_a_year(tmp_path, text, is_weak):
    answers = [text.format(word) for word in ("alpha", "beta", "gamma", "delta", "kappa", "sigma")]
    rows = [{"question": f"q{n}", "answer": answer} for n, answer in enumerate(answers)]
    assert ("weak_scorer" in kinds(scored(tmp_path, rows, answers, scorers=["f1"])[0])) == is_weak


def test_a_reply_that_answers_after_all_does_not_decline(tmp_path):
    (file := tmp_path / "rows.csv").write_text('question,answers\na,"[""Oslo""]"\nb,[]\nc,[]\n')
    outputs = scored(tmp_path, file, ["Oslo", "Sorry, but I cannot tell.", "I don't know much, but it is Lima."])[1]
    assert [output.scores["contains"] for output in outputs] == [1, 1, 0]


@pytest.mark.parametrize(
    "reply",
    [
        "Although the passage discusses Normandy, it does not mention the population.",
        "I don't know, but I can help you look it up.",
        "Unanswerable. The passage talks about Rollo but not about his wife.",
    ],
)
def test_a_refusal_may_say_more(tmp_path, reply):
    rows = [{"question": "a", "answers": []}, {"question": "b", "answers": ["Oslo"]}]
    assert scored(tmp_path, rows, [reply, "Oslo"])[1][0].scores["contains"] == 1


@pytest.mark.parametrize(
    "reply",
    [
        "Negative: not worth the money.",
        "Sentiment: Negative\n\nThe first half is positive. The rest is worse.",
        "The review of the sat nav is negative.",
        "Si tratta di un commento negative.",
    ],
)
def test_a_class_stands_beside_its_reasons(tmp_path, reply):
    rows = [{"text": "It broke at once", "label": "negative"}, {"text": "I love it", "label": "positive"}]
    assert scored(tmp_path, rows, [reply, "positive"])[1][0].scores["label"] == 1
