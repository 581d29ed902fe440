"""Requests to one server, with its key and with retries."""

import html
import json
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote

import httpx
import tenacity

from evals.backends.keys import Key, key_for
from evals.types.options import KEY_VARIABLE
from handler_core.errors import HandlerError, LoadError, RequestError

_RETRIES = 6
_BACKOFF = tenacity.wait_exponential(multiplier=0.5)
_LONGEST_WAIT = 60
_WORTH_RETRYING = (408, 409, 425, 429, 500, 502, 503, 504, 520, 522, 524, 529)
_SCALE_UP_SECONDS = 600  # an Inference Endpoint that is scaled to zero holds a request this long, instead of a 503
_REPLY_SECONDS = 600
_SECRET_LENGTH = 12  # a shorter key is a placeholder such as "ollama", which a reply may hold as a word
_TOO_LONG = {"context_length_exceeded", "exceed_context_size_error", "input_tokens"}  # OpenAI's, llama.cpp's and vLLM's


class RefusalError(RequestError):
    """The server will not answer this request."""

    is_too_long = False
    words = ""  # the server's own: the parameter that it blames, or else its message

    def names(self, field: str) -> bool:
        return field in re.findall(r"\w+", self.words)


class OutageError(HandlerError):
    """A request got no answer, which may be the fault of that request, of the key or of the server."""


class RetriesSpentError(OutageError):
    """A failure of a kind that passes has outlasted all tries."""


class MissingRouteError(HandlerError):
    """The server lacks the route or the model."""


def parse_url(url: str) -> httpx.URL:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL:
        raise LoadError("The endpoint is not a valid URL.") from None
    if address.scheme not in ("http", "https") or address.userinfo:
        raise LoadError(f"Give the endpoint as a plain http(s) URL, and its key in {KEY_VARIABLE}.")
    return address


class _ThreadState(threading.local):
    may_retry = True
    stopped = threading.Event()


