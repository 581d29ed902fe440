"""The one loop of an eval: sets and cases in, scored outputs out. Whatever is stored is reused."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from evals.context import EvalContext
from evals.runs.tasks import PlannedOutput, planned_outputs
from evals.scorers import Sample, Scoring
from evals.store.folder import RunFolder
from evals.types.cases import Case
from evals.types.outputs import NOT_GENERATED, Generated, Output
from evals.types.progress import Progress
from evals.types.records import RunSet
from evals.types.tasks import Task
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

    def find(self, key: str) -> Output | None:
        return self.of_folder.get(key) or self._of_earlier_runs.get(key)

    def keep(self, outputs: Iterable[Output]) -> None:
        self.of_folder.update((output.key, output) for output in outputs if not output.error)


@dataclass(frozen=True)
class Evaluator:
    context: EvalContext
    cache: OutputCache
    scoring: Scoring
    repeats: int = 1
    seed: int = 0
    keeps_token_ids: bool = False

    def evaluate(self, sets: list[RunSet], cases: list[Case], recorder: Recorder) -> list[Output]:
        """Generate and score, one model after another. The first set is the baseline of scorers that need one.

        A set that records its model already is taken at its word, so its model is loaded only if outputs are missing.
        """
        outputs: list[Output] = []
        bound: dict[str, RunSet] = {}
        for model_sets in by_model(sorted(sets, key=lambda eval_set: bool(eval_set.info)), self.context):
            self.context.raise_if_stopped()
            model_sets = [eval_set if eval_set.info else with_model(eval_set, self.context) for eval_set in model_sets]
            bound |= {eval_set.name: eval_set for eval_set in model_sets}
            reused, missing = self.look_up(model_sets, cases)
            recorder.start_model(model_sets, reused)
            outputs += reused + self._generate(missing, recorder)
            recorder.end_model(model_sets)
        if self.scoring.loads_model:
            by_id = {case.id: case.reviewed(self.context.reviews.get(case.key)) for case in cases}
            places = {eval_set.name: at for at, eval_set in enumerate(sets)}
            outputs.sort(key=lambda output: places[output.set])
            samples = [Sample(output, by_id[output.case_id], bound[output.set]) for output in outputs]
            self.scoring.with_models(samples, self.context)
        return outputs

    def look_up(self, sets: list[RunSet], cases: list[Case]) -> tuple[list[Output], list[PlannedOutput]]:
        """The outputs that are stored, and those that are missing, each with the task for what it lacks."""
        found, missing = [], []
        for planned in planned_outputs(cases, sets, self.repeats, self.seed):
            planned = replace(planned, case=planned.case.reviewed(self.context.reviews.get(planned.case_key)))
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

    def _generate(self, missing: list[PlannedOutput], recorder: Recorder) -> list[Output]:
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
            recorder.add(outputs)
            made.extend(outputs)

        if missing:
            self.context.answer(missing[0].set, [_shared_task(alike) for alike in by_key.values()], keep)
        return made


def by_model(sets: list[RunSet], context: EvalContext) -> list[list[RunSet]]:
    """The sets that each loaded model serves."""
    groups: dict[object, list[RunSet]] = {}
    for eval_set in sets:
        groups.setdefault(eval_set.replies or context.backends.target(eval_set), []).append(eval_set)
    return list(groups.values())


def with_model(eval_set: RunSet, context: EvalContext) -> RunSet:
    """Load the set's model, check the set against it, and record it in the set."""
    backend = context.backend_of(eval_set)
    try:
        backend.check(eval_set.parameters | eval_set.constraint)
    except RequestError as error:
        raise error.within(f"set {eval_set.name!r}") from None
    return eval_set.model_copy(update={"info": backend.info, "origin": backend.origin})


def _shared_task(alike: list[PlannedOutput]) -> Task:
    """Rows with one prompt may have different references, whose likelihoods are all wanted."""
    continuations = dict.fromkeys(text for planned in alike for text in planned.task.continuations)
    return replace(alike[0].task, continuations=tuple(continuations))
