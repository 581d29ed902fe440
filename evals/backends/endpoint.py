"""An eval on a deployed server: one that speaks OpenAI's API, or a handler."""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from statistics import fmean
from time import perf_counter
from typing import Any

import httpx

from evals.backends import Task
from evals.runs.records import Generated, Origin
from handler_core.errors import HandlerError, LoadError, RequestError
from handler_core.model_info import ModelInfo
from handler_core.params import Params, resolve
from handler_core.prompts import Chat

KEY_VARIABLE = "HANDLER_ENDPOINT_KEY"
_WAITS = (0.5, 1, 2, 4, 8, 16)  # seconds before each new try
_WORTH_RETRYING = (408, 409, 425, 429, 500, 502, 503, 504)
# Our names on the wire. A server may ignore in silence what it does not know, so nothing else is sent.
_OPENAI = {"max_new_tokens": "max_tokens"} | {
    name: name
    for name in ("temperature", "top_p", "seed", "stop", "presence_penalty", "frequency_penalty", "logit_bias")
}
_VLLM = {"min_new_tokens": "min_tokens"} | {
    name: name for name in ("top_k", "min_p", "repetition_penalty", "ignore_eos", "skip_special_tokens")
}
_LLAMA_CPP = {"repetition_penalty": "repeat_penalty"} | {
    name: name for name in ("top_k", "min_p", "typical_p", "ignore_eos")
}
_EXTRAS = {"vllm": _VLLM, "llamacpp": _LLAMA_CPP, "handler-lab": {name: name for name in Params.model_fields}}


def host_of(url: str) -> str:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL:
        raise LoadError("The endpoint is not a valid URL.") from None
    if address.scheme not in ("http", "https") or address.userinfo or address.query:
        raise LoadError(f"Give the endpoint as a plain http(s) URL, and its key in {KEY_VARIABLE}.")
    return address.host


class EndpointBackend:
    def __init__(self, url: str, model: str | None = None, concurrency: int = 8, *, only_host: bool = True) -> None:
        """Among several hosts each has its own key, so that none is sent another's."""
        self._url = url.rstrip("/")
        self._concurrency = concurrency
        own_variable = f"{KEY_VARIABLE}_{re.sub(r'[^A-Z0-9]', '_', host_of(url).upper())}"
        self._key_variable = KEY_VARIABLE if only_host and own_variable not in os.environ else own_variable
        key = os.environ.get(self._key_variable)
        self._client = httpx.Client(headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=600)
        self._api = self._choose_api(model)
        self.info = ModelInfo(model=f"{self._api.model} at {self._url}", template="the server's")
        self.origin = Origin(endpoint=self._url)

    def check(self, parameters: dict[str, Any]) -> None:
        self._api.request("", parameters)

    def generate(self, tasks: Sequence[Task], stop: threading.Event) -> Iterator[tuple[Task, Generated]]:
        if any(task.continuations for task in tasks):
            raise RequestError("loss and choice_logprob need the model itself, and not an endpoint", "scorer")
        over = threading.Event()
        pool = ThreadPoolExecutor(self._concurrency)
        try:
            futures = {pool.submit(self._answer, task, over): task for task in tasks}
            for future in as_completed(futures):
                yield futures[future], future.result()
                if stop.is_set():
                    break
        finally:
            over.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        self._client.close()

    def _choose_api(self, model: str | None) -> "OpenAiApi | HandlerApi":
        if not self._url.endswith("/v1"):
            return HandlerApi()
        try:
            listed = {each["id"]: each.get("owned_by") for each in self._send("GET", "/models").json()["data"]}
            model = model or next(iter(listed))
        except (ValueError, LookupError, TypeError, StopIteration):
            raise LoadError(f"{self._url}/models does not list models as OpenAI's API does.") from None
        return OpenAiApi(model, next(iter(listed.values()), None))

    def _answer(self, task: Task, over: threading.Event) -> Generated:
        turns: list[Generated] = []
        while not (turns and (result := task.result(turns))):
            try:
                path, body = self._api.request(task.prompt_after(turns), task.parameters)
                started = perf_counter()
                turn = self._api.read(self._send("POST", path, body, over).json())
                turns.append(
                    turn.model_copy(update={"tokens_per_second": turn.new_tokens / (perf_counter() - started) or None})
                )
            except RequestError as error:
                turns.append(Generated(error=str(error)))
            except (ValueError, LookupError, TypeError, AttributeError):
                turns.append(Generated(error="the server's reply has a shape that we do not know"))
        return result

    def _send(self, method: str, path: str, body: Any = None, over: threading.Event | None = None) -> httpx.Response:
        """A refusal of this one request is a RequestError. What would hit every request ends the run."""
        over = over or threading.Event()
        for wait in (*_WAITS, None):
            try:
                response = self._client.request(method, self._url + path, json=body)
                problem = f"answered {response.status_code}"
                if response.status_code not in _WORTH_RETRYING or (response.status_code == 500 and wait is None):
                    break
                asked = response.headers.get("retry-after", "")
            except httpx.TransportError as error:
                problem, asked = f"gave {type(error).__name__}", ""
            if wait is None or over.wait(max(wait, min(int(asked), 60)) if asked.isdecimal() else wait):
                raise HandlerError(f"{self._url} {problem}, also after {len(_WAITS)} more tries.")
        if response.status_code in (401, 403):
            raise HandlerError(f"{self._url} {problem}. Put its key in {self._key_variable}.")
        if response.status_code in (404, 405) or response.is_redirect:
            raise HandlerError(f"{self._url}{path} {problem}. The URL of an OpenAI-compatible server ends in /v1.")
        if response.is_error:
            raise RequestError(f"the server {problem}: {response.text[:300]}")
        return response


