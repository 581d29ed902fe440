"""OpenAI's chat completions and completions, from the body to the response."""

import time
import uuid
from collections.abc import AsyncIterator, Sequence
from itertools import accumulate
from typing import Any

from handler_core.core import Core
from handler_core.engine.types import Alternative, Chunk, Token
from handler_core.errors import RequestError
from handler_core.messages import valid_text
from handler_core.prompts import Chat
from handler_core.serving.call import Call
from handler_core.serving.http import EVENT_SECONDS
from handler_core.serving.openai_requests import (
    ChatOptions,
    CompletionOptions,
    Options,
    model_names,
    read_parameters,
    read_prompts,
    split_options,
)
from handler_core.stream import Reply, Stream

_VERY_UNLIKELY = -9999.0


class _OpenAiCall(Call):
    """A whole response is formatted as if each reply had come in one chunk."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    prompt_only = False  # `max_tokens: 0` with `echo`: how harnesses ask for a text's logprobs

    def __init__(self, core: Core, options: Options) -> None:
        self.streams = options.stream
        self._include_usage = options.stream_options.include_usage
        model = options.model if options.model in model_names(core) else core.info.model
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def response(self, replies: list[Reply]) -> dict[str, Any]:
        choices = [
            self._choice(Chunk(index, reply.text, tuple(reply.tokens), reply.finish, reply.scored_prompt), reply)
            for index, reply in enumerate(replies)
        ]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage(replies)}

    async def events(self, stream: Stream) -> AsyncIterator[list[dict[str, Any]]]:
        head = self._head | {"object": self.chunk_object}
        async for chunks in stream.batches(EVENT_SECONDS):
            yield [head | {"choices": [self._choice(chunk, stream.replies[chunk.index])]} for chunk in chunks]
        if self._include_usage:
            yield [head | {"choices": [], "usage": self._usage(list(stream.replies.values()))}]

    def content(self, chunk: Chunk, reply: Reply) -> dict[str, Any]:
        raise NotImplementedError

    def _choice(self, chunk: Chunk, reply: Reply) -> dict[str, Any]:
        ending = {"finish_reason": chunk.finish.reason, "seed": reply.seed} if chunk.finish else {"finish_reason": None}
        return {"index": chunk.index, "logprobs": None} | ending | self.content(chunk, reply)

    def _usage(self, replies: list[Reply]) -> dict[str, Any]:
        prompt = sum(request.prompt_tokens for request in self.requests)
        new = 0 if self.prompt_only else sum(len(reply.tokens) for reply in replies)
        first_samples = [reply for reply in replies if reply.seed == reply.request.seed]
        cached = sum(reply.finish.cached_tokens for reply in first_samples if reply.finish)
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


class ChatCall(_OpenAiCall):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, core: Core, body: object) -> None:
        options, fields = split_options(ChatOptions, body)
        super().__init__(core, options)
        chat = Chat.parse(fields.pop("messages", None))
        if options.add_generation_prompt == options.continue_final_message:
            raise RequestError("should be the opposite of continue_final_message", "add_generation_prompt")
        if options.continue_final_message:
            if chat.messages[-1]["role"] != "assistant":
                raise RequestError("needs a last message from the assistant", "continue_final_message")
            chat = chat.continued()
        if options.top_logprobs and not options.logprobs:
            raise RequestError("needs `logprobs: true`", "top_logprobs")
        parameters = read_parameters(core, fields, options)
        if options.logprobs:
            parameters["logprobs"] = options.top_logprobs
        self.requests = [core.prepare(chat, parameters)]
        self._started: set[int] = set()

    def content(self, chunk: Chunk, reply: Reply) -> dict[str, Any]:
        role = {} if chunk.index in self._started else {"role": "assistant"}
        self._started.add(chunk.index)
        content: dict[str, Any] = {"delta" if self.streams else "message": role | {"content": chunk.text}}
        if (top := reply.request.params.logprobs) is not None:
            entries = [
                _entry(token) | {"top_logprobs": [*map(_entry, token.alternatives[:top])]}
                for token in _visible(chunk, reply)
            ]
            content["logprobs"] = {"content": entries}
        return content


class CompletionCall(_OpenAiCall):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, core: Core, body: object) -> None:
        options, fields = split_options(CompletionOptions, body)
        super().__init__(core, options)
        prompts = read_prompts(fields.pop("prompt", None))
        if options.suffix:
            prompts = [core.prompter().infill(valid_text(each, "prompt"), options.suffix) for each in prompts]
        self.prompt_only = options.echo and fields.get("max_tokens") == 0
        parameters = read_parameters(core, fields, options)
        if self.prompt_only:
            parameters["max_tokens"] = 1
        scored = options.echo and "logprobs" in parameters
        self.requests = core.prepare_all([(prompt, parameters) for prompt in prompts], score_prompt=scored)
        echoes = (
            prompt if isinstance(prompt, str) else core.vocabulary.decode(request.prompt_ids)
            for prompt, request in zip(prompts, self.requests, strict=True)
            for _ in range(request.params.n)
        )
        self._echoes = dict(enumerate(echoes)) if options.echo else {}
        self._offsets: dict[int, int] = {}

    def content(self, chunk: Chunk, reply: Reply) -> dict[str, Any]:
        text, tokens = ("", []) if self.prompt_only else (chunk.text, _visible(chunk, reply))
        content: dict[str, Any] = {"text": self._echoes.pop(chunk.index, "") + text}
        if reply.request.params.logprobs is not None:
            content["logprobs"] = self._logprobs(chunk.index, [*chunk.prompt, *tokens])
        return content

    def _logprobs(self, index: int, tokens: Sequence[Token]) -> dict[str, Any]:
        *offsets, self._offsets[index] = accumulate(
            (len(token.text) for token in tokens), initial=self._offsets.get(index, 0)
        )
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [_logprob(token) for token in tokens],
            "top_logprobs": [None if token.logprob is None else _by_text(token) for token in tokens],
            "text_offset": offsets,
        }


def _visible(chunk: Chunk, reply: Reply) -> list[Token]:
    return [token for token in chunk.tokens if not (token.special and reply.request.params.skip_special_tokens)]


def _by_text(token: Token) -> dict[str, float | None]:
    """Of two tokens with one text, the likelier stands."""
    others: Sequence[Token | Alternative] = token.alternatives or (token,)
    return {other.text: _logprob(other) for other in reversed(others)}


def _entry(token: Token | Alternative) -> dict[str, Any]:
    return {"token": token.text, "logprob": _logprob(token), "bytes": list(token.text.encode())}


def _logprob(token: Token | Alternative) -> float | None:
    return None if token.logprob is None else max(token.logprob, _VERY_UNLIKELY)
