"""The user's table, read one row at a time. Unlike an eval's reading, this keeps every value as it was."""

import json
import zipfile
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from evals.datasets import ReadOptions, read_rows, tables
from evals.datasets.arrow import plain_rows
from evals.datasets.cells import is_filled
from evals.datasets.frames import path_or_rows
from evals.datasets.paths import has, root_of
from evals.datasets.sources import rows_under
from evals.datasets.text import Rows, display_name, read_text
from evals.types.notes import Note
from handler_core.errors import RequestError
from handler_core.extras import require
from handler_core.prompts.fields import field_name
from handler_core.settings import Limits
from handler_core.wording import Hint, counted, list_names

_HEAD_LINES = 40  # in which a header is looked for
_PARQUET_BATCH_ROWS = 256


class Row(NamedTuple):
    values: dict[str, Any]  # as they were, by the keys of the table's columns
    fields: dict[str, Any]  # as an eval would read them


@dataclass
class Table:
    """A user's table, read as it is needed. Its columns and notes are complete once its rows have been read."""

    name: str
    rows: Iterator[Row] = field(default_factory=lambda: iter(()))
    columns: dict[str, str] = field(default_factory=dict)  # a key that no other column has, to the name as written
    notes: list[Note] = field(default_factory=list)
    separator: str = ","
    is_csv: bool = False
    schema: Any = None  # of a Parquet file

    def add_column(self, name: str) -> None:
        key = name if name.strip() else f"column {len(self.columns) + 1}"
        self.columns[key if key not in self.columns else free_name(key, {*map(field_name, self.columns)})] = name


def free_name(name: str, taken: Container[str]) -> str:
    """Return the name, with a number if `taken` has its `field_name`."""
    names = chain([name], (f"{name}_{number}" for number in count(2)))
    return next(each for each in names if field_name(each) not in taken)


def read_table(source: Path | pd.DataFrame, options: ReadOptions, limits: Limits) -> Table:
    if isinstance(source, pd.DataFrame):
        table = Table("The DataFrame")
        for name in source.columns:
            table.add_column(str(name))
        table.rows = (Row({}, row) for row in path_or_rows(source.set_axis([*table.columns], axis=1)))
        return table
    table, suffix = Table(display_name(source)), source.suffix.lower()
    is_plain = source.is_file() and not (options.mapping.columns or options.mapping.rows)
    if is_plain and suffix in (".xlsx", ".xlsm"):
        reader = _xlsx_rows
    else:
        reader = _READERS.get(suffix, _whole_file_rows) if is_plain and not options.split else _whole_file_rows
    table.rows = reader(table, source, options, limits)
    return table


def _csv_rows(table: Table, path: Path, options: ReadOptions, limits: Limits) -> Iterator[Row]:
    lines, table.is_csv = _lines(path, options.encoding), True
    head = [*islice(lines, _HEAD_LINES)]
    text = _with_plain_newlines("".join(head))
    if not text.strip():
        return
    if not (found := tables.find_header(text, options.header_names, "\t" if path.suffix.lower() == ".tsv" else ",")):
        raise tables.no_header(table.name, tables.top_rows(text).values(), options.header_names)
    separator, above = found
    table.separator = "," if separator == "\t" else separator
    records = tables.records_in(chain(head, lines), separator, f"{separator} " in head[above])
    filled = (record for at, record in enumerate(records) if at < above or not _is_blank_line(record[1]))
    yield from _under_header(table, filled, above, f"; quote text that holds {separator!r}")


def _is_blank_line(cells: object) -> bool:
    """Tell a blank line from a row of empty cells, which keeps its place."""
    return cells == [] or (isinstance(cells, list) and len(cells) == 1 and cells[0].isspace())


def _xlsx_rows(table: Table, path: Path, options: ReadOptions, limits: Limits) -> Iterator[Row]:
    import openpyxl

    def cells(sheet: Any) -> Iterator[list[Any]]:
        sheet.reset_dimensions()  # the stated size is often wrong
        size = 0
        for row in sheet.iter_rows():
            values = [*map(tables.value_of, row)]
            size += sum(len(value) if isinstance(value, str) else 8 for value in values) + 8
            limits.enforce("max_unpacked_bytes", size, "the unpacked file")
            yield values

    try:
        with zipfile.ZipFile(path) as archive:
            limits.enforce("max_unpacked_bytes", sum(part.file_size for part in archive.filelist), "the unpacked file")
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            if options.split and options.split not in book.sheetnames:
                raise RequestError(f"the workbook has the sheets {list_names(book.sheetnames)}", "split")
            tops = {
                name: [[*map(tables.cell_text, row)] for row in islice(cells(book[name]), tables.ROWS_ABOVE_HEADER)]
                for name in ([options.split] if options.split else book.sheetnames)
            }
            positions = {name: tables.header_position(rows, options.header_names) for name, rows in tops.items()}
            if not (found := [(name, above) for name, above in positions.items() if above is not None]):
                raise tables.no_header(table.name, tops.values(), options.header_names)
            name, above = found[0]
            if others := [other for other in tops if other != name]:
                hint = Hint("Choose another", "split")
                table.notes.append(Note(f"Read the sheet {name}, and not {list_names(others)}.", hint))
            yield from _under_header(table, enumerate(cells(book[name]), 1), above, "")
    except RequestError:
        raise
    except Exception as error:  # a damaged workbook raises many kinds
        raise RequestError(f"{table.name} cannot be read as an xlsx workbook: {str(error)[:120]}") from None


