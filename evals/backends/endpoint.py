"""An eval on a deployed server."""

import threading
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from time import perf_counter
from typing import Any

from evals.backends.apis import OpenAiApi, cannot_carry
from evals.backends.discovery import choose_api
from evals.backends.http import Connection, OutageError, RefusalError, RetriesSpentError
from evals.types.outputs import OUTAGE, Generated
from evals.types.records import Origin
from evals.types.sets import format_values
from evals.types.tasks import Task
from handler_core.errors import HandlerError, RequestError
from handler_core.models.info import ModelInfo
from handler_core.params import FILTERS, resolve
from handler_core.prompts import Chat
from handler_core.wording import list_names

# In the order in which they go, where a refusal names several: the temperature changes the replies most.
_DROPPABLE = ("seed", "presence_penalty", "frequency_penalty", "repetition_penalty", *FILTERS, "temperature")
_POLL_SECONDS = 0.2


class EndpointBackend:
    def __init__(
        self,
        server: str | Connection,
        model: str | None = None,
        concurrency: int = 8,
        *,
        thinking: Mapping[str, Any] = {},
    ) -> None:
        self._connection = Connection(server) if isinstance(server, str) else server
        self._concurrency = concurrency
        self._api = api = choose_api(self._connection, model)
        name = f"{api.model} at {self._connection.url}"
        if thinking:
            if not isinstance(api, OpenAiApi):
                raise cannot_carry(next(iter(thinking)))
            api.set_thinking(thinking)
            name += f" with {format_values(thinking)}"
        self.info = ModelInfo(model=name, template="the server's")
        self.origin = Origin(endpoint=self._connection.url, digest=api.digest)
        self._answered: Task | None = None  # the last that got a reply
        self._refused = {"seed"} if isinstance(api, OpenAiApi) and "seed" not in api.names else set()

    def check(self, parameters: dict[str, Any]) -> None:
        self._api.parameters(parameters)

    def generate(self, tasks: Sequence[Task], stop: threading.Event) -> Generator[tuple[Task, Generated]]:
        if any(task.continuations for task in tasks):
            raise RequestError("loss and choice_logprob need the model itself, and not an endpoint", "scorer")
        over = threading.Event()
        self._last_tasks = tasks[-1:]
        waiting, results = deque(tasks), SimpleQueue[tuple[Task, Generated] | Exception]()

        def work() -> None:
            self._connection.end_with(over)
            with suppress(IndexError):  # another thread has taken the last task
                while not over.is_set():
                    results.put(self._outcome(waiting.popleft()))

        workers, unanswered = 0, len(tasks)
        try:
            while unanswered and not stop.is_set():
                # The first request goes alone, so that the server refuses each parameter only once.
                is_known = self._answered or unanswered < len(tasks)
                while workers < min(self._concurrency if is_known else 1, len(tasks)):
                    workers += 1
                    threading.Thread(target=work, daemon=True).start()  # so that Ctrl-C waits for no slow reply
                try:
                    result = results.get(timeout=_POLL_SECONDS)
                except Empty:
                    continue
                if isinstance(result, Exception):
                    raise result
                unanswered -= 1
                yield result
        finally:
            over.set()

    def close(self) -> None:
        self._connection.close()

    def _outcome(self, task: Task) -> tuple[Task, Generated] | Exception:
        try:
            return task, self._answer(task)
        except Exception as error:
            return error

    def _answer(self, task: Task) -> Generated:
        replies: list[Generated] = []
        while not (replies and (result := task.result(replies))):
            try:
                started = perf_counter()
                reply = self._reply(replace(task, prompt=task.prompt_after(replies)))
                reply.tokens_per_second = reply.new_tokens / (perf_counter() - started) or None
                replies.append(reply)
            except RequestError as error:
                replies.append(Generated(error=str(error)))
            except OutageError as error:
                if not self._answers_another(task):
                    raise
                ending = {"finish_reason": OUTAGE} if isinstance(error, RetriesSpentError) else {}
                replies.append(Generated(error=str(error)).model_copy(update=ending))
            except (ValueError, LookupError, TypeError, AttributeError):
                replies.append(Generated(error="the server's reply has a shape that we do not know"))
        return result

    def _reply(self, task: Task) -> Generated:
        """Ask for one reply. A parameter that we added, and the server refuses by name, is left out from then on."""
        refused = self._refused & task.unstated & task.parameters.keys()
        # Filters change nothing in a greedy request, and some servers refuse them beside a temperature.
        needless = task.unstated & {*FILTERS} if resolve(task.parameters).greedy else set()
        while True:
            sent = {name: value for name, value in task.parameters.items() if name not in refused | needless}
            try:
                reply = self._api.generate(task.prompt, sent, task.alternatives)
                break
            except RefusalError as error:
                ours = [name for name in _DROPPABLE if name in task.unstated and name in sent]
                if not (name := next(filter(error.names, ours), None)):
                    raise
                refused |= {name, "do_sample"} if name == "temperature" else {name}
        self._answered = task
        self._refused |= refused  # only now, since a refusal of one row may merely quote the request
        if names := sorted(refused - {"do_sample"}):
            reply.warnings.append(f"The server refuses {list_names(names)}, so its own default applies.")
        return reply

    def _answers_another(self, failed: Task) -> bool:
        """Tell one row's failure from a bad key or a dead server."""
        greeting = "Hi" if isinstance(failed.prompt, str) else Chat([{"role": "user", "content": "Hi"}])
        others = [self._answered] if self._answered else [replace(failed, prompt=greeting), *self._last_tasks]
        for task in (task for task in others if task.prompt != failed.prompt):
            with suppress(HandlerError), self._connection.without_retries():
                return bool(self._reply(replace(task, parameters=task.parameters | {"max_new_tokens": 16})))
        return False
