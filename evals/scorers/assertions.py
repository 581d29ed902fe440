"""A row's own checks, as promptfoo's users write them. Only kinds that read text are known, so no row runs code."""

import csv
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel, Field, ValidationError
from rapidfuzz.distance import Levenshtein

from evals.datasets.references import THRESHOLDS
from evals.scorers.structure import json_or_none, json_values, matches, same_json, schema_fault, whole_json
from evals.scorers.types import Answer, Score, quoted
from evals.types.cases import Case
from handler_core.errors import LimitError, RequestError
from handler_core.prompts.fields import as_text

_COLUMN = re.compile(r"\{\{([^{}]{1,80})\}\}")
_RUBRIC = "llm-rubric"
_MAX_ASSERTIONS = 200  # of one row
_MAX_CHARACTERS = 500_000
_MAX_PATTERN_SECONDS = 2  # for compiling all rows' patterns, beside a thousandth for each row


class Assertion(BaseModel):
    type: str
    value: Any = None
    threshold: float | None = None
    weight: float = Field(1, ge=0)
    transform: None = None  # it is code

    @property
    def kind(self) -> str:
        return self.type.removeprefix("not-")

    @property
    def needs_judge(self) -> bool:
        return self.kind == _RUBRIC

    @property
    def text(self) -> str:
        return as_text(self.value)

    @property
    def texts(self) -> list[str]:
        """A cell separates them with commas, as a line of CSV does. An empty one would be in every reply."""
        if isinstance(self.value, list):
            return [text for entry in self.value if (text := as_text(entry))]
        lines = csv.reader(self.text.splitlines(), skipinitialspace=True)
        return [text for cells in lines for cell in cells if (text := cell.strip())]

    def passes(self, text: str, judged: Mapping[str, float]) -> bool:
        holds = judged[self.text] > (self.threshold or 0.5) if self.needs_judge else _KINDS[self.kind](text, self)
        return bool(holds) != self.type.startswith("not-")


def _equals(text: str, check: Assertion) -> bool:
    if isinstance(check.value, dict | list):
        return any(same_json(value, check.value) for value in whole_json(text))
    return text.strip() == check.text.strip()


def _fits(values: Any, check: Assertion) -> bool:
    return any(not (check.value and schema_fault(value, check.text)) for value in values)


def _is_json(text: str, check: Assertion) -> bool:
    return not text.lstrip().startswith("```") and _fits(whole_json(text), check)


def _word_count(text: str, check: Assertion) -> bool:
    bounds = check.value if isinstance(check.value, dict) else dict.fromkeys(("min", "max"), check.value)
    return float(bounds.get("min", 0)) <= len(text.split()) <= float(bounds.get("max", "inf"))


_KINDS: dict[str, Callable[[str, Assertion], object]] = {
    "equals": _equals,
    "contains": lambda text, check: check.text in text,
    "icontains": lambda text, check: check.text.lower() in text.lower(),
    "contains-all": lambda text, check: all(wanted in text for wanted in check.texts),
    "contains-any": lambda text, check: any(wanted in text for wanted in check.texts),
    "icontains-all": lambda text, check: all(wanted.lower() in text.lower() for wanted in check.texts),
    "icontains-any": lambda text, check: any(wanted.lower() in text.lower() for wanted in check.texts),
    "starts-with": lambda text, check: text.lstrip().startswith(check.text),
    "regex": lambda text, check: matches(text, check.text),
    "is-json": _is_json,
    "contains-json": lambda text, check: _fits(json_values(text), check),
    "levenshtein": lambda text, check: (
        Levenshtein.distance(text.strip(), check.text) <= (5 if check.threshold is None else check.threshold)
    ),
    "word-count": _word_count,
}


def assertions_of(case: Case) -> list[Assertion]:
    try:
        if _filled_size(case) > _MAX_CHARACTERS or len(case.assertions) > _MAX_ASSERTIONS:
            raise LimitError(
                f"is past the limit of {_MAX_ASSERTIONS} assertions, or {_MAX_CHARACTERS:,} characters in them"
            )
        return [
            _checked(Assertion.model_validate(fields | {"value": _filled(fields.get("value"), case)}))
            for fields in case.assertions
        ]
    except ValidationError as error:
        raise RequestError(f"row {case.id}: {RequestError.from_validation(error)}", "assert") from None
    except RequestError as error:
        raise RequestError(f"row {case.id}: {error}", "assert") from None


def check_all(cases: list[Case]) -> bool:
    """Whether any row has assertions. Raises for one that cannot be used."""
    deadline, has_any = time.thread_time() + _MAX_PATTERN_SECONDS, False
    for number, case in enumerate(cases):
        if assertions_of(case):
            has_any = True
            _threshold_of(case)
        if time.thread_time() > deadline + number / 1000:
            raise LimitError("the rows' patterns take too long to compile; simplify them", "assert")
    return has_any


def passes_assertions(answer: Answer, judged: Mapping[str, float] = {}) -> Score | None:
    """Check a row's assertions.

    All must pass, or the share by weight that the row's `threshold` names. `judged` has each rubric's verdict.
    """
    weighted = [check for check in assertions_of(answer.case) if check.weight]
    checks = [check for check in weighted if not check.needs_judge or check.text in judged]
    if not checks:
        return None
    failed = [check for check in checks if not check.passes(answer.text, judged)]
    share = 1 - sum(check.weight for check in failed) / sum(check.weight for check in checks)
    reason = "; ".join(f"{check.type} {quoted(check.text) if check.text else ''}".strip() for check in failed)
    return Score(float(share >= _threshold_of(answer.case) - 1e-9), f"fails {reason}" if reason else "it passes all")


def _threshold_of(case: Case) -> float:
    cell = next(filter(None, (as_text(case.column(name)).strip() for name in THRESHOLDS)), "1")
    if not re.fullmatch(r"0?[.,]\d+|0|1(?:[.,]0+)?", cell):
        raise RequestError(
            f"row {case.id}: its threshold is {quoted(cell)}, and should be a share from 0 to 1", "assert"
        )
    return float(cell.replace(",", "."))


def _checked(check: Assertion) -> Assertion:
    if check.kind not in _KINDS and not check.needs_judge:
        kinds = ", ".join([*_KINDS, _RUBRIC])
        raise RequestError(f"the kind {quoted(check.type)} is not supported; choose from {kinds}, each also with not-")
    if check.text.startswith("file://"):
        raise RequestError("a value cannot come from a file; write it into the row")
    values = check.texts if check.kind.endswith(("-all", "-any")) else check.text
    if not values and check.kind not in ("equals", "is-json", "contains-json"):
        raise RequestError(f"{check.type} needs a value")
    if check.kind == "regex":
        matches("", check.text)
    if check.kind.endswith("-json") and check.value and not isinstance(json_or_none(check.text), dict):
        raise RequestError(f"the value of {check.type} should be a JSON schema")
    return check


def _filled_size(case: Case) -> int:
    text = as_text(case.assertions)
    names = Counter(name.strip() for name in _COLUMN.findall(text))
    return len(text) + sum(uses * len(as_text(case.column(name))) for name, uses in names.items())


def _filled(value: Any, case: Case) -> Any:
    """`{{name}}` stands for a column."""

    def column(found: re.Match[str]) -> str:
        if (cell := case.column(found[1].strip())) is None:
            raise RequestError(f"{quoted(found[0])} is no column")
        return as_text(cell)

    if isinstance(value, list):
        return [_filled(entry, case) for entry in value]
    return _COLUMN.sub(column, value) if isinstance(value, str) else value
