"""From a file, a dataset or Python values to rows."""

import gzip
import json
import math
import re
import zlib
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Any

from evals.datasets import arrow, tables
from evals.datasets.layouts import NAMES
from evals.datasets.options import ReadOptions
from evals.datasets.paths import nested_rows, root_of
from evals.datasets.shapes import holds_prompt, lists_of_rows, names_any, objects_in, tables_in
from evals.datasets.splits import rows_of_split
from evals.datasets.text import Rows, TypedNumber, decoded, display_name, json_rows, parse_yaml, read_text
from evals.types.notes import Note
from handler_core.errors import LimitError, RequestError
from handler_core.prompts.fields import field_name
from handler_core.settings import Limits
from handler_core.wording import Hint, list_names

_HUB_ID = re.compile(r"([\w-]+/[\w-]+(?:\.\d[\w-]*)*)(?::(\w+))?")
_OTHER_FORMATS = (".xls", ".ods", ".numbers", ".zip", ".tar", ".bz2", ".xz", ".zst", ".arrow", ".xml", ".html", ".toml")
_STRUCTURES = ("parameters", "schema", "answer_schema", "tools", "functions", "arguments")
YAML_GROWTH = 20  # its parser is that much slower and larger than those of the other formats


def read_rows(source: Path | list[Any], options: ReadOptions, limits: Limits, notes: list[Note]) -> Rows:
    """`notes` gets what was chosen or left out on the way."""
    if isinstance(source, list):
        return rows_of_split(_given_rows(source, options, limits), options.split, notes)
    suffix = source.suffix.lower()
    hub = None if source.exists() else _HUB_ID.fullmatch(source.as_posix())
    if source.is_dir() or hub:
        name, split = (hub[1], options.split or hub[2]) if hub else (str(source), options.split)
        return _given_rows(arrow.dataset_rows(name, options.subset, split, limits, notes), options, limits)
    if options.subset:
        notes.append(Note(f"Only a dataset has subsets, so {options.subset} was not used."))
    if suffix == ".parquet":
        return rows_of_split(_given_rows(arrow.parquet_rows(source, limits), options, limits), options.split, notes)
    if suffix in (".xlsx", ".xlsm"):
        return tables.xlsx_rows(source, options, limits, notes)
    if suffix in _OTHER_FORMATS:
        raise RequestError(f"A {suffix} file cannot be read. Save it as JSONL, CSV, xlsx or Parquet.")
    name = display_name(source)
    if suffix == ".gz":
        text, suffix = decoded(_unzipped(source, limits), name, options.encoding), Path(source.stem).suffix.lower()
    else:
        text = read_text(source, options.encoding)
    return _text_rows(text, suffix, name, options, limits, notes)


def rows_under(parents: Rows, path: str, limits: Limits) -> Rows:
    size = 0
    for line, parent in parents:
        try:
            nested = nested_rows(parent, path) if isinstance(parent, dict) else iter([parent])
            for row in nested:
                size += len(str(row))  # each holds a copy of its parents' fields
                limits.enforce("max_unpacked_bytes", size, "the rows, with their parents' fields")
                yield line, row
        except LimitError:
            raise
        except RequestError as error:
            yield line, error


