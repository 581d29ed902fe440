"""A checkpoint run that grows while the model is trained."""

import math
import secrets
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from evals.analysis.recommendation import recommend
from evals.backends.loader import BackendLoader
from evals.context import EvalContext
from evals.execution import execute
from evals.runs.plan import Plan
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from evals.store.trainer_folder import last_loss
from evals.types.records import Checkpoint, RunSet, reviewed
from evals.types.sets import sent_fields
from handler_core.errors import HandlerError
from handler_core.models.live import LiveModel
from handler_core.params import BASE

Metrics = dict[str, float]
_MAX_FAILED = 0.1  # of a step's outputs. The first steps have no others to be compared with.


def name_at(step: int) -> str:
    return f"checkpoint-{step}" if step else BASE


def folder_for(
    plan: Plan, out: Path, step: int, log_history: list[dict[str, Any]], output_dir: Path
) -> tuple[RunFolder, RunFolder | None]:
    """Return the run folder of a training that starts at `step`, and where another training's run was moved to."""
    folder = RunFolder(out)
    siblings = (RunFolder(out.resolve().with_name(f"{out.resolve().name}-{number}")) for number in count(1))
    earlier = [folder]
    while (free := next(siblings)).path.exists():
        earlier.append(free)
    resumed = (run for run in earlier if step and run.exists and _is_of_training(run, step, log_history, output_dir))
    if own := [run for run in resumed if _has_same_test(StoredRun(run), plan)]:
        return own[0], None
    if not folder.exists:
        return folder, None
    folder.move_to(free)
    return folder, free


def _has_same_test(run: StoredRun, plan: Plan) -> bool:
    """Tell whether a run has the plan's prompt, values and rows, so that new steps compare with its own."""
    fields = sent_fields(plan.sets)
    rows, new_rows = ({case.identity(fields) for case in cases} for cases in (run.cases.values(), plan.cases))
    values, new_values = (spec.model_dump(mode="json", include={"common"}) for spec in (run.spec, plan.spec))
    return rows == new_rows and values == new_values


def _is_of_training(folder: RunFolder, step: int, log_history: list[dict[str, Any]], output_dir: Path) -> bool:
    """Whether the run recorded the losses that the trainer logged, or else checkpoints in the trainer's folder."""
    steps = [(each, each.checkpoint.step or 0) for each in folder.manifest().sets if each.checkpoint]
    later = (each.weights_path for each, at in steps if at > step and not each.is_gone)
    if not all(path.is_relative_to(output_dir.resolve()) for path in later):  # this one branches off, beside it
        return False
    sets = [each for each, at in steps if 0 < at <= step]
    checkpoints = filter(None, (each.checkpoint for each in sets))
    losses = {each.step or 0: each.training_loss for each in checkpoints if each.training_loss is not None}
    if losses:
        return all(last_loss(log_history, at) == loss for at, loss in losses.items())
    return any(each.weights_path.is_relative_to(output_dir.resolve()) for each in sets)


class LiveRun:
    def __init__(self, plan: Plan, model: LiveModel, folder: RunFolder) -> None:
        self._plan = replace(plan, spec=plan.spec.model_copy(update={"model": model.name}))
        self.model, self.folder = model, folder
        self._told: set[tuple[str, bool]] = set()

    def evaluate(self, name: str, checkpoint: Checkpoint) -> StoredRun:
        """The base starts the run afresh. Any other set joins it."""
        (template,) = self._plan.sets
        bare = {"adapter": BASE} if name == BASE and self.model.has_plain_adapter else {}
        eval_set = template.model_copy(update={"name": name, "parameters": template.parameters | bare})
        borrow = partial(self.model.borrow, version=secrets.token_hex(8))
        with BackendLoader(self._plan.spec, borrow=borrow) as backends:
            plan = replace(self._plan, sets=[eval_set], cases=reviewed(self._plan.cases, self.folder.reviews()))
            execute(plan, EvalContext(backends, self.folder), keep_other_sets=name != BASE, checkpoint=checkpoint)
        return StoredRun(self.folder)

    def go_back_to(self, step: int) -> list[RunSet]:
        """A resumed training does the later steps again, with other weights. Returns the sets that stay."""
        if not self.folder.exists:
            return []
        with self.folder.locked():
            manifest = self.folder.manifest()
            manifest.sets = [
                kept
                for kept in manifest.sets
                if kept.is_floor or (kept.checkpoint and (kept.checkpoint.step or 0) <= step)
            ]
            if manifest.sets:
                self.folder.update_manifest(manifest)
        return manifest.sets

    def new_findings(self, run: StoredRun) -> list[str]:
        """List the findings not told yet. One about the base does not hide the same about a checkpoint."""
        messages = []
        for finding in recommend(run.without_floor()).findings:
            if (kind := (finding.kind, finding.set == BASE)) not in self._told:
                self._told.add(kind)
                messages.append(f"{finding.kind}: {finding}")
        return messages


def metric_name(score: str) -> str:
    return f"eval_{'reference_loss' if score == 'loss' else score}"  # the Trainer has an `eval_loss` of its own


def metrics_of(run: StoredRun, name: str) -> Metrics:
    """Return a set's metrics. `eval_score` is the deciding score, such that higher is better."""
    deciding = run.score_named(None)
    means = {score: float(run.means(score)[name]) for score in [*run.scores, *run.metrics]}
    scored = run.per_case(deciding).count()
    has_failed = run.failures(deciding)[name].mean() > _MAX_FAILED
    if has_failed or scored[name] < max(scored.max(), 1):  # a mean over other rows must choose no checkpoint
        failures = (output.error or output.score_error for output in run.by_set[name])
        raise HandlerError(f"Only {scored[name]:,} rows of {name} have a score. {next(filter(None, failures), '')}")
    metrics = {metric_name(score): mean for score, mean in means.items()}
    cut_off = run.share(lambda output: output.finish_reason == "length")[name].mean()
    metrics |= {"eval_score": run.sign(deciding) * means[deciding], "eval_cut_off": float(cut_off)}
    return {metric: value for metric, value in metrics.items() if not math.isnan(value)}
