"""Carries out a plan: as a run, or as a tuning."""

from dataclasses import replace

from evals.runs.context import EvalContext
from evals.runs.plan import Plan, make_plan
from evals.runs.progress import Progress
from evals.runs.runner import run
from evals.scorers import runs_code
from evals.store.folder import RunFolder
from evals.strategies.tuning import Tuning, tune
from evals.strategies.until_sure import run_until_sure
from evals.types.spec import Spec
from handler_core.errors import RequestError


def execute(plan: Plan, context: EvalContext, *, keep_other_sets: bool = False) -> Progress | Tuning | None:
    """None for a tuning that was stopped."""
    if plan.spec.until_sure:
        return run_until_sure(plan, context)
    return tune(plan, context) if plan.spec.tune else run(plan, context, keep_other_sets=keep_other_sets)


def plan_for_folder(spec: Spec, folder: RunFolder) -> Plan:
    """Where the spec names no scorer or dtype, the folder's own stay."""
    spec = _in_recorded_dtype(spec, folder)
    if spec.scorers or not (kept := stored_scorers(folder)):
        return make_plan(spec, spec.settings())
    try:
        plan = make_plan(spec.model_copy(update={"scorers": kept}), spec.settings())
    except RequestError as error:
        if error.field != "scorer":
            raise
        plan, note = make_plan(spec, spec.settings()), f"The run was scored by {', '.join(kept)} before"
        return replace(plan, notes=[*plan.notes, f"{note}. To keep that, name the scorers again."])
    return plan


def _in_recorded_dtype(spec: Spec, folder: RunFolder) -> Spec:
    """What `auto` means depends on the machine and the release, and another dtype would repeat all the work."""
    settings = spec.settings()
    if settings.dtype != "auto" or spec.endpoint or not folder.exists:
        return spec
    models = {each.model or settings.model for each in spec.all_sets}
    recorded = {each.info.dtype for each in folder.manifest().sets if each.info and each.info.model in models}
    return spec.model_copy(update={"dtype": recorded.pop()}) if len(recorded) == 1 else spec


def stored_scorers(folder: RunFolder) -> list[str]:
    """A folder may come from anyone, so it never makes us run code: such a scorer is left incomplete."""
    scorers = folder.manifest().spec.get("scorers", []) if folder.exists else []
    return [f"{each}:" if runs_code(each) else each for each in scorers]
