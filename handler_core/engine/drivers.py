"""Drivers step an engine. Other threads reach the engine only through its driver."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, TypeVar

from handler_core.engine.engine import Engine
from handler_core.engine.sequence import Recipient
from handler_core.engine.types import Chunk, Finish, Request
from handler_core.errors import BusyError, HandlerError

_IDLE_SECONDS = 10  # then the thread ends, so that a dropped engine can be freed
_STUCK_SECONDS = 300
_FAILING_STEPS = 3
_FORKED = (
    "This handler was made before the process forked, and its threads did not come along. Make it in the new process: "
    "with gunicorn, leave out --preload; with multiprocessing, use the spawn method."
)
_SHUTTING_DOWN = "the server is shutting down"

T = TypeVar("T")


def run_on_temporary_thread(work: Callable[[], T]) -> T:
    """Do torch work on a thread that then ends, and its OpenMP workers with it.

    While a second team of workers exists, OpenMP lets all of them sleep between operations. That halves our speed.
    """
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="loading", daemon=True)
    thread.start()
    thread.join()
    return result.result()


@dataclass
class Submission:
    requests: list[Request]
    first_index: int
    recipient: Recipient

    @property
    def size(self) -> int:
        return sum(request.params.n for request in self.requests)

    def add_to(self, engine: Engine) -> None:
        index = self.first_index
        for request in self.requests:
            engine.add(request, index, self.recipient)
            index += request.params.n

    def fail(self, error: HandlerError) -> None:
        for index in range(self.first_index, self.first_index + self.size):
            self.recipient.emit(Chunk(index, finish=Finish("error", error=error)))


class Driver(Protocol):
    continuous: bool  # whether a submission can join one that is running

    @property
    def unfinished(self) -> int: ...

    @property
    def health_problem(self) -> str | None:
        """Why a new request would probably fail."""

    def submit(self, submission: Submission) -> None: ...

    def close(self) -> None: ...


class ThreadDriver:
    """One thread steps the engine for as long as it has work."""

    continuous = True

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pending: list[Submission] = []
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._step_started: float | None = None
        self._pid = os.getpid()
        _drivers.add(self)

    @property
    def unfinished(self) -> int:
        self._check_process()
        with self._changed:
            return self._engine.unfinished + sum(submission.size for submission in self._pending)

    @property
    def health_problem(self) -> str | None:
        started = self._step_started
        if self._closed:
            return "stopping"
        if started and time.monotonic() - started > _STUCK_SECONDS:
            return "stuck"
        return "failing" if self._engine.counters.failed_steps_in_a_row >= _FAILING_STEPS else None

    def submit(self, submission: Submission) -> None:
        self._check_process()
        with self._changed:
            if self._closed:
                raise BusyError(_SHUTTING_DOWN)
            self._pending.append(submission)
            self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(target=self._drive, name="engine", daemon=True)
                self._thread.start()

    def close(self) -> None:
        """Finish the current step, and end every other reply with an error."""
        if self._pid != os.getpid():
            return
        with self._changed:
            self._closed, thread = True, self._thread
            self._changed.notify()
        if thread:
            thread.join()

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise HandlerError(_FORKED)

    def _drive(self) -> None:
        while self._admit_pending():
            self._engine.step(self._admit_pending)

    def _admit_pending(self) -> bool:
        with self._changed:
            self._step_started = None
            self._changed.wait_for(lambda: self._pending or self._engine.unfinished or self._closed, _IDLE_SECONDS)
            for submission in self._pending:
                submission.add_to(self._engine)
            self._pending.clear()
            if self._closed:
                self._engine.abort(BusyError(_SHUTTING_DOWN))
            if not self._engine.unfinished:
                self._thread = None
            self._step_started = time.monotonic() if self._thread else None
            return self._thread is not None


_drivers: weakref.WeakSet[ThreadDriver] = weakref.WeakSet()


@atexit.register
def _close_drivers() -> None:
    # A daemon thread that is inside torch when the interpreter goes aborts the process.
    for driver in list(_drivers):
        driver.close()
