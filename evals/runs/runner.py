"""Runs a plan into a folder, generating only what the folder does not hold yet."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Any

from evals.backends import Backend
from evals.runs.folder import RunFolder
from evals.runs.plan import Plan, PlannedOutput, planned_outputs, adapt_to_model
from evals.runs.records import Manifest, Output
from evals.scorers import Scoring
from evals.sets import ParameterSet
from handler_core.errors import RequestError


@dataclass
class Progress:
    total: int = 0
    reused: int = 0
    made: int = 0
    failed: int = 0
    tokens: int = 0
    unit: str = "outputs"
    started: float = field(default_factory=time.monotonic)

    @property
    def done(self) -> int:
        return self.reused + self.made

    def __str__(self) -> str:
        seconds = max(time.monotonic() - self.started, 1e-9)
        parts = [f"{self.done:,} of {self.total:,} {self.unit}"]
        if self.reused:
            parts.append(f"{self.reused:,} reused")
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if self.tokens:
            parts.append(f"{self.tokens / seconds:,.0f} tokens/s")
        if self.made and self.done < self.total:
            minutes, rest = divmod(round(seconds / self.made * (self.total - self.done)), 60)
            parts.append(f"{minutes}:{rest:02} left")
        return " · ".join(parts)


@dataclass
class EvalContext:
    """What running and tuning work with."""

    backend: Backend
    folder: RunFolder
    scoring: Scoring
    stop: threading.Event = field(default_factory=threading.Event)
    on_progress: Callable[[Progress], object] = lambda progress: None

    def checked(self, plan: Plan) -> Plan:
        """The plan as this model can take it. Fails before anything is written or generated."""
        for each in plan.sets:
            try:
                self.backend.check(each.parameters)
            except RequestError as error:
                raise type(error)(str(error), f"set {each.name!r}") from None
        cases, notes = adapt_to_model(self.backend.info, plan.cases)
        return replace(plan, cases=cases, notes=plan.notes + notes)

    def stored(self) -> dict[str, Output]:
        """Every output in the folder that is good for reuse, by its key."""
        return {each.key: each for each in self.folder.spare_outputs() + self.folder.outputs() if not each.error}

    def reuse(self, planned_list: Iterable[PlannedOutput], stored: dict[str, Output]) -> list[Output]:
        return [self._scored(planned, stored[planned.task.key]) for planned in planned_list if planned.task.key in stored]

    def make(self, planned_list: Iterable[PlannedOutput], stored: dict[str, Output]) -> Iterator[list[Output]]:
        """Generate what is not stored. Each list is the outputs that share one piece of work."""
        sharing: dict[str, list[PlannedOutput]] = {}
        for planned in planned_list:
            if planned.task.key not in stored:
                sharing.setdefault(planned.task.key, []).append(planned)
        results: Any = self.backend.generate([alike[0].task for alike in sharing.values()], self.stop)
        with closing(results):
            for task, generated in results:
                outputs = []
                for planned in sharing[task.key]:
                    outputs.append(generated := self._scored(planned, generated))  # an identical output is not scored again
                yield outputs

    def _scored(self, planned: PlannedOutput, generated: Any) -> Output:
        return self.scoring.apply(planned.with_result(generated), planned.case)


def run(plan: Plan, context: EvalContext, *, keep_other_sets: bool = False) -> Progress:
    plan = context.checked(plan)
    with context.folder.locked():
        return run_locked(plan, context, keep_other_sets=keep_other_sets)


def run_locked(plan: Plan, context: EvalContext, *, keep_other_sets: bool = False) -> Progress:
    folder, stored = context.folder, context.stored()
    if keep_other_sets and folder.exists:
        plan = replace(plan, sets=_with_finished_sets(plan, context, stored))
    planned_list = list(planned_outputs(plan, context.backend.info))
    kept = context.reuse(planned_list, stored)
    in_use = {output.key for output in kept}
    # One that comes back from the spares stays among them too, until it is safely in the results.
    safe = in_use & {output.key for output in folder.outputs()}
    folder.start(_manifest(plan, context), plan.cases, kept, (each for key, each in stored.items() if key not in safe))

    progress = Progress(total=len(planned_list), reused=len(kept))
    context.on_progress(progress)
    for outputs in context.make(planned_list, stored):
        for output in outputs:
            folder.append(folder.results_file, output)
        progress.made += len(outputs)
        if outputs[0].error:
            progress.failed += len(outputs)
        progress.tokens += outputs[0].new_tokens
        context.on_progress(progress)
    return progress


def rescore(folder: RunFolder, scoring: Scoring) -> None:
    with folder.locked():
        cases = folder.cases()
        by_id = {case.id: case for case in cases}
        outputs = [scoring.apply(output, by_id[output.case_id]) for output in folder.outputs()]
        manifest = folder.manifest()
        notes = [note for note in manifest.notes if not note.startswith("Scored by")] + scoring.notes
        rescored = manifest.model_copy(update={"scorers": scoring.names, "notes": notes})
        folder.start(rescored, cases, outputs, folder.spare_outputs())


def _with_finished_sets(plan: Plan, context: EvalContext, stored: dict[str, Output]) -> list[ParameterSet]:
    """The folder's other sets stay in the run, and in their place, as long as they need no more work."""
    named = {each.name: each for each in plan.sets}
    earlier = context.folder.manifest().sets
    if named.keys() >= {each.name for each in earlier}:
        return plan.sets
    kept = {
        each.name: each
        for each in earlier
        if each.name in named
        or all(planned.task.key in stored for planned in planned_outputs(replace(plan, sets=[each]), context.backend.info))
    }
    return list((kept | named).values())


def _manifest(plan: Plan, context: EvalContext) -> Manifest:
    versions = {}
    for package in ("handler-lab", "torch", "transformers", "peft"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Manifest(
        source=plan.source,
        model=context.backend.info,
        origin=context.backend.origin,
        sets=plan.sets,
        repeats=plan.repeats,
        seed=plan.seed,
        scorers=context.scoring.names,
        notes=context.scoring.notes + plan.notes,
        versions=versions,
    )
