"""Writes a table as CSV, xlsx, JSONL or Parquet, one row at a time."""

import csv
import datetime
import json
import math
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from evals.apply.spool import batches
from evals.reports.downloads import escape_formula
from evals.store.folder import explained
from evals.types.notes import Note
from handler_core.errors import RequestError
from handler_core.extras import require
from handler_core.wording import counted

_XLSX_ROWS, _XLSX_CHARACTERS, _XLSX_DIGITS = 1_048_575, 32_767, 15
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_PARQUET_GROUP_ROWS = 5000


@dataclass(frozen=True)
class Contents:
    columns: dict[str, str]  # each one's key in a row, to its name in a header
    rows: Callable[[], Iterable[dict[str, Any]]]
    from_csv: frozenset[str] = frozenset()  # the columns whose cells stood in a CSV file as they are
    schema: Any = None  # of the columns that came from a Parquet file
    separator: str = ","  # of a CSV file: the user's own, which their spreadsheet expects


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise RequestError(f"should end in {', '.join(_WRITERS)}", "out")
    if path.suffix.lower() == ".parquet":
        require("pyarrow", "parquet", "Writing Parquet")


def check_fit(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Raise where the format would lose a part of these rows."""
    for number, row in enumerate(rows if path.suffix.lower() == ".xlsx" else (), 1):
        for value in row.values():
            _in_xlsx(value, number)


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Yield a new file beside `path`, which is removed unless it is renamed."""
    draft = path.with_name(f".{secrets.token_hex(4)}.draft{path.suffix}")
    with explained(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch(exist_ok=False)
        try:
            yield draft
        finally:
            draft.unlink(missing_ok=True)


def write_table(path: Path, contents: Contents) -> list[Note]:
    """Write the format that the name asks for, and return what its reader should know."""
    notes = _WRITERS[path.suffix.lower()](path, contents)
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    return notes


def _write_csv(path: Path, contents: Contents) -> list[Note]:
    escaped = 0

    def cell(key: str, value: Any) -> object:
        nonlocal escaped
        text = _as_text(value)
        safe = text if key in contents.from_csv else escape_formula(text)
        escaped += safe != text
        return safe

    # Without the mark of utf-8-sig, Excel guesses the encoding.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else contents.separator)
        writer.writerow([cell(key, name) for key, name in contents.columns.items()])
        writer.writerows([cell(key, row.get(key)) for key in contents.columns] for row in contents.rows())
    text = f"An apostrophe now starts {counted(escaped, 'cell')} that a spreadsheet would run as a formula."
    return [Note(f"{text} The other formats need none.")] if escaped else []


def _write_xlsx(path: Path, contents: Contents) -> list[Note]:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    def cell(value: Any, number: int) -> Any:
        if not isinstance(value := _in_xlsx(value, number), str):
            return value
        text = WriteOnlyCell(sheet, value)
        text.data_type = "s"  # openpyxl would take =1+1 for a formula, and #N/A for an error
        return text

    check_fit(path, contents.rows())  # openpyxl cannot give up a sheet halfway
    book = Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.append([cell(name, 0) for name in contents.columns.values()])
    for number, row in enumerate(contents.rows(), 1):
        sheet.append([cell(row.get(key), number) for key in contents.columns])
    book.save(path)
    return []


def _in_xlsx(value: Any, number: int) -> Any:
    """Return a value as a cell can hold it. What a spreadsheet would round becomes text."""
    if number > _XLSX_ROWS:
        raise RequestError(f"an xlsx sheet holds {_XLSX_ROWS:,} rows. Choose another format.", "out")
    if value is None or value == "" or (isinstance(value, float) and math.isnan(value)):
        return None
    is_time = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
    is_number = (
        (isinstance(value, int) and abs(value) < 10**_XLSX_DIGITS)
        or (isinstance(value, float) and math.isfinite(value))
        or (isinstance(value, Decimal) and len(value.as_tuple().digits) <= _XLSX_DIGITS)
    )
    if is_number or (is_time and not getattr(value, "tzinfo", None)):
        return value
    text = _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", _as_text(value))  # Excel's own spelling
    if len(text) > _XLSX_CHARACTERS:
        cause = f"row {number:,} has a text of {len(text):,} characters, and a cell of xlsx holds {_XLSX_CHARACTERS:,}"
        raise RequestError(f"{cause}. Choose another format.", "out")
    return text


def _write_jsonl(path: Path, contents: Contents) -> list[Note]:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for row in contents.rows():
            # Some readers take these three for the end of a line.
            print(re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", _as_json(row)), file=file)
    return []


def _write_parquet(path: Path, contents: Contents) -> list[Note]:
    import pyarrow as pa
    import pyarrow.parquet

    def groups() -> Iterator[list[dict[str, Any]]]:
        return batches(contents.rows(), _PARQUET_GROUP_ROWS)

    def type_of(key: str) -> Any:
        """Return the type that holds all of a column's values, or None where only text does."""
        try:
            schemas = [pa.table({key: [row.get(key) for row in group]}).schema for group in groups()]
            kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
            for group in groups() if len({*schemas}) > 1 else ():
                pa.array([row.get(key) for row in group], kind)
        except (pa.ArrowException, OverflowError, TypeError, ValueError):
            return None
        return None if pa.types.is_null(kind) or "struct<>" in str(kind) else kind

    given = contents.schema or pa.schema([])
    types = {key: given.field(key).type if key in given.names else type_of(key) for key in contents.columns}
    schema = pa.schema({key: kind or pa.string() for key, kind in types.items()}, given.metadata)

    def cell(value: Any, key: str) -> Any:
        return value if types[key] or value is None else _as_text(value).encode(errors="backslashreplace").decode()

    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for group in groups():
            writer.write_table(pa.table({key: [cell(row.get(key), key) for row in group] for key in types}, schema))
    return []


def _as_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and not value.tzinfo:
        return value.date().isoformat()  # a spreadsheet's date
    return _as_json(value) if isinstance(value, dict | list | bool) else str(value)


def _as_json(value: Any) -> str:
    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(inner) for key, inner in value.items()}
        if isinstance(value, float) and not math.isfinite(value):  # JSON has no such numbers
            return _as_text(value) or None
        return [*map(finite, value)] if isinstance(value, list | tuple) else value

    return json.dumps(finite(value), ensure_ascii=False, default=_as_text)


_WRITERS = {
    ".csv": _write_csv,
    ".tsv": _write_csv,
    ".xlsx": _write_xlsx,
    ".jsonl": _write_jsonl,
    ".parquet": _write_parquet,
}
