"""What an eval works with: the models, the folder, and whoever waits for it."""

import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from evals.backends import Backend, Backends
from evals.backends.floor import FloorBackend
from evals.backends.replies import StoredReplies
from evals.servers import ServerLog
from evals.store.folder import RunFolder
from evals.types.outputs import Generated
from evals.types.progress import Progress
from evals.types.records import Judgement, RunSet
from evals.types.sets import EvalSet
from evals.types.tasks import Task
from handler_core.errors import HandlerError
from handler_core.prompts import Chat


class StoppedError(Exception):
    """The eval was asked to stop, and has work left."""


@dataclass
class EvalContext:
    backends: Backends
    folder: RunFolder
    stop: threading.Event = field(default_factory=threading.Event)
    on_progress: Callable[[Progress], object] = lambda progress: None
    earlier_runs: Sequence[RunFolder] = ()  # whose outputs and judgements may be reused; they are only read

    def raise_if_stopped(self) -> None:
        if self.stop.is_set():
            raise StoppedError

    def backend_of(self, eval_set: EvalSet) -> Backend:
        if isinstance(eval_set, RunSet) and eval_set.is_floor:
            return FloorBackend(eval_set)
        return StoredReplies(eval_set.replies) if eval_set.replies else self.backends.open(eval_set)

    def answer(self, model: EvalSet, tasks: Sequence[Task], keep: Callable[[Task, Generated], None]) -> None:
        """Have a model do the tasks, and hand each result to `keep` as it finishes."""
        if not tasks:
            return
        self.raise_if_stopped()
        unanswered = len(tasks)
        with closing(self.backend_of(model).generate(tasks, self.stop)) as results:
            for task, generated in results:
                keep(task, generated)
                unanswered -= 1
        if unanswered:
            raise StoppedError

    def try_once(self, model: EvalSet, prompt: str | Chat, parameters: dict[str, Any]) -> Generated:
        """Send one short request, to see what a server can do. Any failure is given as the result's error."""
        results: list[Generated] = []
        task = Task("", "", prompt, {"max_new_tokens": 16} | parameters)
        try:
            self.answer(model, [task], lambda _, generated: results.append(generated))
        except HandlerError as error:
            return Generated(error=str(error))
        return results[0]

    @cached_property
    def judgements(self) -> dict[str, Judgement]:
        """Return the stored answers of judges and other scoring models, by key."""
        folders = (*self.earlier_runs, self.folder)
        return {judgement.key: judgement for folder in folders for judgement in folder.judgements()}

    @cached_property
    def servers(self) -> ServerLog:
        return ServerLog(self.folder)

    def keep_judgement(self, judgement: Judgement) -> None:
        self.folder.append(self.folder.judgements_file, judgement)
        self.judgements[judgement.key] = judgement
