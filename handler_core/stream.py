"""The caller's end of some requests: their chunks as they come, from a thread or a coroutine."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from handler_core.engine.drivers import Submission
from handler_core.engine.sequence import Recipient, sample_seed
from handler_core.engine.types import Chunk, Finish, Request, Token


@dataclass
class Reply:
    """One sample, as far as it has been read."""

    request: Request
    seed: int
    text: str = ""
    marked_text: str = ""  # with the special tokens that mark its parts
    tokens: list[Token] = field(default_factory=list)
    scored_prompt: list[Token] = field(default_factory=list)
    finish: Finish | None = None
    seconds: float = 0.0
    first_token_seconds: float | None = None
    started: float = field(default_factory=time.perf_counter)

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def finish_reason(self) -> str | None:
        return self.finish.reason if self.finish else None

    @property
    def tokens_per_second(self) -> float | None:
        """Return the speed from the first token on, so without the wait in the queue and the prompt."""
        writing = self.seconds - (self.first_token_seconds or 0)
        return round((len(self.tokens) - 1) / writing, 1) if len(self.tokens) > 1 and writing > 0 else None

    def take(self, chunk: Chunk, at: float) -> None:
        self.text += chunk.text
        self.marked_text += chunk.marked_text
        self.tokens += chunk.tokens
        self.scored_prompt += chunk.prompt
        self.finish = chunk.finish
        self.seconds = at - self.started
        if self.first_token_seconds is None and chunk.tokens:
            self.first_token_seconds = self.seconds

    def as_chunk(self, index: int = 0) -> Chunk:
        """All of it, as if it had come at once."""
        return Chunk(index, self.text, tuple(self.tokens), self.finish, self.scored_prompt, self.marked_text)

    def summary(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "finish_reason": self.finish_reason,
            "prompt_tokens": self.request.prompt_tokens,
            "new_tokens": len(self.tokens),
            "cached_tokens": self.finish.cached_tokens if self.finish else 0,
            "seed": self.seed,
            "seconds": round(self.seconds, 4),
            "warnings": list(self.request.warnings),
        }


class Stream:
    """Use it in a `with` block: leaving it cancels what is unfinished.

    Reading a chunk adds it to `replies[chunk.index]`. The engine never waits for a reader.
    """

    def __init__(
        self,
        submit: Callable[[Submission], None],
        on_finish: Callable[[Reply], None],
        *,
        raises: bool,
        caller: str = "",
    ) -> None:
        self.replies: dict[int, Reply] = {}
        self.unfinished = 0
        self.caller = caller
        self._submit = submit
        self._on_finish = on_finish
        self._raises = raises
        self._next_index = 0
        self._chunks: deque[tuple[Chunk, float]] = deque()
        self._recipient = Recipient(self._put, caller)
        self._arrived = threading.Event()
        self._wake: Callable[[bool], object] = lambda urgent: self._arrived.set()

    def add(self, requests: list[Request]) -> int:
        """Start more requests, and return the index of their first reply."""
        submission = Submission(requests, self._next_index, self._recipient)
        replies = [
            Reply(request, sample_seed(request, sample)) for request in requests for sample in range(request.params.n)
        ]
        self._submit(submission)
        self.replies.update(enumerate(replies, submission.first_index))
        self._next_index += submission.size
        self.unfinished += submission.size
        return submission.first_index

    def close(self) -> None:
        """Cancel. Any thread may call it, and it does not block."""
        self._recipient.cancelled.set()
        self._wake(True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        for reply in self.replies.values():
            if not reply.finish:
                self._on_finish(reply)

    def __iter__(self) -> Iterator[Chunk]:
        while self.is_open:
            self._arrived.clear()
            yield from self.arrived()
            if self.is_open and not self._chunks:
                self._arrived.wait()

    async def batches(self, pause: float = 0, heartbeat: float | None = None) -> AsyncIterator[list[Chunk]]:
        """All that has arrived since last time: once every `pause` seconds, and at once when a reply ends.

        After `heartbeat` seconds of nothing comes an empty list, for callers that can be cancelled only at a yield.
        """
        loop, arrived, ended = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

        def wake(urgent: bool) -> None:
            for event in (arrived, ended) if urgent else (arrived,):
                if urgent or not event.is_set():
                    with suppress(RuntimeError):  # the loop has closed, and nobody is left to wake
                        loop.call_soon_threadsafe(event.set)

        self._wake = wake
        while self.is_open:
            arrived.clear()
            ended.clear()
            if chunks := list(self.arrived()):
                yield chunks
                if self.is_open:
                    await _wait_for(ended, None if pause == math.inf else pause)
            elif self.is_open and not await _wait_for(arrived, heartbeat):
                yield []

    def arrived(self) -> Iterator[Chunk]:
        """The chunks that are there now."""
        while self._chunks:
            chunk, at = self._chunks.popleft()
            reply = self.replies.get(chunk.index)
            if reply is None or reply.finish:
                continue
            reply.take(chunk, at)
            if chunk.finish:
                self.unfinished -= 1
                self._on_finish(reply)
                if chunk.finish.error and self._raises:
                    raise chunk.finish.error
            yield chunk

    @property
    def is_open(self) -> bool:
        return self.unfinished > 0 and not self._recipient.cancelled.is_set()

    def _put(self, chunk: Chunk) -> None:
        self._chunks.append((chunk, time.perf_counter()))
        self._wake(chunk.finish is not None)


async def _wait_for(event: asyncio.Event, within_seconds: float | None) -> bool:
    """Wait for an event. `asyncio.wait_for` in Python 3.11 would drop a cancellation that comes with it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(within_seconds):
            await event.wait()
    return event.is_set()
