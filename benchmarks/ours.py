"""Our engine as a peer: this checkout's, or that of another commit."""

import sys
from typing import Any

from benchmarks.workloads import BenchmarkRequest, Measurement, Workload


class Ours:
    def __init__(self, settings: dict[str, Any], checkout: str | None = None) -> None:
        if checkout:
            sys.path.insert(0, checkout)
        from handler_core.core import Core
        from handler_core.settings import Settings

        self._core = Core(Settings.read(**settings))
        self._adapter = next(iter(self._core.settings.adapters), None)

    def run(self, workload: Workload) -> list[Measurement]:
        if workload.clients == len(workload.requests):
            return self._measure(workload.requests)
        return workload.by_clients(lambda request: self._measure([request])[0])

    def _measure(self, requests: list[BenchmarkRequest]) -> list[Measurement]:
        fixed = {"ignore_eos": True, "adapter": self._adapter}
        items = [
            (request.ids, request.parameters | fixed | {"max_new_tokens": request.new_tokens, "seed": request.seed})
            for request in requests
        ]
        replies = self._core.generate(self._core.prepare_all(items))
        return [
            Measurement(request, len(reply.tokens), reply.first_token_seconds or 0)
            for request, reply in zip(requests, replies, strict=True)
        ]
