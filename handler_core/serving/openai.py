"""OpenAI's routes: chat completions, completions and the list of models."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from handler_core.core import Core
from handler_core.engine.messages import Alternative, Chunk, Token
from handler_core.errors import HandlerError
from handler_core.serving import http
from handler_core.serving.openai_requests import Order, model_names, read_chat, read_completion
from handler_core.stream import Stream

_VERY_UNLIKELY = -9999.0


def openai_routes(core: Core) -> list[Route]:
    started = int(time.time())

    async def models(_: HttpRequest) -> Response:
        listed = [
            {"id": name, "object": "model", "created": started, "owned_by": "handler-lab"} for name in model_names(core)
        ]
        return http.json_response({"object": "list", "data": listed})

    async def complete(read: Callable[..., Order], wording: type[_Answer], request: HttpRequest) -> Response:
        body = http.require_object(await http.read_json(request, core.settings))
        order = await run_in_threadpool(read, core, body)
        stream = core.stream(order.requests)
        answer = wording(order, stream)
        if order.stream:
            return http.EventStream(stream, answer.events(), _error, last="[DONE]")
        await http.finished(request, stream)
        return http.json_response(answer.whole())

    route = partial(http.route, settings=core.settings, shape=_error)
    return [
        route("GET", "/v1/models", models),
        route("POST", "/v1/chat/completions", partial(complete, read_chat, _ChatAnswer)),
        route("POST", "/v1/completions", partial(complete, read_completion, _CompletionAnswer)),
    ]


def _error(error: HandlerError) -> dict[str, Any]:
    kind = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
    details = {"type": kind.get(error.status, "invalid_request_error"), "param": error.field, "code": None}
    return {"error": {"message": str(error), **details}}


class _Answer:
    """A whole answer is worded as if each reply had come in one chunk."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, order: Order, stream: Stream) -> None:
        self.order = order
        self.replies = stream.replies
        self._stream = stream
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": order.model}

    def whole(self) -> dict[str, Any]:
        chunks = [
            Chunk(index, reply.text, tuple(reply.tokens), reply.finish, reply.scored_prompt)
            for index, reply in self.replies.items()
        ]
        return self._head | {
            "object": self.whole_object,
            "choices": [*map(self._choice, chunks)],
            "usage": self._usage(),
        }

    async def events(self) -> AsyncIterator[list[dict[str, Any]]]:
        head = self._head | {"object": self.chunk_object}
        async for chunks in self._stream.batches(http.EVENT_SECONDS):
            yield [head | {"choices": [self._choice(chunk)]} for chunk in chunks]
        if self.order.include_usage:
            yield [head | {"choices": [], "usage": self._usage()}]

    def content(self, chunk: Chunk) -> dict[str, Any]:
        raise NotImplementedError

    def visible(self, chunk: Chunk) -> list[Token]:
        keeps_special = not self.replies[chunk.index].request.params.skip_special_tokens
        return [token for token in chunk.tokens if keeps_special or not token.special]

    def _choice(self, chunk: Chunk) -> dict[str, Any]:
        ending = {"finish_reason": chunk.finish.reason if chunk.finish else None}
        seed = {"seed": self.replies[chunk.index].seed} if chunk.finish else {}
        return {"index": chunk.index, "logprobs": None} | self.content(chunk) | ending | seed

    def _usage(self) -> dict[str, Any]:
        prompt = sum(request.prompt_tokens for request in self.order.requests)
        new = 0 if self.order.prompt_only else sum(len(reply.tokens) for reply in self.replies.values())
        first_samples = [reply for reply in self.replies.values() if reply.seed == reply.request.seed]
        cached = sum(reply.finish.cached_tokens for reply in first_samples if reply.finish)
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


class _ChatAnswer(_Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, order: Order, stream: Stream) -> None:
        super().__init__(order, stream)
        self._begun: set[int] = set()

    def content(self, chunk: Chunk) -> dict[str, Any]:
        role = {} if chunk.index in self._begun else {"role": "assistant"}
        self._begun.add(chunk.index)
        content: dict[str, Any] = {"delta" if self.order.stream else "message": role | {"content": chunk.text}}
        if (top := self.replies[chunk.index].request.params.logprobs) is not None:
            entries = [
                _entry(token) | {"top_logprobs": [*map(_entry, token.alternatives[:top])]}
                for token in self.visible(chunk)
            ]
            content["logprobs"] = {"content": entries}
        return content


class _CompletionAnswer(_Answer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, order: Order, stream: Stream) -> None:
        super().__init__(order, stream)
        self._echoes = dict(enumerate(order.echoes))
        self._offsets = dict.fromkeys(self.replies, 0)

    def content(self, chunk: Chunk) -> dict[str, Any]:
        text, tokens = ("", []) if self.order.prompt_only else (chunk.text, self.visible(chunk))
        content: dict[str, Any] = {"text": self._echoes.pop(chunk.index, "") + text}
        if self.replies[chunk.index].request.params.logprobs is not None:
            content["logprobs"] = self._logprobs(chunk.index, [*chunk.prompt, *tokens])
        return content

    def _logprobs(self, index: int, tokens: Sequence[Token]) -> dict[str, Any]:
        *offsets, self._offsets[index] = accumulate((len(token.text) for token in tokens), initial=self._offsets[index])
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [_logprob(token) for token in tokens],
            "top_logprobs": [None if token.logprob is None else _by_text(token) for token in tokens],
            "text_offset": offsets,
        }


def _by_text(token: Token) -> dict[str, float | None]:
    """Of two tokens with one text, the likelier stands."""
    others: Sequence[Token | Alternative] = token.alternatives or (token,)
    return {other.text: _logprob(other) for other in reversed(others)}


def _entry(token: Token | Alternative) -> dict[str, Any]:
    return {"token": token.text, "logprob": _logprob(token), "bytes": list(token.text.encode())}


def _logprob(token: Token | Alternative) -> float | None:
    return None if token.logprob is None else max(token.logprob, _VERY_UNLIKELY)
