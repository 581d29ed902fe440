"""OpenAI's chat completions and completions, from the body to the response."""

import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from handler_core.core import Core
from handler_core.engine.types import Alternative, Chunk, Token
from handler_core.errors import RequestError
from handler_core.prompts import Chat
from handler_core.replies.parser import Parser, Parts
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
from handler_core.serving.openai_tools import Tools, call_fields, with_reasoning_effort
from handler_core.stream import Reply, Stream
from handler_core.turns.messages import valid_text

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
        self.model = options.model if options.model in model_names(core) else core.info.model
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": self.model}

    def response(self, replies: list[Reply]) -> dict[str, Any]:
        choices = [self._choice(reply.as_chunk(index), reply) for index, reply in enumerate(replies)]
        return (
            self._head | {"object": self.whole_object, "choices": choices, "usage": self.usage(replies)} | self.warnings
        )

    async def events(self, stream: Stream) -> AsyncIterator[list[dict[str, Any]]]:
        head = self._head | {"object": self.chunk_object}
        warnings = self.warnings
        async for chunks in stream.batches(EVENT_SECONDS):
            yield [
                head
                | {"choices": [self._choice(chunk, stream.replies[chunk.index])]}
                | (warnings if chunk.finish else {})
                for chunk in chunks
            ]
        if self._include_usage:
            yield [head | {"choices": [], "usage": self.usage(list(stream.replies.values()))}]

    @property
    def warnings(self) -> dict[str, list[str]]:
        """A field of our own, for what was changed or ignored."""
        found = list(dict.fromkeys(warning for request in self.requests for warning in request.warnings))
        return {"warnings": found} if found else {}

    def content(self, chunk: Chunk, reply: Reply) -> dict[str, Any]:
        raise NotImplementedError

    def _choice(self, chunk: Chunk, reply: Reply) -> dict[str, Any]:
        ending = {"finish_reason": chunk.finish.reason, "seed": reply.seed} if chunk.finish else {"finish_reason": None}
        return {"index": chunk.index, "logprobs": None} | ending | self.content(chunk, reply)

    def usage(self, replies: list[Reply]) -> dict[str, Any]:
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
        chat = Chat.parse(fields.pop("messages", None), limits=core.settings)
        if options.add_generation_prompt == options.continue_final_message:
            raise RequestError("should be the opposite of continue_final_message", "add_generation_prompt")
        if options.continue_final_message:
            if chat.messages[-1]["role"] != "assistant" or "tool_calls" in chat.messages[-1]:
                raise RequestError(
                    "needs a last message from the assistant, without tool calls", "continue_final_message"
                )
            chat = chat.continued()
        if options.top_logprobs and not options.logprobs:
            raise RequestError("needs `logprobs: true`", "top_logprobs")
        parameters = read_parameters(core, fields, options)
        if options.logprobs:
            parameters["logprobs"] = options.top_logprobs
        self._tools = Tools.read(options.tools, options.tool_choice)
        self.requests = [self._tools.prepare(core, chat, with_reasoning_effort(parameters, options.reasoning_effort))]
        self._vocabulary = core.encoder(self.requests[0].params.adapter).vocabulary
        self._new_parser = partial(
            core.parser, self.requests[0], self._tools.offered, is_call=bool(self._tools.required)
        )
        self._is_one_call_only = not options.parallel_tool_calls
        self._parsers: dict[int, Parser] = {}
        self._calls: Counter[int] = Counter()

    def parts(self, chunk: Chunk) -> Parts:
        if chunk.index not in self._parsers:
            self._parsers[chunk.index] = self._new_parser()
        parts = self._parsers[chunk.index].feed(chunk)
        if self._is_one_call_only:
            parts.calls = [] if self._calls[chunk.index] else parts.calls[:1]
        self._calls[chunk.index] += len(parts.calls)
        return parts

    def content(self, chunk: Chunk, reply: Reply) -> dict[str, Any]:
        message: dict[str, Any] = {} if chunk.index in self._parsers else {"role": "assistant"}
        parts = self.parts(chunk)
        message["content"] = None if parts.calls and not parts.content else parts.content
        if parts.reasoning:  # clients know it by either name
            message |= dict.fromkeys(("reasoning_content", "reasoning"), parts.reasoning)
        for number, (id, function) in enumerate(
            map(call_fields, parts.calls), self._calls[chunk.index] - len(parts.calls)
        ):
            position = {"index": number} if self.streams else {}
            message.setdefault("tool_calls", []).append({"id": id, "type": "function", "function": function} | position)
        content: dict[str, Any] = {"delta" if self.streams else "message": message}
        if chunk.finish and chunk.finish.reason == "stop" and self._calls[chunk.index]:
            content["finish_reason"] = "tool_calls"
        if (top := reply.request.params.logprobs) is not None:
            entries = [
                self._entry(token) | {"top_logprobs": [*map(self._entry, token.alternatives[:top])]}
                for token in _visible(chunk, reply)
            ]
            content["logprobs"] = {"content": entries}
        return content

    def _entry(self, token: Token | Alternative) -> dict[str, Any]:
        is_part = "\ufffd" in self._vocabulary.piece(token.id)
        spelling = self._vocabulary.token_bytes(token.id) if is_part else token.text.encode()
        return {"token": token.text, "logprob": _logprob(token), "bytes": list(spelling)}


