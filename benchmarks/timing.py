"""Times peers, each in a process of its own, so that none shares threads or memory with another."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
import transformers

from benchmarks.peers import Peer
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Timing:
    rate: float  # new tokens a second of wall time
    first_token_seconds: float
    peak_megabytes: float


class PeerProcess:
    def __init__(self, make: Callable[[Any], Peer], argument: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, make, argument), daemon=True)
        self._process.start()
        other_end.close()

    def time(self, workload: Workload) -> Timing:
        self._pipe.send(workload)
        timing: Timing = self._pipe.recv()
        return timing

    def close(self) -> None:
        self._process.kill()


def _serve(pipe: Any, make: Callable[[Any], Peer], argument: object) -> None:
    transformers.logging.disable_progress_bar()
    peer = make(argument)
    while True:
        workload = pipe.recv()
        started = time.perf_counter()
        measurements = peer.run(workload)
        seconds = time.perf_counter() - started
        if wrong := [each for each in measurements if each.tokens != each.request.new_tokens]:
            raise RuntimeError(
                f"{make.__name__} made {wrong[0].tokens} tokens where {wrong[0].request.new_tokens} were due"
            )
        rate = sum(each.tokens for each in measurements) / seconds
        pipe.send(Timing(rate, median(each.first_token_seconds for each in measurements), _peak_megabytes()))


def _peak_megabytes() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def read_bytes_per_second(device: str, size: int) -> float:
    """How fast the device reads as many bytes as the weights have. No single stream can beat that."""
    block, best = torch.ones(size // 4096 + 1, 1024, device=device), 0.0
    vector = torch.ones(1024, device=device)
    for read in (block.sum, lambda: (block @ vector).sum()) * 10:
        started = time.perf_counter()
        read().item()
        best = max(best, block.nbytes / (time.perf_counter() - started))
    return best
