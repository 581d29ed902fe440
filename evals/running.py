"""Runs a plan into a folder, generating only what the folder does not hold yet."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Any

from evals.backends import Backend
from evals.folder import RunFolder
from evals.planning import Plan, Slot, slots_of, suited_to
from evals.records import Manifest, Output
from evals.scoring import Scoring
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
        parts += [f"{self.reused:,} reused"] * bool(self.reused) + [f"{self.failed:,} failed"] * bool(self.failed)
        parts += [f"{self.tokens / seconds:,.0f} tokens/s"] * bool(self.tokens)
        if self.made and self.done < self.total:
            minutes, rest = divmod(round(seconds / self.made * (self.total - self.done)), 60)
            parts.append(f"{minutes}:{rest:02} left")
        return " · ".join(parts)


@dataclass
class Workbench:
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
        cases, notes = suited_to(self.backend.info, plan.cases)
        return replace(plan, cases=cases, notes=plan.notes + notes)

    def stored(self) -> dict[str, Output]:
        """Every output in the folder that is good for reuse, by its key."""
        return {each.key: each for each in self.folder.spare_outputs() + self.folder.outputs() if not each.error}

    def reuse(self, slots: Iterable[Slot], stored: dict[str, Output]) -> list[Output]:
        return [self._scored(slot, stored[slot.task.key]) for slot in slots if slot.task.key in stored]

    def make(self, slots: Iterable[Slot], stored: dict[str, Output]) -> Iterator[list[Output]]:
        """Generate what is not stored. Each list is the outputs that share one piece of work."""
        sharing: dict[str, list[Slot]] = {}
        for slot in slots:
            if slot.task.key not in stored:
                sharing.setdefault(slot.task.key, []).append(slot)
        results: Any = self.backend.generate([alike[0].task for alike in sharing.values()], self.stop)
        with closing(results):
            for task, generated in results:
                outputs = []
                for slot in sharing[task.key]:
                    outputs.append(generated := self._scored(slot, generated))  # a twin is not scored again
                yield outputs

    def _scored(self, slot: Slot, generated: Any) -> Output:
        return self.scoring.apply(slot.filled(generated), slot.case)


def run(plan: Plan, bench: Workbench, *, keep_other_sets: bool = False) -> Progress:
    plan = bench.checked(plan)
    with bench.folder.locked():
        return run_locked(plan, bench, keep_other_sets=keep_other_sets)


def run_locked(plan: Plan, bench: Workbench, *, keep_other_sets: bool = False) -> Progress:
    folder, stored = bench.folder, bench.stored()
    if keep_other_sets and folder.exists:
        plan = replace(plan, sets=_with_finished_sets(plan, bench, stored))
    slots = list(slots_of(plan, bench.backend.info))
    kept = bench.reuse(slots, stored)
    in_use = {output.key for output in kept}
    # One that comes back from the spares stays among them too, until it is safely in the results.
    safe = in_use & {output.key for output in folder.outputs()}
    folder.start(_manifest(plan, bench), plan.cases, kept, (each for key, each in stored.items() if key not in safe))

    progress = Progress(total=len(slots), reused=len(kept))
    bench.on_progress(progress)
    for outputs in bench.make(slots, stored):
        for output in outputs:
            folder.append(folder.results_file, output)
        progress.made += len(outputs)
        progress.failed += len(outputs) * bool(outputs[0].error)
        progress.tokens += outputs[0].new_tokens
        bench.on_progress(progress)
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


def _with_finished_sets(plan: Plan, bench: Workbench, stored: dict[str, Output]) -> list[ParameterSet]:
    """The folder's other sets stay in the run, and in their place, as long as they need no more work."""
    named = {each.name: each for each in plan.sets}
    earlier = bench.folder.manifest().sets
    if named.keys() >= {each.name for each in earlier}:
        return plan.sets
    kept = {
        each.name: each
        for each in earlier
        if each.name in named
        or all(slot.task.key in stored for slot in slots_of(replace(plan, sets=[each]), bench.backend.info))
    }
    return list((kept | named).values())


def _manifest(plan: Plan, bench: Workbench) -> Manifest:
    versions = {}
    for package in ("handler-lab", "torch", "transformers", "peft"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Manifest(
        source=plan.source,
        model=bench.backend.info,
        origin=bench.backend.origin,
        sets=plan.sets,
        repeats=plan.repeats,
        seed=plan.seed,
        scorers=bench.scoring.names,
        notes=bench.scoring.notes + plan.notes,
        versions=versions,
    )