class CompletionCall(_OpenAiCall):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, core: Core, body: object) -> None:
        options, fields = split_options(CompletionOptions, body)
        super().__init__(core, options)
        prompts = read_prompts(fields.pop("prompt", None), core.settings)
        if options.suffix:
            prompts = [core.encoder().infill(valid_text(prompt, "prompt"), options.suffix) for prompt in prompts]
        self.prompt_only = options.echo and fields.get("max_tokens") == 0
        parameters = read_parameters(core, fields, options)
        if self.prompt_only:
            parameters["max_tokens"] = 1
        scored = options.echo and "logprobs" in parameters
        sent = prompts if options.echo or options.suffix else [*map(core.profile.with_recipe, prompts)]
        self.requests = core.prepare_all([(prompt, parameters) for prompt in sent], score_prompt=scored)
        echoes = (
            prompt if isinstance(prompt, str) else core.vocabulary.decode(request.prompt_ids)
            for prompt, request in zip(prompts, self.requests, strict=True)
            for _ in range(request.params.n)
        )
        self._echoes = dict(enumerate(echoes)) if options.echo else {}
        self._vocabulary = core.vocabulary
        self._offsets: dict[int, int] = {}

    def content(self, chunk: Chunk, reply: Reply) -> dict[str, Any]:
        text, tokens = ("", []) if self.prompt_only else (chunk.text, _visible(chunk, reply))
        echo = self._echoes.pop(chunk.index, "")
        content: dict[str, Any] = {"text": echo + text}
        if reply.request.params.logprobs is not None:
            lengths = self._prompt_lengths(chunk.prompt, echo) + [len(token.text) for token in tokens]
            content["logprobs"] = self._logprobs(chunk.index, [*chunk.prompt, *tokens], lengths)
        return content

    def _prompt_lengths(self, tokens: list[Token], echo: str) -> list[int]:
        """Count each token's characters in the echo, which lacks a BOS or a space that the tokenizer added."""
        text, at, lengths = echo.encode(), 0, []
        for token in tokens:
            own = self._vocabulary.token_bytes(token.id)
            own = next(
                (spelling for spelling in (own, own.removeprefix(b" ")) if text.startswith(spelling, at)),
                b"" if token.special else own,
            )
            at += len(own)
            lengths.append(sum(byte & 0xC0 != 0x80 for byte in own))  # those that start a character
        return lengths

    def _logprobs(self, index: int, tokens: Sequence[Token], lengths: list[int]) -> dict[str, Any]:
        *offsets, self._offsets[index] = accumulate(lengths, initial=self._offsets.get(index, 0))
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [_logprob(token) for token in tokens],
            "top_logprobs": [None if token.logprob is None else _by_text(token) for token in tokens],
            "text_offset": offsets,
        }


def _visible(chunk: Chunk, reply: Reply) -> list[Token]:
    return [token for token in chunk.tokens if not (token.special and reply.request.params.skip_special_tokens)]


def _by_text(token: Token) -> dict[str, float | None]:
    """Map the alternatives' texts to their logprobs. Of two tokens with one text, the likelier stands."""
    others: Sequence[Token | Alternative] = token.alternatives or (token,)
    return {other.text: _logprob(other) for other in reversed(others)}


def _logprob(token: Token | Alternative) -> float | None:
    return None if token.logprob is None else max(token.logprob, _VERY_UNLIKELY)
