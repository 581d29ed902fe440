"""The table that `apply` writes, as pandas, openpyxl and pyarrow read it."""

import csv
import datetime
import json
from decimal import Decimal

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from handler_core.errors import HandlerError
from tests.evals.applying import Model, applied, class_of, evaluated, text_of, tickets
from tests.evals.fakes import write_rows

ROWS = [
    {"id": "000123", "text": "Grüße,\r\n„zwei“ Zeilen", "price": "1.50", "note": "NA"},
    {"id": "1e5", "text": " 荷物が届きません ", "price": "-2", "note": "2024-01-02"},
    {"id": "12345678901234567890", "text": 'say "hi"\u2028again', "price": "1,234", "note": "TRUE"},
]


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def run(tmp_path, model):
    return evaluated(tmp_path / "run", model, tickets(range(12)))


def save(frame, path):
    writers = {".csv": frame.to_csv, ".xlsx": frame.to_excel, ".parquet": frame.to_parquet}
    if path.suffix == ".jsonl":
        return write_rows(path, frame.to_dict("records"))
    writers[path.suffix](path, index=False)
    return path


def load(path):
    if path.suffix == ".jsonl":
        return pd.DataFrame(map(json.loads, path.read_text(encoding="utf-8").splitlines()))
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    return (pd.read_csv if path.suffix == ".csv" else pd.read_excel)(path, dtype=str, keep_default_na=False)


@pytest.mark.parametrize("source", [".csv", ".xlsx", ".jsonl", ".parquet"])
def test_every_format_keeps_the_order_the_columns_and_the_values(tmp_path, run, model, source):
    file = save(pd.DataFrame(ROWS), tmp_path / f"new{source}")
    for suffix in (".csv", ".xlsx", ".jsonl", ".parquet"):
        applied(run, model, file, out := tmp_path / f"out{suffix}")
        table = load(out)
        assert [*table] == [*ROWS[0], "answer", "confidence", "error"]
        own, given = table[[*ROWS[0]]], pd.DataFrame(ROWS)
        if ".xlsx" in (source, suffix):  # XML has one kind of line break
            own, given = (frame.replace("\r\n", "\n", regex=True) for frame in (own, given))
        assert own.to_dict("records") == given.to_dict("records")
        assert [*table["answer"]] == [class_of(text_of(task)) for task in model.asked]
    assert len(model.asked) == len(ROWS)


def test_typed_values_keep_their_types(tmp_path, run, model):
    columns = {
        "text": ["one", "two"],
        "small": pa.array([1, None], pa.int8()),
        "price": pa.array([Decimal("1.50"), None], pa.decimal128(5, 2)),
        "when": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "Europe/Berlin")),
        "tags": [["a"], []],
        "meta": [{"a": 1, "b": None}, None],
        "image": [b"\x89PNG", None],
    }
    pq.write_table(given := pa.table(columns), tmp_path / "new.parquet")
    applied(run, model, tmp_path / "new.parquet", tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").select([*columns]).equals(given)

    book = openpyxl.Workbook()
    for row in (["text", "when", "count", "code"], ["one", datetime.datetime(2024, 1, 2, 3, 4), 7, 123]):
        book.active.append(row)
    book.active["D2"].number_format = "000000"
    book.save(tmp_path / "new.xlsx")
    applied(run, model, tmp_path / "new.xlsx", tmp_path / "out.xlsx")
    _, cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active.values
    assert cells[:4] == ("one", datetime.datetime(2024, 1, 2, 3, 4), 7, "000123")


def test_json_rows_may_differ_in_their_keys_and_types(tmp_path, run, model):
    rows = [{"text": "a", "n": 2**63 + 1, "x": 1}, {"text": "b", "x": "one", "meta": {}}, {"x": None, "text": "c"}]
    file = write_rows(tmp_path / "new.jsonl", rows)
    for name in ("out.jsonl", "out.parquet", "out.xlsx"):
        applied(run, model, file, tmp_path / name)
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [dict([*line.items()][:-3]) for line in lines] == rows
    assert pq.read_table(tmp_path / "out.parquet").select(["n", "x", "meta"]).to_pydict() == {
        "n": [str(2**63 + 1), None, None],
        "x": ["1", "one", None],
        "meta": [None, "{}", None],
    }
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["B2"].value == str(2**63 + 1)


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    model = Model(lambda task: "=cmd|calc\x07")
    run = evaluated(tmp_path / "run", model, [{"text": "one"}, {"text": "two"}])
    file = write_rows(tmp_path / "new.jsonl", [{"text": "=1+1", "=name": "#N/A", "n": -2}])
    applied(run, model, file, tmp_path / "out.xlsx")
    header, row = openpyxl.load_workbook(tmp_path / "out.xlsx").active.rows
    assert [(cell.value, cell.data_type) for cell in (header[1], *row[:3])] == [
        *(("=name", "s"), ("=1+1", "s"), ("#N/A", "s"), (-2, "n"))
    ]
    assert (row[3].value[:9], row[3].data_type) == ("=cmd|calc", "s")

    assert "An apostrophe now starts 3 cells" in applied(run, model, file, tmp_path / "out.csv")
    assert [*load(tmp_path / "out.csv").iloc[0]][:4] == ["'=1+1", "#N/A", "-2", "'=cmd|calc\x07"]
    (tmp_path / "new.csv").write_text("text,phone\n- a list,+49 30 1234\n")
    applied(run, model, tmp_path / "new.csv", tmp_path / "out.csv")
    assert [*load(tmp_path / "out.csv").iloc[0]][:3] == ["- a list", "+49 30 1234", "'=cmd|calc\x07"]


def test_a_new_column_replaces_none_and_an_odd_header_stays(tmp_path, run, model):
    (file := tmp_path / "new.csv").write_text(",text,Answer,answer_2,x,x,error\n0,one,mine,also,1,2,none\n")
    assert "answer is answer_3, and error is error_2" in applied(run, model, file, tmp_path / "out.csv")
    assert [*csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())] == [
        ["", "text", "Answer", "answer_2", "x", "x", "error", "answer_3", "confidence", "error_2"],
        ["0", "one", "mine", "also", "1", "2", "none", class_of("one"), "0.5", ""],
    ]


