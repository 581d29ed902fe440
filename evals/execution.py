"""Carries a plan out in a folder. A strategy says what to evaluate and what it found, and only the writer writes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from evals.context import EvalContext, StoppedError
from evals.runs.forgetting import Forgetting, with_step
from evals.runs.plan import Plan
from evals.runs.rescoring import catch_up
from evals.runs.stored import StoredRun
from evals.runs.writer import RunWriter
from evals.store.folder import case_line
from evals.strategies import tuning
from evals.strategies.until_sure import until_sure
from evals.types.progress import Progress
from evals.types.records import Checkpoint
from handler_core.errors import HandlerError


def execute(
    plan: Plan, context: EvalContext, *, keep_other_sets: bool = False, checkpoint: Checkpoint | None = None
) -> Progress:
    """Return when the run has ended or was stopped. `checkpoint` describes a model that is being trained."""
    spec = plan.spec
    writer = RunWriter(tuning.prepared(plan) if spec.tune else plan.with_floor(), context)
    keeps_others = keep_other_sets and not (spec.tune or spec.until_sure)
    with _open_to_reviews(writer), suppress(StoppedError), writer.opened(keep_other_sets=keeps_others):
        if checkpoint:
            writer.measure = lambda eval_set: eval_set.model_copy(update={"checkpoint": checkpoint})
        elif spec.forgetting:
            writer.measure = Forgetting(writer.evaluator, [*writer.earlier.values()]).measured
        elif spec.checkpoints:
            writer.measure = with_step

        if spec.tune:
            _tune(writer)
        elif spec.until_sure:
            _race(plan, writer)
        else:
            writer.evaluate_all()
    return writer.progress


@contextmanager
def _open_to_reviews(writer: RunWriter) -> Iterator[None]:
    """However the run ends, score it by the decisions that were made meanwhile."""
    try:
        yield
    except HandlerError:
        with suppress(HandlerError):  # the first error is the one to tell
            _catch_up(writer)
        raise
    _catch_up(writer)


def _catch_up(writer: RunWriter) -> None:
    if writer.has_committed:  # otherwise the folder still holds an earlier run
        catch_up(writer.context, writer.plan.cases)


def _race(plan: Plan, writer: RunWriter) -> None:
    """The floor is no part of the race. It answers the rows that were needed."""
    standing = until_sure(plan, writer.evaluate_round)
    asked = {id for outputs in writer.outputs.values() for id, _, _ in outputs}
    for floor in writer.plan.sets[len(plan.sets) :]:
        standing.prompts[floor.name] = len(asked)
        writer.evaluate_round([floor], [case for case in plan.cases if case.id in asked], standing)
    writer.sequential, writer.progress.total = standing, writer.progress.done


def _tune(writer: RunWriter) -> None:
    folder = writer.context.folder
    store_cases = partial(folder.replace, folder.tuning_cases_file, [*map(case_line, writer.plan.cases)])
    if not (folder.exists and StoredRun(folder).is_finished):  # a finished run stays until there is a better one
        writer.commit()
        store_cases()
    found = tuning.search(writer.plan, writer.evaluator)
    writer.state.phases["search"] = True
    writer.start_over(found.confirmation)
    store_cases()
    writer.evaluate_all()
    record = found.record([output for outputs in writer.outputs.values() for output in outputs.values()])
    folder.replace(folder.tuning_file, [record.model_dump_json(indent=2), "\n"])
