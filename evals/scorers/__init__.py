"""Gives an output its scores and its faults."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from evals.scorers import automatic
from evals.scorers.faults import faults_of
from evals.scorers.judge import PAIRWISE
from evals.scorers.registry import BUILT_IN, CLEAN, TESTS, load, runs_code, without_reasoning
from evals.scorers.types import Answer, Continuation, Score, Scorer
from evals.types.cases import Case, digest
from evals.types.records import NOT_GENERATED, Generated, Output, RunSet
from handler_core.errors import RequestError
from handler_core.replies.reasoning import Split, split_reasoning

__all__ = ["AUTO", "BUILT_IN", "CLEAN", "Scoring", "runs_code"]

AUTO = "auto"
_VERSION = 3  # raise it when a built-in scorer changes, so that stored outputs are scored again
_STILL_THINKING = "it was cut off while thinking"


@dataclass(frozen=True)
class Scoring:
    scorers: dict[str, Scorer]  # the first is the one that verdicts use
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
        has_judge: bool = False,
    ) -> "Scoring":
        """The web may pass neither `run_tests` nor `own_code`: both run code."""
        notes = []
        if not specs or AUTO in specs:
            chosen, reason = automatic.choose(cases, run_tests)
            if has_judge and chosen == [CLEAN]:
                chosen, reason = [PAIRWISE], "the file has no references: the judge compares each set with the first"
            specs = [each for spec in specs or [AUTO] for each in (chosen if spec == AUTO else [spec])]
            notes.append(f"Scored by {chosen[0]}, since {reason}.")
        elif run_tests and TESTS not in specs:
            specs = [*specs, TESTS]
        scorers: dict[str, Scorer] = {}
        for spec in dict.fromkeys(specs):
            scorer = load(spec, cases, run_tests=run_tests, own_code=own_code)
            longer_name = spec if isinstance(spec, str) else f"{scorer.name} {len(scorers) + 1}"
            scorers[longer_name if scorer.name in scorers else scorer.name] = scorer
        rubrics = [each.rubric for each in scorers.values() if each.rubric]
        if rubrics and not has_judge:
            raise RequestError("needs a judge: name a model or a URL with --judge", "scorer")
        if has_judge and PAIRWISE not in scorers:
            scorers[PAIRWISE] = load(f"{PAIRWISE}:{''.join(rubrics[:1])}", cases, run_tests=False, own_code=False)
        return cls(scorers, digest(_VERSION, [(name, each.version) for name, each in scorers.items()]), notes)

    @property
    def needs_text(self) -> bool:
        return any(each.continuations is None for each in self.scorers.values())

    @property
    def needs_likelihoods(self) -> bool:
        return any(each.continuations for each in self.scorers.values())

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.scorers, CLEAN] if self.needs_text else self.scorers))

    @property
    def lower_is_better(self) -> list[str]:
        return [name for name, each in self.scorers.items() if each.lower_is_better]

    @property
    def judged(self) -> dict[str, Scorer]:
        return {name: each for name, each in self.scorers.items() if each.rubric}

    def continuations(self, case: Case, eval_set: RunSet) -> list[Continuation]:
        if not self.needs_likelihoods:
            return []
        sent = case.under(eval_set.recipe)
        return [
            each
            for scorer in self.scorers.values()
            if scorer.continuations
            for each in scorer.continuations(case, sent)
        ]

    def can_score(self, generated: Generated, continuations: Sequence[Continuation]) -> bool:
        has_text = generated.finish_reason != NOT_GENERATED
        return (has_text or not self.needs_text) and all(
            digest(each) in generated.likelihoods for each in continuations
        )

    def apply(self, output: Output, case: Case, eval_set: RunSet) -> Output:
        key = digest(self.version, output.case_key)
        # A judge's scores depend on more than the key covers, so they are dropped, and come back from its cache.
        if output.error or (output.score_key == key and not (output.score_error or self.judged)):
            return output
        sent = case.under(eval_set.recipe)
        turns = _turns(output, case, sent)
        given: dict[str, Score] = {}
        error = None
        for name, scorer in self.scorers.items():
            try:
                if score := _score(scorer, turns, output):
                    given[name] = score
            except RequestError as failure:
                error = f"{name}: {failure}"
            except (Exception, SystemExit) as failure:
                error = f"{name}: {failure!r}"[:300].encode(errors="replace").decode()
        faults = faults_of(output.text, output.finish_reason, turns[-1][1]) if self.needs_text else []
        if self.needs_text:
            given[CLEAN] = Score(float(not faults))
        scored = {
            "scores": {name: score.value for name, score in given.items()},
            "reasons": {name: score.reason for name, score in given.items() if score.reason},
            "details": {name: score.detail for name, score in given.items() if score.detail is not None},
        }
        return output.model_copy(update=scored | {"faults": faults, "score_error": error, "score_key": key})


def _turns(output: Output, case: Case, sent: Case) -> list[tuple[Answer, Split]]:
    texts = [*output.earlier_texts, output.text if output.tagged_text is None else output.tagged_text]
    references = [
        [*map(without_reasoning, own)] for own in (case.references, *(turn.references for turn in case.follow_ups))
    ]
    splits = [split_reasoning(text, opened=output.starts_in_reasoning) for text in texts]
    answers = [split.answer for split in splits]
    # A reference that does not repeat the prefill holds only what should follow it.
    start = split_reasoning(sent.prefill).answer
    if not references[0] or any(each.startswith(start) for each in references[0]):
        answers[0] = start + answers[0]
    return [
        (Answer(text, own, case, sent), split) for text, own, split in zip(answers, references, splits, strict=False)
    ]


def _score(scorer: Scorer, turns: list[tuple[Answer, Split]], output: Output) -> Score | None:
    """The mean of the turns that have a score."""
    scores = []
    for answer, split in turns[:1] if scorer.continuations else turns:
        if scorer.continuations:
            wanted = scorer.continuations(answer.case, answer.sent)
            answer = replace(answer, likelihoods=[output.likelihoods[digest(each)] for each in wanted])
        if (given := scorer.score(answer)) is not None:
            score = given if isinstance(given, Score) else Score(given)
            has_no_answer = split.unfinished and not scorer.continuations
            scores.append(score._replace(value=0, reason=_STILL_THINKING) if has_no_answer else score)
    if not scores:
        return None
    if not math.isfinite(value := fmean(float(each.value) for each in scores)):
        raise RequestError(f"returned {value}")
    return Score(value, "; ".join(filter(None, (each.reason for each in scores)))[:500], scores[0].detail)
