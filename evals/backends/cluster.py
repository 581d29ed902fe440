"""An eval spread over a Ray cluster, with one engine a worker."""

import math
import os
import sys
import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from itertools import groupby
from typing import Any

import handler_core
from evals.types.outputs import Generated
from evals.types.records import Origin
from evals.types.tasks import Task
from handler_core.errors import HandlerError, LoadError
from handler_core.extras import require
from handler_core.models.info import ModelInfo
from handler_core.settings import Settings
from handler_core.wording import Hint

_RESTARTS = 3
_BATCHES_IN_FLIGHT = 2  # a worker's second batch keeps its engine full while the first one ends
_CPUS_PER_WORKER = 8


class _Worker:
    def __init__(self, settings: Settings) -> None:
        from evals.backends.local import LocalBackend
        from handler_core.core import Core

        self._backend: LocalBackend | HandlerError
        try:
            self._backend = LocalBackend(Core(settings))
        except HandlerError as error:  # raised from here, it would come back as a page of Ray's traceback
            self._backend = error

    def describe(self) -> tuple[ModelInfo, Origin]:
        return self._loaded().info, self._loaded().origin

    def check(self, parameters: dict[str, Any]) -> None:
        self._loaded().check(parameters)

    def generate(self, tasks: list[Task]) -> list[tuple[Task, Generated]]:
        return list(self._loaded().generate(tasks, threading.Event()))

    def _loaded(self) -> Any:
        if isinstance(self._backend, HandlerError):
            raise self._backend
        return self._backend


class RayBackend:
    def __init__(self, address: str, settings: Settings, workers: int | None = None) -> None:
        require("ray", "ray", "A cluster")
        import ray

        self._ray = ray
        self._max_num_seqs = settings.batch_size
        self._connect(address)
        cpus, gpus = (int(ray.cluster_resources().get(kind, 0)) for kind in ("CPU", "GPU"))
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if not nodes:
            raise LoadError("No node of the Ray cluster has a CPU to offer. Start one with `ray start --num-cpus N`.")
        count = workers or gpus or max(len(nodes), cpus // _CPUS_PER_WORKER)
        if count > (gpus or cpus):
            raise LoadError(
                f"{count} workers need as many {'GPUs' if gpus else 'CPUs'}; the cluster has {gpus or cpus}."
            )
        per_node = math.ceil(count / len(nodes))
        threads = 1 if gpus else max(1, int(min(node["Resources"]["CPU"] for node in nodes)) // per_node)
        actor = ray.remote(_Worker).options(
            num_cpus=threads,
            num_gpus=1 if gpus else 0,
            max_concurrency=_BATCHES_IN_FLIGHT,
            max_restarts=_RESTARTS,
            max_task_retries=_RESTARTS,
        )
        self._workers = [
            actor.remote(settings.model_copy(update={"threads": threads, "api_key": None})) for _ in range(count)
        ]
        described = self._get([worker.describe.remote() for worker in self._workers])
        self.info, self.origin = described[0]
        if any((info.revision, info.precision) != (self.info.revision, self.info.precision) for info, _ in described):
            raise LoadError(
                "The workers loaded different revisions or dtypes.",
                hint=Hint("Name a Hub model, and fix its type", "dtype"),
            )

    def check(self, parameters: dict[str, Any]) -> None:
        self._get(self._workers[0].check.remote(parameters))

    def generate(self, tasks: Sequence[Task], stop: threading.Event) -> Generator[tuple[Task, Generated]]:
        size = max(1, min(self._max_num_seqs, len(tasks) // (2 * _BATCHES_IN_FLIGHT * len(self._workers))))
        batches = deque(_batches(tasks, size))
        idle = deque(self._workers * _BATCHES_IN_FLIGHT)
        running: dict[Any, Any] = {}
        while (batches or running) and not stop.is_set():
            while batches and idle:
                worker = idle.popleft()
                running[worker.generate.remote(batches.popleft())] = worker
            for done in self._ray.wait(list(running), timeout=0.5)[0]:
                idle.append(running.pop(done))
                yield from self._get(done)

    def close(self) -> None:
        for worker in self._workers:
            self._ray.kill(worker)

    def _connect(self, address: str) -> None:
        if self._ray.is_initialized():  # for an earlier model, or by the caller's own program
            return
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        local = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"} if address == "local" else {}
        try:
            # The workers get this very code, so the cluster needs only its requirements.
            self._ray.init(
                address,
                runtime_env={"py_modules": [handler_core, sys.modules["evals"]]},
                logging_level="error",
                **local,
            )
        except (ConnectionError, ValueError) as error:
            raise LoadError(f"Cannot reach the Ray cluster at {address}: {error}") from None

    def _get(self, references: Any) -> Any:
        try:
            return self._ray.get(references)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, HandlerError):
                raise cause from None
            raise HandlerError(f"A Ray worker failed for good ({type(error).__name__}). Run again to go on.") from error


def _batches(tasks: Sequence[Task], size: int) -> Iterator[list[Task]]:
    """A case's tasks stay together, since they share their prompt's KV."""
    batch: list[Task] = []
    for _, case_tasks in groupby(tasks, key=lambda task: task.case_id):
        batch += case_tasks
        if len(batch) >= size:
            yield batch
            batch = []
    if batch:
        yield batch
