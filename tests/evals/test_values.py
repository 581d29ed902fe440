"""A column is read by what its values show, whatever its name or the type that its file gives it."""

import json
from decimal import Decimal

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from evals.datasets.overlap import overlap
from handler_core.errors import RequestError
from tests.evals.test_mapping import plan, read

TEXTS = [f"Message {letter} from the shop" for letter in "abcdefghijkl"]
CITIES = ["Paris", "Oslo", "Lima", "Bern"] * 3


def beside_texts(name, values):
    return [{"text": text, name: value} for text, value in zip(TEXTS, values, strict=True)]


def records(data, *fields):
    return [json.loads(references[0]) for _, references in read(data, reference_field=[*fields])]


@pytest.mark.parametrize(
    "rows",
    [
        beside_texts("class_id", sorted([0, 1, 2] * 4)),
        beside_texts("yes_no", ["yes"] * 6 + ["no"] * 6),
        beside_texts("Key", [*"ABC" * 4]),
        beside_texts("solution_key", [city + "x" * n for n, city in enumerate(CITIES)]),
        beside_texts("icd", [f"{letter}1{n}.0" for n, letter in enumerate("JKEMJKEMRZRZ")]),
        [{"question": f"In ISO: {day} March 2020", "iso": f"2020-03-{day}"} for day in range(10, 22)],
        [{"text": f"问题：{text}\n回答：{city}"} for text, city in zip(TEXTS, CITIES, strict=True)],
        [{"prompt": f"Q: {text}\nA:{city}"} for text, city in zip(TEXTS, CITIES, strict=True)],
        [
            {"question": text, "response": "I think so", "human_answer": city}
            for text, city in zip(TEXTS, CITIES, strict=True)
        ],
        [row | {"corrected_label": CITIES[n * (n > 2)]} for n, row in enumerate(beside_texts("label", CITIES))],
    ],
)
def test_what_may_be_the_answer_is_asked_about(rows):
    with pytest.raises(RequestError, match="answer"):
        plan(rows)


@pytest.mark.parametrize(
    "rows",
    [
        beside_texts("target_lang", ["de"] * 12),
        beside_texts("reference_id", [f"r{n}" for n in range(12)]),
        beside_texts("sample_idx", [0, 1, 2] * 4),
        beside_texts("tenant_id", ["acme", "globex"] * 6),
        [{"prompt": f"Sum up 2024, {text}", "created_at": f"2024-05-1{n % 9}"} for n, text in enumerate(TEXTS)],
        [{"prompt": f"Which is better?\nA: {text}\nB: {city}"} for text, city in zip(TEXTS, CITIES, strict=True)],
        [{"text": f"<h1>{text}</h1><p>{city}</p>"} for text, city in zip(TEXTS, CITIES, strict=True)],
        beside_texts("ticket", [f"T-{n * 7}" for n in range(12)]),
        beside_texts("created", ["2020-03-01", "2021-04-02"] * 6),
        [{"prompt": f"Q: {text}\nA:"} for text in TEXTS],
        [{"prompt": f"Text: {text}\nCity: {city}"} for text, city in zip(TEXTS, CITIES, strict=True)],
        beside_texts("label", [-1.0] * 12),
    ],
)
def test_a_file_of_prompts_runs(rows):
    assert not any(references for _, references in read(rows))


@pytest.mark.parametrize("name", ["is_correct", "answer_verified", "human_response_time"])
def test_a_mark_on_the_answer_is_no_rival(name):
    assert len(read([row | {name: n // 7} for n, row in enumerate(beside_texts("label", [0, 1] * 6))])) == 12


def test_forty_options_may_each_have_a_column():
    row = {"question": "Which?", "answer": "o33"} | {f"option{n}": f"o{n}" for n in range(1, 41)}
    ((prompt, references),) = read([row])
    assert "AN. o40" in prompt and references == ["AG"]


def test_a_quoted_cell_of_two_lines_stays_one_and_stray_quotes_merge_nothing(tmp_path):
    (file := tmp_path / "rows.tsv").write_text('id\ttext\tlabel\n1\t"one\ntwo"\tx\n2\tthree\ty\n')
    assert read(file) == [("one\ntwo", ["x"]), ("three", ["y"])]
    file.write_text('answer\tquestion\nok\t"def f():\n\tif x:\n\t\treturn 1"\nok\tplain\n')
    assert len(read(file)) == 2
    file.write_text('text\tlabel\tnote\n"a\tx\nb\ty\tseen\nc"\tx\n')
    assert [text for text, _ in read(file)] == ['"a', "b", 'c"']


def test_parquets_numbers_are_those_that_were_written(tmp_path):
    kind = pyarrow.struct([("weight", pyarrow.float32()), ("price", pyarrow.decimal128(6, 2))])
    answers = pyarrow.array([{"weight": 20.1, "price": Decimal("12.50")}], kind)
    pyarrow.parquet.write_table(pyarrow.table({"question": ["q"], "answer": answers}), file := tmp_path / "a.parquet")
    assert json.loads(read(file)[0][1][0]) == {"weight": 20.1, "price": 12.5}


@pytest.mark.parametrize(
    ("shape", "shown"), [("00000", "04109"), ("[$-407]00000;@", "04109"), ("000\\-000", "004-109")]
)
def test_a_code_keeps_the_zeros_that_a_sheet_shows(tmp_path, shape, shown):
    sheet = (book := openpyxl.Workbook()).active
    for row in (["question", "answer"], ["Where?", 4109]):
        sheet.append(row)
    sheet["B2"].number_format = shape
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == [("Where?", [shown])]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["12,50", "2.000", "7"], [12.5, 2000, 7]),
        (["1,000", "0.50", "7"], [1000, 0.5, 7]),
        (["1,5", "2.5", "3"], [1.5, 2.5, 3]),
        (["0.50", "n/a", "2"], [0.5, "n/a", 2]),
        (["04109", "10115", "80331"], ["04109", "10115", "80331"]),
    ],
)
def test_a_records_column_is_typed_as_a_whole_also_beside_a_list(tmp_path, cells, values):
    lines = [f"q{n};{cell};['a', 'b']" for n, cell in enumerate(cells)]
    (file := tmp_path / "a.csv").write_text("\n".join(["question;Betrag;Arten", *lines]))
    assert [record["Betrag"] for record in records(file, "Betrag", "Arten")] == values


def test_a_record_with_a_role_is_no_turn():
    record = {"name": "Ann", "role": "user", "content": "page 1"}
    assert json.loads(read([{"question": "Who?", "answer": record}])[0][1][0]) == record


def test_words_that_differ_in_a_vowel_sign_are_no_copies():
    test, train = (
        plan([{"question": text, "answer": "x"} for text in texts]).cases for texts in (["दाल", "ข้าว"], ["दिल", "ข่าว"])
    )
    assert not overlap(test, train) and len(overlap(test, test)) == 2
