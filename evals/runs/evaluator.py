"""The one loop of an eval: sets and cases in, scored outputs out. Whatever is stored is reused."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, replace
from typing import Any

from evals.context import EvalContext
from evals.runs.room import TRIALS, loops, next_room
from evals.runs.shared_sampling import unstated_values
from evals.runs.tasks import PlannedOutput, has_stated_limit, planned_outputs
from evals.scorers import Sample, Scoring
from evals.store.folder import RunFolder
from evals.types.cases import Case
from evals.types.outputs import NOT_GENERATED, Generated, Output, Place, Usage
from evals.types.progress import Progress
from evals.types.records import RunSet
from evals.types.tasks import ROOMS, Task
from handler_core.errors import RequestError

_NOTHING = Generated(finish_reason=NOT_GENERATED)


class Recorder:
    """Stores and counts what an evaluation makes. This one keeps it as spare, apart from the run's own results."""

    def __init__(self, context: EvalContext, progress: Progress) -> None:
        self.context, self.progress = context, progress

    def start_model(self, sets: list[RunSet], reused: list[Output]) -> None:
        self.count(reused, is_new=False)

    def add(self, outputs: list[Output]) -> None:
        """The outputs share one task."""
        if not outputs[0].error:
            self.context.folder.append(self.context.folder.spare_file, outputs[0])
        self.count(outputs, is_new=True)

    def extend(self, outputs: list[Output]) -> None:
        """Take outputs that got more room, in the place of those that were cut off."""
        self.progress.total += 0 if self.progress.is_budget else len(outputs)
        self.add(outputs)

    def end_model(self, sets: list[RunSet]) -> None:
        """Called while the model of these sets is still loaded."""

    def count(self, outputs: list[Output], *, is_new: bool) -> None:
        if is_new:
            self.progress.made += len(outputs)
            self.progress.tokens += outputs[0].new_tokens
            self.progress.failed += len(outputs) if outputs[0].error else 0
        else:
            self.progress.reused += len(outputs)
        self.context.on_progress(self.progress)


class OutputCache:
    """Every output that is good for reuse, by its key."""

    def __init__(self, context: EvalContext) -> None:
        def usable(*folders: RunFolder) -> dict[str, Output]:
            outputs = (output for folder in folders for output in (*folder.spare_outputs(), *folder.outputs()))
            return {output.key: output for output in outputs if not output.error}

        self.of_folder = usable(context.folder)
        self._of_earlier_runs = usable(*context.earlier_runs)
        self.rooms = {output.room for output in (self._of_earlier_runs | self.of_folder).values() if output.room}

    def find(self, key: str) -> Output | None:
        return self.of_folder.get(key) or self._of_earlier_runs.get(key)

    def keep(self, outputs: Iterable[Output]) -> None:
        for output in (output for output in outputs if not output.error):
            self.of_folder[output.key] = output
            self.rooms.update(filter(None, [output.room]))


