"""`POST /`: the handler, with the streaming and the errors of Text Generation Inference."""

from collections.abc import AsyncIterator
from typing import Any

from starlette.routing import Route

from handler_core.core import Core
from handler_core.engine.types import Token
from handler_core.errors import HandlerError, RequestError
from handler_core.serving import http, tgi_format
from handler_core.serving.handler import HandlerCall, error_reply
from handler_core.stream import Stream


def tgi_routes(core: Core) -> list[Route]:
    generate = http.generating(core, TgiCall, _error)
    return [http.route("POST", "/", generate, core.settings, lambda error: error_reply(core.profile, _error(error)))]


def _error(error: HandlerError) -> dict[str, str]:
    kind = "overloaded" if error.status == 429 else "validation" if error.status < 500 else "generation"
    return {"error": str(error), "error_type": kind}


class TgiCall(HandlerCall):
    can_stream = True

    def __init__(self, core: Core, body: object) -> None:
        super().__init__(core, body)
        if self.streams and (len(self.requests) > 1 or self.requests[0].params.n > 1):
            raise RequestError("takes one input and one sample; /v1/completions streams several", "stream")

    async def events(self, stream: Stream) -> AsyncIterator[list[dict[str, Any]]]:
        """One event a token. Clients join the tokens' texts, so those carry the reply's text and nothing else."""
        (given,), reply = self.inputs, stream.replies[0]
        index = 0
        async for chunks in stream.batches(http.EVENT_SECONDS):
            events = []
            for chunk in chunks:
                # The last event needs a token to carry it.
                tokens = (Token(0, "", special=True),) if chunk.finish and not chunk.tokens else chunk.tokens
                for position, token in enumerate(tokens, 1):
                    index += 1
                    text = chunk.text if position == len(tokens) else ""
                    event = {"index": index, "token": tgi_format.token_fields(token) | {"text": text}}
                    events.append(event | {"generated_text": None, "details": None})
                    if token.alternatives:
                        events[-1]["top_tokens"] = tgi_format.top_tokens(reply, token)
                if chunk.finish:
                    details = tgi_format.details(reply) if given.options.details else None
                    events[-1] |= {"generated_text": self.text(given, reply), "details": details}
            yield events
