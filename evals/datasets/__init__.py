"""From a file, as its owner has it, to cases."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from evals.datasets.choices import AnswerReader, Readings, letters_of
from evals.datasets.formats import Understood, understand
from evals.datasets.options import ReadOptions
from evals.datasets.row import is_filled
from evals.datasets.rows import read_rows
from evals.datasets.text import display_name
from evals.types.cases import Case
from evals.types.notes import Note
from handler_core.errors import LimitError, RequestError
from handler_core.prompts.fields import field_name
from handler_core.settings import Limits
from handler_core.wording import Hint, list_names

__all__ = ["BUILT_IN_SETS", "PromptSet", "ReadOptions", "read_cases"]

BUILT_IN_SETS = {name: Path(__file__).with_name(f"{name}.jsonl") for name in ("example", "general")}
_SHOWN_FAULTS = 10
_MAX_FAULTS = 10_000  # past this it is the wrong file, and reading on would only take time


@dataclass
class PromptSet:
    name: str
    cases: list[Case] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # the rows that were skipped, and why
    notes: list[Note] = field(default_factory=list)  # what was chosen, guessed or left out
    roles: dict[str, str] = field(default_factory=dict)  # each column to what it became; empty where it was not used

    def describe_faults(self) -> str:
        shown, more = "\n".join(self.faults[:_SHOWN_FAULTS]), len(self.faults) - _SHOWN_FAULTS
        return f"{shown}\nand {more:,} more" if more > 0 else shown

    def describe_columns(self) -> Note:
        by_role = defaultdict(list)
        for name, role in self.roles.items():
            by_role[role].append(name)
        unused = by_role.pop("", None)
        used = "; ".join(f"{list_names(names)} → {role}" for role, names in by_role.items())
        return Note(f"Columns: {used}." + (f" Not used: {list_names(unused)}." if unused else ""), kind="columns")


def read_cases(data: Path | list[Any], options: ReadOptions, limits: Limits) -> PromptSet:
    """`data` is a file, a dataset's id or folder, or rows as a JSON file would hold them."""
    found = PromptSet(display_name(data) if isinstance(data, Path) else "the data")
    reader = _Reader(found, options)
    rows = read_rows(data, options, limits, found.notes)
    if options.max_rows is not None and not options.skip_bad_rows:  # counting is much faster than understanding
        if len(first := list(islice(rows, options.max_rows + 1))) > options.max_rows:
            raise LimitError(
                f"{found.name} has more than {options.max_rows:,} rows. With these sets and repeats, that is past the "
                f"limit of {limits.max_web_outputs:,} outputs (HANDLER_MAX_WEB_OUTPUTS).",
                hint=Hint("Take fewer", "limit"),
            )
        rows = iter(first)
    hint = None
    for number, (line, row) in enumerate(rows, 1):
        try:
            if isinstance(row, RequestError):
                raise row
            reader.add(understand(row, str(number), options, limits))
        except RequestError as error:
            if not reader.is_full:
                found.faults.append(f"line {line}: {error.cause}")
                hint = hint or error.hint
        if (reader.is_full and reader.answers.is_settled) or len(found.faults) >= _MAX_FAULTS:
            break
    if found.faults and not (options.skip_bad_rows and found.cases and len(found.faults) < _MAX_FAULTS):
        hint = Hint("Mend them, or skip them", "skip_bad_rows", (True,)) if found.cases else hint
        raise RequestError(f"{found.name} has rows that cannot be used:\n{found.describe_faults()}", hint=hint)
    if not found.cases:
        raise RequestError(f"{found.name} holds no prompts.")
    reader.finish()
    return found


class _Reader:
    def __init__(self, found: PromptSet, options: ReadOptions) -> None:
        self.answers = AnswerReader(options.answer_as)
        self._found, self._limit = found, options.limit
        self._uses: Counter[str] = Counter()
        self._notes: Counter[str] = Counter()
        self._roles: dict[str, str] = {}
        self._readings: dict[int, Readings] = {}  # by the case's position

    @property
    def is_full(self) -> bool:
        return bool(self._limit and len(self._found.cases) >= self._limit)

    def add(self, understood: Understood) -> None:
        """Past the limit, a row still helps to settle what the answers mean."""
        if understood.readings:
            self.answers.add(understood.readings)
        if self.is_full:
            return
        if understood.readings:
            self._readings[len(self._found.cases)] = understood.readings
        self._found.cases += [self._with_unique_id(case) for case in understood.cases]
        row = understood.row
        self._notes.update(set(row.notes))
        for name, value in row.fields.items():
            if is_filled(value) and not self._roles.get(name):
                self._roles[name] = row.roles.get(name, "")

    def finish(self) -> None:
        found = self._found
        ways, notes = self.answers.resolve()
        for at, readings in self._readings.items():
            found.cases[at] = found.cases[at].model_copy(update={"references": letters_of(readings, ways)})
        found.cases = found.cases[: self._limit]
        written = {field_name(name): name for case in found.cases[:100] for name in case.columns}
        found.roles = {written.get(name, name): role for name, role in self._roles.items()}
        found.notes += notes + [Note(f"{count:,} rows: {note}") for note, count in self._notes.items()]

    def _with_unique_id(self, case: Case) -> Case:
        id = case.id
        while self._uses[id]:
            self._uses[case.id] += 1
            id = f"{case.id}#{self._uses[case.id]}"
        self._uses[id] = 1
        return case if id == case.id else case.model_copy(update={"id": id})
