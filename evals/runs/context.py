"""What running and tuning work with: the models, the folder, and the outputs that can be reused."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from evals.backends import Backends
from evals.runs.folder import RunFolder
from evals.runs.progress import Progress
from evals.runs.records import Generated, Output, RunSet
from evals.runs.tasks import PlannedOutput
from evals.scorers import Scoring
from handler_core.errors import RequestError


@dataclass
class EvalContext:
    backends: Backends
    folder: RunFolder
    stop: threading.Event = field(default_factory=threading.Event)
    on_progress: Callable[[Progress], object] = lambda progress: None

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

    def reuse(self, planned: Iterable[PlannedOutput]) -> list[Output]:
        return [self._scored(each, self.by_key[each.task.key]) for each in planned if each.task.key in self.by_key]

    def generate(self, planned: list[PlannedOutput]) -> Iterator[list[Output]]:
        """All are of one model. Each list is the outputs that share one task."""
        sharing: dict[str, list[PlannedOutput]] = {}
        for each in planned:
            if each.task.key not in self.by_key:
                sharing.setdefault(each.task.key, []).append(each)
        if not sharing:
            return
        backend = self._context.backends.open(planned[0].set)
        results: Any = backend.generate([alike[0].task for alike in sharing.values()], self._context.stop)
        with closing(results):
            for task, generated in results:
                outputs = []
                for each in sharing[task.key]:
                    outputs.append(generated := self._scored(each, generated))  # so an identical one is not scored again
                if not generated.error:
                    self.by_key[task.key] = outputs[0]
                yield outputs

    def _scored(self, planned: PlannedOutput, generated: Generated) -> Output:
        return self._scoring.apply(planned.with_result(generated), planned.case, planned.set)