def _under_header(table: Table, records: Iterable[tuple[int, Any]], above: int, advice: str) -> Iterator[Row]:
    records = _readable(table, records)
    if titles := [cell for _, cells in islice(records, above) for cell in cells if is_filled(cell)]:
        table.notes.append(Note(f"Left out as titles above the header: {list_names(titles)}."))
    header = [*map(tables.cell_text, next(records)[1])]
    for name in header[: _width(header)]:
        table.add_column(name)
    empty_rows, repeated_headers = 0, 0
    for line, cells in records:
        if cells == header and _width(header) > 1:  # of files that were joined
            repeated_headers += 1
            continue
        if not any(map(is_filled, cells)):  # those after the last row are dropped
            empty_rows += 1
            continue
        yield from (Row({}, {}) for _ in range(empty_rows))
        empty_rows = 0
        if table.is_csv and _width(cells) > len(header):
            raise _fault(table, line, f"{len(cells)} cells under {len(header)} columns{advice}")
        for _ in range(len(table.columns), _width(cells)):
            table.add_column("")
        yield Row(dict(zip(table.columns, cells, strict=False)), _fields_of(table, cells))
    if repeated_headers:
        table.notes.append(Note(f"Left out: {counted(repeated_headers, 'row')} with the header again."))


def _width(cells: Sequence[Any]) -> int:
    """Count the cells up to the last that is filled."""
    return max((at for at, cell in enumerate(cells, 1) if is_filled(cell)), default=0)


def _fields_of(table: Table, cells: Sequence[Any]) -> dict[str, str]:
    texts = (_with_plain_newlines(tables.cell_text(cell)) for cell in cells)
    return dict(zip(map(str.strip, table.columns), texts, strict=False))


def _jsonl_rows(table: Table, path: Path, options: ReadOptions, limits: Limits) -> Iterator[Row]:
    def parsed(line: str) -> Any:
        try:
            return limits.parse_json(line.strip().removesuffix(","), "the row")
        except RequestError as error:
            return RequestError(error.message)

    rows = ((number, parsed(line)) for number, line in enumerate(_lines(path, options.encoding), 1) if line.strip())
    first = [*islice(rows, 2)]
    if len(first) == 2 and isinstance(first[0][1], dict):
        return _objects(table, chain(first, rows))
    return _whole_file_rows(table, path, options, limits)  # it may be one array or object


def _parquet_rows(table: Table, path: Path, options: ReadOptions, limits: Limits) -> Iterator[Row]:
    require("pyarrow", "parquet", "Reading Parquet")
    import pyarrow.parquet

    try:
        with path.open("rb") as opened:
            file, size = pyarrow.parquet.ParquetFile(opened, buffer_size=2**20, pre_buffer=False), 0
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            limits.enforce("max_unpacked_bytes", sum(group.total_byte_size for group in groups), "the unpacked file")
            table.schema = file.schema_arrow
            table.columns = {name: name for name in table.schema.names}
            info = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
            for batch in file.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False):
                limits.enforce("max_unpacked_bytes", size := size + batch.nbytes, "the unpacked file")
                rows = batch.to_pylist()
                yield from map(Row, rows, plain_rows(rows, info.get("features", {}), file.schema_arrow))
    except RequestError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, AttributeError) as error:
        raise RequestError(f"{table.name} cannot be read as Parquet: {str(error)[:120]}") from None


def _whole_file_rows(table: Table, path: Path, options: ReadOptions, limits: Limits) -> Iterator[Row]:
    """Read any other source as an eval does, which holds all of it in memory."""
    rows = read_rows(path, options, limits, table.notes)
    first, nested = [*islice(rows, 1)], options.mapping.rows
    if nested and any(isinstance(row, dict) and has(row, root_of(nested)) for _, row in first):
        table.notes.append(Note(f"Each row under {nested} becomes a row of the table, with its parents' fields."))
        return _objects(table, rows_under(chain(first, rows), nested, limits))
    return _objects(table, chain(first, rows))


def _objects(table: Table, rows: Rows) -> Iterator[Row]:
    for line, row in _readable(table, rows):
        if not isinstance(row, dict | list | str):
            raise _fault(table, line, "should be an object, a conversation or a string")
        values = dict(row) if isinstance(row, dict) else {"prompt": row}
        table.columns |= {name: name for name in values}
        yield Row(values, values)


def _readable(table: Table, rows: Iterable[tuple[int, Any]]) -> Rows:
    """Raise at a row whose values cannot be told, since the output would lack them."""
    for line, row in rows:
        if isinstance(row, RequestError):
            raise _fault(table, line, row.cause)
        yield line, row


def _fault(table: Table, line: int, cause: str) -> RequestError:
    return RequestError(f"{table.name}, line {line}: {cause}")


def _lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Yield a text file's lines with their own endings, which may be part of a cell."""
    with suppress(OSError, UnicodeError, LookupError), path.open(encoding=encoding or "utf-8", newline="") as file:
        for number, line in enumerate(file):
            if "\0" in line:
                break
            yield line if number else line.removeprefix("\ufeff")
        else:
            return
    read_text(path, encoding)  # its error names the line and the remedy
    raise RequestError(f"Cannot read {display_name(path)}.")


def _with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


_READERS = {
    ".csv": _csv_rows,
    ".tsv": _csv_rows,
    ".jsonl": _jsonl_rows,
    ".ndjson": _jsonl_rows,
    ".parquet": _parquet_rows,
}
