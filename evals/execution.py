"""Chooses the strategy for a plan, and carries it out in a folder."""

from contextlib import suppress
from dataclasses import replace

from evals.context import EvalContext, StoppedError
from evals.runs.plan import Plan, make_plan
from evals.runs.rescoring import stored_scorers
from evals.runs.writer import RunWriter
from evals.store.folder import RunFolder
from evals.store.guard import check_inputs
from evals.strategies.everything import run_everything
from evals.strategies.tuning import tune
from evals.strategies.until_sure import run_until_sure
from evals.training.forgetting import Forgetting, with_step
from evals.types.notes import Note
from evals.types.progress import Progress
from evals.types.spec import Spec, input_files
from handler_core.errors import RequestError
from handler_core.wording import Hint


def execute(plan: Plan, context: EvalContext, *, keep_other_sets: bool = False) -> Progress:
    """Returns when the run has ended or was stopped. The folder says which."""
    run = RunWriter(plan, context)
    if plan.spec.compares_checkpoints:
        run.measure = Forgetting(run).measured if plan.spec.forgetting else with_step
    with suppress(StoppedError):
        if plan.spec.tune:
            tune(run)
        elif plan.spec.until_sure:
            run_until_sure(run)
        else:
            run_everything(run, keep_other_sets=keep_other_sets)
    return run.progress


def plan_for_folder(spec: Spec, folder: RunFolder) -> Plan:
    """Where the spec names no scorer or dtype, the folder's own stay."""
    check_inputs(folder, input_files(vars(spec)))
    spec = _in_recorded_dtype(spec, folder)
    if spec.scorers or not folder.exists:
        return make_plan(spec, spec.settings())
    kept = stored_scorers(folder)
    try:
        plan = make_plan(spec.model_copy(update={"scorers": kept}), spec.settings(), earlier=folder.manifest())
    except RequestError as error:
        if error.field != "scorer":
            raise
        plan = make_plan(spec, spec.settings())
        note = Note(
            f"The run was scored by {', '.join(kept or folder.manifest().scores)} before.",
            Hint("To keep that, name them again", "scorers"),
        )
        return replace(plan, notes=[*plan.notes, note])
    return plan


def _in_recorded_dtype(spec: Spec, folder: RunFolder) -> Spec:
    """What `auto` means depends on the machine and the release, and another dtype would repeat all the work."""
    settings = spec.settings()
    if settings.dtype != "auto" or spec.endpoint or not folder.exists:
        return spec
    models = {eval_set.model or settings.model for eval_set in spec.all_sets}
    recorded = {
        eval_set.info.dtype for eval_set in folder.manifest().sets if eval_set.info and eval_set.info.model in models
    }
    return spec.model_copy(update={"dtype": recorded.pop()}) if len(recorded) == 1 else spec
