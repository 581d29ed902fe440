"""An eval on the model in this process, behind any request that someone is waiting for."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from evals.backends import Task
from evals.runs.records import Generated, Origin
from handler_core.core import Core
from handler_core.errors import BusyError, HandlerError, RequestError
from handler_core.stream import Reply, Stream


class LocalBackend:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.info = core.info
        sources = filter(None, [core.info.model, core.info.base, *core.settings.adapters.values()])
        self.origin = Origin(
            folders={source: str(Path(source).resolve()) for source in sources if Path(source).is_dir()},
            adapters=core.settings.adapters,
            profile=core.profile.model_dump(exclude_defaults=True),
            trust_remote_code=core.settings.trust_remote_code,
        )

    def check(self, parameters: dict[str, Any]) -> None:
        self._core.prepare([0], parameters)

    def generate(self, tasks: Sequence[Task], stop: threading.Event) -> Iterator[tuple[Task, Generated]]:
        waiting: deque[tuple[Task, list[Generated]]] = deque((task, []) for task in tasks)
        running: dict[int, tuple[Task, list[Generated]]] = {}
        with self._core.stream([], raises=False) as stream:
            while (waiting or running) and not stop.is_set():
                yield from self._refill(stream, waiting, running)
                for chunk in stream:
                    if chunk.finish:
                        task, turns = running.pop(chunk.index)
                        turns.append(self._generated(stream.replies.pop(chunk.index)))
                        if result := task.result(turns):
                            yield task, result
                        else:
                            waiting.appendleft((task, turns))
                    if chunk.finish or stop.is_set():
                        break

    def close(self) -> None:
        self._core.driver.close()

    def _refill(
        self, stream: Stream, waiting: deque[tuple[Task, list[Generated]]], running: dict[int, Any]
    ) -> Iterator[tuple[Task, Generated]]:
        """Keep a little more than a batch under way, so that the engine never idles and the queue stays short."""
        max_num_seqs = self._core.settings.batch_size
        # On ZeroGPU each refill is one short GPU call, which nothing can join.
        low, high = (
            (max_num_seqs, max_num_seqs + max(1, max_num_seqs // 4))
            if self._core.driver.continuous
            else (0, max_num_seqs)
        )
        if len(running) > low:
            return
        started: list[tuple[Task, list[Generated]]] = []
        requests = []
        while waiting and len(running) + len(started) < high:
            task, turns = waiting.popleft()
            try:
                parameters = task.parameters | {"logprobs": 0}
                requests.append(self._core.prepare(task.prompt_after(turns), parameters, background=True))
                started.append((task, turns))
            except RequestError as error:
                yield task, Generated(error=str(error))
        if requests:
            running.update(enumerate(started, stream.add(requests)))

    def _generated(self, reply: Reply) -> Generated:
        error: HandlerError | None = reply.finish.error if reply.finish else None
        if isinstance(error, BusyError):  # a shutdown, or a spent GPU quota: every other task would fail too
            raise error
        if error:
            return Generated(error=str(error))
        logprobs = [token.logprob for token in reply.tokens if token.logprob is not None]
        return Generated.model_validate(
            reply.summary()
            | {
                "tokens_per_second": reply.tokens_per_second,
                "mean_logprob": round(fmean(logprobs), 4) if logprobs else None,
            }
        )
