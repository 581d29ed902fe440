"""Requests to one server, with its key and with retries."""

import json
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import httpx

from evals.types.options import KEY_VARIABLE
from handler_core.errors import HandlerError, LoadError, RequestError
from handler_core.wording import Hint

_WAITS = (0.5, 1, 2, 4, 8, 16)  # seconds before each new try
_WORTH_RETRYING = (408, 409, 425, 429, 500, 502, 503, 504)
_SCALE_UP_SECONDS = 600  # an Inference Endpoint that is scaled to zero holds a request this long, instead of a 503
_REPLY_SECONDS = 600


_TOO_LONG = ("context_length_exceeded", "exceed_context_size_error", "input_tokens")  # OpenAI's, llama.cpp's and vLLM's


class RefusalError(RequestError):
    """The server will not answer this request. Its text is the server's."""

    is_too_long = False


class OutageError(HandlerError):
    """A request got no answer, which may be the fault of that request, of the key or of the server."""


def host_of(url: str) -> str:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL:
        raise LoadError("The endpoint is not a valid URL.") from None
    if address.scheme not in ("http", "https") or address.userinfo or address.query:
        raise LoadError(f"Give the endpoint as a plain http(s) URL, and its key in {KEY_VARIABLE}.")
    return address.host


class Connection:
    def __init__(self, url: str, *, only_host: bool = True) -> None:
        """Connect to a server. Among several hosts each has its own key, so that none is sent another's."""
        self.url = url.rstrip("/")
        self.root = self.url.removesuffix("/v1")
        self.stopped, self._thread = threading.Event(), threading.local()
        own_variable = f"{KEY_VARIABLE}_{re.sub(r'[^A-Z0-9]', '_', host_of(url).upper())}"
        self._key_variable = KEY_VARIABLE if only_host and own_variable not in os.environ else own_variable
        headers = {"X-Scale-Up-Timeout": str(_SCALE_UP_SECONDS)}
        self._key = os.environ.get(self._key_variable, "").strip()
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        self._client = httpx.Client(
            headers=headers, timeout=httpx.Timeout(_SCALE_UP_SECONDS + _REPLY_SECONDS, connect=30)
        )

    def probe(self, path: str) -> Any:
        """The JSON at a route that the server may lack, or else None."""
        response = self._send("GET", path, None, _WAITS)
        if response.status_code in (401, 402) and path.startswith("/v1") == self.url.endswith("/v1"):
            self._raise_for_every_request(response, path)
        try:
            return response.json() if response.is_success else None
        except ValueError:
            return None

    def post(self, path: str, body: Any) -> Any:
        """Return the server's JSON. A RefusalError is about this request alone; any plain HandlerError, about all."""
        response = self._send("POST", path, body, getattr(self._thread, "waits", _WAITS))
        self._raise_for_every_request(response, path)
        if response.status_code == 403 and "logprobs" not in response.text:  # that is OpenAI's way to refuse those
            raise OutageError(f"{self._answered(response)} If it needs a key, put that in {self._key_variable}.")
        if response.is_error:
            refusal = RefusalError(self._answered(response))
            refusal.is_too_long = response.status_code == 413 or any(
                map(_error_fields(response).__contains__, _TOO_LONG)
            )
            raise refusal
        # Half of a surrogate pair is no text, and could not be stored.
        return json.loads(
            json.dumps(response.json(), ensure_ascii=False)
            .encode("utf-16", "surrogatepass")
            .decode("utf-16", "replace")
        )

    @contextmanager
    def without_retries(self) -> Iterator[None]:
        """Send this thread's requests only once."""
        self._thread.waits = ()
        try:
            yield
        finally:
            del self._thread.waits

    def close(self) -> None:
        self._client.close()

    def _send(self, method: str, path: str, body: Any, waits: Sequence[float]) -> httpx.Response:
        stopped = self.stopped
        problem: httpx.Response | httpx.TransportError
        for wait in (*waits, None):
            try:
                response = self._client.request(method, self.root + path, json=body)
                is_failure = response.status_code in _WORTH_RETRYING or (method == "POST" and _has_failed(response))
                if not is_failure or (response.status_code == 500 and method == "GET"):
                    break
                problem, asked = response, response.headers.get("retry-after", "")
            except httpx.TransportError as error:
                problem, asked = error, ""
            if wait is None or stopped.wait(max(wait, min(int(asked), 60)) if asked.isdecimal() else wait):
                again = f", also after {len(waits)} more tries"
                if isinstance(problem, httpx.Response):
                    raise OutageError(self._answered(problem, again))
                raise OutageError(f"{self.url} gave {type(problem).__name__}{again}.")
        return response

    def _answered(self, response: httpx.Response, remark: str = "") -> str:
        """Quote the server, without the key that it may echo."""
        text = response.text
        for spelling in (self._key, quote(self._key, safe=""), self._key.replace("/", "\\/")) if self._key else ():
            text = text.replace(spelling, "[key]")
        return f"{self.url} answered {response.status_code}{remark}: {' '.join(text.split())[:300]}"

    def _raise_for_every_request(self, response: httpx.Response, path: str) -> None:
        problem = f"{self.root}{path} answered {response.status_code}."
        if response.status_code == 401:
            raise HandlerError(f"{problem} Put its key in {self._key_variable}.")
        if response.status_code == 402:
            raise HandlerError(f"{problem} The account has no credit left. What was finished is kept.")
        if response.status_code in (404, 405) or response.is_redirect:
            raise HandlerError(
                f"{problem} The URL of an OpenAI-compatible server ends in /v1.",
                hint=Hint("If it does, name a model that it has", "model"),
            )


def _error_fields(response: httpx.Response) -> list[Any]:
    try:
        error = response.json().get("error", response.json())
        return [error.get(name) for name in ("code", "type", "param")]
    except (ValueError, AttributeError):
        return []


def _has_failed(response: httpx.Response) -> bool:
    """Whether a reply with the status 200 holds a provider's failure, or nothing."""
    try:
        reply = response.json() if response.is_success else None
    except ValueError:
        return True
    match reply:
        case {"choices": [{"finish_reason": "error"}, *_]} | {"choices": []} | {"error": dict()}:
            return True
        case {"choices": [{"message": dict(message)} as choice, *_]} if message.get("content") is None:
            parts = ("tool_calls", "reasoning", "reasoning_content", "refusal")
            return not any(map(message.get, parts)) and choice.get("finish_reason") not in ("length", "content_filter")
    return False
