"""The user's file again, with a review's corrections written into its own columns."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from evals.datasets import ReadOptions, read_rows
from evals.datasets.cells import texts_in_cell
from evals.datasets.paths import root_of, value_at
from evals.datasets.references import texts_of
from evals.runs.stored import StoredRun
from evals.types.cases import Case
from evals.types.mapping import FieldMapping
from handler_core.errors import HandlerError
from handler_core.prompts.fields import as_text, field_name
from handler_core.settings import Limits
from handler_core.wording import counted, list_names

Row = dict[str, Any]


def corrected_rows(run: StoredRun) -> tuple[list[Row], list[str]]:
    """Return the file's rows and notes on them. A column keeps its one type, so that a dataset can load them."""
    cases = [case for case in run.all_cases if case.columns and not case.id.startswith("added-")]
    if not cases:
        return [case.as_json() for case in run.all_cases], ["No file had these rows, so they have our own columns."]
    rows, notes = _rows_of_file(run, cases)
    if added := len(run.all_cases) - len(cases):
        notes.append(f"Left out: {counted(added, 'row')} that the file does not have.")
    mapping, known = run.manifest.mapping, {_key(case.columns): case for case in [*_examples(run), *cases]}
    pairs = [(row, known.get(_key(row))) for row in rows]
    written = [_with_correction(row, case, mapping) if case else (row, True) for row, case in pairs]
    if not (unfit := [case.id for (_, case), (_, fits) in zip(pairs, written, strict=True) if case and not fits]):
        return [row for row, _ in written], notes
    name = "reviewed_references" if any("references" in map(field_name, row) for row in rows) else "references"
    notes.append(
        f"The file's own columns cannot hold all right answers of these cases: {list_names(unfit)}. "
        f"So the new column {name} lists those of every row. To evaluate on this file, make it the reference."
    )
    return [
        row | {name: case.references if case else _own_references(row, mapping)}
        for (row, _), (_, case) in zip(written, pairs, strict=True)
    ], notes


def _key(row: object) -> str:
    return json.dumps(row, sort_keys=True, default=str)


def _rows_of_file(run: StoredRun, cases: list[Case]) -> tuple[list[Row], list[str]]:
    """Read the file again, since a run leaves out examples and rows past its limit. It must still hold the cases."""
    spec, source = run.spec, run.spec.data if isinstance(run.spec.data, list) else Path(run.spec.data)
    templates = tuple(dict.fromkeys(eval_set.template or None for eval_set in run.sets))
    options = ReadOptions(spec.stated_mapping, spec.split, templates=templates, encoding=spec.encoding)
    with suppress(HandlerError, OSError):
        read = [row for _, row in read_rows(source, options, Limits(), [])] if _is_at_hand(source) else []
        rows = [row for row in read if isinstance(row, dict)]
        if {_key(case.columns) for case in cases} <= {*map(_key, rows)}:
            unread = len(read) - len(rows)
            return rows, [f"Left out: {counted(unread, 'row')} that cannot be read."] if unread else []
    kept = [*_examples(run), *cases]
    if all(case.id.isdecimal() for case in kept) and not run.manifest.mapping.id:  # then an id is the row's place
        kept.sort(key=lambda case: int(case.id))
    note = (
        f"These are the rows of {run.manifest.source} that the run has kept. The file itself could not be read again, "
        "because it has changed or gone, or because this run was made from another run."
    )
    return [case.columns for case in kept], [note]


def _is_at_hand(source: Path | list[Any]) -> bool:
    return isinstance(source, list) or source.is_file()


def _examples(run: StoredRun) -> list[Case]:
    """Return the file's own rows that became few-shot examples, and are therefore no cases."""
    ids, columns = {case.id for case in run.all_cases}, [case.columns.keys() for case in run.all_cases[:100]]
    found: dict[str, Case] = {}
    for eval_set in run.sets:
        if isinstance(eval_set.shots, int) or eval_set.shots == eval_set.example_rows:  # not those of another file
            found |= {case.id: case for case in map(Case.model_validate, eval_set.example_rows)}
    return [case for case in found.values() if case.id not in ids and case.columns.keys() in columns]


def _own_references(row: Row, mapping: FieldMapping) -> list[str]:
    return [text for path in mapping.answer_paths for text in texts_of(value_at(row, path))]


