"""From a file, as its owner has it, to cases."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from evals.datasets.cells import is_filled, texts_in_cell
from evals.datasets.choices import AnswerReader, letters_of
from evals.datasets.conversations import answer_of, is_message, read_history
from evals.datasets.doubts import doubts_about
from evals.datasets.formats import Reading, Understood, is_stored_case, understand
from evals.datasets.layouts import NAMES, layout_of
from evals.datasets.options import ReadOptions
from evals.datasets.paths import has
from evals.datasets.roles import LEFT_OUT, OPTIONS, REFERENCE, SYSTEM, VERDICT
from evals.datasets.sources import read_rows, rows_under
from evals.datasets.tables import UnknownHeaderError
from evals.datasets.text import Rows, display_name
from evals.datasets.whole_file import settled
from evals.types.cases import Case
from evals.types.mapping import FieldMapping
from evals.types.notes import Note
from handler_core.errors import LimitError, RequestError
from handler_core.prompts.fields import field_name, fields_in
from handler_core.settings import Limits
from handler_core.wording import Hint, counted, list_names

__all__ = [
    "BUILT_IN_SETS",
    "PromptSet",
    "ReadOptions",
    "answer_of",
    "column_names",
    "is_message",
    "read_cases",
    "read_history",
    "read_rows",
]

BUILT_IN_SETS = {name: Path(__file__).with_name(f"{name}.jsonl") for name in ("example", "general")}
_SHOWN_FAULTS = 10
_MAX_FAULTS = 10_000  # past this it is the wrong file, and reading on would only take time
_FIRST_ROWS = 20  # by which a layout is recognised
_SURVEYED_ROWS = 20_000  # are read even past a limit, since the classes and the scorer are the whole file's


@dataclass
class PromptSet:
    name: str
    cases: list[Case] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # the rows that were skipped, and why
    notes: list[Note] = field(default_factory=list)  # what was chosen, guessed or left out
    roles: dict[str, str] = field(default_factory=dict)  # each column to what it became; empty where it was not used
    mapping: FieldMapping = field(default_factory=FieldMapping)  # as stated, and as found
    layout: str = ""
    surveyed: list[Case] = field(default_factory=list)  # the cases, and those past the limit that were read too

    def describe_faults(self) -> str:
        has_one_cause = len({fault.partition(": ")[2] for fault in self.faults}) == 1
        count = 2 if has_one_cause else _SHOWN_FAULTS
        shown, more = "\n".join(self.faults[:count]), len(self.faults) - count
        return f"{shown}\nand {more:,} more" if more > 0 else shown

    def describe_columns(self) -> Note:
        by_role = defaultdict(list)
        for name, role in self.roles.items():
            by_role[role].append(name)
        unused = by_role.pop("", None)
        used = "; ".join(f"{list_names(names)} → {role}" for role, names in by_role.items())
        layout = f", by the layout of {self.layout}" if self.layout else ""
        rows = f"Rows: {self.mapping.rows}. " if self.mapping.rows else ""
        not_used = f" Not used: {list_names(unused)}." if unused else ""
        return Note(f"{rows}Columns{layout}: {used}.{not_used}", kind="columns")


def read_cases(data: Path | list[Any], options: ReadOptions, limits: Limits) -> PromptSet:
    """`data` is a file, a dataset's id or folder, or rows as a JSON file would hold them."""
    found = PromptSet(display_name(data) if isinstance(data, Path) else "the data")
    rows, reading = _recognised(read_rows(data, options, limits, found.notes), options, limits)
    if options.max_rows is not None and not options.skip_bad_rows:  # counting is much faster than understanding
        if len(first := list(islice(rows, options.max_rows + 1))) > options.max_rows:
            raise LimitError(
                f"{found.name} has more than {options.max_rows:,} rows. With these sets and repeats, that is past the "
                f"limit of {limits.max_web_outputs:,} outputs (HANDLER_MAX_WEB_OUTPUTS).",
                hint=Hint("Take fewer", "limit"),
            )
        rows = iter(first)
    hint, reader = None, _Reader(found, reading)
    for number, (line, row) in enumerate(rows, 1):
        try:
            if isinstance(row, RequestError):
                raise row
            reader.add(understand(row, str(number), reading))
        except RequestError as error:
            if not reader.is_full:
                found.faults.append(f"line {line}: {error.cause}")
                hint = hint or error.hint
        if len(found.faults) >= _MAX_FAULTS or (reader.is_full and not options.is_test_data):
            break
        if reader.is_full and number >= _SURVEYED_ROWS:
            found.notes.append(Note(f"The classes and the scorer are those of the first {number:,} rows."))
            break
    if found.faults and not (options.skip_bad_rows and found.cases and len(found.faults) < _MAX_FAULTS):
        hint = Hint("Mend them, or skip them", "skip_bad_rows", (True,)) if found.cases else hint
        raise RequestError(f"{found.name} has rows that cannot be used:\n{found.describe_faults()}", hint=hint)
    if not found.cases:
        raise RequestError(f"{found.name} holds no prompts.")
    reader.finish()
    return found


def column_names(data: Path, options: ReadOptions, limits: Limits) -> list[str]:
    """List the columns of the first rows, even where their roles are unclear."""
    try:
        rows, _ = _recognised(read_rows(data, options, limits, []), options, limits)
    except UnknownHeaderError as error:
        return [*dict.fromkeys(error.cells)]
    first = (row for _, row in islice(rows, _FIRST_ROWS) if isinstance(row, dict))
    return [*{str(name): None for row in first for name in (row["columns"] if is_stored_case(row) else row)}]


