"""Runs the evals that were started from the web, each on a thread, within the limits."""

import asyncio
import contextvars
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from evals.backends import LoadedBackend
from evals.backends.local import LocalBackend
from evals.context import EvalContext, StoppedError
from evals.execution import execute
from evals.runs.plan import Plan
from evals.store.folder import RunFolder, case_line
from evals.types import Progress
from handler_core.core import Core
from handler_core.errors import BusyError, unexpected
from playground.transcript.generation import HEARTBEAT_SECONDS
from playground.widgets import caller

_QUOTA_SECONDS = 2
OUTPUT_BYTES = 500  # of a line of results.jsonl, without its text


@dataclass
class EvalJob:
    folder: RunFolder
    check_quota: Callable[[int], None]  # with the bytes that are about to be written
    earlier_runs: Sequence[RunFolder] = ()
    caller: str = field(default_factory=caller)
    stop: threading.Event = field(default_factory=threading.Event)
    started: Future[None] = field(default_factory=Future)  # once the folder holds the run, and would show its failure
    progress: Progress = field(default_factory=Progress)
    outcome: Future[None] = field(default_factory=Future)

    async def follow(self) -> AsyncGenerator[Progress]:
        """Yield its progress until it ends. Closing this stops it."""
        ended = asyncio.wrap_future(self.outcome)
        ended.add_done_callback(lambda future: future.exception())  # read, in case nobody follows to the end
        try:
            while not (await asyncio.wait([ended], timeout=HEARTBEAT_SECONDS))[0]:
                yield self.progress
        finally:
            self.stop.set()


class EvalJobs:
    def __init__(self, core: Core) -> None:
        self.backend = LocalBackend(core)
        self._settings = core.settings
        self._lock = threading.Lock()
        self._running: dict[Path, EvalJob] = {}

    def running(self, within: Path | None = None) -> dict[Path, EvalJob]:
        with self._lock:
            return {path: job for path, job in self._running.items() if not within or path.is_relative_to(within)}

    def start(self, plan: Plan, job: EvalJob) -> None:
        """Start an eval, which goes on until it ends or is stopped."""
        job.check_quota(_least_bytes(plan))
        self.launch(job, partial(execute, plan), is_search=plan.spec.tune)

    def launch(self, job: EvalJob, work: Callable[[EvalContext], object], *, is_search: bool = False) -> None:
        """Start any work in a run's folder, as one of the evals that may run at one time."""
        path = job.folder.path
        with self._lock:
            if path in self._running:
                raise BusyError("It is running already.")
            of_caller, most = (
                sum(other.caller == job.caller for other in self._running.values()),
                self._settings.max_web_evals,
            )
            if self._settings.is_public and of_caller >= max(1, most // 2):
                raise BusyError(
                    f"{of_caller} evals from your address are running already. Wait, or stop one under Runs."
                )
            if len(self._running) >= most:
                raise BusyError(f"{most} evals are running already (HANDLER_MAX_WEB_EVALS). Try again later.")
            self._running[path] = job
        # On ZeroGPU the context names the visitor whose quota pays.
        arguments = self._work, job, work, is_search
        threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()

    def stop_all(self) -> None:
        for job in self.running().values():
            job.stop.set()

    def _work(self, job: EvalJob, work: Callable[[EvalContext], object], is_search: bool) -> None:
        reports, checked = 0, time.monotonic()

        def watch(progress: Progress) -> None:
            nonlocal reports, checked
            job.progress = progress
            if not job.started.done():
                job.started.set_result(None)
            if is_search:  # its outputs are not known beforehand
                self._settings.enforce("max_web_outputs", reports, "outputs")
            reports += 1
            if time.monotonic() - checked > _QUOTA_SECONDS:
                checked = time.monotonic()
                job.check_quota(0)

        error = None
        try:
            with suppress(StoppedError):
                work(EvalContext(LoadedBackend(self.backend), job.folder, job.stop, watch, job.earlier_runs))
        except Exception as failure:
            error = unexpected(failure)
        with self._lock:
            del self._running[job.folder.path]
        for future in (job.started, job.outcome):
            if future.done():
                continue
            if error:
                future.set_exception(error)
            else:
                future.set_result(None)


def _least_bytes(plan: Plan) -> int:
    recipes = sum(len(eval_set.model_dump_json()) for eval_set in plan.sets)  # in the manifest's spec, and in its sets
    return 2 * recipes + sum(len(case_line(case)) for case in plan.cases) + OUTPUT_BYTES * plan.size
