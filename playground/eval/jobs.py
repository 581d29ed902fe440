"""Runs the evals that were started from the web, each on a thread, within the limits."""

import asyncio
import contextvars
import threading
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from evals.backends import LoadedBackend
from evals.backends.local import LocalBackend
from evals.runs.context import EvalContext
from evals.runs.execute import execute
from evals.runs.folder import RunFolder
from evals.runs.plan import Plan
from evals.runs.progress import Progress
from evals.runs.tuning import Tuning
from handler_core.core import Core
from handler_core.errors import BusyError, unexpected
from playground.transcript.generation import HEARTBEAT_SECONDS

_QUOTA_SECONDS = 2


@dataclass
class EvalJob:
    plan: Plan
    folder: RunFolder
    check_quota: Callable[[], None] = lambda: None
    stop: threading.Event = field(default_factory=threading.Event)
    progress: Progress = field(default_factory=Progress)
    outcome: Future[Progress | Tuning | None] = field(default_factory=Future)


class EvalJobs:
    def __init__(self, core: Core) -> None:
        self._settings = core.settings
        self._capacity = threading.Semaphore(core.settings.max_web_evals)
        self.backend = LocalBackend(core)

    async def follow(self, job: EvalJob) -> AsyncGenerator[Progress]:
        """Start the job, and yield its progress until it ends. Closing this stops it."""
        if not self._capacity.acquire(blocking=False):
            raise BusyError(
                f"{self._settings.max_web_evals} evals are running already (HANDLER_MAX_WEB_EVALS). Try again later."
            )
        # On ZeroGPU the context names the visitor whose quota pays.
        threading.Thread(target=contextvars.copy_context().run, args=(self._work, job), daemon=True).start()
        ended = asyncio.wrap_future(job.outcome)
        ended.add_done_callback(lambda future: future.exception())  # read, in case nobody follows to the end
        try:
            while not (await asyncio.wait([ended], timeout=HEARTBEAT_SECONDS))[0]:
                yield job.progress
            ended.result()
        finally:
            job.stop.set()

    def _work(self, job: EvalJob) -> None:
        reports, checked = 0, time.monotonic()

        def watch(progress: Progress) -> None:
            nonlocal reports, checked
            job.progress = progress
            self._settings.enforce("max_web_outputs", reports, "outputs")  # a tuning's are not known beforehand
            reports += 1
            if time.monotonic() - checked > _QUOTA_SECONDS:
                checked = time.monotonic()
                job.check_quota()

        try:
            try:
                outcome = execute(job.plan, EvalContext(LoadedBackend(self.backend), job.folder, job.stop, watch))
            finally:
                self._capacity.release()
            job.outcome.set_result(outcome)
        except Exception as error:
            job.outcome.set_exception(unexpected(error))
