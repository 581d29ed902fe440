"""What a scorer gets and gives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from evals.context import EvalContext
from evals.scorers.languages import declines
from evals.types.cases import Case
from evals.types.outputs import Output
from evals.types.records import RunSet, ScoreInfo
from evals.types.tasks import Continuation
from handler_core.errors import RequestError
from handler_core.turns.reasoning import split_reasoning

_MAX_REASON = 500


@dataclass(frozen=True)
class Answer:
    """A turn of an output, with the case that it answers."""

    text: str  # without its reasoning
    references: list[str]
    case: Case  # the row's own
    sent: Case  # under the set's recipe
    likelihoods: list[tuple[float, int]] = field(default_factory=list)  # each continuation's logprob and tokens


@dataclass(frozen=True)
class Sample:
    """An output, with what it answers."""

    output: Output
    case: Case
    set: RunSet

    @cached_property
    def answers(self) -> list[Answer]:
        case, sent = self.case, self.case.under(self.set.recipe)
        references = [[*map(without_reasoning, texts)] for texts in case.references_by_turn]
        texts = [turn.answer_with_calls for turn in self.output.turns]
        # A reference that does not repeat the prefill holds only what should follow it.
        start = split_reasoning(sent.prefill).answer
        if not references[0] or any(reference.startswith(start) for reference in references[0]):
            texts[0] = start + texts[0]
        return [Answer(text, wanted, case, sent) for text, wanted in zip(texts, references, strict=False)]


class Score(NamedTuple):
    value: float
    reason: str = ""
    detail: Any = None  # JSON, from which the scorer's aggregate is made
    is_unclear: bool = False  # the reply's answer could not be read, so it is neither right nor shown to be wrong


def unclear(reason: str, detail: Any = None) -> Score:
    return Score(0, f"unclear: {reason}", detail, is_unclear=True)


ScoreFunction = Callable[[Answer], Score | float | None]  # None where a case has nothing to score against
Outcome = Score | RequestError | None  # an error costs only this score of this output


@dataclass(frozen=True)
class Scorer:
    name: str
    info: ScoreInfo
    version: str = field(default="", kw_only=True)  # all that decides its scores, beside its name
    # A scorer with these reads the model's likelihoods, and needs no reply.
    continuations: Callable[[Case, Case], list[Continuation]] | None = field(default=None, kw_only=True)

    def continuations_of(self, case: Case, eval_set: RunSet) -> list[Continuation]:
        if not self.continuations:
            return []
        sent = case.under(eval_set.recipe)
        rendering = (
            "" if sent.messages is None else "with tools" if sent.tools else eval_set.turn_format.get("answer", "")
        )
        return [text._replace(rendering=rendering) for text in self.continuations(case, sent)]

    def score_all(self, samples: Sequence[Sample], context: EvalContext) -> list[Outcome]:
        """Return one outcome for each sample.

        A scorer that loads a model gets all sets' samples at once, the baseline's first.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class TurnScorer(Scorer):
    """Scores each turn by itself. An output gets the mean of the turns that have a score."""

    score: ScoreFunction

    def score_all(self, samples: Sequence[Sample], context: EvalContext) -> list[Outcome]:
        return self.scores_of(samples)

    def scores_of(self, samples: Sequence[Sample]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for sample in samples:
            try:
                outcomes.append(mean_of_turns(self._scores_of_turns(sample)))
            except RequestError as error:
                outcomes.append(error)
            except (Exception, SystemExit) as error:  # a user's function may do anything
                outcomes.append(RequestError(repr(error)[:300]))
        return outcomes

    def _scores_of_turns(self, sample: Sample) -> list[Score | float | None]:
        if self.continuations:
            likelihoods = [
                sample.output.likelihoods[text.key] for text in self.continuations_of(sample.case, sample.set)
            ]
            return [self.score(replace(sample.answers[0], likelihoods=likelihoods))]
        scores = [unanswerable(answer, self.info) or self.score(answer) for answer in sample.answers]
        for at, (score, turn) in enumerate(zip(scores, sample.output.turns, strict=False)):
            if score is not None and turn.is_unfinished:
                scores[at] = _as_score(score)._replace(
                    value=0, reason="it was cut off while thinking", is_unclear=False
                )
            elif isinstance(score, Score) and score.is_unclear and not sample.answers[at].text.strip():
                scores[at] = score._replace(reason="it is empty", is_unclear=False)
        return scores


def unanswerable(answer: Answer, info: ScoreInfo) -> Score | None:
    """Score a reply to a row that has no answer, where the scorer would compare it with a reference."""
    if not (answer.case.is_unanswerable and info.reads_references) or answer.references:
        return None
    return (
        Score(1, "it declines, as it should")
        if declines(answer.text)
        else Score(0, "it answers, and there is no answer")
    )


def mean_of_turns(turn_scores: Sequence[Score | float | None]) -> Score | None:
    if not (scores := [_as_score(score) for score in turn_scores if score is not None]):
        return None
    if not math.isfinite(value := fmean(float(score.value) for score in scores)):
        raise RequestError(f"returned {value}")
    reason = "; ".join(score.reason for score in scores if score.reason)[:_MAX_REASON]
    return Score(value, reason, scores[0].detail, any(score.is_unclear for score in scores))


def without_reasoning(reference: str) -> str:
    return split_reasoning(reference).answer or reference


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}…")


def _as_score(score: Score | float) -> Score:
    return score if isinstance(score, Score) else Score(score)
