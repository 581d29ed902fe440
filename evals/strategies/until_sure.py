"""A run that takes prompts in a seeded random order, drops each set that is beaten, and stops once it is sure.

Every look depends only on the seed and the stored outputs, so a run that was stopped resumes by starting again.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean

import numpy as np

from evals.runs.plan import Plan
from evals.statistics import elimination
from evals.types.cases import Case
from evals.types.outputs import Output
from evals.types.records import RunSet, Sequential
from handler_core.errors import RequestError
from handler_core.wording import Hint

_MIN_PROMPTS = 2  # with fewer, nothing can be compared
_TRIAL_SIZES = (1, 4)  # prompts after which a budget is checked, before the first look shows what they cost


def until_sure(plan: Plan, evaluate: Callable[[list[RunSet], list[Case], Sequential], list[Output]]) -> Sequential:
    """`evaluate` gets a round's sets and cases, and where the run stands before it."""
    spec, score = plan.spec, plan.scoring.deciding
    if len(plan.sets) < 2:
        raise RequestError("needs at least two sets to choose between", "until_sure")
    cases = random.Random(spec.seed).sample(plan.cases, len(plan.cases))
    looks, sign = elimination.looks(len(cases)), plan.scoring.infos[score].sign
    trials = [size for size in _TRIAL_SIZES if spec.budget and size < looks[0]]
    standing, left, done, outputs = (
        Sequential(max_looks=len(looks), margin=spec.equal_within),
        plan.sets,
        0,
        list[Output](),
    )

    for size in trials + looks:
        end = min(size, done + _affordable_prompts(plan, outputs, left))
        # A judge compares with the first set, which must therefore answer even once it is beaten.
        answering = left if plan.sets[0] in left or not spec.judge else [plan.sets[0], *left]
        standing.prompts |= {eval_set.name: end for eval_set in answering}
        outputs += evaluate(answering, cases[done:end], standing.model_copy(deep=True))
        done, is_out_of_budget = end, end < size
        if size in trials and not is_out_of_budget:
            continue
        counted = [output for output in outputs if score in output.scores and output.case_id not in plan.train_overlap]
        scores = {eval_set.name: sign * _per_case(counted, eval_set.name, cases[:done], score) for eval_set in left}
        tests = len(plan.sets), len(looks), [plan.clusters[case.id] for case in cases[:done]]
        standing.dropped |= elimination.beaten(scores, *tests)
        left = [eval_set for eval_set in left if eval_set.name not in standing.dropped]
        if len(left) == 1:
            standing.ending = "winner"
        elif elimination.are_equal(
            {eval_set.name: scores[eval_set.name] for eval_set in left}, spec.equal_within, *tests
        ):
            standing.ending = "equal"
        elif is_out_of_budget or done == len(cases):
            standing.ending = "budget" if is_out_of_budget else "prompts"
        if standing.ending:
            break
    return standing


def _affordable_prompts(plan: Plan, outputs: list[Output], sets: list[RunSet]) -> int:
    """Count at the cost of the outputs so far. Reused ones count too, so that a resumed run repeats itself."""
    spec, tokens = plan.spec, [output.new_tokens for output in outputs]
    if not (spec.budget and sum(tokens)):
        return len(plan.cases)
    tokens_per_prompt = fmean(tokens) * len(sets) * spec.repeats
    if len(tokens) == len(sets) * spec.repeats and spec.budget < _MIN_PROMPTS * tokens_per_prompt:
        least = math.ceil(_MIN_PROMPTS * tokens_per_prompt)
        raise RequestError(
            f"is too small: the first prompt took {sum(tokens):,} tokens. Give at least {least:,}.",
            "budget",
            Hint("Raise it", "budget", (least,)),
        )
    return max(0, int((spec.budget - sum(tokens)) / tokens_per_prompt))


def _per_case(outputs: list[Output], name: str, cases: list[Case], score: str) -> np.ndarray:
    by_case = defaultdict(list)
    for output in outputs:
        if output.set == name:
            by_case[output.case_id].append(output.scores[score])
    return np.array([fmean(by_case[case.id]) if case.id in by_case else np.nan for case in cases])
