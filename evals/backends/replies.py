"""Replies that the data already holds, such as a production log's."""

import threading
from collections.abc import Generator, Sequence
from typing import Any

from evals.types.outputs import Generated, Turn
from evals.types.records import Origin
from evals.types.tasks import Task
from handler_core.errors import RequestError
from handler_core.models.info import ModelInfo


class StoredReplies:
    origin = Origin()

    def __init__(self, field: str) -> None:
        self._field = field
        self.info = ModelInfo(model=f"the field {field}", template="not known")

    def check(self, parameters: dict[str, Any]) -> None:
        """Accept any parameters, since none can change a logged reply."""

    def generate(self, tasks: Sequence[Task], stop: threading.Event) -> Generator[tuple[Task, Generated]]:
        if any(task.continuations for task in tasks):
            raise RequestError(f"loss and choice_logprob need a model, and not the field {self._field}", "scorer")
        for task in tasks:
            if task.stored_reply is None:
                yield task, Generated(error=f"the row has no {self._field}")
            else:
                yield task, Generated(turns=[Turn.parse(task.stored_reply)], finish_reason="unknown")

    def close(self) -> None:
        """Do nothing, since no model is loaded."""
