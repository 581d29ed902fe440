"""What running and tuning work with: the models, the folder, and the outputs that can be reused."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from evals.backends import Backends, Task
from evals.runs.progress import Progress
from evals.runs.tasks import PlannedOutput
from evals.scorers import Scoring
from evals.store.folder import RunFolder
from evals.types.cases import digest
from evals.types.records import NOT_GENERATED, Generated, Output, RunSet
from handler_core.errors import RequestError


@dataclass
class EvalContext:
    backends: Backends
    folder: RunFolder
    stop: threading.Event = field(default_factory=threading.Event)
    on_progress: Callable[[Progress], object] = lambda progress: None
    earlier_runs: Sequence[RunFolder] = ()  # whose outputs and judgements may be reused; they are only read

    def by_model(self, sets: list[RunSet]) -> list[list[RunSet]]:
        """The sets that each loaded model serves."""
        groups: dict[object, list[RunSet]] = {}
        for each in sets:
            groups.setdefault(self.backends.target(each), []).append(each)
        return list(groups.values())

    def bind(self, sets: list[RunSet]) -> list[RunSet]:
        """Load the one model of these sets, check them against it, and record it in each."""
        backend = self.backends.open(sets[0])
        for each in sets:
            try:
                backend.check(each.parameters)
            except RequestError as error:
                raise type(error)(str(error), f"set {each.name!r}") from None
        return [each.model_copy(update={"info": backend.info, "origin": backend.origin}) for each in sets]


class OutputCache:
    """Every output in the folder that is good for reuse, by its key. What is missing is generated."""

    def __init__(self, context: EvalContext, scoring: Scoring) -> None:
        self._context, self._scoring = context, scoring
        stored = context.folder.spare_outputs() + context.folder.outputs()
        self.by_key = {each.key: each for each in stored if not each.error}
        others = (each for folder in context.earlier_runs for each in (*folder.spare_outputs(), *folder.outputs()))
        self._of_earlier_runs = {each.key: each for each in others if not each.error}

    def reuse(self, planned: Iterable[PlannedOutput]) -> list[Output]:
        return [self._scored(each, self.by_key[each.task.key]) for each in planned if self._is_stored(each)]

    def generate(self, planned: list[PlannedOutput]) -> Iterator[list[Output]]:
        """All are of one model. Each list is the outputs that share one task."""
        sharing: dict[str, list[PlannedOutput]] = {}
        for each in planned:
            if not self._is_stored(each):
                sharing.setdefault(each.task.key, []).append(each)
        tasks = [self._missing(alike) for alike in sharing.values()]
        for task in tasks:
            if not (task.generates or task.continuations):  # a row without a reference has no likelihood to ask for
                yield self._finished(sharing[task.key], Generated(finish_reason=NOT_GENERATED))
        if tasks := [task for task in tasks if task.generates or task.continuations]:
            results: Any = self._context.backends.open(planned[0].set).generate(tasks, self._context.stop)
            with closing(results):
                for task, generated in results:
                    yield self._finished(sharing[task.key], generated)

    def _is_stored(self, planned: PlannedOutput) -> bool:
        if earlier := self._of_earlier_runs.pop(planned.task.key, None):
            self.by_key.setdefault(earlier.key, earlier)
        stored = self.by_key.get(planned.task.key)
        return stored is not None and self._scoring.can_score(
            stored, self._scoring.continuations(planned.case, planned.set)
        )

    def _missing(self, alike: list[PlannedOutput]) -> Task:
        """The task for what these outputs need and the stored one lacks."""
        stored = self.by_key.get(alike[0].task.key) or Generated(finish_reason=NOT_GENERATED)
        wanted = dict.fromkeys(one for each in alike for one in self._scoring.continuations(each.case, each.set))
        return replace(
            alike[0].task,
            generates=self._scoring.needs_text and stored.finish_reason == NOT_GENERATED,
            continuations=tuple(each for each in wanted if digest(each) not in stored.likelihoods),
        )

    def _finished(self, alike: list[PlannedOutput], generated: Generated) -> list[Output]:
        key = alike[0].task.key
        if (stored := self.by_key.get(key)) and not generated.error:
            with_text = stored if generated.finish_reason == NOT_GENERATED else generated
            generated = with_text.model_copy(update={"likelihoods": stored.likelihoods | generated.likelihoods})
        outputs = []
        for each in alike:
            outputs.append(generated := self._scored(each, generated))  # so an identical one is not scored again
        if not generated.error:
            self.by_key[key] = outputs[0]
        return outputs

    def _scored(self, planned: PlannedOutput, generated: Generated) -> Output:
        return self._scoring.apply(planned.with_result(generated), planned.case, planned.set)
