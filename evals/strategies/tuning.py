"""Searches for better parameters within a budget of tokens, then tests the winner on prompts that it never saw.

The search is seeded and every output is stored by its key. So a tuning that was stopped resumes by starting again.
"""

import json
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from evals.analysis.results import Results
from evals.analysis.verdicts import Verdict, within
from evals.runs.context import EvalContext, OutputCache
from evals.runs.judging import Judge
from evals.runs.plan import Plan
from evals.runs.progress import Progress
from evals.runs.runner import RunState, check, run_locked
from evals.runs.tasks import planned_outputs
from evals.scorers.judge import PAIRWISE
from evals.store.folder import case_line
from evals.types.cases import Case
from evals.types.records import TUNED, Output, RunSet
from evals.types.sets import EvalSet, format_values, parse_grid
from handler_core.errors import RequestError
from handler_core.params import Params

DEFAULT_SPACE = ("temperature=0:1.2", "top_p=0.5:1", "min_p=0:0.2", "repetition_penalty=1:1.3")
_MIN_CASES = 8
_SURVIVORS = (9, 3, 1)  # candidates in each stage of a round; each stage takes three times the prompts
_ROUNDS = 4  # aimed at; a larger budget first buys more prompts a round, then more rounds
_MAX_ROUNDS = 30
_CONFIRMING_SHARE = 0.3


class _StoppedError(Exception):
    pass


@dataclass(frozen=True)
class Tuning:
    winner: RunSet
    verdict: Verdict
    candidates: int
    tokens: int

    def __str__(self) -> str:
        values = format_values(self.winner.values)
        spent = f"{self.candidates} candidates, {self.tokens:,} tokens"
        if self.verdict.outcome == "better":
            return f"Found better parameters, confirmed on prompts that the search never saw: {values} ({spent})."
        return f"Nothing beat the baseline on prompts that the search never saw. Its best try was {values} ({spent})."


def distributions(axes: Mapping[str, list[Any]]) -> dict[str, BaseDistribution]:
    """One value `low:high` is a range, and several values are a choice."""
    space: dict[str, BaseDistribution] = {}
    for name, values in (axes or parse_grid(DEFAULT_SPACE)).items():
        kind = Params.model_fields[name].annotation if name in Params.model_fields else None
        if kind in (int, float) and len(values) == 1 and ":" in str(values[0]):
            low, high = (EvalSet.of("space", {name: end}).parameters[name] for end in values[0].split(":", 1))
            if low >= high:
                raise RequestError("write a range as low:high", name)
            space[name] = IntDistribution(low, high) if kind is int else FloatDistribution(low, high)
        else:
            for value in values:
                EvalSet.of("space", {name: value})
            space[name] = CategoricalDistribution([json.dumps(value) for value in values])
    return space


