"""From a scorer's name, or a user's function, to a scorer that fits the cases."""

import re
import runpy
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from evals.scorers import (
    assertions,
    choice,
    entailment,
    json_records,
    labels,
    likelihood,
    matching,
    numbers,
    sandbox,
    structure,
    symbolic,
)
from evals.scorers.faults import CLEAN, CleanScorer
from evals.scorers.judge import DEFAULT_RUBRIC, JUDGE, PAIRWISE, JudgeScorer, PairwiseScorer, RubricScorer
from evals.scorers.types import Answer, Score, ScoreFunction, Scorer, TurnScorer, quoted, without_reasoning
from evals.types.cases import Case
from evals.types.records import ScoreInfo
from evals.types.sets import EvalSet
from evals.types.spec import function_name
from handler_core.errors import RequestError
from handler_core.extras import require
from handler_core.wording import Hint, list_names

TESTS = "tests"
_BROKEN = "{} cannot work on this machine: the process that it starts fails an answer that is known to be right"
_OWN_FUNCTION = re.compile(r"(?!regex:|judge:|pairwise:)(.+\.py):(\w+)")


def _best_of(compare: Callable[[str, str], float], yes: str, no: str = "") -> ScoreFunction:
    """`yes` and `no` start the reason. A scorer by degrees has only the first."""

    def score(answer: Answer) -> Score | None:
        values = {reference: compare(answer.text, reference) for reference in answer.references}
        if not values:
            return None
        nearest = max(values, key=values.__getitem__)
        words = yes if values[nearest] else no or yes
        return Score(values[nearest], f"{words.format(values[nearest])} {quoted(nearest)}")

    return score


_CLASS, _MATCH = ScoreInfo(evidence="class"), ScoreInfo(evidence="match")
_OVERLAP, _CHECK, _UNKNOWN = ScoreInfo(evidence="overlap"), ScoreInfo(evidence="check"), ScoreInfo(evidence="unknown")
_AGAINST_REFERENCES: dict[str, tuple[ScoreInfo, ScoreFunction]] = {
    "exact": (_MATCH, _best_of(matching.exact, "it is", "it is not")),
    "contains": (_MATCH, _best_of(matching.contains, "it holds", "it lacks")),
    "regex": (_CHECK, _best_of(structure.matches, "it matches", "it does not match")),
    "choice": (_CLASS, choice.choice),
    "number": (_MATCH, numbers.same_number),
    "math": (_MATCH, symbolic.same_expression),
    "f1": (_OVERLAP, _best_of(matching.token_f1, "its words overlap {:.0%} with")),
    "chrf": (_OVERLAP, _best_of(matching.chrf, "its runs of letters overlap {:.0%} with")),
    "rouge_l": (_OVERLAP, _best_of(matching.rouge_l, "its words, in order, overlap {:.0%} with")),
    "json_record": (_MATCH, json_records.json_record),
    "json_fields": (ScoreInfo(evidence="check", aggregate="fields"), json_records.json_fields),
    "tool_calls": (_CHECK, structure.tool_calls),
}
BUILT_IN = (
    *_AGAINST_REFERENCES,
    "label",
    "labels",
    "closeness",
    "sql",
    "meaning",
    "grounded",
    "json",
    "json_schema",
    "assert",
    "loss",
    "choice_logprob",
    CLEAN,
)


def load(
    spec: str | Callable[..., Any],
    cases: list[Case],
    classes: Sequence[str] = (),
    *,
    run_tests: bool = False,
    own_code: bool = False,
    judge: EvalSet | None = None,
    folder: Path | None = None,
) -> Scorer:
    """Make a scorer. `folder` is where the files that rows name may be read."""
    if not isinstance(spec, str):
        return _own_scorer(function_name(spec), spec)
    if own_code and (in_file := _OWN_FUNCTION.fullmatch(spec)):
        return _from_file(Path(in_file[1]), in_file[2])
    name, colon, argument = spec.partition(":")
    match name:
        case "regex" if colon:
            _require([argument], "give its pattern as regex:PATTERN, or write regex to use the references")
            structure.matches("", argument)
            return TurnScorer(
                name, _CHECK, lambda answer: structure.has_pattern(answer.text, argument), version=argument
            )
        case "choice_logprob":
            _require((case.options and case.references for case in cases), f"{name} needs options and their answers")
            return likelihood.choice_logprob(argument)
        case "judge" | "pairwise":
            if not judge:
                raise RequestError("needs a judge", "scorer", Hint("Name a model or a URL", "judge"))
            kind = JudgeScorer if name == JUDGE else PairwiseScorer
            info = ScoreInfo(evidence="judgement" if name == JUDGE else "preference", loads_model=True)
            return kind(name, info, judge, argument.strip() or DEFAULT_RUBRIC, version=argument)
        case "meaning" | "grounded":
            _require([own_code or not argument], "from the web, it uses the default entailment model")
            if name == "meaning":
                _require_references(name, cases)
            else:
                _require(
                    map(entailment.context_of, cases), "grounded needs a context", Hint("Name its field", "mapping")
                )
            return entailment.scorer(name, argument or entailment.DEFAULT_MODEL)
        case _ if spec.endswith(":") and runs_code(spec[:-1]):
            raise RequestError(f"{spec[:-1]} runs code, which a folder may not do unasked. Name it again.", "scorer")
        case _ if colon:
            pass
        case "clean":
            return CleanScorer()
        case "json":
            return TurnScorer(name, _CHECK, lambda answer: structure.is_json(answer.text))
        case "assert":
            _require([assertions.check_all(cases)], "assert needs an `assert` or `__expected` column")
            if judge and any(check.needs_judge for case in cases for check in assertions.assertions_of(case)):
                return RubricScorer(name, ScoreInfo(evidence="check", loads_model=True), judge)
            return TurnScorer(name, _CHECK, assertions.passes_assertions)
        case "tests":
            _require([run_tests], "tests runs what the model wrote", Hint("Allow that", "run_tests", (True,)))
            _require([sandbox.works()], _BROKEN.format(name))
            return TurnScorer(name, _CHECK, _run_tests)
        case "math":
            require("math_verify", "math", "The scorer math")
            _require([symbolic.works()], _BROKEN.format(name))
            return _with_references(name, cases)
        case "closeness":
            values = (numbers.final_number(reference)[0] for case in cases for reference in references_of(case))
            ratings = [float(value) for value in values if value is not None]
            _require(
                [ratings], "closeness needs references that are numbers", Hint("Name their column", "reference_field")
            )
            span = max(ratings) - min(ratings) or 1
            info = ScoreInfo(evidence="distance", aggregate="ratings")
            return TurnScorer(name, info, numbers.closeness(span), version=str(span))
        case "sql":
            from evals.scorers.sql import same_query  # sqlglot takes a while to import

            _require_references(name, cases)
            return TurnScorer(name, _MATCH, same_query(folder), version=str(folder))
        case _ if name.startswith(f"{json_records.FIELDS}."):
            scorers = {scorer.name: scorer for scorer in field_scorers(cases)}
            _require([name in scorers], f"the references have no such field; choose from {list_names(scorers)}")
            return scorers[name]
        case "label" | "labels":
            _require_references(name, cases)
            return labels.scorer(name, [*classes] or class_names(cases))
        case _ if name in BUILT_IN:
            return _with_references(name, cases)
    known = ", ".join(
        [*BUILT_IN, "regex:PATTERN", f"{JUDGE}:RUBRIC", PAIRWISE, *([TESTS, "FILE.py:FUNCTION"] if own_code else [])]
    )
    raise RequestError(f"there is no {repr(spec)[:60]}; choose from {known}", "scorer")


