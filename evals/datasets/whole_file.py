"""What only all rows together show of their references."""

import json
import re
from contextlib import suppress
from typing import Any

from babel.numbers import NumberFormatError, parse_decimal

from evals.datasets.cells import is_filled
from evals.datasets.references import HIDDEN
from evals.types.cases import Case
from evals.types.mapping import FieldMapping
from evals.types.notes import Note

_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:[.,]\d+)*")  # one with a leading zero is a code
_TRUTHS = {"true": True, "false": False}


def settled(cases: list[Case], mapping: FieldMapping) -> tuple[list[Case], list[Note]]:
    if mapping.record:
        return _with_typed_records(cases, mapping.record), []
    references = [reference for case in cases for reference in case.references]
    if len(references) > 1 and {reference.removesuffix(".0") for reference in references} == {HIDDEN}:
        note = Note(f"Every label is {HIDDEN}, as in a test split whose labels are hidden, so there are no references.")
        return [case.model_copy(update={"references": [], "labels": None}) for case in cases], [note]
    if not references or all(reference.startswith("[") for reference in references):  # then an empty list is one too
        empty = {"is_unanswerable": False, "references": ["[]"] if references else []}
        return [case.model_copy(update=empty) if case.is_unanswerable else case for case in cases], []
    count = sum(case.is_unanswerable for case in cases)
    return cases, [
        Note(f"{count:,} rows have an empty list as their answer, so a right reply declines.")
    ] if count else []


def _with_typed_records(cases: list[Case], paths: list[str]) -> list[Case]:
    """Give a spreadsheet's cells, which are all texts or lists, the types that their columns show."""
    records = {case.id: json.loads(case.references[0]) for case in cases if case.references}
    values = [value for record in records.values() for value in record.values()]
    has_text_cells = all(isinstance(value, str | list | None) for value in values)
    for path in paths if has_text_cells else ():
        with_text = [record for record in records.values() if isinstance(record[path], str)]
        by_text = _typed([record[path].strip() for record in with_text if is_filled(record[path])])
        for record in with_text:
            record[path] = by_text.get(record[path].strip(), record[path].strip())
    typed = {id: [json.dumps(record, ensure_ascii=False)] for id, record in records.items()}
    return [
        case.model_copy(update={"references": typed.get(case.id, []), "is_untyped": has_text_cells}) for case in cases
    ]


def _typed(cells: list[str]) -> dict[str, Any]:
    """Map a column's cells to true and false, or to numbers, as most of them are written. "n/a" stays a text."""
    if all(cell.lower() in _TRUTHS for cell in cells):
        return {cell: _TRUTHS[cell.lower()] for cell in cells}
    with_digits = [cell for cell in cells if any(map(str.isdigit, cell))]
    if 2 * len(with_digits) <= len(cells) or not all(map(_NUMBER.fullmatch, with_digits)):
        return {}
    usual, other = sorted((_numbers(with_digits, locale) for locale in ("en", "de")), key=len, reverse=True)
    return other | usual if (other | usual).keys() == {*with_digits} else {}


def _numbers(cells: list[str], locale: str) -> dict[str, Any]:
    found = {}
    for cell in cells:
        with suppress(NumberFormatError):
            found[cell] = json.loads(f"{parse_decimal(cell, locale, strict=True):f}")
    return found
