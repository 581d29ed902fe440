"""The one way into the engine. Every caller uses `prepare`, then reads a `Stream`."""

import threading
from collections.abc import Callable
from weakref import WeakSet

from handler_core.engine.drivers import Driver, Submission, ThreadDriver
from handler_core.engine.types import Request
from handler_core.engine.zerogpu import ZeroGpuDriver
from handler_core.errors import BusyError
from handler_core.models.loading import Loaded
from handler_core.preparation import Preparation
from handler_core.settings import Settings, on_zero_gpu
from handler_core.stream import Reply, Stream


class Core(Preparation):
    def __init__(self, settings: Settings, loaded: Loaded | None = None) -> None:
        super().__init__(settings, loaded)
        self.driver: Driver = ZeroGpuDriver(self.engine) if on_zero_gpu() else ThreadDriver(self.engine)
        self.on_finish: list[Callable[[Reply], None]] = []
        self._admitting = threading.Lock()
        self._callers_streams: WeakSet[Stream] = WeakSet()

    def stream(self, requests: list[Request], *, raises: bool = True, caller: str = "") -> Stream:
        """Start the requests. Unless `raises` is off, reading the stream raises the first error of any reply.

        Requests that name one `caller` share that caller's part of the seats and of the queue.
        """
        stream = Stream(self._admit, self._report, raises=raises, caller=caller)
        if caller:
            with self._admitting:
                self._callers_streams.add(stream)
        if requests:
            stream.add(requests)
        return stream

    def generate(self, requests: list[Request]) -> list[Reply]:
        with self.stream(requests) as stream:
            for _ in stream:
                pass
        return list(stream.replies.values())

    def _admit(self, submission: Submission) -> None:
        # An eval bounds its own share of the queue, and waits its turn instead of failing.
        limited = not all(request.background for request in submission.requests)
        with self._admitting:
            if limited and self.driver.unfinished + submission.size > self.settings.max_queue:
                raise BusyError(
                    f"the queue of {self.settings.max_queue} replies is full (HANDLER_MAX_QUEUE); try again"
                )
            if limited and self.settings.is_public:
                under_way = sum(
                    stream.unfinished
                    for stream in self._callers_streams
                    if stream.caller == submission.recipient.caller and stream.is_open
                )
                if under_way and under_way + submission.size > self.settings.max_caller_queue:
                    raise BusyError(
                        f"you have {under_way} replies under way already (HANDLER_MAX_CALLER_QUEUE); try again"
                    )
            self.driver.submit(submission)

    def _report(self, reply: Reply) -> None:
        for observer in self.on_finish:
            observer(reply)