@pytest.mark.parametrize(
    ("saved", "options"),
    [
        ("\ufeffid;Text\r\n007;Grüße, Welt\r\n8;two\r\n;\r\n".encode(), {}),
        ('Tickets of May\n\nid,Text,\n007,"Grüße, Welt",\n\nid,Text,\n8,two,\n'.encode(), {}),
        ("id\tText\n007\tGrüße, Welt\n8\ttwo\n".encode("utf-16"), {"encoding": "utf-16"}),
        ("007;Grüße, Welt\n8;two\n".encode("cp1252"), {"encoding": "cp1252", "columns": "id,Text"}),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, run, model, saved, options):
    (file := tmp_path / "new.csv").write_bytes(saved)
    applied(run, model, file, tmp_path / "out.csv", **options)
    separator = ";" if b"id;Text" in saved else ","  # a file with a header keeps its own
    answered = pd.read_csv(tmp_path / "out.csv", sep=separator, dtype=str, encoding="utf-8-sig")
    assert answered.iloc[:, :3].to_dict("list") == {
        "id": ["007", "8"],
        "Text": ["Grüße, Welt", "two"],
        "answer": [class_of("Grüße, Welt"), class_of("two")],
    }


@pytest.mark.parametrize(
    ("name", "saved", "out", "cause"),
    [
        ("new.csv", b"id,body\n1,one\n", "out.csv", "name such as text.*prompt_field='body'"),
        ("new.jsonl", b'{"body": "one"}\n{"body": "two"}\n', "out.csv", "has no column text. It has body."),
        ("new.csv", b"id,text\n1,one\n2,two, three\n", "out.csv", "line 3: 3 cells under 2 columns"),
        ("new.csv", b'id,text\n1,"one\n2,two\n', "out.csv", "line 2: a quote is out of place"),
        ("new.csv", b"id,text\n1,one\n2,caf\xe9\n", "out.csv", "line 3: the byte 0xe9 is not UTF-8"),
        ("new.csv", b"text,Text\none,two\n", "out.csv", "two columns named text"),
        ("new.csv", b"id,text\n1,\n", "out.csv", "No row of new.csv can be used. The first: text: is empty"),
        ("new.csv", b"id,text\n", "out.csv", "holds no rows"),
        ("new.jsonl", b'{"text": "one"}\n{"text": "two"}\n{"text', "out.csv", "line 3: is not valid JSON"),
        ("new.xlsx", b"text\none\n", "out.csv", "cannot be read as an xlsx workbook"),
        ("new.csv", b"text\n" + b"x" * 40_000, "out.xlsx", "row 1 has a text of 40,000 characters"),
        ("new.csv", b"text\none\n", "out.xls", "should end in .csv"),
        ("new.csv", b"text\none\n", "new.csv", "is an input"),
        ("new.csv", b"text\none\n", "run/results.jsonl", "belongs to the run"),
        ("new.csv", b"text\none\n", "new.csv/out.csv", "Cannot write to"),
    ],
    ids=range(15),
)
def test_bad_input_is_named_before_the_model_is_asked(tmp_path, run, model, name, saved, out, cause):
    (file := tmp_path / name).write_bytes(saved)
    with pytest.raises(HandlerError, match=cause):
        applied(run, model, file, tmp_path / out)
    assert (model.asked, file.read_bytes()) == ([], saved)
    assert {path.name for path in tmp_path.iterdir()} == {"run", name}


def test_it_writes_over_its_own_table_until_someone_edits_that(tmp_path, run, model):
    file, out = write_rows(tmp_path / "new.jsonl", tickets(range(20, 23))), tmp_path / "out.csv"
    applied(run, model, file, out, limit=1)
    applied(run, model, file, out)
    assert len(load(out)) == 3
    out.write_bytes(edited := out.read_bytes().replace(b"0.5", b"checked"))
    with pytest.raises(HandlerError, match="not a file that this command wrote"):
        applied(run, model, file, out)
    assert out.read_bytes() == edited
    (link := tmp_path / "link.jsonl").symlink_to(file)
    with pytest.raises(HandlerError, match="is an input"):
        applied(run, model, file, link)