class Connection:
    """A path that starts with a slash is below the server's root, and any other is below the URL itself."""

    def __init__(self, url: str, *, only_host: bool = True, own_key: str = "") -> None:
        """`own_key` is that of a server that we have started. It has no proxy, and no failure that passes."""
        self._retries = 0 if own_key else _RETRIES
        self.address = parse_url(url)
        path, _, query = url.partition("?")
        self.base = path.rstrip("/").removesuffix("/chat/completions")
        self.root, self._query = self.base.removesuffix("/v1"), query and f"?{query}"
        self.url = self.base + self._query
        self._thread = _ThreadState()
        self.key = Key("", own_key) if own_key else key_for(self.address, only_host=only_host)
        headers = {"X-Scale-Up-Timeout": str(_SCALE_UP_SECONDS)}
        if self.key.value:
            headers["Authorization"] = f"Bearer {self.key.value}"
            if "api-version" in self.address.params:  # there, Azure takes a bearer token for a login's
                headers["api-key"] = self.key.value
        timeout = httpx.Timeout(_SCALE_UP_SECONDS + _REPLY_SECONDS, connect=30)
        self._client = httpx.Client(headers=headers, timeout=timeout, trust_env=not own_key)

    def probe(self, path: str) -> Any:
        """Return the JSON at a route that the server may lack, or else None."""
        response = self._send("GET", path)
        return _json_of(response) if response.is_success else None

    def status_of(self, method: str, path: str) -> int:
        """Send an empty request, to see whether a route exists and takes our key."""
        with suppress(OutageError), self.without_retries():
            return self._send(method, path, {} if method == "POST" else None).status_code
        return 0

    def post(self, path: str, body: Any) -> Any:
        """Return the server's JSON. A RefusalError is about this request alone; any plain HandlerError, about all."""
        response = self._send("POST", path, body)
        if response.is_success:
            return self._reply_in(response)
        problem, error = self._answered(response), _error_of(response)
        if response.status_code == 401:
            raise HandlerError(f"{self.url} answered 401. Put its key in {self.key.variable}.")
        if _has_no_credit(response):
            raise HandlerError(f"{problem} The account has no credit left. What was finished is kept.")
        if response.status_code in (404, 405) or response.is_redirect:
            raise MissingRouteError(f"{problem} Check the model's name, and the URL: most APIs have theirs under /v1.")
        if response.status_code == 403 and "logprobs" not in response.text:  # that is OpenAI's way to refuse those
            raise OutageError(f"{problem} If it needs a key, put that in {self.key.variable}.")
        refusal = RefusalError(problem)
        refusal.is_too_long = response.status_code == 413 or bool(_TOO_LONG & {*map(str, error.values())})
        refusal.words = str(error.get("param") or error.get("message") or response.text)
        raise refusal

    @contextmanager
    def without_retries(self) -> Iterator[None]:
        """Send this thread's requests only once."""
        self._thread.may_retry = False
        try:
            yield
        finally:
            self._thread.may_retry = True

    def end_with(self, stopped: threading.Event) -> None:
        """Make this thread's requests and waits end once the event is set."""
        self._thread.stopped = stopped

    def close(self) -> None:
        self._client.close()

    def _send(self, method: str, path: str, body: Any = None) -> httpx.Response:
        retries, stopped = self._retries if self._thread.may_retry else 0, self._thread.stopped

        def request() -> httpx.Response:
            if stopped.is_set():
                raise OutageError("The run was stopped.")
            url = self.root + path if path.startswith("/") else f"{self.base}/{path}"
            return self._client.request(method, url + self._query, json=body)

        try:
            return tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(httpx.RequestError) | tenacity.retry_if_result(_may_pass),
                stop=tenacity.stop_after_attempt(retries + 1),
                wait=_seconds_to_wait,
                sleep=stopped.wait,  # type: ignore[arg-type]
            )(request)
        except tenacity.RetryError as error:
            if not (self._retries or error.last_attempt.failed):
                return error.last_attempt.result()
            last, again = error.last_attempt, f", also after {retries} more tries"
            if last.failed:
                raise RetriesSpentError(f"{self.url} gave {type(last.exception()).__name__}{again}.") from None
            raise RetriesSpentError(self._answered(last.result(), again)) from None

    def _reply_in(self, response: httpx.Response) -> Any:
        """Return a reply's JSON without the key, and without half of a surrogate pair, which could not be stored."""
        text = json.dumps(response.json(), ensure_ascii=False)
        text = self._without_key(text) if len(self.key.value) >= _SECRET_LENGTH else text
        return json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))

    def _answered(self, response: httpx.Response, remark: str = "") -> str:
        """Quote the server, without the key that it may echo."""
        body = _json_of(response)  # written anew, since JSON has many ways to escape a character
        text = self._without_key(response.text if body is None else json.dumps(body, ensure_ascii=False))
        plain = text.encode(errors="replace").decode()
        return f"{self.url} answered {response.status_code}{remark}: {' '.join(plain.split())[:300]}"

    def _without_key(self, text: str) -> str:
        key = self.key.value
        for spelling in (json.dumps(key)[1:-1], key, quote(key, safe=""), html.escape(key)) if key else ():
            text = text.replace(spelling, "[key]")
        return text


def _json_of(response: httpx.Response) -> Any:
    try:
        return response.json()
    except ValueError:
        return None


def _error_of(response: httpx.Response) -> dict[str, Any]:
    match _json_of(response) if response.is_error else None:
        case {"error": dict(error)} | [{"error": dict(error)}, *_] | dict(error):  # Gemini sends a list
            return error
    return {}


def _has_no_credit(response: httpx.Response) -> bool:
    return response.status_code == 402 or _error_of(response).get("code") == "insufficient_quota"


def _may_pass(response: httpx.Response) -> bool:
    """Tell whether a reply is a failure that another try may mend."""
    if response.request.method == "GET":
        return response.status_code in _WORTH_RETRYING and response.status_code != 500
    if not response.is_success:
        return response.status_code in _WORTH_RETRYING and not _has_no_credit(response)
    match _json_of(response):
        case None | {"choices": [] | None} | {"error": dict()}:
            return True
        case {"choices": [{"finish_reason": "error" | "abort"} | {"error": dict()}, *_]}:
            return True
        case {"choices": [{"message": dict(message)} as choice, *_]} if message.get("content") is None:
            parts = ("tool_calls", "reasoning", "reasoning_content", "refusal")
            return not any(map(message.get, parts)) and choice.get("finish_reason") not in ("length", "content_filter")
    return False


def _seconds_to_wait(state: tenacity.RetryCallState) -> float:
    """Back off, or wait as long as the server asks: Retry-After is a number of seconds or a date."""
    assert state.outcome
    asked = "" if state.outcome.failed else state.outcome.result().headers.get("retry-after", "")
    seconds = 0.0
    with suppress(ValueError):
        seconds = parsedate_to_datetime(asked).timestamp() - time.time() if "GMT" in asked else float(asked)
    return min(max(_BACKOFF(state), seconds), _LONGEST_WAIT)