def _unzipped(path: Path, limits: Limits) -> bytes:
    try:
        with gzip.open(path) as file:
            data = file.read(limits.max_unpacked_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise RequestError(f"Cannot unpack {display_name(path)}: {error}") from None
    limits.enforce("max_unpacked_bytes", len(data), "the unpacked file, at least")
    return data


def _text_rows(text: str, suffix: str, name: str, options: ReadOptions, limits: Limits, notes: list[Note]) -> Rows:
    names = options.header_names
    if re.match(r"```\w*\n", text) and text.count("```") == 2 and text.rstrip().endswith("\n```"):
        text = text[text.index("\n") : text.rindex("```")]  # copied from Markdown; the lines keep their numbers
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return _unwrapped(json_rows(text, limits), options, notes)
    starts = re.match(r"(?:\s*(?:---|#.*)\n)*\s*(?:- +(\w+):\s|\w+:\s*\n\s*- )", text[:10_000])
    if suffix in (".yaml", ".yml") or (starts and (starts[1] or "vars") in (*names, "vars", "id", "description")):
        limits.enforce("max_unpacked_bytes", YAML_GROWTH * len(text), "the YAML file, once it is read")
        found = parse_yaml(text)
        rows = found if isinstance(found, list) else [found] if found else []
        return _unwrapped(_given_rows(rows, options, limits), options, notes)
    return rows_of_split(_table_or_lines(text, suffix, name, options, notes), options.split, notes)


def _table_or_lines(text: str, suffix: str, name: str, options: ReadOptions, notes: list[Note]) -> Rows:
    names = options.header_names
    if columns := options.mapping.columns:
        return tables.headless_rows(text, columns, notes)
    is_table = suffix in (".csv", ".tsv")
    header = tables.find_header(text, names, "\t" if suffix == ".tsv" else ",")
    if header and (is_table or (header[1] == 0 and header[0] in text.partition("\n")[0])):
        return tables.csv_rows(text, *header)
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if lines and (is_table or tables.looks_like_a_quiz([line for _, line in lines[:20]])):
        raise tables.no_header(name, tables.top_rows(text).values(), names)
    return iter(lines)


def _unwrapped(rows: Rows, options: ReadOptions, notes: list[Note]) -> Rows:
    """Find the rows inside a file that is one object, and no row itself."""
    first, names = list(islice(rows, 2)), options.header_names
    whole = first[0][1] if len(first) == 1 else None
    is_request = isinstance(whole, dict) and names_any(whole, ("inputs", "instances"))
    found = (
        dict(tables_in(whole, names)) if isinstance(whole, dict) and not (is_request or options.mapping.rows) else {}
    )
    found = {path: table for path, table in found.items() if _has_prompts(table[0], names)} or found
    if not (found and isinstance(whole, dict)):
        return rows_of_split(chain(first, rows), options.split, notes)
    named = [path for path in found if options.split in (path, *path.split("."))]
    if len(named or found) > 1:
        hint = Hint("Choose one", "split", (*found,)[:4])
        raise RequestError(f"The file holds several lists of rows: {list_names(found)}.", hint=hint)
    (path,) = named or found
    if path and (others := [name for name in whole if name != root_of(path)]):
        notes.append(Note(f"Read the rows under {path}. Not used: {list_names(others)}."))
    table = enumerate(found[path], 1)
    return table if named else rows_of_split(table, options.split, notes, [path] if path else [])


def _has_prompts(row: Any, names: list[str]) -> bool:
    inner = [*objects_in(row), *lists_of_rows(row)] if isinstance(row, dict) else []
    return not isinstance(row, dict) or any(holds_prompt(fields, names) for fields in [row, *dict(inner).values()])


def _as_typed(value: Any, records: set[str], name: str = "") -> Any:
    """Keep the spelling of YAML's numbers, except inside a record, whose numbers are compared as numbers."""
    if isinstance(value, dict):
        is_record = field_name(name) in records
        return value if is_record else {key: _as_typed(inner, records, key) for key, inner in value.items()}
    if isinstance(value, list):
        return [_as_typed(item, records, name) for item in value]
    return value.text if isinstance(value, TypedNumber) else value


def _given_rows(rows: Iterable[Any], options: ReadOptions, limits: Limits) -> Rows:
    """Turn Python's values into the JSON that a file would hold. A missing value, pandas' NaN, is left out."""
    records = {*NAMES.answers, *map(field_name, options.mapping.answer_paths), *_STRUCTURES}
    for number, row in enumerate(rows, 1):
        if isinstance(row, dict):
            row = {name: value for name, value in row.items() if not (isinstance(value, float) and math.isnan(value))}
        try:
            yield number, limits.parse_json(json.dumps(_as_typed(row, records), default=_as_json), "the row")
        except RequestError as error:
            yield number, RequestError(error.message)
        except (TypeError, ValueError, RecursionError) as error:
            yield number, RequestError(f"cannot be stored as JSON: {error}")


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes) or hasattr(value, "getpixel"):
        raise TypeError("it holds an image or other bytes, and only text can be evaluated")
    return value.tolist() if hasattr(value, "tolist") else str(value)  # arrays, dates and decimals
