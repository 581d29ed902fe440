"""A file is read by what its values show: rightly, or with a question, and never wrongly without a word."""

import csv
import json

import pandas as pd
import pytest

from handler_core.errors import RequestError
from tests.evals.test_mapping import plan, read
from tests.helpers import user

ASKED = [f"What is the capital of {land}?" for land in ("France", "Peru", "Kenya", "Japan", "Norway", "Chile")]
RIGHT = ["Paris", "Lima", "Nairobi", "Tokyo", "Oslo", "Santiago"]
PAIRS = list(zip(ASKED, RIGHT, strict=True))
READ = [(asked, [right]) for asked, right in PAIRS]


def said(text):
    return [{"role": "assistant", "content": text}]


def question_of(data, **options):
    with pytest.raises(RequestError) as error:
        plan(data, **options)
    return error.value


def offered(error):
    hint, values = error.hint, []
    while hint:
        hint, values = hint.otherwise, [*values, *hint.values]
    return values


def saved(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.mark.parametrize(
    "row",
    [
        lambda q, a: {"input": {"messages": user(q)}, "preferred_output": said(a), "non_preferred_output": said("No")},
        lambda q, a: {
            "systemInstruction": {"parts": [{"text": "Be brief."}]},
            "contents": [{"role": "user", "parts": [{"text": q}]}, {"role": "model", "parts": [{"text": a}]}],
        },
        lambda q, a: {"messages": [{"role": "user", "content": [{"text": q}]}, *said([{"text": a}])]},
        lambda q, a: {"inputs": {"question": q}, "outputs": {"answer": a}},
        lambda q, a: {"sitzung": {"verlauf": [*user(q), *said(a)]}},
    ],
    ids=["OpenAI's DPO", "Vertex", "Bedrock", "LangSmith", "a conversation under any keys"],
)
def test_conversations_and_fields_are_found_by_shape(row):
    assert read([row(*pair) for pair in PAIRS]) == READ


def test_one_object_whose_keys_are_ids_is_rows(tmp_path):
    rows = {f"row-{n}": {"question": asked, "answer": right} for n, (asked, right) in enumerate(PAIRS)}
    made = plan(saved(tmp_path / "a.json", json.dumps(rows, indent=1)))
    assert [(case.id, case.references) for case in made.cases] == [(id, [row["answer"]]) for id, row in rows.items()]


@pytest.mark.parametrize(
    ("row", "path"),
    [
        (lambda q, a: {"prompt": q, "zielText": a}, "zielText"),
        (
            lambda q, a: {"prompt": user(q), "reward_model": {"style": "rule", "ground_truth": a}},
            "reward_model.ground_truth",
        ),
        (lambda q, a: {"prompt": q, "a": {"b": {"c": a}}}, "a.b.c"),
    ],
)
def test_a_field_that_could_be_the_reference_is_asked_about_and_there_may_be_none(row, path):
    rows = [row(*pair) for pair in PAIRS]
    error = question_of(rows)
    assert path in offered(error) and "none" in offered(error) and "template" not in str(error)
    assert read(rows, reference_field=path) == READ
    made = plan(rows, reference_field="none")
    assert not any(case.references for case in made.cases) and "unused_column" not in [n.kind for n in made.notes]


def test_a_column_of_zeros_and_ones_is_asked_about(tmp_path):
    text = "Comment,Happy\n" + "".join(f"The soup was served at table {n},{n % 2}\n" for n in range(8))
    assert "Happy" in offered(question_of(saved(tmp_path / "a.csv", text), prompt_field="Comment"))


def test_prompts_with_only_ids_dates_and_categories_run():
    rows = [
        {"uid": f"a{n}", "created": f"2026-01-0{n + 1}", "category": ["geo", "quiz"][n % 2], "prompt": asked}
        for n, asked in enumerate(ASKED)
    ]
    assert read(rows) == [(asked, []) for asked in ASKED]


def test_an_answer_after_a_marker_is_not_sent():
    rows = [{"text": f"table: t{n}\nQ: How many in t{n}?\nA: SELECT count(*) FROM t{n}"} for n in range(5)]
    (marker, _) = offered(question_of(rows))
    made = plan(rows, answer_after=marker)
    assert made.cases[0].prompt.endswith("?\nA:") and made.cases[0].references[0].strip() == "SELECT count(*) FROM t0"


def test_a_name_that_holds_a_known_word_does_not_make_the_prompt(tmp_path):
    text = "note_text,transcript\n" + "".join(
        f"Cough for {n} days.,Doctor: How long? Patient: {n} days.\n" for n in range(4)
    )
    assert {"note_text", "transcript"} <= {*offered(question_of(saved(tmp_path / "a.csv", text)))}


def test_a_turn_that_is_not_trained_on_is_no_reference():
    rows = [{"messages": [*user(asked), said(right)[0] | {"weight": n}]} for n, (asked, right) in enumerate(PAIRS[:2])]
    assert read(rows) == [(ASKED[0], []), READ[1]]


def test_hidden_labels_are_no_references():
    made = plan([{"text": asked, "label": -1} for asked in ASKED])
    assert not any(case.references for case in made.cases) and "hidden" in " ".join(map(str, made.notes))


def test_parquets_padding_is_no_part_of_the_answer(tmp_path):
    records = [{"city": "Oslo"}, {"land": "Peru"}]
    pd.DataFrame({"question": ASKED[:2], "answer": records}).to_parquet(tmp_path / "a.parquet")
    assert [json.loads(references[0]) for _, references in read(tmp_path / "a.parquet")] == records


def test_stray_quotes_in_a_tsv_merge_no_rows_and_proper_quotes_still_work(tmp_path):
    pairs = [(f'"{ASKED[0]}', RIGHT[0]), *PAIRS[1:5], (f'{ASKED[5]}"', RIGHT[5])]
    stray = saved(tmp_path / "a.tsv", "".join(f"{q}\t{a}\n" for q, a in [("question", "answer"), *pairs]))
    assert read(stray) == [(q, [a]) for q, a in pairs]
    with (tmp_path / "b.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([("question", "answer"), ('Say\n"hi"\tnow', "hi")])
    assert read(tmp_path / "b.tsv") == [('Say\n"hi"\tnow', ["hi"])]


def test_a_split_is_taken_from_its_column(tmp_path):
    lines = (f"{q},{a},{'Test' if n < 2 else 'train'}\n" for n, (q, a) in enumerate(PAIRS))
    file = saved(tmp_path / "a.csv", "question,answer,split\n" + "".join(lines))
    assert read(file, split="test") == READ[:2]
    assert "cannot be found" in str(question_of(file, split="dev"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nGröße?,groß\n".encode() + b"caf\xe9?,ja\n", "line 3: the byte 0xe9"),
        ("a.csv", b"question,answer\na,b\nc\0,d\n", "line 3: it holds a NUL"),
        ("a.jsonl", b'{"question": "a"}\n{"question": [""]}\n', "line 2: "),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, name, content, message):
    assert message in str(question_of(saved(tmp_path / name, content)))


def test_another_encoding_is_read_once_it_is_named(tmp_path):
    file = saved(tmp_path / "a.csv", "question,answer\nGröße?,groß\n".encode("cp1252"))
    assert read(file, encoding=offered(question_of(file))[0]) == [("Größe?", ["groß"])]


def test_a_number_in_yaml_stays_as_typed(tmp_path):
    assert read(saved(tmp_path / "a.yaml", "- question: Which Python?\n  answer: 3.10\n")) == [
        ("Which Python?", ["3.10"])
    ]


def test_a_full_stop_makes_no_second_class():
    rows = [{"text": f"t{n}", "label": name} for n, name in enumerate(["defect", "defect.", "late", "defect", "late"])]
    assert plan(rows).mapping.classes == ["defect", "late"]


def test_two_references_that_disagree_are_asked_about():
    rows = [
        {"question": f"q{n}", "answer": f"word{n}", "expected": f"word{n}" if n > 2 else "other"} for n in range(10)
    ]
    assert {"answer", "expected"} <= {*offered(question_of(rows))}


def test_two_answers_are_no_options_unless_something_points_to_one():
    rows = [{"question": q, "answer_a": a, "answer_b": "I cannot say."} for q, a in PAIRS]
    assert "look like options" in str(question_of(rows))


def test_forty_options_are_lettered():
    (case,) = plan([{"question": "Which?", "choices": [f"w{n}" for n in range(40)], "answer": "w39"}]).cases
    assert case.references == ["AN"] and "AN. w39" in case.question


# Shapes that the reader does not name. Each gives its rows from a question and its right answer.
UNSEEN = {
    "finnish": lambda q, a: {"kysymys": q, "vastaus": a},
    "chinese": lambda q, a: {"问题": q, "答案": a},
    "deep request": lambda q, a: {"req": {"payload": {"msgs": user(q)}}, "res": {"payload": {"msg": said(a)[0]}}},
    "completion log": lambda q, a: {
        "request": {"messages": user(q)},
        "response": {"choices": [{"message": said(a)[0]}]},
    },
    "ideal in a list": lambda q, a: {"input": user(q), "oracle": [a]},
    "camel case": lambda q, a: {"userQuery": q, "goldenAnswer": a},
    "span": lambda q, a: {"span_id": "x", "attributes": {"input.value": q, "output.value": a}},
    "flash card": lambda q, a: {"front": q, "back": a, "deck": "geo"},
    "faq markup": lambda q, a: {"@type": "Question", "name": q, "acceptedAnswer": {"@type": "Answer", "text": a}},
    "annotation": lambda q, a: {"text": q, "annotations": [{"by": "m", "verdict": a}]},
    "responses": lambda q, a: {"fields": {"prompt": q}, "responses": [{"values": {"fix": {"value": a}}}]},
    "cohere": lambda q, a: {"messages": [{"role": "User", "content": q}, {"role": "Chatbot", "content": a}]},
    "speakers": lambda q, a: {
        "dialog": [{"speaker": "customer", "utterance": q}, {"speaker": "agent", "utterance": a}]
    },
    "pair": lambda q, a: {"pair": [q, a]},
    "tags": lambda q, a: {"text": f"<q> {q} <a> {a}"},
    "arrow": lambda q, a: {"text": f"{q} => {a}"},
    "grader": lambda q, a: {"item": {"query": q, "solution_text": a}},
    "meta": lambda q, a: {"prompt": q, "metadata": {"source": "quiz", "soll": a}},
    "answer first": lambda q, a: {"lösung": a, "question": q},
    "rubric": lambda q, a: {"instruction": q, "evaluation": {"must_include": [a], "weight": 1}},
}


@pytest.mark.parametrize("shape", UNSEEN)
def test_an_unseen_shape_is_read_rightly_or_asked_about(shape):
    try:
        outcome = read([UNSEEN[shape](*pair) for pair in PAIRS])
    except RequestError as error:
        assert error.hint, error
    else:
        assert outcome == READ


def test_a_counter_is_not_offered_as_the_reference():
    rows = [{"Nr.": str(n), "prompt": asked, "Ort": right} for n, (asked, right) in enumerate(PAIRS, 7)]
    assert offered(question_of(rows)) == ["Ort", "none"]
