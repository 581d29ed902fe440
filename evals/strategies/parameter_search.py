"""Searches a space of values with Optuna, by successive halving."""

import math
from statistics import fmean
from typing import Any

import optuna
from optuna.trial import TrialState

from evals.runs.evaluator import Evaluator
from evals.runs.plan import Plan
from evals.strategies.abilities import Abilities
from evals.strategies.meter import CONFIRMING_SHARE, MIN_CASES, TokenMeter, Winner
from evals.strategies.space import distributions, value_of
from evals.types.cases import Case
from evals.types.notes import Note
from evals.types.records import RunSet
from evals.types.sets import EvalSet, format_values, on_top_of
from handler_core.errors import RequestError
from handler_core.wording import Hint, list_names

_GROWTH = 3  # each stage of a round keeps a third of the candidates, and takes three times the prompts
_CANDIDATES = (9, 3, 1)  # in each stage
_ROUNDS = 4  # aimed at; a larger budget first buys more prompts a round, then more rounds
_MAX_ROUNDS = 30


class ParameterSearch:
    def __init__(self, plan: Plan, evaluator: Evaluator, meter: TokenMeter) -> None:
        self._plan, self._evaluator, self._meter, self._budget = plan, evaluator, meter, meter.budget
        space: dict[str, Any] = distributions(plan.spec.space)
        abilities = Abilities(plan.sets[0], evaluator.context)  # of the default space, a server may lack a part
        self._space = {
            name: span
            for name, span in space.items()
            if plan.spec.space or abilities.takes({name: (span.low + span.high) / 2})
        }
        if not self._space:
            hint = Hint("Name other values to search", "space", ({"reasoning_effort": ["low", "high"]},))
            raise RequestError(f"The server takes none of {list_names(space)}.", hint=hint)
        self._notes = [
            Note(f"{name} was not searched, since the server's API cannot carry it.")
            for name in space
            if name not in self._space
        ]
        self.trials: list[dict[str, Any]] = []
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(seed=plan.spec.seed % 2**32, n_startup_trials=_CANDIDATES[0])
        self._study = optuna.create_study(direction="maximize", sampler=sampler)

    def find(self, cases: list[Case], held_back: int) -> Winner:
        meter = self._meter
        self._scores(self._plan.sets, cases[: MIN_CASES // 2])  # shows what an output costs
        affordable_outputs = self._budget / meter.tokens_per_output
        confirming_outputs = 2 * min(held_back, int(affordable_outputs * CONFIRMING_SHARE / 2))  # of two sets
        sizes = _stage_sizes(affordable_outputs - confirming_outputs, len(cases))
        round_outputs = _outputs_in_round(sizes)
        finalists: list[tuple[float, RunSet]] = []
        while len(finalists) < _MAX_ROUNDS:
            if meter.spent + (round_outputs + confirming_outputs) * meter.tokens_per_output > self._budget:
                break
            finalists.append(self._round(cases, sizes))
        if not finalists:
            least = (round_outputs + MIN_CASES) * meter.tokens_per_output / (1 - CONFIRMING_SHARE)
            raise meter.too_small(least)
        _, winner = max(finalists, key=lambda finalist: finalist[0])
        return Winner(winner, format_values(winner.values), self.trials, [], self._notes)

    def _round(self, cases: list[Case], sizes: list[int]) -> tuple[float, RunSet]:
        """Successive halving. A stage's candidates run as one batch, where they share each prompt."""
        trials = [self._study.ask(self._space) for _ in range(_CANDIDATES[0])]
        alive = [(trial, self._candidate(trial)) for trial in trials]
        for stage, (size, survivors) in enumerate(zip(sizes, (*_CANDIDATES[1:], 0), strict=True)):
            scores = self._scores([candidate for _, candidate in alive], cases[:size])
            ranked = sorted(zip(scores, alive, strict=True), key=lambda entry: -entry[0])
            for place, (score, (trial, candidate)) in enumerate(ranked):
                if size not in sizes[:stage]:  # with few prompts, two stages have the same
                    trial.report(score, size)
                if place >= survivors:
                    ending: dict[str, Any] = {"state": TrialState.PRUNED} if survivors else {"values": score}
                    self._study.tell(trial, **ending)
                    self.trials.append({"values": candidate.values, "prompts": size, "score": max(score, -1e300)})
            alive = [entry for _, entry in ranked[:survivors]]
        best_score, (_, best) = ranked[0]
        return best_score, best

    def _candidate(self, trial: optuna.Trial) -> RunSet:
        values = {name: value_of(drawn, self._space[name]) for name, drawn in trial.params.items()}
        return self._plan.completed(EvalSet.of(f"trial {trial.number}", on_top_of(self._plan.sets[0].values, values)))

    def _scores(self, sets: list[RunSet], cases: list[Case]) -> list[float]:
        """Return each set's mean, signed so that higher is better."""
        outputs, score = self._evaluator.evaluate(sets, cases, self._meter), self._plan.scoring.deciding
        if all(output.error for output in outputs):
            raise RequestError(f"No output could be made: {outputs[0].error}")
        by_set: dict[str, list[float]] = {eval_set.name: [] for eval_set in sets}
        info = self._plan.scoring.infos[score]
        for output in outputs:
            if output.error or score in output.scores:
                by_set[output.set].append(output.scores.get(score, info.worst))
        return [info.sign * fmean(scores) if scores else -math.inf for scores in by_set.values()]


def _stage_sizes(affordable_outputs: float, case_count: int) -> list[int]:
    """The prompts of each stage of a round."""
    growths = [_GROWTH**stage for stage in range(len(_CANDIDATES))]
    affordable = int(affordable_outputs / _ROUNDS / _outputs_in_round(growths))
    enough_to_reach_all_cases = math.ceil(case_count / growths[-1])
    first = max(2, min(affordable, enough_to_reach_all_cases))
    return [min(case_count, first * growth) for growth in growths]


def _outputs_in_round(sizes: list[int]) -> int:
    new_prompts = [size - before for before, size in zip([0, *sizes], sizes, strict=False)]
    return sum(candidates * prompts for candidates, prompts in zip(_CANDIDATES, new_prompts, strict=True))