@dataclass(frozen=True)
class Evaluator:
    context: EvalContext
    cache: OutputCache
    scoring: Scoring
    repeats: int = 1
    seed: int = 0
    keeps_token_ids: bool = False
    shared_sampling: dict[str, Any] | None = None  # where the run has several models

    def evaluate(
        self, sets: list[RunSet], cases: list[Case], recorder: Recorder, settled: Container[str] = ()
    ) -> list[Output]:
        """Generate and score, one model after another. The first set is the baseline of scorers that need one.

        A set that records its model already is taken at its word, so its model is loaded only if outputs are missing.
        The replies of `settled` sets get no more room.
        """
        outputs: list[Output] = []
        bound: dict[str, RunSet] = {}
        for model_sets in by_model(sorted(sets, key=lambda eval_set: bool(eval_set.info)), self.context):
            self.context.raise_if_stopped()
            model_sets = [eval_set if eval_set.info else self.with_model(eval_set) for eval_set in model_sets]
            bound |= {eval_set.name: eval_set for eval_set in model_sets}
            reused, missing = self.look_up(model_sets, cases)
            recorder.start_model(model_sets, reused)
            made = {output.place: output for output in reused + self._generate(missing, recorder.add)}
            unsettled = [eval_set for eval_set in model_sets if eval_set.name not in settled]
            self._give_room(made, unsettled, cases, recorder)
            outputs += made.values()
            recorder.end_model(model_sets)

        if self.scoring.loads_model:
            by_id = {case.id: case for case in cases}
            places = {eval_set.name: at for at, eval_set in enumerate(sets)}
            outputs.sort(key=lambda output: places[output.set])
            samples = [Sample(output, by_id[output.case_id], bound[output.set]) for output in outputs]
            self.scoring.with_models(samples, self.context)
        return outputs

    def with_model(self, eval_set: RunSet) -> RunSet:
        bound = with_model(eval_set, self.context)
        if self.shared_sampling is None:
            return bound
        unstated = unstated_values(bound, self.shared_sampling, self.context.backend_of(bound))
        return bound.model_copy(update={"unstated": unstated})

    def look_up(self, sets: list[RunSet], cases: list[Case]) -> tuple[list[Output], list[PlannedOutput]]:
        """Return the outputs that are stored, and those that are missing, each with the task for what it lacks."""
        return self._stored_and_missing(
            map(self._with_stored_room, planned_outputs(cases, sets, self.repeats, self.seed))
        )

    def _with_stored_room(self, planned: PlannedOutput) -> PlannedOutput:
        if self.cache.rooms and planned.set.uses_model and not has_stated_limit(planned.case, planned.set):
            stored = self.cache.find(planned.task.key)
            for room in (
                sorted(self.cache.rooms, reverse=True) if not stored or stored.finish_reason == "length" else ()
            ):
                if self.cache.find((longer := planned.with_room(room, self.seed)).task.key):
                    return longer
        return planned

    def _give_room(
        self, outputs: dict[Place, Output], sets: list[RunSet], cases: list[Case], recorder: Recorder
    ) -> None:
        """Replace the outputs that the default limit has cut off."""
        ids = {output.case_id for output in outputs.values() if output.finish_reason == "length" or output.room}
        groups: dict[tuple[str, bool], list[PlannedOutput]] = {}
        for planned in planned_outputs([case for case in cases if case.id in ids], sets, self.repeats, self.seed):
            if (output := outputs[planned.place]).room or next_room(planned, output):
                groups.setdefault((planned.set.name, loops(output)), []).append(planned)

        def keep(longer: list[Output]) -> None:
            if not longer[0].error:  # a server may refuse so high a limit
                recorder.extend(longer)
                outputs.update((output.place, output) for output in longer)

        def keep_new(longer: list[Output]) -> None:
            for output in longer:
                output.usage = Usage.total([output.usage, outputs[output.place].usage])
            keep(longer)

        def extend(due: list[PlannedOutput]) -> None:
            for room in ROOMS:
                cut_off = (planned for planned in due if next_room(planned, outputs[planned.place]) == room)
                stored, missing = self._stored_and_missing(planned.with_room(room, self.seed) for planned in cut_off)
                for output in stored:
                    keep([output])
                self._generate(missing, keep_new)

        def has_ended(planned: PlannedOutput) -> bool:
            return outputs[planned.place].finish_reason != "length"

        extend([planned for group in groups.values() for planned in group[:TRIALS]])
        extend([planned for group in groups.values() if any(map(has_ended, group)) for planned in group[TRIALS:]])

    def _stored_and_missing(self, wanted: Iterable[PlannedOutput]) -> tuple[list[Output], list[PlannedOutput]]:
        found, missing = [], []
        for planned in wanted:
            stored = self.cache.find(planned.task.key)
            task = replace(
                planned.task,
                generates=self.scoring.needs_text,
                continuations=self.scoring.continuations(planned.case, planned.set),
                keeps_token_ids=self.keeps_token_ids,
            ).without(stored or _NOTHING)
            if task.needs_model:
                missing.append(replace(planned, task=task))
            else:  # without a reference, a row may need nothing at all
                found.append(planned.with_result(stored or _NOTHING))
        outputs = self.scoring.at_once(found, self.context)
        self.cache.keep(outputs)
        return outputs, missing

    def _generate(self, missing: list[PlannedOutput], record: Callable[[list[Output]], None]) -> list[Output]:
        """The missing outputs are all of one model. Those with one key share a task."""
        by_key: dict[str, list[PlannedOutput]] = {}
        for planned in missing:
            by_key.setdefault(planned.task.key, []).append(planned)
        made: list[Output] = []

        def keep(task: Task, generated: Generated) -> None:
            if (stored := self.cache.find(task.key)) and not generated.error:
                with_reply = generated if generated.has_reply else stored
                generated = with_reply.model_copy(update={"likelihoods": stored.likelihoods | generated.likelihoods})
            outputs: list[Output] = []
            for planned in by_key[task.key]:  # each starts from the last, so that an equal one is not scored again
                outputs += self.scoring.at_once(
                    [planned.with_result(outputs[-1] if outputs else generated)], self.context
                )
            self.cache.keep(outputs[:1])
            record(outputs)
            self.context.servers.remember(
                missing[0].set.info, task, generated, outputs[0].scores.get(self.scoring.deciding, 1)
            )
            made.extend(outputs)

        if missing:
            self.context.answer(missing[0].set, [_shared_task(alike) for alike in by_key.values()], keep)
        return made


def by_model(sets: list[RunSet], context: EvalContext) -> list[list[RunSet]]:
    """The sets that each loaded model serves."""
    groups: dict[object, list[RunSet]] = {}
    for eval_set in sets:
        source = context.backends.target(eval_set) if eval_set.uses_model else eval_set.replies or eval_set.index_digest
        groups.setdefault(source, []).append(eval_set)
    return list(groups.values())


def with_model(eval_set: RunSet, context: EvalContext) -> RunSet:
    """Load the set's model, check the set against it, and record it in the set."""
    backend = context.backend_of(eval_set)
    try:
        backend.check(eval_set.parameters | eval_set.constraint)
    except RequestError as error:
        raise error.within(f"set {eval_set.name!r}") from None
    return eval_set.model_copy(update={"info": context.servers.identified(backend), "origin": backend.origin})


def _shared_task(alike: list[PlannedOutput]) -> Task:
    """Merge the tasks of rows with one prompt. Their references may differ, and all likelihoods are wanted."""
    continuations = dict.fromkeys(text for planned in alike for text in planned.task.continuations)
    return replace(alike[0].task, continuations=tuple(continuations))
