"""Searches the whole recipe, one part after another. Each time, some changes race the best so far."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean

from evals.runs.evaluator import Evaluator
from evals.runs.plan import Plan
from evals.strategies.candidates import Candidate, Recipes
from evals.strategies.meter import CONFIRMING_SHARE, MIN_CASES, TokenMeter, Winner
from evals.strategies.proposer import propose
from evals.types.cases import Case
from evals.types.notes import Note
from evals.types.outputs import Output
from evals.types.records import RunSet
from handler_core.errors import RequestError
from handler_core.wording import Hint

_STAGES = (24, 64, 200)  # rows
_BEHIND = 2  # standard errors behind the best, at which a candidate is dropped
_WORTH_NEAREST = 0.05  # the least that must be left to gain, since such prompts take ten times as long
_ALIKE = 0.02  # and at most one row


@dataclass
class _Trial:
    set: RunSet
    outputs: list[Output]  # of the first rows, in their order
    scores: list[float]  # such that higher is better

    @property
    def length(self) -> float:
        return fmean(output.prompt_tokens + output.new_tokens for output in self.outputs)


class RecipeSearch:
    def __init__(self, plan: Plan, evaluator: Evaluator, meter: TokenMeter) -> None:
        self._plan, self._evaluator, self._meter = plan, evaluator, meter
        self._tried: dict[Candidate, _Trial] = {}
        self._is_spent = False
        self._notes: list[Note] = []

    def find(self, cases: list[Case], held_back: int) -> Winner:
        with_references = [case for case in cases if case.references]
        self._recipes = recipes = Recipes(self._plan, with_references, self._evaluator.context)
        self._rows = recipes.scored[: _STAGES[-1]]
        self._race(recipes.seeds())
        if (
            self._is_spent
            and not self._is_past_prompt_budget
            and sum(bool(trial.scores) for trial in self._tried.values()) < 2
        ):
            raise self._meter.too_small(20 * MIN_CASES * self._meter.tokens_per_output)
        if not self._tried:
            raise RequestError("No prompt that the search can make runs with the baseline's values.")
        if with_examples := [
            candidate for candidate, trial in self._tried.items() if candidate.examples and trial.scores
        ]:
            # More examples, or better ones, may help even where a few lost to none.
            start = max(with_examples, key=self._standing)
            nearest = recipes.with_nearest(start) if self._room > _WORTH_NEAREST else []
            self._race([*nearest, *recipes.counts(start)])
        for changes in (recipes.wordings, recipes.draws, self._proposed):
            self._race(changes(self._best))
        measured = None
        while measured != self._best:  # a part that adds nothing goes, and the rest is measured again
            measured = self._best
            for other in measured.without_each_part().values():
                self._evaluate(other, len(self._rows))
        return self._winner(measured)

    @property
    def _is_past_prompt_budget(self) -> bool:
        return self._meter.prompt_tokens >= self._plan.spec.prompt_budget

    @property
    def _room(self) -> float:
        """Return how much higher than the best candidate any could score."""
        info = self._plan.scoring.infos[self._plan.scoring.deciding]
        return math.inf if info.evidence in ("unknown", "likelihood") else 1 - self._standing(self._best)[1]

    @property
    def _best(self) -> Candidate:
        """Pick the cheapest of the candidates that saw the most rows and score alike.

        Fixed examples are computed once for all rows, so they cost less than nearest ones of any length.
        """
        rows = max(len(trial.scores) for trial in self._tried.values())
        means = {
            candidate: fmean(trial.scores) for candidate, trial in self._tried.items() if len(trial.scores) == rows
        }
        least = max(means.values()) - min(_ALIKE, 1 / rows) - 1e-9
        alike = [candidate for candidate, mean in means.items() if mean >= least]
        return min(
            alike,
            key=lambda candidate: (
                bool(candidate.nearest),
                round(math.log(self._tried[candidate].length + 1), 1),
                -means[candidate],
            ),
        )

    def _standing(self, candidate: Candidate) -> tuple[int, float]:
        scores = self._tried[candidate].scores
        return len(scores), fmean(scores)

    def _race(self, candidates: list[Candidate]) -> None:
        leaders = [self._best] if self._tried else []
        if leaders and self._room <= 0:
            return
        alive = [*dict.fromkeys([*leaders, *candidates])]
        for stage, rows in enumerate(dict.fromkeys(min(size, len(self._rows)) for size in _STAGES)):
            scores = {
                candidate: self._tried[candidate].scores[:rows]
                for candidate in alive
                if self._evaluate(candidate, rows)
            }
            ranked = sorted(scores, key=lambda candidate: -fmean(scores[candidate]))
            close = [candidate for candidate in ranked if not self._is_behind(scores[candidate], scores[ranked[0]])]
            alive = [*dict.fromkeys([*leaders, *close[: 3 if stage else 4]])]

    def _is_behind(self, scores: list[float], best: list[float]) -> bool:
        gaps: dict[str, float] = defaultdict(float)
        for case, of_best, own in zip(self._rows, best, scores, strict=False):
            gaps[self._plan.clusters[case.id]] += of_best - own
        return sum(gaps.values()) > _BEHIND * math.hypot(*gaps.values())

    def _evaluate(self, candidate: Candidate, rows: int) -> bool:
        """Score a candidate on so many rows. Return False where the model or the budget does not allow it."""
        if candidate not in self._tried:
            try:
                eval_set = self._recipes.set_of(candidate, f"trial {len(self._tried)}")
            except RequestError:
                return False
            self._tried[candidate] = _Trial(eval_set, [], [])
        trial, meter = self._tried[candidate], self._meter
        if not (cases := self._rows[len(trial.scores) : rows]):
            return True
        tokens = meter.spent + len(cases) * meter.tokens_per_output
        is_over = tokens > (1 - CONFIRMING_SHARE) * meter.budget or self._is_past_prompt_budget
        if is_over and meter.spent:  # the first outputs show what one costs
            self._is_spent = True
            return False
        by_case = {output.case_id: output for output in self._evaluator.evaluate([trial.set], cases, meter)}
        scoring = self._plan.scoring
        info = scoring.infos[scoring.deciding]
        trial.outputs += [by_case[case.id] for case in cases]
        trial.scores = [info.sign * output.scores.get(scoring.deciding, info.worst) for output in trial.outputs]
        return True

    def _proposed(self, best: Candidate) -> list[Candidate]:
        if not (proposer := self._plan.spec.proposer_set) or self._is_spent:
            return []
        if len(instructions := self._recipes.own_instructions) > 1:
            claim = "The proposer was not asked: the rows have different system prompts, which its own would replace."
            self._notes.append(Note(claim))
            return []
        trial = self._tried[best]
        failures = [
            (case, output)
            for case, output, score in zip(self._rows, trial.outputs, trial.scores, strict=False)
            if score < 1
        ]
        texts = propose(proposer, next(iter(instructions), trial.set.system), failures, self._evaluator, self._meter)
        return [replace(best, system=text) for text in texts]

    def _winner(self, winner: Candidate) -> Winner:
        parts, notes = [], [*self._notes, *map(Note, self._recipes.notes_on(winner))]
        scores, sign = self._tried[winner].scores, self._plan.scoring.infos[self._plan.scoring.deciding].sign
        for part, other in winner.without_each_part().items():
            trial = self._tried.get(other)
            is_removed = trial and trial.set.values != self._tried[winner].set.values  # not if the baseline has it too
            if trial and is_removed and len(without := trial.scores) == len(scores):
                figures = {"with": sign * fmean(scores), "without": sign * fmean(without), "prompts": len(scores)}
                parts.append({"part": part, **figures})
        if self._is_spent:
            option, budget = (
                ("prompt_budget", self._plan.spec.prompt_budget)
                if self._is_past_prompt_budget
                else ("budget", self._meter.budget)
            )
            hint = Hint("Allow a longer search", option, (2 * budget,))
            notes.append(Note("The budget ended the search before all candidates were tried.", hint, "budget"))
        trials = [
            {"values": vars(candidate), "prompts": len(trial.scores), "score": fmean(trial.scores)}
            for candidate, trial in self._tried.items()
            if trial.scores
        ]
        return Winner(self._tried[winner].set, str(winner), trials, parts, notes)
