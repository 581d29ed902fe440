"""Tests a scorer on this data, with replies that need no model."""

import random
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean

from rapidfuzz.distance import LCSseq

from evals.runs.stored import StoredRun
from evals.scorers import Sample
from evals.scorers.matching import contains, words
from evals.scorers.registry import READERS
from evals.scorers.types import Answer, Score
from handler_core.errors import RequestError

_ROWS = 200  # drawn from a larger run
_ABOUT_AS_WELL = 0.1
_MANY = 0.3  # of a set's replies
_MAX_CLASSES = 100
_NEARLY_FULL = 0.9
_OPPOSITES = {"<": ">", ">": "<", "<=": ">", ">=": "<", "=": "!=", "==": "!=", "!=": "=="}
_OPPOSITES |= {"+": "-", "-": "+", "*": "/", "/": "*", "&&": "||", "||": "&&"}
_TURNS: dict[str, tuple[re.Pattern[str], Callable[[str], str]]] = {
    "an operator": (
        re.compile(r"(?<= )(?:[<>!=]=|[-<>=+*/]|&&|\|\|)(?= )|(?<=\w)(?:[<>!=]=|<)(?=\w+\b(?!>))"),
        _OPPOSITES.__getitem__,
    ),
    "a sign": (re.compile(r"(?<![\w.,-])-?(?=\d)(?![12]\d{3}\b)"), lambda sign: "" if sign else "-"),  # not a year's
    "a digit": (re.compile(r"[0-9]"), lambda digit: "8" if digit == "7" else "7"),
    "a field": (re.compile(r'(?<=: ")(?=[^"]*"\s*[,}])'), lambda _: "not "),
}


@dataclass(frozen=True)
class Control:
    description: str
    reply: Callable[[int], str]  # by the row's place
    is_like: Callable[[int], bool]  # whether the set's own reply there resembles it


def weakness(run: StoredRun, score: str, name: str) -> str:
    """Describe a control reply that scores like this set and resembles its replies, if there is one."""
    score, eval_set = run.of_rows(score), run.set_named(name)
    outputs = [
        output
        for output in run.by_set[name]
        if score in output.scores and not output.repeat and not run.cases[output.case_id].is_unanswerable
    ]
    outputs = random.Random(0).sample(outputs, min(_ROWS, len(outputs)))
    if not (outputs and (scorer := run.plain_scorer(score))):
        return ""
    answers = [Sample(output, run.cases[output.case_id], eval_set).answers[0] for output in outputs]
    places = range(len(answers))

    def value(at: int, text: str | None = None, references: list[str] | None = None) -> float:
        answer = answers[at]
        with suppress(RequestError):
            found = scorer.score(
                replace(answer, text=answer.text if text is None else text, references=references or answer.references)
            )
            return found.value if isinstance(found, Score) else found or 0
        return 0

    firsts = [next(iter(answer.references), "") for answer in answers]
    if (
        scorer.info.evidence != "check"
        and all(firsts)
        and (references_mean := fmean(value(at, firsts[at]) for at in places)) < 0.9
    ):
        return f"{score} does not fit this data: the references themselves score only {references_mean:.2f}."
    if scorer.info.evidence == "distance" or scorer.info.field:  # a near miss, or a wrong other field, is meant to pass
        return ""
    if (scorer.info.reads_references or scorer.info.aggregate) and (turn := _passed_turn(score, firsts, value)):
        return turn
    mean = fmean(map(value, places))
    for control in _controls(answers, firsts, value):
        control_mean = fmean(value(at, control.reply(at)) for at in places)
        is_as_good = control_mean > _ABOUT_AS_WELL and control_mean >= mean - _ABOUT_AS_WELL
        if is_as_good and (share := fmean(map(control.is_like, places))) >= _MANY:
            return (
                f"{control.description} scores {control_mean:.2f} by {score}, and {name} {mean:.2f}. "
                f"{share:.0%} of the replies of {name} are like that."
            )
    return ""


def _passed_turn(score: str, firsts: list[str], value: Callable[..., float]) -> str:
    """Describe a small change that turns the meaning of the references, and that the scorer lets pass."""
    # A scorer that reads one answer out of a text is right to ignore the working before it.
    for change in ("a digit",) if score in READERS else _TURNS:
        turned = {at: text for at, first in enumerate(firsts) if (text := _turned(first, change)) != first}
        passed = [at for at, text in turned.items() if value(at, text) >= _NEARLY_FULL]
        if len(turned) >= _MANY * len(firsts) and 2 * len(passed) > len(turned):
            mean = fmean(value(at, text) for at, text in turned.items())
            return f"A reference with {change} changed still scores {mean:.2f} by {score}, so a wrong reply may pass."
    return ""


def _turned(reference: str, change: str) -> str:
    """Make the change at the last place that allows it."""
    pattern, replace_with = _TURNS[change]
    *_, last = None, *pattern.finditer(reference)
    return f"{reference[: last.start()]}{replace_with(last[0])}{reference[last.end() :]}" if last else reference


def _controls(answers: list[Answer], firsts: list[str], value: Callable[..., float]) -> list[Control]:
    controls = [Control("A copy of the prompt", lambda at: answers[at].sent.question, lambda at: _is_copy(answers[at]))]
    if not all(firsts) or len(different := list(dict.fromkeys(firsts))) < 2:
        return controls

    def other(at: int) -> str:
        return next((first for first in firsts[at:] + firsts[:at] if first not in answers[at].references), "")

    def fits_any_row(at: int) -> bool:
        return value(at) > 0 and value(at, references=[other(at)]) >= value(at) - _ABOUT_AS_WELL

    def names_several(at: int) -> bool:
        wanted = answers[at].references
        others = (name for name in different if not any(contains(reference, name) for reference in wanted))
        return value(at) > 0 and any(contains(answers[at].text, name) for name in others)

    controls.append(Control("Another row's reference", other, fits_any_row))
    if len(different) <= min(_MAX_CLASSES, len(firsts) / 2):
        controls.append(Control("A list of all classes", lambda at: ", ".join(different), names_several))
    return controls


def _is_copy(answer: Answer) -> bool:
    """Most of it is taken from the prompt: much of that, and much more than the reference needs."""
    reply, prompt = words(answer.text), words(answer.sent.question)
    copied, needed = LCSseq.similarity(reply, prompt), len(words(next(iter(answer.references), "")))
    return copied >= 0.8 * len(reply) and copied >= min(0.4 * len(prompt), 30) and copied > 2 * needed
