"""From a file to rows, each with its line number: JSON in any layout, a spreadsheet's export, or plain lines."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from handler_core.errors import RequestError
from handler_core.settings import Limits
from handler_core.templates import field_name

Rows = Iterator[tuple[int, Any]]  # a row that cannot be read is its RequestError

_SEPARATORS = ",;\t|"
_ROWS_ABOVE_HEADER = 20
_BETWEEN_VALUES = re.compile(r"[\s,]*")

csv.field_size_limit(2**31 - 1)  # the limits on files and prompts are ours to state


def display_name(path: Path) -> str:
    """A file's name need not be valid Unicode, but what is stored and shown must be."""
    return os.fsencode(path.name).decode(errors="replace")


def given_rows(rows: Iterable[Any], limits: Limits) -> Rows:
    """Python's values as the JSON that a file would hold. A missing value, which pandas calls NaN, is left out."""
    for number, row in enumerate(rows, 1):
        if isinstance(row, dict):
            row = {name: value for name, value in row.items() if not (isinstance(value, float) and math.isnan(value))}
        try:
            yield number, limits.parse_json(json.dumps(row, default=_as_json), "the row")
        except RequestError as error:
            yield number, RequestError(error.message)
        except (TypeError, ValueError, RecursionError) as error:
            yield number, RequestError(f"cannot be stored as JSON: {error}")


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        raise TypeError("it holds bytes, such as an image, and only text can be evaluated")
    return value.tolist() if hasattr(value, "tolist") else str(value)  # arrays, dates and decimals


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{path.name} is not UTF-8 text (line {line}). Save it as UTF-8 CSV or JSONL.") from None
    except OSError as error:
        raise RequestError(f"Cannot read {path.name}: {error.strerror}.") from None


def read_rows(path: Path, header_names: Collection[str], limits: Limits) -> Rows:
    """A table's header is the row that holds one of `header_names`."""
    text, suffix = read_text(path), path.suffix.lower()
    if "\0" in text:
        raise RequestError(f"{path.name} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8 CSV or JSONL.")
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _json_rows(text, limits)
    is_table = suffix in (".csv", ".tsv")
    header = _find_header(text, header_names, "\t" if suffix == ".tsv" else ",")
    if header and (is_table or (header[1] == 0 and header[0] in text.partition("\n")[0])):
        return _table_rows(text, *header)
    if is_table and text.strip():
        first = text.strip().partition("\n")[0][:100]
        raise RequestError(
            f"{path.name} has no header with a column such as {', '.join(list(header_names)[:3])}. It starts with "
            f"{first!r}. Name the column (--prompt-field), or save one prompt a line as .txt."
        )
    return ((line, row.strip()) for line, row in enumerate(text.split("\n"), 1) if row.strip())


def _json_rows(text: str, limits: Limits) -> Rows:
    first, _, rest = text.strip().partition("\n")
    first = first.strip()
    if first == "{" or (first.startswith("[") and not (first.endswith("]") and rest.lstrip().startswith("["))):
        sources = _values_across_lines(text)
    else:
        sources = ((line, row.strip().removesuffix(",")) for line, row in enumerate(text.split("\n"), 1))
    for line, source in sources:
        try:
            if source:
                yield line, limits.parse_json(source, "the row")
        except RequestError as error:
            yield line, RequestError(error.message)


def _values_across_lines(text: str) -> Iterator[tuple[int, str]]:
    """The items of one array, or indented objects one after another."""
    start = len(text) - len(text.lstrip())
    is_array = text[start] == "["
    end, line, counted = start + 1 if is_array else start, 1, 0
    while (start := _BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        if is_array and text[start] == "]" and not text[start + 1 :].strip():
            return
        line, counted = line + text.count("\n", counted, start), start
        try:
            end = json.JSONDecoder().raw_decode(text, start)[1]
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply, or holds a huge number")
            raise RequestError(f"line {getattr(error, 'lineno', line)}: not valid JSON: {cause}") from None
        yield line, text[start:end]
    if is_array:
        raise RequestError(f"line {line}: the JSON array is never closed; the file may be cut short")


def _find_header(text: str, names: Collection[str], usual: str) -> tuple[str, int] | None:
    """The separator, and how many rows stand above the header. A title may hold such a name too, but fewer cells."""
    candidates = []
    for separator in _SEPARATORS:
        rows = islice(csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), _ROWS_ABOVE_HEADER)
        for above, cells in enumerate(rows):
            if any(field_name(cell) in names for cell in cells):
                with_result = sum(bool(cell.strip()) for cell in cells)
                candidates.append(((with_result, len(cells), -above, separator == usual), (separator, above)))
                if with_result > 1:
                    break
    return max(candidates)[1] if candidates else None


def _table_rows(text: str, separator: str, above: int) -> Rows:
    lines = text.split("\n", above + 1)
    # A header typed as `a, b` says that the space belongs to the separator. Otherwise it belongs to the prompt.
    spaced = f"{separator} " in lines[min(above, len(lines) - 1)]
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    line = 1
    try:
        for number, cells in enumerate(reader):
            if number == above:
                header = [cell.strip() for cell in cells]
            elif header and "".join(cells).strip() and [*map(field_name, cells)] != [*map(field_name, header)]:
                yield line, _named_cells(header, cells, separator)
            line = reader.line_num + 1
    except csv.Error as error:
        raise RequestError(f'line {line}: a quote is out of place ({error}). Inside quotes, write " as "".') from None


def _named_cells(header: list[str], cells: list[str], separator: str) -> dict[str, str] | RequestError:
    if "".join(cells[len(header) :]).strip():
        return RequestError(f"{len(cells)} cells under {len(header)} columns; quote text that holds {separator!r}")
    row: dict[str, tuple[str, str]] = {}
    for name, cell in zip(header, cells, strict=False):
        if name and row.setdefault(field_name(name), (name, cell))[1] != cell:
            return RequestError(f"two columns are named {name}")
    return dict(row.values())
