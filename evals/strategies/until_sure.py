"""A run that takes prompts in a seeded random order, drops each set that is beaten, and stops once it is sure.

Every look depends only on the seed and the stored outputs, so a run that was stopped resumes by starting again.
"""

import math
import random
from collections import defaultdict
from collections.abc import Container, Iterable
from statistics import fmean

import numpy as np

from evals.analysis import elimination
from evals.runs.writer import RunWriter
from evals.types.cases import Case
from evals.types.outputs import Output
from evals.types.records import RunSet, Sequential
from handler_core.errors import RequestError
from handler_core.wording import Hint

_MIN_PROMPTS = 2  # with fewer, nothing can be compared
_TRIAL_SIZES = (1, 4)  # prompts after which a budget is checked, before the first look shows what they cost


def run_until_sure(run: RunWriter) -> None:
    plan, spec = run.plan, run.plan.spec
    if len(plan.sets) < 2:
        raise RequestError("needs at least two sets to choose between", "until_sure")
    score = plan.scoring.deciding
    sign = plan.scoring.infos[score].sign
    cases = random.Random(spec.seed).sample(plan.cases, len(plan.cases))
    clusters = [plan.clusters[case.id] for case in cases]
    looks = elimination.looks(len(cases))
    margin = elimination.DEFAULT_MARGIN if spec.margin is None else spec.margin
    run.sequential = standing = Sequential(max_looks=len(looks), margin=margin)
    trials = [size for size in _TRIAL_SIZES if spec.budget and size < looks[0]]

    with run.opened():
        left, done = plan.sets, 0
        for size in trials + looks:
            end = min(size, done + _affordable_prompts(run, left))
            # A judge compares with the first set, which must therefore answer even once it is beaten.
            answering = left if plan.sets[0] in left or not spec.judge else [plan.sets[0], *left]
            standing.prompts |= {eval_set.name: end for eval_set in answering}
            run.evaluate(answering, cases[done:end])
            done, is_out_of_budget = end, end < size
            if size in trials and not is_out_of_budget:
                continue

            scores = {
                eval_set.name: sign
                * _per_case(run.outputs[eval_set.name].values(), cases[:done], score, plan.train_overlap)
                for eval_set in left
            }
            standing.dropped |= elimination.beaten(scores, len(plan.sets), len(looks), clusters[:done])
            left = [eval_set for eval_set in left if eval_set.name not in standing.dropped]
            run.progress.total = run.progress.done + len(left) * spec.repeats * (len(cases) - done)
            scores_left = {eval_set.name: scores[eval_set.name] for eval_set in left}
            if len(left) == 1:
                standing.ending = "winner"
            elif elimination.are_equal(scores_left, margin, len(plan.sets), len(looks), clusters[:done]):
                standing.ending = "equal"
            elif is_out_of_budget or done == len(cases):
                standing.ending = "budget" if is_out_of_budget else "prompts"
            if standing.ending:
                break
        run.progress.total = run.progress.done


def _affordable_prompts(run: RunWriter, sets: list[RunSet]) -> int:
    """At the cost of the outputs so far. Reused ones count too, so that a resumed run repeats itself."""
    spec = run.plan.spec
    tokens = [output.new_tokens for outputs in run.outputs.values() for output in outputs.values()]
    if not (spec.budget and sum(tokens)):
        return len(run.plan.cases)
    tokens_per_prompt = fmean(tokens) * len(sets) * spec.repeats
    if len(tokens) == len(sets) * spec.repeats and spec.budget < _MIN_PROMPTS * tokens_per_prompt:
        least = math.ceil(_MIN_PROMPTS * tokens_per_prompt)
        raise RequestError(
            f"is too small: the first prompt took {sum(tokens):,} tokens. Give at least {least:,}.",
            "budget",
            Hint("Raise it", "budget", (least,)),
        )
    return max(0, int((spec.budget - sum(tokens)) / tokens_per_prompt))


def _per_case(outputs: Iterable[Output], cases: list[Case], score: str, seen_before: Container[str]) -> np.ndarray:
    by_case = defaultdict(list)
    for output in outputs:
        if score in output.scores and output.case_id not in seen_before:
            by_case[output.case_id].append(output.scores[score])
    return np.array([fmean(by_case[case.id]) if case.id in by_case else np.nan for case in cases])
