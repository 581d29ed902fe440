"""`POST /`: the handler, with the streaming and the errors of Text Generation Inference."""

from collections.abc import AsyncIterator
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from handler_core.core import Core
from handler_core.engine.messages import Token
from handler_core.errors import HandlerError, RequestError
from handler_core.serving import http
from handler_core.serving.handler import Exchange, error_reply, tgi_details, tgi_token, tgi_top_tokens, wants_stream
from handler_core.stream import Stream


def tgi_routes(core: Core) -> list[Route]:
    async def generate(request: HttpRequest) -> Response:
        body = await http.read_json(request, core.settings)
        exchange = await run_in_threadpool(Exchange.prepare, core, body, may_stream=True)
        if not wants_stream(body):
            return http.json_response(exchange.answer(await http.finished(request, core.stream(exchange.requests))))
        if len(exchange.requests) > 1 or exchange.requests[0].params.n > 1:
            raise RequestError("takes one input and one sample; /v1/completions streams several", "stream")
        stream = core.stream(exchange.requests)
        return http.EventStream(stream, _events(exchange, stream), _error)

    return [http.route("POST", "/", generate, core.settings, lambda error: error_reply(core.profile, _error(error)))]


def _error(error: HandlerError) -> dict[str, str]:
    kind = "overloaded" if error.status == 429 else "validation" if error.status < 500 else "generation"
    return {"error": str(error), "error_type": kind}


async def _events(exchange: Exchange, stream: Stream) -> AsyncIterator[list[dict[str, Any]]]:
    """One event a token. Clients join the tokens' texts, so those carry the reply's text and nothing else."""
    (call,), reply = exchange.calls, stream.replies[0]
    index = 0
    async for chunks in stream.batches(http.EVENT_SECONDS):
        events = []
        for chunk in chunks:
            tokens = chunk.tokens or (Token(0, "", special=True),) * bool(chunk.finish)
            for place, token in enumerate(tokens, 1):
                index += 1
                text = chunk.text if place == len(tokens) else ""
                event = {"index": index, "token": tgi_token(token) | {"text": text}}
                events.append(event | {"generated_text": None, "details": None})
                if token.alternatives:
                    events[-1]["top_tokens"] = tgi_top_tokens(reply, token)
            if chunk.finish:
                details = tgi_details(reply) if call.options.details else None
                events[-1] |= {"generated_text": exchange.text(call, reply), "details": details}
        yield events