def _stated(parameters: dict[str, Any]) -> dict[str, Any]:
    resolved = resolve(parameters).model_dump(mode="json")
    stated = parameters.keys() | ({"temperature"} if parameters.get("do_sample") is False else set())
    return {name: value for name, value in resolved.items() if name in stated}


class OpenAiApi:
    def __init__(self, model: str, owner: str | None) -> None:
        self.model = model
        self._names = _EXTRAS.get(owner or "", {}) | _OPENAI
        self._continues = owner in ("vllm", "handler-lab")

    def parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        stated = _stated(parameters)
        body: dict[str, Any] = {"model": stated.pop("adapter", self.model)}
        if schema := stated.pop("json_schema", None):
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        if lost := [name for name in resolve(stated).changed() if name not in self._names]:
            raise RequestError("this server's API cannot carry it", lost[0])
        body |= {self._names[name]: value for name, value in stated.items() if name in self._names}
        return {"max_tokens": Params().max_new_tokens} | body

    def request(self, prompt: str | Chat, parameters: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        body = self.parameters(parameters)
        if isinstance(prompt, str):
            return "/completions", body | {"prompt": prompt, "logprobs": 1}
        if prompt.prefill and not self._continues:
            raise RequestError("this server's API cannot carry it", "prefill")
        continued = {"continue_final_message": True, "add_generation_prompt": False} if prompt.prefill else {}
        return "/chat/completions", body | {"messages": _messages(prompt), "logprobs": True} | continued

    def read(self, reply: Any) -> Generated:
        choice, usage = reply["choices"][0], reply.get("usage") or {}
        given = choice.get("logprobs") or {}
        logprobs = given.get("token_logprobs") or [each["logprob"] for each in given.get("content") or ()]
        return Generated(
            text=(choice["message"]["content"] or "") if "message" in choice else choice["text"],
            finish_reason=choice.get("finish_reason") or "unknown",
            prompt_tokens=usage.get("prompt_tokens", 0),
            new_tokens=usage.get("completion_tokens", 0),
            mean_logprob=_mean(logprobs),
        )


class HandlerApi:
    model = "the handler"

    def request(self, prompt: str | Chat, parameters: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        wanted = _stated(parameters) | {"details": True, "return_full_text": False}
        return "/", {"inputs": prompt if isinstance(prompt, str) else _messages(prompt), "parameters": wanted}

    def read(self, reply: Any) -> Generated:
        item = reply[0] if isinstance(reply, list) else reply.get("choices", [reply])[0]
        if "error" in item:
            raise RequestError(str(item["error"])[:300])
        details = item.get("details") or {}
        ending = details.get("finish_reason") or item.get("finish_reason") or "unknown"
        return Generated(
            text=item["message"]["content"] if "message" in item else item["generated_text"],
            finish_reason=ending if ending in ("length", "unknown") else "stop",
            prompt_tokens=details.get("input_length", 0),
            new_tokens=details.get("generated_tokens", 0),
            mean_logprob=_mean([token["logprob"] for token in details.get("tokens", ())]),
        )


def _messages(chat: Chat) -> list[Any]:
    if chat.tools:
        raise RequestError("an endpoint is not sent tool definitions", "tools")
    return chat.with_prefill_as_message()


def _mean(logprobs: list[float | None]) -> float | None:
    known = [each for each in logprobs if each is not None]
    return round(fmean(known), 4) if known else None
