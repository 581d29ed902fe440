"""Checks on Gradio's own routes, which it has no settings for."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.context import LocalContext
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from handler_core.errors import LimitError, RequestError
from handler_core.settings import Settings, on_zero_gpu

_MAX_VALUES = 200_000


class GradioGuard:
    def __init__(self, app: ASGIApp, page: gr.Blocks, settings: Settings) -> None:
        self._app = app
        self._page = page
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            if scope["path"].endswith("/gradio_api/upload"):
                self._settings.enforce("max_public_bytes", self._uploaded_bytes(), "all uploads")
            elif "/gradio_api/" in scope["path"]:
                receive = _replaying(body := await request.body(), receive)
                await run_in_threadpool(self._check_body, body)
            elif on_zero_gpu():  # `spaces` looks here for the visitor whose quota pays
                LocalContext.request.set(gr.Request(request))
                LocalContext.blocks.set(self._page)  # by this it finds the sockets that its forked worker must close
        except RequestError as error:
            return await _refusal(str(error), error.status)(scope, receive, send)
        except HTTPException as error:
            return await _refusal(error.detail, error.status_code)(scope, receive, send)
        except ClientDisconnect:
            return None
        return await self._app(scope, receive, send)

    def _check_body(self, body: bytes) -> None:
        """Gradio walks through every value several times, on the thread that serves everyone."""
        level, count = [self._settings.parse_json(body or "null", "the body")], 0
        while level:
            for value in level:
                _refuse_url(value)
            level = [
                child
                for value in level
                if isinstance(value, dict | list)
                for child in (value.values() if isinstance(value, dict) else value)
            ]
            if (count := count + len(level)) > _MAX_VALUES:
                raise LimitError(
                    f"holds more than {_MAX_VALUES:,} values. Send rows as the text of a file.", "the body"
                )

    def _uploaded_bytes(self) -> int:
        total = 0
        for file in tuple(self._page.upload_file_set):
            with suppress(OSError):  # it has just expired
                total += Path(file).stat().st_size
        return total


def _refusal(text: str, status: int) -> JSONResponse:
    return JSONResponse({"error": text, "detail": text}, status)


def _refuse_url(value: Any) -> None:
    """Gradio downloads any input that is shaped like a file and has a URL for its path."""
    if isinstance(value, dict) and "meta" in value and "://" in str(value.get("path")):
        raise RequestError("upload the file; a URL is not fetched", "path")


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
