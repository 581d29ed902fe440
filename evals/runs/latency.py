"""How long a request takes when no other is beside it."""

import time

from evals.backends import OpenWeights
from evals.context import EvalContext
from evals.runs.tasks import planned_outputs
from evals.types.cases import Case
from evals.types.records import RunSet


def timed(eval_set: RunSet, cases: list[Case], count: int, context: EvalContext) -> RunSet:
    """Time a set's rows one at a time, as on a warm server. One untimed request caches what the rows share."""
    if eval_set.replies:
        return eval_set
    if isinstance(backend := context.backend_of(eval_set), OpenWeights):
        backend.forget_prompts()
    seconds = []
    for planned in planned_outputs(cases[:: max(1, len(cases) // (count + 1))][: count + 1], [eval_set], 1, 0):
        started = time.perf_counter()
        context.answer(eval_set, [planned.task], lambda task, generated: None)
        seconds.append(round(time.perf_counter() - started, 4))
    return eval_set.model_copy(update={"seconds_alone": seconds[1:] or seconds})