def _recognised(rows: Rows, options: ReadOptions, limits: Limits) -> tuple[Rows, Reading]:
    """The rows where the mapping says that they are, and how to read them."""
    first = list(islice(rows, _FIRST_ROWS))
    sample, rows = [row for _, row in first if isinstance(row, dict)], chain(first, rows)
    if any(map(is_stored_case, sample)):
        return rows, Reading(options, limits, layout_of([], options.mapping), frozenset())
    templates = [*filter(None, options.templates)]
    layout = layout_of(sample, options.mapping, templates)
    if path := options.mapping.rows or layout.mapping.rows:
        rows = rows_under(rows, path, limits)
        first = list(islice(rows, _FIRST_ROWS))
        sample, rows = [row for _, row in first if isinstance(row, dict)], chain(first, rows)
        layout = layout_of(sample, options.mapping.model_copy(update={"rows": path}), templates)
        layout = layout.model_copy(update={"mapping": layout.mapping.model_copy(update={"rows": path})})
    return rows, Reading(options, limits, layout, list_columns(sample))


def list_columns(sample: list[dict[str, Any]]) -> frozenset[str]:
    """Find the columns that pandas saved from lists of texts. An answer may be meant as that very list."""
    if not all(isinstance(cell, str) for row in sample for cell in row.values()):
        return frozenset()
    lists: dict[str, list[list[str] | None]] = defaultdict(list)
    for row in sample:
        for name, cell in row.items():
            lists[name] += [texts_in_cell(cell)] if is_filled(cell) else []
    return frozenset(
        name for name, cells in lists.items() if cells and None not in cells and field_name(name) not in NAMES.answers
    )


class _Reader:
    def __init__(self, found: PromptSet, reading: Reading) -> None:
        self._found, self._reading, self._options = found, reading, reading.options
        self._answers = AnswerReader(reading.options.mapping.answer_as, reading.layout.mapping.answer_as)
        self._uses: Counter[str] = Counter()
        self._rows: list[Understood] = []
        self._notes: Counter[str] = Counter()
        self._roles: dict[str, str] = {}

    @property
    def is_full(self) -> bool:
        return bool(self._options.limit and len(self._found.cases) >= self._options.limit)

    def add(self, understood: Understood) -> None:
        if understood.readings:
            self._answers.add(understood.readings)
        understood.cases = [self._with_unique_id(case) for case in understood.cases]
        self._rows.append(understood)
        if self.is_full:
            return
        self._found.cases += understood.cases
        row = understood.row
        self._notes.update(set(row.notes))
        for name, value in row.fields.items():
            if is_filled(value) and not self._roles.get(name):
                self._roles[name] = row.roles.get(name, "").removeprefix(LEFT_OUT)

    def finish(self) -> None:
        found, options, layout = self._found, self._options, self._reading.layout
        ways, notes = self._answers.resolve()
        for read in self._rows:
            if read.readings:
                read.cases = [read.cases[0].model_copy(update={"references": letters_of(read.readings, ways)})]
        found.surveyed, of_file = settled([case for read in self._rows for case in read.cases], options.mapping)
        remaining, notes = iter(found.surveyed), notes + of_file
        for read in self._rows:
            read.cases = [*islice(remaining, len(read.cases))]
        found.cases = found.surveyed[: options.limit]
        for path in [*options.mapping.paths, *options.replies]:
            if not (fields_in(path) or self._any_row_has(path)):
                raise RequestError(f"No row has {path[:60]!r}. The first has {list_names(found.cases[0].columns)}.")
        written = {field_name(name): name for case in found.cases[:100] for name in case.columns}
        written |= {field_name(path): path for path in self._reading.mapping.paths if field_name(path) not in written}
        found.roles = {written.get(name, name): role for name, role in self._roles.items()}
        found.layout, found.mapping = layout.name, self._mapping(ways)
        found.notes += [Note(layout.note)] if layout.note else []
        found.notes += notes + [Note(f"{counted(count, 'row')}: {note}") for note, count in self._notes.items()]
        if options.is_test_data:
            found.notes += doubts_about(self._rows, options, self._reading.mapping)

    def _mapping(self, ways: list[str]) -> FieldMapping:
        """Return the mapping with the roles that were found by name, so that a user can state it as it is."""
        rows = [read.row for read in self._rows]
        by_role = defaultdict(list)
        for name, role in self._found.roles.items():
            by_role[role].append(name)
        parts = max((row.parts for row in rows), key=len)
        found: dict[str, Any] = {"options": by_role[OPTIONS]}
        if all({*row.parts} <= {*parts} and row.parts for row in rows):
            found["prompt"] = parts
        if not (
            self._reading.mapping.record or by_role[VERDICT] or any(read.cases[0].follow_ups for read in self._rows)
        ):
            found["reference"] = by_role[REFERENCE] if by_role[OPTIONS] or not self._rows[0].readings else []
        found |= {key: by_role[role][0] for key, role in (("id", "id"), ("system", SYSTEM)) if by_role[role]}
        answer_as = ways[0] if by_role[OPTIONS] and len(ways) == 1 else None
        mapping = self._reading.mapping
        present = {  # a layout may name more than this file has
            role: [path for path in getattr(mapping, role) if fields_in(path) or self._any_row_has(path)]
            for role in ("prompt", "context", "reference")
        }
        stated = mapping.model_copy(update=present | {"answer_as": answer_as})
        return stated.over(FieldMapping.model_construct(**found))

    def _any_row_has(self, path: str) -> bool:
        return any(has(case.columns, path) for case in self._found.surveyed)

    def _with_unique_id(self, case: Case) -> Case:
        id = case.id
        while self._uses[id]:
            self._uses[case.id] += 1
            id = f"{case.id}#{self._uses[case.id]}"
        self._uses[id] = 1
        return case if id == case.id else case.model_copy(update={"id": id})
