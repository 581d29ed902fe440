"""The routes of Text Generation Inference. `POST /` is the handler, with its streaming and errors."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from handler_core.core import Core
from handler_core.engine.types import Token
from handler_core.errors import HandlerError, RequestError
from handler_core.serving import http, tgi_format
from handler_core.serving.handler import HandlerCall, error_reply
from handler_core.stream import Stream
from handler_core.turns.messages import valid_text


def tgi_routes(core: Core) -> list[Route]:
    async def info(_: HttpRequest) -> Response:
        model, limits = core.info, core.settings
        return http.json_response(
            {
                "router": "handler-lab",
                "model_id": model.model,
                "model_sha": model.revision,
                "model_dtype": model.precision,
                "model_pipeline_tag": "text-generation",
                "max_concurrent_requests": limits.max_queue,
                "max_best_of": 1,
                "max_stop_sequences": limits.max_stop_strings,
                "max_input_tokens": min(model.context - 1, limits.max_prompt_tokens),
                "max_total_tokens": model.context,
                "max_client_batch_size": limits.max_batch_items,
            }
        )

    async def tokenize(request: HttpRequest) -> Response:
        return http.json_response(await run_in_threadpool(_tokens, core, await http.read_json(request, core.settings)))

    route = partial(http.route, settings=core.settings, shape=_error)
    return [
        route(
            "POST",
            "/",
            http.generating(core, TgiCall, _error),
            shape=lambda error: error_reply(core.profile, _error(error)),
        ),
        route("POST", "/generate", http.generating(core, partial(_GenerateCall, streams=False), _error)),
        route("POST", "/generate_stream", http.generating(core, partial(_GenerateCall, streams=True), _error)),
        route("GET", "/info", info),
        route("POST", "/tokenize", tokenize),
    ]


def _tokens(core: Core, body: object) -> list[dict[str, Any]]:
    text = valid_text(body.get("inputs") if isinstance(body, dict) else None, "inputs")
    core.settings.enforce("max_prompt_chars", len(text), "inputs")
    if not core.vocabulary.tokenizer.is_fast:
        raise RequestError("needs a model with a tokenizer.json", "inputs")
    encoded = core.vocabulary.tokenizer(text, return_offsets_mapping=True, verbose=False)
    spans = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    return [{"id": id, "text": text[start:stop], "start": start, "stop": stop} for id, (start, stop) in spans]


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
                    events[-1] |= self.remarks(given, reply)
            yield events


class _GenerateCall(TgiCall):
    """TGI's own routes take one string, and answer in one shape whatever the profile's is."""

    def __init__(self, core: Core, body: object, *, streams: bool) -> None:
        if not isinstance(body, dict) or not isinstance(body.get("inputs"), str):
            raise RequestError("should be a string", "inputs")
        super().__init__(core, body | {"stream": streams})
        if self.requests[0].params.n > 1:
            raise RequestError("is not supported on this route", "n")
        self.profile = self.profile.model_copy(update={"reply": "object"})
