"""Which scorers suit the cases, and why."""

import re
from statistics import median

from evals.cases import Case
from evals.datasets.references import LABELS
from evals.scorers import classes, numbers, structure
from evals.scorers.registry import CLEAN, TESTS, references_of
from handler_core.templates import as_text

_FEW_CLASSES = 5
_MAX_CLASSES = 500
_LATEX = re.compile(r"\\(?:boxed|[dt]?frac|sqrt|pi|left|cdot|infty)\b|\^\{?\d")


def choose(cases: list[Case], run_tests: bool) -> tuple[list[str], str]:
    specs, reason = _by_references(cases, run_tests)
    if any(case.assertions for case in cases):
        return ["assert", *(each for each in specs if each != CLEAN)], "the rows have their own assertions"
    return specs, reason


def _by_references(cases: list[Case], run_tests: bool) -> tuple[list[str], str]:
    references = [each for case in cases for each in references_of(case)[:1]]
    if run_tests and any(case.test for case in cases):
        return [TESTS], "the file has tests"
    if any(case.test and (case.entry_point or case.column("test_list")) for case in cases):
        return ["chrf" if references else CLEAN], "the file's tests run only with --run-tests"
    if any(case.answer_schema for case in cases) and not _are_json(references):
        return ["json_schema", "json"], "the file has schemas"
    if not references:
        return [CLEAN], "the file has no references: it counts replies that end by themselves, without a fault"
    if any(case.options for case in cases) or classes.are_letters(references):
        return ["choice"], "the answers are options of multiple-choice questions"
    if any(_expects_call(case) for case in cases):
        return ["tool_calls"], "references are tool calls"
    if _are_json(references):
        form = "json_schema" if any(case.answer_schema for case in cases) else "json"
        return ["json_fields", form], "the references are JSON"
    different = len({each.strip().casefold() for each in references})
    is_short = median(len(each.split()) for each in references) <= 3
    if is_short and 1 < different <= _MAX_CLASSES and _is_labelled(cases):
        return ["label"], f"the references are labels of {different} classes"
    if all(map(numbers.states_number, references)):
        return ["number"], "every reference gives a number"
    if _are_mathematics(references):
        return ["math"], "the references are mathematical expressions"
    if is_short and 1 < different <= min(_MAX_CLASSES, max(_FEW_CLASSES, len(references) // 3)):
        return ["label"], f"the references are {different} classes"
    if is_short:
        return ["contains", "exact"], "the references are a few words long"
    return ["f1", "rouge_l", "chrf"], "the references are free text"


def _are_json(references: list[str]) -> bool:
    return bool(references) and all(
        isinstance(next(iter(structure.whole_json(each)), None), dict | list) for each in references
    )


def _expects_call(case: Case) -> bool:
    """Without tools on offer, a JSON object with a name is only data."""
    return any((case.tools or '"arguments"' in each) and structure.calls_in(each) for each in case.references[:1])


def _is_labelled(cases: list[Case]) -> bool:
    case = next(case for case in cases if references_of(case))
    return any(as_text(case.column(name)) in case.references for name in (*LABELS, "category"))


def _are_mathematics(references: list[str]) -> bool:
    def is_expression(text: str) -> bool:
        return "\\boxed" in text or len(text.split()) <= 8

    return any(map(_LATEX.search, references)) and all(map(is_expression, references))
