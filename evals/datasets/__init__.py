"""From a prompt file, as its owner has it, to cases."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evals.cases import Case
from evals.datasets.formats import ReadOptions, cases_of
from evals.datasets.rows import display_name, given_rows, read_rows
from handler_core.errors import RequestError
from handler_core.settings import Limits

__all__ = ["EXAMPLE", "PromptSet", "ReadOptions", "read_cases"]

EXAMPLE = Path(__file__).with_name("example.jsonl")
_SHOWN_FAULTS = 10
_MAX_FAULTS = 10_000  # past this it is the wrong file, and reading on would only take time


@dataclass
class PromptSet:
    name: str
    cases: list[Case] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # the rows that were skipped, and why

    def describe_faults(self) -> str:
        shown, more = "\n".join(self.faults[:_SHOWN_FAULTS]), len(self.faults) - _SHOWN_FAULTS
        return f"{shown}\nand {more:,} more" if more > 0 else shown


def read_cases(data: Path | list[Any], options: ReadOptions, limits: Limits) -> PromptSet:
    """`data` is a file, or rows as a JSON file would hold them."""
    if isinstance(data, Path):
        found, rows = PromptSet(display_name(data)), read_rows(data, options.prompt_fields, limits)
    else:
        found, rows = PromptSet("the data"), given_rows(data, limits)
    uses: Counter[str] = Counter()
    for number, (line, row) in enumerate(rows, 1):
        try:
            if isinstance(row, RequestError):
                raise row
            found.cases += [_with_unique_id(case, uses) for case in cases_of(row, str(number), options, limits)]
        except RequestError as error:
            found.faults.append(f"line {line}: {error}")
        if (options.limit and len(found.cases) >= options.limit) or len(found.faults) >= _MAX_FAULTS:
            break
    found.cases = found.cases[: options.limit]
    if found.faults and not (options.skip_bad_rows and found.cases and len(found.faults) < _MAX_FAULTS):
        advice = "\nMend them, or skip bad rows (--skip-bad-rows)." if found.cases else ""
        raise RequestError(f"{found.name} has rows that cannot be used:\n{found.describe_faults()}{advice}")
    if not found.cases:
        raise RequestError(f"{found.name} holds no prompts.")
    return found


def _with_unique_id(case: Case, uses: Counter[str]) -> Case:
    id = case.id
    while uses[id]:
        uses[case.id] += 1
        id = f"{case.id}#{uses[case.id]}"
    uses[id] = 1
    return case if id == case.id else case.model_copy(update={"id": id})
