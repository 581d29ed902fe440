"""The set `no_llm`, which answers from the training rows without a language model."""

import threading
from collections.abc import Generator, Sequence
from typing import Any

from evals.types.outputs import Generated, Turn
from evals.types.records import Origin, RunSet
from evals.types.tasks import Task
from handler_core.models.fingerprints import LOCAL
from handler_core.models.info import ModelInfo
from handler_core.prompts import last_text


class FloorBackend:
    origin = Origin()

    def __init__(self, floor: RunSet) -> None:
        assert floor.index
        self._index = floor.index
        method = "a logistic regression" if floor.index.is_classifier else "the nearest training row"
        self.info = ModelInfo(
            model=f"{method}, on {floor.index.catalog.embedder}",
            revision=f"{LOCAL}{floor.index_digest}",
            template="not needed",
            defaults={"do_sample": False},
        )

    def check(self, parameters: dict[str, Any]) -> None:
        """Accept any parameters, since none has an effect."""

    def generate(self, tasks: Sequence[Task], stop: threading.Event) -> Generator[tuple[Task, Generated]]:
        answers = self._index.answers([last_text(task.prompt) for task in tasks])
        for task, (text, confidence) in zip(tasks, answers, strict=True):
            if stop.is_set():
                return
            yield task, Generated(turns=[Turn(answer=text)], finish_reason="stop", confidence=confidence)

    def close(self) -> None:
        """Do nothing, since the index belongs to the set."""
