"""Gives an output its scores and its faults. Needs no model."""

import hashlib
import math
import re
import runpy
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

from evals.cases import Case, digest
from evals.runs.records import Output, RunSet
from evals.scorers import matching, structure
from evals.scorers.faults import faults_of
from evals.scorers.sandbox import passes_tests
from evals.spec import function_name
from handler_core.errors import RequestError

__all__ = ["BUILT_IN", "CLEAN", "Scoring", "runs_code"]

Score = Callable[[str, list[str], Case], float | None]  # None where a case has nothing to score against

CLEAN = "clean"  # 1 for an output without a fault; every run has it
AUTO = "auto"
_OWN_FUNCTION = re.compile(r"(.+\.py):(\w+)")
_TESTS = "tests"


def _best_of(compare: Callable[[str, str], float]) -> Score:
    return lambda text, references, case: max((compare(text, each) for each in references), default=None)


BUILT_IN: dict[str, Score] = {
    "exact": _best_of(matching.exact),
    "contains": _best_of(matching.contains),
    "regex": _best_of(structure.matches),
    "number": _best_of(matching.same_number),
    "f1": _best_of(matching.token_f1),
    "chrf": _best_of(matching.chrf),
    "json": lambda text, references, case: structure.is_json(text),
    "json_schema": structure.fits_schema,
}


@dataclass(frozen=True)
class Scoring:
    scorers: dict[str, Score]  # the first is the one that verdicts use
    version: str
    notes: list[str]

    @classmethod
    def choose(
        cls,
        specs: Sequence[str | Callable[..., Any]],
        cases: list[Case],
        *,
        run_tests: bool = False,
        own_code: bool = False,
    ) -> "Scoring":
        """Only the command line may pass `run_tests` or `own_code`: both run code."""
        notes = []
        if not specs or list(specs) == [AUTO]:
            specs, reason = _automatic_choice(cases, run_tests)
            notes.append(f"Scored by {specs[0]}, since {reason}.")
        elif run_tests and _TESTS not in specs:
            specs = [*specs, _TESTS]
        scorers: dict[str, Score] = {}
        versions = []
        for spec in dict.fromkeys(specs):
            name, scorer, version = _load(spec, cases, run_tests=run_tests, own_code=own_code)
            scorers[name if name not in scorers else spec if isinstance(spec, str) else f"{name} {len(scorers)}"] = (
                scorer
            )
            versions.append(version)
        return cls(scorers, digest(versions), notes)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.scorers, CLEAN]))

    def apply(self, output: Output, case: Case, eval_set: RunSet) -> Output:
        key = digest(self.version, output.case_key)
        if output.error or (output.score_key == key and not output.score_error):
            return output
        case = case.under(eval_set.recipe)
        texts = [*output.earlier_texts, output.text]
        references = [case.references, *(turn.references for turn in case.follow_ups)]
        # A reference that does not repeat the prefill holds only what should follow it.
        if not case.references or any(each.startswith(case.prefill) for each in case.references):
            texts[0] = case.prefill + texts[0]
        scores, error = {}, None
        for name, scorer in self.scorers.items():
            try:
                values = [scorer(text, own, case) for text, own in zip(texts, references, strict=True)]
                if given := [float(value) for value in values if value is not None]:
                    scores[name] = _finite(fmean(given))
            except RequestError as failure:
                error = f"{name}: {failure}"
            except (Exception, SystemExit) as failure:
                error = f"{name}: {failure!a}"[:300]
        faults = faults_of(output.text, output.finish_reason)
        scored = {"scores": scores | {CLEAN: float(not faults)}, "faults": faults, "score_error": error}
        return output.model_copy(update=scored | {"score_key": key})


def runs_code(spec: str) -> bool:
    return bool(_OWN_FUNCTION.fullmatch(spec)) and not spec.startswith("regex:")


def _finite(score: float) -> float:
    if not math.isfinite(score):
        raise RequestError(f"returned {score}")
    return score


def _load(
    spec: str | Callable[..., Any], cases: list[Case], *, run_tests: bool, own_code: bool
) -> tuple[str, Score, str]:
    if not isinstance(spec, str):  # it may have been redefined, so its scores are never reused
        return function_name(spec), _with_row(spec), secrets.token_hex(8)
    name, _, argument = spec.partition(":")
    if spec == CLEAN:
        return spec, lambda text, references, case: None, spec
    if spec == "regex:":
        raise RequestError("give its pattern as regex:PATTERN, or write regex to use the references", "scorer")
    if name == "regex" and argument:
        structure.matches("", argument)
        return name, lambda text, references, case: structure.matches(text, argument), spec
    if spec in BUILT_IN:
        scorable = (_references(case) or (case.answer_schema and spec == "json_schema") for case in cases)
        if spec != "json" and not any(scorable):
            raise RequestError(
                f"{spec} needs references, and these prompts have none (see --reference-field)", "scorer"
            )
        return spec, BUILT_IN[spec], spec
    if spec == _TESTS:
        if not run_tests:
            raise RequestError("tests runs what the model wrote, so it needs --run-tests on the command line", "scorer")
        return spec, lambda text, references, case: passes_tests(text, case) if case.test else None, spec
    if own_code and (own := _OWN_FUNCTION.fullmatch(spec)):
        file, function = Path(own[1]), own[2]
        return function, _own_function(file, function), hashlib.sha256(file.read_bytes() + spec.encode()).hexdigest()
    known = ", ".join([*BUILT_IN, CLEAN, "regex:PATTERN"])
    if own_code:
        known += f", {_TESTS}, FILE.py:FUNCTION"
    raise RequestError(f"there is no {ascii(spec)[:60]}; choose from {known}", "scorer")


def _own_function(file: Path, name: str) -> Score:
    try:
        function = runpy.run_path(str(file))[name]
    except Exception as error:
        raise RequestError(f"cannot load {name} from {file}: {error!r}", "scorer") from None
    return _with_row(function)


def _with_row(function: Callable[..., Any]) -> Score:
    """The function gets the row's columns, under what was understood of them."""
    return lambda text, references, case: function(
        text, case.columns | case.as_json(with_columns=True) | {"references": references}
    )


def _references(case: Case) -> list[str]:
    return case.references + [each for turn in case.follow_ups for each in turn.references]


def _automatic_choice(cases: list[Case], run_tests: bool) -> tuple[list[str], str]:
    references = [each for case in cases for each in _references(case)[:1]]
    if any(case.test and case.entry_point for case in cases) and not run_tests:
        return ["chrf" if references else CLEAN], "the file's tests run only with --run-tests"
    if run_tests and any(case.test for case in cases):
        return [_TESTS], "the file has tests"
    if any(case.answer_schema for case in cases):
        return ["json_schema", "json"], "the file has schemas"
    if not references:
        return [CLEAN], "the file has no references: it counts replies that end by themselves, without a fault"
    if all(map(matching.states_number, references)):
        return ["number"], "every reference gives a number"
    if all(each.lstrip().startswith(("{", "[")) and structure.is_json(each) for each in references):
        return ["f1", "json"], "the references are JSON"
    if median(len(each.split()) for each in references) <= 3:
        return ["contains", "exact"], "the references are a few words long"
    return ["f1", "chrf"], "the references are free text"
