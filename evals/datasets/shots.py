"""Few-shot examples: from another file, from rows that are given, or from the data's own first rows."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from evals.datasets import ReadOptions, read_cases
from evals.types.cases import Case
from evals.types.notes import Note
from evals.types.sets import EvalSet, sent_fields
from handler_core.errors import RequestError
from handler_core.settings import Limits
from handler_core.wording import counted

MAX_SHOTS = 200


@dataclass
class Shots:
    options: ReadOptions
    limits: Limits
    may_read_files: bool
    own_rows: list[Case] = field(default_factory=list)
    _read: dict[str, list[Case]] = field(default_factory=dict)

    def set_aside(self, sets: list[EvalSet], cases: list[Case]) -> tuple[list[Case], list[Note]]:
        """The cases that are no set's example, and notes on the others. All sets lose the same, so they pair."""
        count, notes = own_rows_needed(sets), []
        self.own_rows = [case for case in cases if case.references][:count]
        if count:
            if len(self.own_rows) < count:
                raise RequestError(f"takes {count} rows with a reference; the data has {len(self.own_rows)}", "shots")
            ids = ", ".join(case.id for case in self.own_rows[:10])
            notes.append(
                Note(f"The first {count} rows with a reference are few-shot examples, and are left out: {ids}.")
            )
        fields = sent_fields(sets)
        shown = {case.identity(fields) for eval_set in sets for case in self.cases_for(eval_set)}
        left = [case for case in cases if case.identity(fields) not in shown] if shown else cases
        if (repeated := len(cases) - len(left) - count) > 0:
            notes.append(
                Note(f"{counted(repeated, 'row is', 'rows are')} left out: the few-shot examples hold their answers.")
            )
        if not left:
            raise RequestError("leave no row to evaluate", "shots")
        return left, notes

    def cases_for(self, eval_set: EvalSet) -> list[Case]:
        shots = eval_set.shots
        if not shots or eval_set.nearest:
            return []
        if isinstance(shots, int):
            return self.own_rows[:shots]
        if (key := repr(shots)) not in self._read:
            try:
                self._read[key] = self._from_source(shots)
            except RequestError as error:
                raise error.within("shots") from None
        return self._read[key]

    def _from_source(self, shots: str | list[object]) -> list[Case]:
        source: Path | list[object]
        if isinstance(shots, list):
            source, count = shots, None
        elif not self.may_read_files:
            raise RequestError("from the web, give a number of the data's own rows, or the examples as rows")
        elif with_count := re.fullmatch(r"(.+):([1-9]\d{0,5})", shots):
            source, count = Path(with_count[1]), int(with_count[2])
        else:
            source, count = Path(shots), None
        options = replace(
            self.options,
            mapping=self.options.mapping.model_copy(update={"id": ""}),
            replies=(),
            limit=count or MAX_SHOTS + 1,
            max_rows=None,
            split=None,
            subset=None,
            is_test_data=False,
        )
        cases = read_cases(source, options, self.limits).cases
        if len(cases) > MAX_SHOTS:
            raise RequestError(f"a prompt takes at most {MAX_SHOTS} examples; write FILE:5 for a file's first five")
        if count and len(cases) < count:
            raise RequestError(f"{count} examples were asked for, and the file has {len(cases)}")
        if unanswered := next((case for case in cases if not case.references), None):
            raise RequestError(f"row {unanswered.id} has no reference to show as its answer")
        return cases


def own_rows_needed(sets: list[EvalSet]) -> int:
    count = max((each.shots for each in sets if isinstance(each.shots, int) and not each.nearest), default=0)
    if max(count, *(eval_set.nearest for eval_set in sets)) > MAX_SHOTS:
        raise RequestError(f"a prompt takes at most {MAX_SHOTS} examples", "shots")
    return count
