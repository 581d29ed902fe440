"""Searches for better parameters within a budget of tokens, then tests the winner on prompts that it never saw.

The search is seeded and every output is stored by its key. So a tuning that was stopped resumes by starting again.
"""

import json
import math
import random
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import TrialState

from evals.analysis.results import Results
from evals.analysis.verdicts import Verdict, within
from evals.context import EvalContext
from evals.runs.evaluator import Recorder
from evals.runs.plan import Plan
from evals.runs.writer import RunWriter
from evals.store.folder import case_line
from evals.strategies.space import distributions, value_of
from evals.types.cases import Case
from evals.types.notes import Note
from evals.types.outputs import Output
from evals.types.progress import Progress
from evals.types.records import TUNED, RunSet
from evals.types.sets import EvalSet, format_values
from handler_core.errors import RequestError

_MIN_CASES = 8
_GROWTH = 3  # each stage of a round keeps a third of the candidates, and takes three times the prompts
_CANDIDATES = (9, 3, 1)  # in each stage
_ROUNDS = 4  # aimed at; a larger budget first buys more prompts a round, then more rounds
_MAX_ROUNDS = 30
_CONFIRMING_SHARE = 0.3  # of the budget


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


def tune(run: RunWriter) -> Tuning:
    """The plan's first set is the baseline, which candidates start from."""
    run.plan = plan = _for_tuning(run.plan)
    assert plan.spec.tune
    budget, space, folder = plan.spec.tune.budget, distributions(plan.spec.tune.space), run.context.folder
    cases = random.Random(plan.spec.seed).sample(plan.cases, len(plan.cases))
    searched, held_back = cases[: len(cases) // 2], cases[len(cases) // 2 :]

    with run.opened("search"):
        if not plan.spec.tune.space:
            space = _taken_by_model(space, run)
        folder.replace(folder.tuning_cases_file, map(case_line, plan.cases))
        if not (folder.exists and Results(folder).is_finished):  # a finished run stays until there is a better one
            run.commit()
        search = _Search(run, budget, space)
        winner, affordable = search.find(searched, len(held_back))
        run.state.phases["search"] = True

        note = Note("These prompts were held back from the search that chose the tuned set.")
        run.start_over(
            replace(plan, cases=held_back[:affordable], sets=[*plan.sets, winner], notes=[*plan.notes, note])
        )
        run.evaluate_all()
        run.commit()
        results = Results(folder)
        tokens = search.meter.spent + sum({output.key: output.new_tokens for output in results.outputs}.values())
        candidates = {format_values(trial["values"]) for trial in search.trials}
        tuning = Tuning(winner, within(results)[0], len(candidates), tokens)
        record = {"conclusion": str(tuning), "budget": budget, "tokens": tokens, "trials": search.trials}
        record["scores_digest"] = results.scores_digest
        folder.replace(folder.tuning_file, [json.dumps(record, indent=2), "\n"])
    return tuning


def _taken_by_model(space: dict[str, BaseDistribution], run: RunWriter) -> dict[str, BaseDistribution]:
    """Of the default space, a server may lack a part."""
    backend, taken = run.context.backend_of(run.plan.sets[0]), {}
    for name, distribution in space.items():
        try:
            backend.check({name: (distribution.low + distribution.high) / 2})  # type: ignore[attr-defined]
            taken[name] = distribution
        except RequestError:
            run.plan.notes.append(Note(f"{name} was not searched, since the server's API cannot carry it."))
    return taken


def _for_tuning(plan: Plan) -> Plan:
    if not plan.scoring.needs_text:
        raise RequestError("a tuning's budget is in generated tokens, so add a scorer that reads the replies", "scorer")
    if plan.scoring.infos[plan.scoring.deciding].evidence == "preference":
        raise RequestError("a tuning needs a score of each reply by itself: use judge:RUBRIC", "scorer")
    if len(plan.cases) < _MIN_CASES:
        raise RequestError(f"Tuning needs at least {_MIN_CASES} prompts, half of which it holds back.")
    if plan.sets[0].name == TUNED:
        raise RequestError(f"The winner will be named {TUNED!r}; give the baseline another name.")
    notes = list(plan.notes)
    if len(plan.sets) > 1:
        notes.append(Note(f"Tuning starts from {plan.sets[0].name} alone; the other sets were not run."))
    if plan.spec.repeats > 1:
        notes.append(Note("A tuning samples each prompt once, so repeats was not used."))
    return replace(plan, sets=plan.sets[:1], spec=plan.spec.model_copy(update={"repeats": 1}), notes=notes)


class _TokenMeter(Recorder):
    """Counts each output's tokens once. Reused ones count too, so that a resumed search repeats itself."""

    def __init__(self, context: EvalContext, budget: int) -> None:
        super().__init__(context, Progress(total=budget, unit="tokens"))
        self._counted: set[str] = set()

    @property
    def spent(self) -> int:
        return self.progress.done

    @property
    def tokens_per_output(self) -> float:
        return max(1.0, self.spent / max(len(self._counted), 1))

    def count(self, outputs: list[Output], *, is_new: bool) -> None:
        uncounted = {
            output.key: output.new_tokens for output in outputs if not output.error and output.key not in self._counted
        }
        self._counted.update(uncounted)
        if is_new:
            self.progress.made = self.progress.tokens = self.progress.made + sum(uncounted.values())
        else:
            self.progress.reused += sum(uncounted.values())
        self.context.on_progress(self.progress)


class _Search:
    def __init__(self, run: RunWriter, budget: int, space: dict[str, BaseDistribution]) -> None:
        self._plan, self._budget, self._space = run.plan, budget, space
        self._evaluator = replace(run.evaluator, scoring=run.plan.scoring.for_search())
        self.meter = _TokenMeter(run.context, budget)
        self.trials: list[dict[str, Any]] = []
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(seed=run.plan.spec.seed % 2**32, n_startup_trials=_CANDIDATES[0])
        self._study = optuna.create_study(direction="maximize", sampler=sampler)

    def find(self, cases: list[Case], held_back: int) -> tuple[RunSet, int]:
        """The best candidate, and on how many prompts the rest of the budget can confirm it."""
        meter = self.meter
        self._scores(self._plan.sets, cases[: _MIN_CASES // 2])  # shows what an output costs
        affordable_outputs = self._budget / meter.tokens_per_output
        confirming_outputs = 2 * min(held_back, int(affordable_outputs * _CONFIRMING_SHARE / 2))  # of two sets
        sizes = _stage_sizes(affordable_outputs - confirming_outputs, len(cases))
        round_outputs = _outputs_in_round(sizes)
        finalists: list[tuple[float, RunSet]] = []
        while len(finalists) < _MAX_ROUNDS:
            if meter.spent + (round_outputs + confirming_outputs) * meter.tokens_per_output > self._budget:
                break
            finalists.append(self._round(cases, sizes))
        if not finalists:
            least = (round_outputs + _MIN_CASES) * meter.tokens_per_output / (1 - _CONFIRMING_SHARE)
            advice = f"give at least {round(least, -2) + 100:,.0f} tokens"
            raise RequestError(f"is too small for these prompts; {advice}", "budget")
        _, winner = max(finalists, key=lambda finalist: finalist[0])
        affordable_prompts = int((self._budget - meter.spent) / meter.tokens_per_output / 2)
        return winner.model_copy(update={"name": TUNED}), max(affordable_prompts, _MIN_CASES // 2)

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
        baseline = {name: value for name, value in self._plan.sets[0].values.items() if name != "do_sample"}
        return self._plan.completed(EvalSet.of(f"trial {trial.number}", baseline | values))

    def _scores(self, sets: list[RunSet], cases: list[Case]) -> list[float]:
        """Each set's mean, such that higher is better."""
        outputs, score = self._evaluator.evaluate(sets, cases, self.meter), self._plan.scoring.deciding
        if all(output.error for output in outputs):
            raise RequestError(f"No output could be made: {outputs[0].error}")
        by_set: dict[str, list[float]] = {eval_set.name: [] for eval_set in sets}
        for output in outputs:
            if score in output.scores:
                by_set[output.set].append(output.scores[score])
        sign = self._plan.scoring.infos[score].sign
        return [sign * fmean(scores) if scores else -math.inf for scores in by_set.values()]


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
