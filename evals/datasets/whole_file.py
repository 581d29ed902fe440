"""What only all rows together show of their references."""

import json
import re
from typing import Any

from evals.datasets.cells import is_filled
from evals.datasets.references import HIDDEN
from evals.types.cases import Case
from evals.types.mapping import FieldMapping
from evals.types.notes import Note

_NUMBER = re.compile(r"-?(?:0|[1-9]\d{0,14})(?:\.\d+|,\d{1,2})?")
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
    """A spreadsheet's cells are all text. A column is numbers, or true and false, if each of its cells is."""
    records = {case.id: json.loads(case.references[0]) for case in cases if case.references}
    has_text_cells = all(isinstance(value, str | None) for record in records.values() for value in record.values())
    for path in paths if has_text_cells else ():
        cells = [record[path].strip() for record in records.values() if is_filled(record[path])]
        are_numbers, are_truths = all(map(_NUMBER.fullmatch, cells)), all(cell.lower() in _TRUTHS for cell in cells)
        for record in (record for record in records.values() if record[path] is not None):
            cell = record[path].strip()
            record[path] = _as_number(cell) if are_numbers else _TRUTHS[cell.lower()] if are_truths else cell
    typed = {id: [json.dumps(record, ensure_ascii=False)] for id, record in records.items()}
    return [
        case.model_copy(update={"references": typed.get(case.id, []), "is_untyped": has_text_cells}) for case in cases
    ]


def _as_number(cell: str) -> Any:
    return json.loads(cell.replace(",", "."))