def tune(plan: Plan, context: EvalContext) -> Tuning | None:
    """The plan's first set is the baseline, which candidates start from. None if it was stopped."""
    assert plan.spec.tune
    budget, space = plan.spec.tune.budget, distributions(plan.spec.tune.space)
    notes = [f"Tuning starts from {plan.sets[0].name} alone; the other sets were not run."] if plan.sets[1:] else []
    if plan.spec.repeats > 1:
        notes.append("A tuning samples each prompt once, so repeats was not used.")
    plan = replace(plan, sets=plan.sets[:1], spec=plan.spec.model_copy(update={"repeats": 1}), notes=plan.notes + notes)
    if not plan.scoring.needs_text:
        raise RequestError("a tuning's budget is in generated tokens, so add a scorer that reads the replies", "scorer")
    if plan.scoring.names[0] == PAIRWISE:
        raise RequestError("a tuning needs a score of each reply by itself: use judge:RUBRIC", "scorer")
    if len(plan.cases) < _MIN_CASES:
        raise RequestError(f"Tuning needs at least {_MIN_CASES} prompts, half of which it holds back.")
    if plan.sets[0].name == TUNED:
        raise RequestError(f"The winner will be named {TUNED!r}; give the baseline another name.")
    cases = random.Random(plan.spec.seed).sample(plan.cases, len(plan.cases))
    searched, held_back = cases[: len(cases) // 2], cases[len(cases) // 2 :]
    check(plan, context)
    with context.folder.locked():
        context.folder.replace(context.folder.tuning_cases_file, map(case_line, plan.cases))
        if not context.folder.exists:  # so that it can be listed and resumed before the search has ended
            RunState(plan, context, keep_other_sets=False).commit()
        search = _Search(plan, context, budget, space)
        try:
            winner, affordable = search.find(searched, len(held_back))
        except _StoppedError:
            return None
        note = "These prompts were held back from the search that chose the tuned set."
        confirming = replace(plan, cases=held_back[:affordable], sets=[*plan.sets, winner], notes=[*plan.notes, note])
        run_locked(confirming, replace(context, on_progress=lambda each: search.report(each.tokens)))
        if context.stop.is_set():
            return None
        results = Results(context.folder)
        tokens = search.spent + sum({each.key: each.new_tokens for each in results.outputs}.values())
        candidates = {format_values(each["values"]) for each in search.trials}
        tuning = Tuning(winner, within(results)[0], len(candidates), tokens)
        record = {"conclusion": str(tuning), "budget": budget, "tokens": tokens, "trials": search.trials}
        record["scores_digest"] = results.scores_digest
        context.folder.replace(context.folder.tuning_file, [json.dumps(record, indent=2), "\n"])
        return tuning


class _Search:
    def __init__(self, plan: Plan, context: EvalContext, budget: int, space: dict[str, BaseDistribution]) -> None:
        self._plan, self._context, self._budget, self._space = plan, context, budget, space
        self._cache = OutputCache(context, plan.scoring)
        self._judge = Judge(context, model, plan.cases) if (model := plan.spec.judge_set) else None
        self._tokens_by_key: dict[str, int] = {}  # reused ones too, so that a resumed search repeats itself
        self._progress = Progress(total=budget, unit="tokens")
        self.trials: list[dict[str, Any]] = []
        self.spent = 0
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(seed=plan.spec.seed % 2**32, n_startup_trials=_SURVIVORS[0])
        self._study = optuna.create_study(direction="maximize", sampler=sampler)

    def find(self, cases: list[Case], held_back: int) -> tuple[RunSet, int]:
        """The best candidate, and on how many prompts the rest of the budget can confirm it."""
        self.report()
        self._scores(self._plan.sets, cases[: _MIN_CASES // 2])  # shows what an output costs
        outputs = self._budget / self._cost
        confirming = min(held_back, int(outputs * _CONFIRMING_SHARE / 2))
        sizes = self._stage_sizes(outputs - 2 * confirming, len(cases))
        steps = [size - before for before, size in zip([0, *sizes], sizes, strict=False)]
        a_round = sum(count * step for count, step in zip(_SURVIVORS, steps, strict=True))
        finalists: list[tuple[float, RunSet]] = []
        while len(finalists) < _MAX_ROUNDS and self.spent + (a_round + 2 * confirming) * self._cost <= self._budget:
            finalists.append(self._round(cases, sizes))
        if not finalists:
            least = (a_round + _MIN_CASES) * self._cost / (1 - _CONFIRMING_SHARE)
            raise RequestError(
                f"is too small for these prompts; give at least {round(least, -2) + 100:,.0f} tokens", "budget"
            )
        winner = max(finalists, key=lambda each: each[0])[1]
        left = int((self._budget - self.spent) / self._cost / 2)
        return winner.model_copy(update={"name": TUNED}), max(left, _MIN_CASES // 2)

    def report(self, more_tokens: int = 0) -> None:
        self._progress.made = self._progress.tokens = self.spent + more_tokens - self._progress.reused
        self._context.on_progress(self._progress)

    @property
    def _cost(self) -> float:
        return max(1.0, self.spent / max(len(self._tokens_by_key), 1))

    @staticmethod
    def _stage_sizes(outputs: float, cases: int) -> list[int]:
        first = max(2, min(int(outputs / _ROUNDS / 21), -(-cases // 9)))  # a round makes 9 + 3 * 2 + 6 times that
        return [min(cases, first * 3**stage) for stage in range(len(_SURVIVORS))]

    def _round(self, cases: list[Case], sizes: list[int]) -> tuple[float, RunSet]:
        """Successive halving. A stage's candidates run as one batch, where they share each prompt."""
        trials = [self._study.ask(self._space) for _ in range(_SURVIVORS[0])]
        alive = [(trial, self._candidate(trial)) for trial in trials]
        for stage, (size, survivors) in enumerate(zip(sizes, (*_SURVIVORS[1:], 0), strict=True)):
            scores = self._scores([candidate for _, candidate in alive], cases[:size])
            ranked = sorted(zip(scores, alive, strict=True), key=lambda each: -each[0])
            for place, (score, (trial, candidate)) in enumerate(ranked):
                if size not in sizes[:stage]:  # with few prompts, two stages have the same
                    trial.report(score, size)
                if place >= survivors:
                    ending: dict[str, Any] = {"state": TrialState.PRUNED} if survivors else {"values": score}
                    self._study.tell(trial, **ending)
                    self.trials.append({"values": candidate.values, "prompts": size, "score": max(score, -1e300)})
            alive = [entry for _, entry in ranked[:survivors]]
        return ranked[0][0], ranked[0][1][1]

    def _candidate(self, trial: optuna.Trial) -> RunSet:
        values = {
            name: json.loads(value) if isinstance(value, str) else round(value, 2)
            for name, value in trial.params.items()
        }
        baseline = {name: value for name, value in self._plan.sets[0].values.items() if name != "do_sample"}
        return self._plan.completed(EvalSet.of(f"trial {trial.number}", baseline | values))

    def _scores(self, sets: list[RunSet], cases: list[Case]) -> list[float]:
        score = self._plan.scoring.names[0]
        outputs = [output for group in self._context.by_model(sets) for output in self._outputs(group, cases)]
        if all(output.error for output in outputs):
            raise RequestError(f"No output could be made: {outputs[0].error}")
        if self._judge and (scorer := self._plan.scoring.judged.get(score)):
            outputs = self._judge.scored(outputs, sets, {score: scorer})
        if self._context.stop.is_set():
            raise _StoppedError
        given = [
            [each.scores[score] for each in outputs if each.set == one.name and score in each.scores] for one in sets
        ]
        sign = -1 if score in self._plan.scoring.lower_is_better else 1
        return [sign * fmean(own) if own else float("-inf") for own in given]

    def _outputs(self, sets: list[RunSet], cases: list[Case]) -> list[Output]:
        context = self._context
        planned = list(planned_outputs(cases, context.bind(sets), self._plan.spec))
        outputs = self._cache.reuse(planned)
        for output in outputs:
            self._progress.reused += self._count_tokens(output.key, output.new_tokens)
        for made in self._cache.generate(planned):
            outputs += made
            if not made[0].error:
                context.folder.append(context.folder.spare_file, made[0])
                self._count_tokens(made[0].key, made[0].new_tokens)
            self.report()
        if context.stop.is_set():
            raise _StoppedError
        return outputs

    def _count_tokens(self, key: str, tokens: int) -> int:
        due = 0 if key in self._tokens_by_key else tokens
        self._tokens_by_key[key] = tokens
        self.spent += due
        return due
