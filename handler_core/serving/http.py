"""What the HTTP protocols share: the key, the body, errors, server-sent events, and cancelling on a disconnect."""

import asyncio
import ipaddress
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from handler_core.core import Core
from handler_core.errors import HandlerError, LimitError, RequestError, unexpected
from handler_core.serving.call import Call
from handler_core.settings import Limits, Settings, variable_of
from handler_core.stream import Stream

ErrorShape = Callable[[HandlerError], Any]
EVENT_SECONDS = 0.02  # between two writes of a stream; each takes the interpreter from the engine
_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class KeyRefusedError(HandlerError):
    status = 401


class NotFoundError(RequestError):
    status = 404


class TooLargeError(LimitError):
    status = 413


def is_key(settings: Settings, given: str) -> bool:
    key = settings.api_key.get_secret_value() if settings.api_key else None
    return key is None or secrets.compare_digest(given.encode(errors="replace"), key.encode())


def address_of(request: Any) -> str:
    """The nearest public address. Only a proxy on a private network is believed about whom it forwards."""
    hops = [*request.headers.get("x-forwarded-for", "").split(",")[-8:], request.client.host if request.client else ""]
    address = "unknown"
    for hop in reversed(hops):
        with suppress(ValueError):
            found = ipaddress.ip_address(hop.strip())
            found = getattr(found, "ipv4_mapped", None) or found
            address = str(found) if found.version == 4 else found.exploded[:19]  # one subscriber has a whole /64
            if found.is_global:
                break
    return address


def route(
    method: str, path: str, answer: Callable[[HttpRequest], Awaitable[Response]], settings: Settings, shape: ErrorShape
) -> Route:
    """A route that asks for the key, and formats every error as `shape` does."""

    async def endpoint(request: HttpRequest) -> Response:
        try:
            if not is_key(settings, request.headers.get("authorization", "").partition(" ")[2]):
                raise KeyRefusedError("send the server's API key as `Authorization: Bearer KEY`")
            return await answer(request)
        except ClientDisconnect:
            return Response(status_code=499)
        except Exception as failure:
            error = unexpected(failure)
            response = json_response(shape(error), error.status)
            response.headers.update(_HEADERS_BY_STATUS.get(error.status, {}))
            return response

    return Route(path, endpoint, methods=[method])


async def read_json(request: HttpRequest, limits: Limits) -> Any:
    try:
        return await run_in_threadpool(limits.parse_json, await request.body(), "the body")
    except HTTPException as error:  # from BodyLimit
        raise TooLargeError(error.detail) from None


def json_response(content: object, status: int = 200) -> Response:
    return Response(_dumps(content), status, media_type="application/json")


def generating(
    core: Core, prepare: Callable[[Core, Any], Call], shape: ErrorShape, last_event: str = ""
) -> Callable[[HttpRequest], Awaitable[Response]]:
    """The body of every route that generates: prepare the call, run it, and answer whole or as events."""

    async def answer(request: HttpRequest) -> Response:
        call = await run_in_threadpool(prepare, core, await read_json(request, core.settings))
        stream = core.stream(call.requests, caller=address_of(request))
        if call.streams:
            return EventStream(stream, call.events(stream), shape, last_event)
        async with _cancelled_on_disconnect(stream, request.receive):
            async for response in call.wait(stream):
                if response is not None:
                    return json_response(response)
        raise ClientDisconnect

    return answer


class EventStream(StreamingResponse):
    """Sends what `events` yields, a list at a time. An error in mid-stream becomes the last event."""

    def __init__(self, stream: Stream, events: AsyncIterator[list[Any]], shape: ErrorShape, last: str = "") -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._lines(events, shape, last), media_type="text/event-stream", headers=headers)
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with _cancelled_on_disconnect(self._stream, receive):
            await self.stream_response(send)

    @staticmethod
    async def _lines(events: AsyncIterator[list[Any]], shape: ErrorShape, last: str) -> AsyncIterator[str]:
        try:
            async for batch in events:
                yield "".join(map(_as_event, batch))
        except Exception as error:
            last = _dumps(shape(unexpected(error)))
        if last:
            yield f"data: {last}\n\n"


class BodyLimit:
    """Middleware that refuses a large body before it is in memory, on Gradio's routes too."""

    def __init__(self, app: ASGIApp, limits: Limits) -> None:
        self._app = app
        self._limits = limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        limit = "max_upload_bytes" if scope["path"].endswith("/gradio_api/upload") else "max_body_bytes"
        allowed = getattr(self._limits, limit)
        declared, received = int(Headers(scope=scope).get("content-length", 0)), 0

        async def limited() -> Message:
            nonlocal received
            if declared <= allowed:
                message = await receive()
                received += len(message.get("body", b""))
                if received <= allowed:
                    return message
            raise HTTPException(413, f"the body is past the limit of {allowed:,} bytes ({variable_of(limit)})")

        return await self._app(scope, limited, send)


@asynccontextmanager
async def _cancelled_on_disconnect(stream: Stream, receive: Receive) -> AsyncIterator[None]:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        stream.close()

    watcher = asyncio.create_task(watch())
    with stream:
        try:
            yield
        finally:
            watcher.cancel()


def _as_event(event: dict[str, Any]) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {_dumps(event)}\n\n"


def _dumps(content: object) -> str:
    # ASCII only: InferenceClient takes a raw U+2028 for the end of a line.
    return json.dumps(content, ensure_ascii=True, separators=(",", ":"))
