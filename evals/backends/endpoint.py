"""An eval on a deployed server."""

import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

from evals.backends.apis import HandlerLabApi, LlamaCppApi, OpenAiApi, VllmApi
from evals.backends.http import Connection, OutageError, RefusalError
from evals.backends.ollama import OllamaApi
from evals.backends.tgi import HandlerApi, TgiApi
from evals.types.outputs import Generated
from evals.types.records import Origin
from evals.types.tasks import Task
from handler_core.errors import HandlerError, LoadError, RequestError
from handler_core.models.info import ModelInfo
from handler_core.params import FILTERS, resolve
from handler_core.prompts import Chat
from handler_core.wording import Hint, list_names

_DROPPABLE = {"temperature", *FILTERS, "repetition_penalty", "presence_penalty", "frequency_penalty", "seed"}
_BY_OWNER = {"handler-lab": HandlerLabApi, "vllm": VllmApi, "llamacpp": LlamaCppApi}


def choose_api(connection: Connection, model: str | None) -> OpenAiApi | HandlerApi | TgiApi:
    speaks_openai = connection.url.endswith("/v1")
    listing = connection.probe("/v1/models") if speaks_openai else None
    entries = listing.get("data") if isinstance(listing, dict) else None
    owners = {
        str(entry["id"]): str(entry.get("owned_by"))
        for entry in entries or ()
        if isinstance(entry, dict) and "id" in entry
    }
    kind = _BY_OWNER.get(next(iter(owners.values()), ""))
    if (
        not kind
        and isinstance(info := connection.probe("/info"), dict)
        and "model_id" in info
        and info.get("router") != "handler-lab"
    ):
        if model not in (None, "tgi", info["model_id"]):
            raise LoadError(f"This TGI serves {info['model_id']}. Name an adapter in a set, as adapter={model}.")
        return TgiApi(connection, info["model_id"])
    if not kind and _is_ollama(connection, owners):
        return _ollama(connection, model)
    if not speaks_openai:
        return HandlerApi(connection)
    if not (model or owners):
        raise LoadError(
            f"{connection.url}/models does not list models as OpenAI's API does.", hint=Hint("Name one", "model")
        )
    return (kind or OpenAiApi)(connection, model or next(iter(owners)), list(owners))


def _is_ollama(connection: Connection, owners: dict[str, str]) -> bool:
    """Ask the server whether it is Ollama. Under /v1, only one whose models all have tags is asked."""
    may_be = all(":" in name for name in owners) if connection.url.endswith("/v1") else True
    return may_be and isinstance(found := connection.probe("/api/version"), dict) and "version" in found


def _ollama(connection: Connection, model: str | None) -> OllamaApi:
    listed = {
        entry["name"]: entry.get("digest", "") for entry in (connection.probe("/api/tags") or {}).get("models", ())
    }
    named = [name for name in listed if not model or name in (model, f"{model}:latest")]
    if len(named) != 1:
        raise LoadError(f"This Ollama has the models {list_names(listed)}.", hint=Hint("Name one", "model"))
    return OllamaApi(connection, model or named[0], listed[named[0]])


class EndpointBackend:
    def __init__(self, url: str, model: str | None = None, concurrency: int = 8, *, only_host: bool = True) -> None:
        self._connection = Connection(url, only_host=only_host)
        self._concurrency = concurrency
        self._api = api = choose_api(self._connection, model)
        name = f"{api.model} at {self._connection.url}"
        self.info = ModelInfo(model=name, template="the server's")
        self.origin = Origin(endpoint=self._connection.url, digest=api.digest)
        self._answered: Task | None = None  # the last that got a reply
        self._refused: set[str] = set()

    def check(self, parameters: dict[str, Any]) -> None:
        self._api.parameters(parameters)

    def generate(self, tasks: Sequence[Task], stop: threading.Event) -> Generator[tuple[Task, Generated]]:
        if any(task.continuations for task in tasks):
            raise RequestError("loss and choice_logprob need the model itself, and not an endpoint", "scorer")
        self._connection.stopped = over = threading.Event()
        self._last_tasks = tasks[-1:]
        pool = ThreadPoolExecutor(self._concurrency)
        try:
            futures = {pool.submit(self._answer, task): task for task in tasks}
            for future in as_completed(futures):
                yield futures[future], future.result()
                if stop.is_set():
                    break
        finally:
            over.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        self._connection.close()

    def _answer(self, task: Task) -> Generated:
        replies: list[Generated] = []
        while not (replies and (result := task.result(replies))):
            try:
                started = perf_counter()
                reply = self._reply(replace(task, prompt=task.prompt_after(replies)))
                replies.append(
                    reply.model_copy(
                        update={"tokens_per_second": reply.new_tokens / (perf_counter() - started) or None}
                    )
                )
            except RequestError as error:
                replies.append(Generated(error=str(error)))
            except OutageError as error:
                if self._connection.stopped.is_set() or not self._answers_another(task):
                    raise
                replies.append(Generated(error=str(error)))
            except (ValueError, LookupError, TypeError, AttributeError):
                replies.append(Generated(error="the server's reply has a shape that we do not know"))
        return result

    def _reply(self, task: Task) -> Generated:
        """Ask for one reply. A parameter that we added, and the server refuses by name, is left out from then on."""
        while True:
            sent = {name: value for name, value in task.parameters.items() if name not in task.unstated & self._refused}
            if resolve(sent).greedy:  # filters change nothing then, and some servers refuse them beside a temperature
                sent = {name: value for name, value in sent.items() if name not in task.unstated & {*FILTERS}}
            try:
                reply = self._api.generate(task.prompt, sent, task.alternatives)
                break
            except RefusalError as error:
                if not (named := {name for name in task.unstated & sent.keys() & _DROPPABLE if name in error.message}):
                    raise
                self._refused |= named | ({"do_sample"} if "temperature" in named else set())
        self._answered = task
        if refused := sorted(task.unstated & self._refused - {"do_sample"}):
            reply.warnings.append(f"The server refuses {list_names(refused)}, so its own default applies.")
        return reply

    def _answers_another(self, failed: Task) -> bool:
        """Tell one row's failure from a bad key or a dead server."""
        greeting = "Hi" if isinstance(failed.prompt, str) else Chat([{"role": "user", "content": "Hi"}])
        others = [self._answered] if self._answered else [replace(failed, prompt=greeting), *self._last_tasks]
        for task in (task for task in others if task.prompt != failed.prompt):
            with suppress(HandlerError), self._connection.without_retries():
                return bool(self._reply(replace(task, parameters=task.parameters | {"max_new_tokens": 16})))
        return False