START_PROCESSES = (TESTS, "math")
READERS = ("label", "labels", "choice", "number", "closeness", "math")  # they read an answer out of free text


def field_scorers(cases: list[Case]) -> list[Scorer]:
    return json_records.field_scorers([reference for case in cases for reference in references_of(case)[:1]])


def runs_code(spec: str) -> bool:
    return bool(_OWN_FUNCTION.fullmatch(spec))


def references_of(case: Case) -> list[str]:
    """Return the references of all of a case's turns, without their reasoning."""
    return [without_reasoning(reference) for references in case.references_by_turn for reference in references]


def class_names(cases: list[Case]) -> list[str]:
    """List the classes, each in its commonest spelling."""
    uses = Counter(name.strip() for case in cases for name in case.labels or references_of(case))
    return sorted({labels.class_key(name): name for name, _ in reversed(uses.most_common())}.values())


def _require_references(name: str, cases: list[Case]) -> None:
    advice = f"{name} needs references, and these prompts have none"
    _require(map(references_of, cases), advice, Hint("Name their column", "reference_field"))


def _with_references(name: str, cases: list[Case]) -> Scorer:
    has_schema = name == "json_schema" and any(case.answer_schema is not None for case in cases)
    if not has_schema:
        _require_references(name, cases)
    if name == "json_schema":
        for reference in () if has_schema else {reference for case in cases for reference in references_of(case)}:
            structure.require_schema(reference)
        return TurnScorer(name, _CHECK, structure.fits_schema)
    return likelihood.loss() if name == "loss" else TurnScorer(name, *_AGAINST_REFERENCES[name])


def _require(conditions: Iterable[object], message: str, hint: Hint | None = None) -> None:
    if not any(conditions):
        raise RequestError(message, "scorer", hint)


def _run_tests(answer: Answer) -> Score | None:
    """Raw text goes on from the row's own code, whatever else the recipe put before it."""
    case = answer.case if answer.case.prompt and answer.sent.prompt else answer.sent
    if not case.test:
        return None
    passes = sandbox.passes_tests(answer.text, case)
    return Score(passes, "it passes the tests" if passes else "it fails a test, raises, or runs too long")


def _from_file(file: Path, name: str) -> Scorer:
    sys.path.insert(0, folder := str(file.resolve().parent))  # as for a script, so that it finds the modules beside it
    try:
        function = runpy.run_path(str(file))[name]
    except Exception as error:
        raise RequestError(f"cannot load {name} from {file}: {error!r}", "scorer") from None
    finally:
        sys.path.remove(folder)
    return _own_scorer(name, function)


def _own_scorer(name: str, function: Callable[..., Any]) -> Scorer:
    """Anything that it imports or reads may have changed, so its scores are never reused."""
    return TurnScorer(name, _UNKNOWN, _with_row(function), version=secrets.token_hex(8))


def _with_row(function: Callable[..., Any]) -> ScoreFunction:
    """The function gets the row's columns, under what was understood of them. It may give a reason with its number."""

    def score(answer: Answer) -> Score | float | None:
        row = answer.case.columns | answer.sent.as_json(with_columns=True) | {"references": answer.references}
        returned = function(answer.text, row)
        return (
            Score(returned[0], str(returned[1]).encode(errors="replace").decode())
            if isinstance(returned, tuple)
            else returned
        )

    return score
