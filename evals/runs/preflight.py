"""Checks a plan's models before anything is written, and finds the sampling values that its sets share."""

from typing import Any

from evals.context import EvalContext
from evals.runs.evaluator import by_model, with_model
from evals.runs.plan import Plan
from evals.runs.shared_sampling import sampling_defaults
from evals.runs.tasks import check_template
from evals.types.records import RunSet


def check_models(plan: Plan, kept: list[RunSet], context: EvalContext) -> dict[str, Any] | None:
    """Load the first model, and look for the others. `kept` are the folder's sets that the plan does not name.

    Where the run has several models, returns the sampling values that they share: those of its first local one.
    """
    first, *later = groups = by_model(plan.sets, context)
    for eval_set in filter(None, [*(sets[0] for sets in later), plan.spec.judge_set, plan.spec.proposer_set]):
        if eval_set.uses_model:
            context.backends.check_exists(eval_set)
    kept = [eval_set for eval_set in kept if eval_set.info and eval_set.uses_model]
    generating = [sets[0] for sets in groups if sets[0].uses_model]
    local = next((eval_set for eval_set in generating if not context.backends.is_server(eval_set)), None)
    reference = next((eval_set for eval_set in kept if not eval_set.origin.endpoint or eval_set.unstated), None)
    reference = reference or (local and with_model(local, context))
    loaded = [with_model(eval_set, context) for eval_set in generating[:1] if kept]
    for eval_set in first:
        check_template(with_model(eval_set, context), plan.cases)
    models = {eval_set.info.model for eval_set in (*kept, *loaded) if eval_set.info}
    return sampling_defaults(reference) if len(generating) > 1 or len(models) > 1 else None
