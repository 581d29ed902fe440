"""Which scorers suit the cases, and why."""

import re
from collections.abc import Callable, Sequence
from statistics import median

from evals.datasets.layouts import NAMES
from evals.scorers import choice, labels, numbers, ratings, structure
from evals.scorers.assertions import assertions_of
from evals.scorers.faults import CLEAN
from evals.scorers.judge import PAIRWISE
from evals.scorers.registry import TESTS, class_names, references_of
from evals.scorers.types import quoted
from evals.types.cases import Case
from evals.types.mapping import MAX_CLASSES
from evals.types.notes import Note
from handler_core.wording import Hint

_FEW_CLASSES = 5
_MOST = 0.9  # so that an odd row does not change the scorer of all others
_PARSED = 200  # references that are tried as SQL
_SQL_WORD = re.compile(r"\b(?:from|into|set|table)\b", re.IGNORECASE)
_PROSE = re.compile(r"(?<![\\{])\b[^\W\d]{3}")
_LATEX = re.compile(r"\\(?:boxed|[dt]?frac|sqrt|pi|left|cdot|infty)\b|\^\{?\d")


def classes_of(cases: list[Case], trained: Sequence[Case] = ()) -> list[str]:
    """List the classes of the references, if they are any. A model may also name one that only its training has."""
    if _by_references(cases, (), False)[0][0] not in ("label", "labels"):
        return []
    own, of_training = (
        {labels.class_key(name): name for name in names}
        for names in (class_names(cases), classes_of([*trained]) if trained else [])
    )
    return sorted((of_training | own if own.keys() & of_training.keys() else own).values())


def unapplied_checks(cases: list[Case], specs: Sequence[object], *, has_judge: bool) -> list[Note]:
    notes = []
    if TESTS not in specs and any(map(_has_tests, cases)):
        hint = Hint("Run them", "run_tests", (True,))
        notes.append(
            Note("The rows' tests were not run, so no score says whether the code works.", hint, "unapplied_checks")
        )
    if "assert" not in specs and any(case.assertions for case in cases):
        notes.append(
            Note(
                "The rows' assertions were not applied.", Hint("Apply them", "scorers", ("assert",)), "unapplied_checks"
            )
        )
    elif not has_judge and any(check.needs_judge for case in cases for check in assertions_of(case)):
        hint = Hint("Name a model or a URL", "judge")
        notes.append(
            Note("The rows' llm-rubric checks were not applied, since they need a judge.", hint, "unapplied_checks")
        )
    return notes


def is_on_scorers(note: Note) -> bool:
    """Whether another choice of scorers outdates the note. One on a file's unknown checks names no value."""
    is_of_file = note.hint and (note.hint.option, note.hint.values) == ("scorers", (None,))
    return note.kind == "scoring" or (note.kind == "unapplied_checks" and not is_of_file)


def choose(cases: list[Case], classes: Sequence[str], *, run_tests: bool, has_judge: bool) -> tuple[list[str], Note]:
    specs, reason = _by_references(cases, classes, run_tests)
    hint = Hint("Run them", "run_tests", (True,)) if not run_tests and any(map(_has_tests, cases)) else None
    if any(case.assertions for case in cases):
        specs, reason = ["assert", *(spec for spec in specs if spec != CLEAN)], "the rows have their own assertions"
    elif has_judge and specs == [CLEAN]:
        specs, reason = [PAIRWISE], "the file has no references: the judge compares each set with the first"
    return specs, Note(f"Scored by {specs[0]}, since {reason}.", hint, "scoring")


def _has_tests(case: Case) -> bool:
    return bool(case.test and (case.entry_point or case.column("test_list")))


