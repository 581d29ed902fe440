"""What every protocol makes of a request body: the engine's requests, and how to format their replies."""

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any

from handler_core.core import Core
from handler_core.engine.types import Request
from handler_core.stream import Reply, Stream


class Call(ABC):
    """A subclass checks a body and prepares its `requests` when it is made, which may take time."""

    requests: list[Request]
    streams = False  # whether the client asked for `events` instead of one `response`

    @abstractmethod
    def response(self, replies: list[Reply]) -> Any:
        """The whole answer, as JSON values."""

    def events(self, stream: Stream) -> AsyncIterator[list[Any]]:
        """The answer as server-sent events, several at a time."""
        raise NotImplementedError

    def run(self, core: Core) -> Any:
        return self.response(core.generate(self.requests))

    async def wait(self, stream: Stream, heartbeat: float | None = None) -> AsyncIterator[Any]:
        """Yields None while the replies are generated, then the response. A cancelled stream gives no response."""
        async for _ in stream.batches(heartbeat or math.inf, heartbeat):
            yield None if stream.unfinished else self.response(list(stream.replies.values()))
