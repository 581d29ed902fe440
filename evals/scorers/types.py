"""What a scorer gets and gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from evals.types.cases import Case


class Continuation(NamedTuple):
    """A text whose likelihood after the prompt is wanted."""

    text: str
    ends_turn: bool = False


@dataclass(frozen=True)
class Answer:
    """One turn of an output."""

    text: str  # without its reasoning
    references: list[str]
    case: Case  # the row's own
    sent: Case  # under the set's recipe
    likelihoods: list[tuple[float, int]] = field(default_factory=list)  # each continuation's logprob and tokens


class Score(NamedTuple):
    value: float
    reason: str = ""
    detail: Any = None  # JSON, from which a run's tables are made


ScoreFunction = Callable[[Answer], Score | float | None]  # None where a case has nothing to score against


@dataclass(frozen=True)
class Scorer:
    name: str
    score: ScoreFunction
    version: str = ""  # all that decides its scores, beside its name
    lower_is_better: bool = False
    # A scorer with these reads the model's likelihoods, and needs no reply.
    continuations: Callable[[Case, Case], list[Continuation]] | None = None
    rubric: str = ""  # a scorer with one is a judge's, and is given after the others


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}…")