def _by_references(cases: list[Case], classes: Sequence[str], run_tests: bool) -> tuple[list[str], str]:
    references = [reference for case in cases for reference in references_of(case)[:1]]
    if run_tests and any(case.test for case in cases):
        return [TESTS], "the file has tests"
    if any(map(_has_tests, cases)):
        return ["chrf" if references else CLEAN], "the file's tests would run what the model wrote"
    if any(len(case.labels or ()) > 1 for case in cases) and len(class_names(cases)) <= MAX_CLASSES:
        return ["labels"], "rows have several classes, all of which are wanted"
    if classes and references and not any(case.options for case in cases):
        return ["label"], f"the references are {len(classes)} classes"
    are_json = _most(references, _is_json, "are JSON")
    if any(case.answer_schema for case in cases) and not are_json:
        return ["json_schema", "json"], "the file has schemas"
    if not references:
        return [CLEAN], "the file has no references: it counts replies that end by themselves, without a fault"
    if any(case.options for case in cases) or _are_letters(cases):
        return ["choice"], "the answers are options of multiple-choice questions"
    if any(_expects_call(case) for case in cases):
        return ["tool_calls"], "references are tool calls"
    if are_json:
        form = "json_schema" if any(case.answer_schema for case in cases) else "json"
        return ["json_record", "json_fields", form], are_json
    if are_queries := _most(references[:_PARSED], _is_query, "are SQL"):
        return ["sql"], are_queries
    fractions = ratings.fractions_in(references)
    if fractions and ratings.are_ratings(cases, fractions, is_labelled=_is_labelled(cases)):
        return ["closeness"], "the references are ratings on a scale"
    if fractions and not ratings.recur(fractions):
        return ["number"], "the references give a number"
    different = len({*map(labels.class_key, references)})
    is_short = median(len(reference.split()) for reference in references) <= 3
    if is_short and 1 < different <= MAX_CLASSES and _is_labelled(cases):
        return ["label"], f"the references are labels of {different} classes"
    if _are_mathematics(references):
        return ["math"], "the references are mathematical expressions"
    if are_numbers := _most(references, numbers.states_number, "give a number"):
        return ["number"], are_numbers
    if not any(character.isalnum() for reference in references for character in reference):
        return ["exact"], "the references are symbols"
    # Classes recur. In a few rows they need not, where a text asks nothing, or the answers are yes and no.
    need_not_recur = cases[0].column("text") == cases[0].question or labels.are_yes_and_no(references)
    few = _FEW_CLASSES if need_not_recur else min(_FEW_CLASSES, 2 * len(references) // 3)
    most_classes = max(few, len(references) // 3)
    if is_short and 1 < different <= min(MAX_CLASSES, most_classes):
        return ["label"], f"the references are {different} classes"
    if is_short:
        return ["contains", "exact"], "the references are a few words long"
    return ["f1", "rouge_l", "chrf"], "the references are free text"


def _most(references: list[str], fits: Callable[[str], bool], claim: str) -> str:
    """The claim as a reason, or nothing where too few references fit it."""
    odd = [reference for reference in references if not fits(reference)]
    if not references or len(references) - len(odd) < _MOST * len(references):
        return ""
    exceptions = f", except {len(odd):,} of {len(references):,}, such as {quoted(odd[0])}" if odd else ""
    return f"the references {claim}{exceptions}"


def _is_json(reference: str) -> bool:
    return isinstance(structure.json_or_none(reference), dict | list)


def _is_query(reference: str) -> bool:
    if not _SQL_WORD.search(reference):
        return False
    from evals.scorers.sql import is_query  # sqlglot takes a while to import

    return is_query(reference)


def _are_letters(cases: list[Case]) -> bool:
    return all(choice.is_letter(reference, case.question) for case in cases for reference in references_of(case)[:1])


def _expects_call(case: Case) -> bool:
    """Tell whether the reference is a tool call. Without tools, a JSON object with a name is only data."""
    return any(
        (case.tools or '"arguments"' in reference) and structure.calls_in(reference)
        for reference in case.references[:1]
    )


def _is_labelled(cases: list[Case]) -> bool:
    case = next(case for case in cases if references_of(case))
    return bool(case.labels) or case.has_reference_in((*NAMES.labels, *NAMES.topics))


def _are_mathematics(references: list[str]) -> bool:
    """Some are LaTeX and no plain number, and most are not words."""
    expressions = sum("\\boxed" in reference or not _PROSE.search(reference) for reference in references)
    has_latex = any(_LATEX.search(reference) and not numbers.states_number(reference) for reference in references)
    return has_latex and 2 * expressions > len(references)