def _with_correction(row: Row, case: Case, mapping: FieldMapping) -> tuple[Row, bool]:
    """Return the row with its correction, and whether it now holds all of its right answers."""
    if case.file_references is None:
        return row, True
    if mapping.record:
        return _with_record(row, case)
    roots = {field_name(root_of(path)) for path in mapping.answer_paths}
    for name in (name for name in reversed(row) if field_name(name) in roots or (not roots and _is_nested(row[name]))):
        for cell, fits in _rewritten(row[name], case, mapping):
            changed = row | {name: cell}
            if len(mapping.answer_paths) != 1 or _own_references(changed, mapping) != _own_references(row, mapping):
                return changed, fits
    return row, False


def _is_nested(value: object) -> bool:
    return isinstance(value, list | dict)


def _with_record(row: Row, case: Case) -> tuple[Row, bool]:
    """Write a JSON answer into the columns that it is made of."""
    old, new = (json.loads(references[0]) for references in (case.as_in_file.references or ["{}"], case.references))
    if not isinstance(new, dict):
        return row, False
    names = {field_name(name): name for name in row}
    changes = {names.get(field_name(path)): new.get(path) for path in old | new if new.get(path) != old.get(path)}
    cells = {name: _like(row[name], as_text(value)) for name, value in changes.items() if name}
    is_whole = None not in changes and all(cells[name] is not None or changes[name] is None for name in cells)
    return row | cells, is_whole and len(case.references) == 1


def _rewritten(value: Any, case: Case, mapping: FieldMapping) -> Iterator[tuple[Any, bool]]:
    """Yield the value with the correction in each place that holds the file's answer, the last place first."""
    if found := _in_its_place(value, case, mapping):
        yield found
    elif isinstance(value, list):
        for at in reversed(range(len(value))):
            yield from (
                ([*value[:at], new, *value[at + 1 :]], fits) for new, fits in _rewritten(value[at], case, mapping)
            )
    elif isinstance(value, dict) and "answer_start" not in value:  # a position would go on pointing at the old text
        for name in reversed(value):
            yield from ((value | {name: new}, fits) for new, fits in _rewritten(value[name], case, mapping))


def _in_its_place(cell: Any, case: Case, mapping: FieldMapping) -> tuple[Any, bool] | None:
    """Return what takes the place of a cell that is the file's answer, and whether that says all."""
    is_list = isinstance(cell, list) and not any(map(_is_nested, cell))
    if case.labels is not None:
        if is_list:
            labels = [_like(cell[0] if cell else "", label) for label in case.labels]
            return (None, False) if None in labels else (labels, True)
        return (_listed_like(cell, case.labels), True) if isinstance(cell, str) else None
    written = [as_text(entry).strip() for entry in (cell if is_list else [cell])]
    for spelling in _spellings(case, mapping):
        old, new = ([spelling.get(text, text) for text in each.references] for each in (case.as_in_file, case))
        if [text.strip() for text in old] == written:
            cells = [_like(cell[0] if is_list else cell, text) for text in (new if is_list else new[:1])]
            if is_list:
                return (None, False) if None in cells else (cells, True)
            return cells[0], cells[0] is not None and len(new) == 1
        if is_list and old == [as_text(cell)]:  # the whole list is the one answer
            return (whole := _like(cell, new[0])), whole is not None and len(new) == 1
    return None


def _spellings(case: Case, mapping: FieldMapping) -> list[dict[str, str]]:
    """Return each way in which the file may write the letter of an option."""
    if not case.options:
        return [{}]
    places = range(len(case.options))
    ways: dict[str, list[Iterable[str]]] = {
        "letter": [case.letters, map(str.lower, case.letters)],
        "text": [case.options],
        "index0": [map(str, places)],
        "index1": [(str(at + 1) for at in places)],
    }
    chosen = (marks for way, each in ways.items() if mapping.answer_as in (None, way) for marks in each)
    return [dict(zip(case.letters, marks, strict=True)) for marks in chosen]


def _listed_like(cell: str, labels: list[str]) -> str:
    if texts_in_cell(cell) is not None:
        return json.dumps(labels, ensure_ascii=False)
    return next((mark for mark in ("; ", ";", "|", "\n", ", ", ",") if mark in cell), ", ").join(labels)


def _like(old: Any, text: str) -> Any:
    """Convert a text to the type of the cell that it replaces. Return None where that cannot hold it."""
    if old is None or isinstance(old, str):
        return text
    with suppress(ValueError, RecursionError):
        return new if _has_type_of(old, new := json.loads(text.lower() if isinstance(old, bool) else text)) else None
    return None


def _has_type_of(old: Any, new: Any) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_has_type_of(old[name], new[name]) for name in old.keys() & new.keys())
    if isinstance(old, list) and isinstance(new, list):
        return all(_has_type_of(first, entry) for first in old[:1] for entry in new)
    return old is None or new is None or type(old) is type(new) or {type(old), type(new)} == {int, float}
