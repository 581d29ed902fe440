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
from evals.datasets.layouts import layout_of
from evals.datasets.options import ReadOptions
from evals.datasets.paths import nested_rows
from evals.datasets.text import Rows, decoded, display_name, json_rows, parse_yaml, read_text
from evals.types.notes import Note
from handler_core.errors import LimitError, RequestError
from handler_core.prompts.fields import field_name
from handler_core.settings import Limits
from handler_core.wording import Hint, list_names

_HUB_ID = re.compile(r"([\w-]+/[\w-]+(?:\.\d[\w-]*)*)(?::(\w+))?")
_OTHER_FORMATS = (".xls", ".ods", ".numbers", ".zip", ".tar", ".bz2", ".xz", ".zst", ".arrow", ".xml", ".html", ".toml")
YAML_GROWTH = 20  # its parser is that much slower and larger than those of the other formats


def read_rows(source: Path | list[Any], options: ReadOptions, limits: Limits, notes: list[Note]) -> Rows:
    """`notes` gets what was chosen or left out on the way."""
    if isinstance(source, list):
        return _given_rows(source, limits)
    suffix = source.suffix.lower()
    if source.is_dir():
        return _given_rows(arrow.dataset_rows(str(source), options.subset, options.split, limits, notes), limits)
    if not source.exists() and (hub := _HUB_ID.fullmatch(source.as_posix())):
        return _given_rows(arrow.dataset_rows(hub[1], options.subset, options.split or hub[2], limits, notes), limits)
    if options.subset:
        notes.append(Note(f"Only a dataset has subsets, so {options.subset} was not used."))
    if suffix == ".parquet":
        notes += _unused_split(options)
        return _given_rows(arrow.parquet_rows(source, limits), limits)
    if suffix in (".xlsx", ".xlsm"):
        return tables.xlsx_rows(source, options, limits, notes)
    if suffix in _OTHER_FORMATS:
        raise RequestError(f"A {suffix} file cannot be read. Save it as JSONL, CSV, xlsx or Parquet.")
    name = display_name(source)
    if suffix == ".gz":
        return _text_rows(
            decoded(_unzipped(source, limits), name, notes),
            Path(source.stem).suffix.lower(),
            name,
            options,
            limits,
            notes,
        )
    return _text_rows(read_text(source, notes), suffix, name, options, limits, notes)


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
        found = parse_yaml(text, notes)
        rows = found if isinstance(found, list) else [found] if found else []
        return _unwrapped(_given_rows(rows, limits), options, notes)
    notes += _unused_split(options)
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
    """A file that is one object, and no row itself, may hold its rows in a list."""
    first = list(islice(rows, 2))
    whole = first[0][1] if len(first) == 1 else None
    chosen = _list_of_rows(whole, options) if isinstance(whole, dict) else None
    if chosen != options.split:
        notes += _unused_split(options)
    if not (chosen and whole):
        return chain(first, rows)
    if others := [name for name in whole if name != chosen]:
        notes.append(Note(f"Read the rows under {chosen}. Not used: {list_names(others)}."))
    return enumerate(whole[chosen], 1)


def _list_of_rows(whole: dict[str, Any], options: ReadOptions) -> str | None:
    if options.mapping.rows or layout_of([whole], options.mapping).mapping.rows:
        return None
    lists = [name for name, value in whole.items() if isinstance(value, list) and value and _are_rows(value, options)]
    if not lists or any(field_name(name) in options.header_names for name in whole if name not in lists):
        return None
    if len(lists) > 1 and options.split not in lists:
        raise RequestError(
            f"The file holds several lists of rows: {list_names(lists)}.", hint=Hint("Choose one", "split")
        )
    chosen = options.split if options.split in lists else lists[0]
    return None if field_name(chosen) in ("inputs", "instances") else chosen


def _unused_split(options: ReadOptions) -> list[Note]:
    return [Note(f"The file has no split {options.split}, so all its rows were read.")] if options.split else []


def _are_rows(values: list[Any], options: ReadOptions) -> bool:
    names = {*options.header_names, "vars"}
    return (
        all(isinstance(item, dict) for item in values)
        and "role" not in values[0]
        and any(field_name(name) in names for name in values[0])
    )


def _given_rows(rows: Iterable[Any], limits: Limits) -> Rows:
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
    if isinstance(value, bytes) or hasattr(value, "getpixel"):
        raise TypeError("it holds an image or other bytes, and only text can be evaluated")
    return value.tolist() if hasattr(value, "tolist") else str(value)  # arrays, dates and decimals
