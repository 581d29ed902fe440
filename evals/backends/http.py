"""Requests to one server, with its key and with retries."""

import os
import re
import threading
from typing import Any

import httpx

from handler_core.errors import HandlerError, LoadError, RequestError
from handler_core.wording import Hint

KEY_VARIABLE = "HANDLER_ENDPOINT_KEY"
_WAITS = (0.5, 1, 2, 4, 8, 16)  # seconds before each new try
_WORTH_RETRYING = (408, 409, 425, 429, 500, 502, 503, 504)
_SCALE_UP_SECONDS = 600  # an Inference Endpoint that is scaled to zero holds a request this long, instead of a 503
_REPLY_SECONDS = 600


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
        """Among several hosts each has its own key, so that none is sent another's."""
        self.url = url.rstrip("/")
        self.root = self.url.removesuffix("/v1")
        self.stopped = threading.Event()
        own_variable = f"{KEY_VARIABLE}_{re.sub(r'[^A-Z0-9]', '_', host_of(url).upper())}"
        self._key_variable = KEY_VARIABLE if only_host and own_variable not in os.environ else own_variable
        headers = {"X-Scale-Up-Timeout": str(_SCALE_UP_SECONDS)}
        if key := os.environ.get(self._key_variable):
            headers["Authorization"] = f"Bearer {key}"
        self._client = httpx.Client(
            headers=headers, timeout=httpx.Timeout(_SCALE_UP_SECONDS + _REPLY_SECONDS, connect=30)
        )

    def probe(self, path: str) -> Any:
        """The JSON at a route that the server may lack, or else None."""
        response = self._send("GET", path, None)
        if response.status_code in (401, 402) and path.startswith("/v1") == self.url.endswith("/v1"):
            self._raise_for_every_request(response, path)
        try:
            return response.json() if response.is_success else None
        except ValueError:
            return None

    def post(self, path: str, body: Any) -> Any:
        """A refusal of this one request is a RequestError. What would hit every request ends the run."""
        response = self._send("POST", path, body)
        if "logprobs" not in response.text or response.status_code != 403:  # OpenAI's way to refuse those
            self._raise_for_every_request(response, path)
        if response.is_error:
            raise RequestError(f"the server answered {response.status_code}: {response.text[:300]}")
        return response.json()

    def close(self) -> None:
        self._client.close()

    def _send(self, method: str, path: str, body: Any) -> httpx.Response:
        stopped = self.stopped
        for wait in (*_WAITS, None):
            try:
                response = self._client.request(method, self.root + path, json=body)
                is_final = response.status_code == 500 and (wait is None or method == "GET")
                if response.status_code not in _WORTH_RETRYING or is_final:
                    break
                problem, asked = f"answered {response.status_code}", response.headers.get("retry-after", "")
            except httpx.TransportError as error:
                problem, asked = f"gave {type(error).__name__}", ""
            if wait is None or stopped.wait(max(wait, min(int(asked), 60)) if asked.isdecimal() else wait):
                raise HandlerError(f"{self.url} {problem}, also after {len(_WAITS)} more tries.")
        return response

    def _raise_for_every_request(self, response: httpx.Response, path: str) -> None:
        problem = f"{self.root}{path} answered {response.status_code}."
        if response.status_code in (401, 403):
            raise HandlerError(f"{problem} Put its key in {self._key_variable}.")
        if response.status_code == 402:
            raise HandlerError(f"{problem} The account has no credit left. What was finished is kept.")
        if response.status_code in (404, 405) or response.is_redirect:
            raise HandlerError(
                f"{problem} The URL of an OpenAI-compatible server ends in /v1.",
                hint=Hint("If it does, name a model that it has", "model"),
            )
