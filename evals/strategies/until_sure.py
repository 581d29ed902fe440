"""A run that takes prompts in a seeded random order, drops each set that is beaten, and stops once it is sure.

Every look depends only on the seed and the stored outputs, so a run that was stopped resumes by starting again.
"""

import random
from collections import defaultdict
from statistics import fmean

import numpy as np

from evals.analysis import elimination
from evals.runs.context import EvalContext
from evals.runs.plan import Plan
from evals.runs.progress import Progress
from evals.runs.runner import RunState, check
from evals.types.cases import Case
from evals.types.records import Output, Sequential
from handler_core.errors import RequestError


def run_until_sure(plan: Plan, context: EvalContext) -> Progress:
    if len(plan.sets) < 2:
        raise RequestError("needs at least two sets to choose between", "until_sure")
    check(plan, context)
    spec, score = plan.spec, plan.scoring.names[0]
    sign = -1 if score in plan.scoring.lower_is_better else 1
    cases = random.Random(spec.seed).sample(plan.cases, len(plan.cases))
    sizes = elimination.looks(len(cases))
    margin = elimination.DEFAULT_MARGIN if spec.margin is None else spec.margin
    with context.folder.locked():
        state = RunState(plan, context, keep_other_sets=False)
        state.sequential = now = Sequential(looks=len(sizes), margin=margin)
        left, done = plan.sets, 0
        for size in sizes:
            end = min(size, done + _affordable(state, spec.budget, len(left) * spec.repeats, size))
            now.prompts |= dict.fromkeys((each.name for each in left), end)
            # The judge compares with the first set, which must therefore answer even once it is beaten.
            running = left if plan.sets[0] in left or not spec.judge else [plan.sets[0], *left]
            now.prompts[running[0].name] = end
            state.generate(running, cases[done:end])
            if context.stop.is_set():
                return state.progress
            done = end
            scores = {each.name: sign * _per_case(state.outputs[each.name], cases[:done], score) for each in left}
            now.dropped |= elimination.beaten(scores, len(plan.sets), len(sizes))
            left = [each for each in left if each.name not in now.dropped]
            state.progress.total = state.progress.done + len(left) * spec.repeats * (len(cases) - done)
            if len(left) == 1:
                now.ending = "winner"
            elif elimination.are_equal(
                {each.name: scores[each.name] for each in left}, margin, len(plan.sets), len(sizes)
            ):
                now.ending = "equal"
            elif end < size or done == len(cases):
                now.ending = "budget" if end < size else "prompts"
            if now.ending:
                break
        state.progress.total = state.progress.done
        state.commit()
        return state.progress


def _affordable(state: RunState, budget: int | None, outputs_per_prompt: int, wanted: int) -> int:
    """Prompts, at the cost of those so far. Reused outputs count too, so that a resumed run repeats itself."""
    tokens = [each.new_tokens for outputs in state.outputs.values() for each in outputs]
    if not (budget and sum(tokens)):
        return wanted
    return max(0, int((budget - sum(tokens)) / (fmean(tokens) * outputs_per_prompt)))


def _per_case(outputs: list[Output], cases: list[Case], score: str) -> np.ndarray:
    given = defaultdict(list)
    for output in outputs:
        if score in output.scores:
            given[output.case_id].append(output.scores[score])
    return np.array([fmean(given[case.id]) if case.id in given else np.nan for case in cases])
