"""Times peers, each in a process of its own, so that none shares threads or memory with another."""

import multiprocessing
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from statistics import median
from typing import Any, Protocol

import torch
import transformers

from benchmarks.workloads import Measurement, Workload, load_workload


class Peer(Protocol):
    def run(self, workload: Workload) -> list[Measurement]: ...


@dataclass(frozen=True)
class Timing:
    rate: float  # tokens a second
    first_token_seconds: float
    peak_megabytes: float
    start_seconds: float


Timings = dict[str, dict[str, list[Timing]]]  # by workload and peer, one for each round


def time_in_turns(
    makers: dict[str, Callable[[], Peer]],
    workloads: Sequence[str],
    tokenizer: Any,
    *,
    rounds: int,
    quick: bool = False,
    clients: int | None = None,
) -> Timings:
    timings: Timings = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        processes = {}
        for label, make in makers.items():
            processes[label] = stack.enter_context(closing(_PeerProcess(make)))
            processes[label].time(load_workload("solo", tokenizer, 0, quick=True))
        for round in range(1, 2 if quick else rounds + 1):
            for name in workloads:
                workload = load_workload(name, tokenizer, round, quick=quick, clients=clients)
                for label, process in processes.items():
                    if not label.startswith("padded") or workload.clients > 1:  # a batch of one is `generate`
                        timings[name][label].append(timing := process.time(workload))
                        print(f"round {round}, {name}, {label}: {timing.rate:.1f} tokens/s", file=sys.stderr)
    return timings


def print_table(timings: Timings) -> None:
    """Ratios are of the first peer. A server's memory and start are not ours to see."""
    titles = ["Workload", "Peer", "tokens/s", "range", "ours ÷ peer", "first token, s", "peak MB", "start, s"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for name, by_peer in timings.items():
        ours = next(iter(by_peer.values()))
        for label, peer_timings in by_peer.items():
            rates = [timing.rate for timing in peer_timings]
            ratio = median(one.rate / other.rate for one, other in zip(ours, peer_timings, strict=True))
            first = median(timing.first_token_seconds for timing in peer_timings)
            last = peer_timings[-1]
            process = " | " if "://" in label else f"{last.peak_megabytes:,.0f} | {last.start_seconds:.1f}"
            spread = f"{min(rates):.0f} to {max(rates):.0f}"
            print(f"| {name} | {label} | {median(rates):.1f} | {spread} | {ratio:.2f} | {first:.2f} | {process} |")


class _PeerProcess:
    def __init__(self, make: Callable[[], Peer]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, make), daemon=True)
        self._process.start()
        other_end.close()

    def time(self, workload: Workload) -> Timing:
        self._pipe.send(workload)
        timing: Timing = self._pipe.recv()
        return timing

    def close(self) -> None:
        self._process.kill()


def _serve(pipe: Any, make: Callable[[], Peer]) -> None:
    transformers.logging.disable_progress_bar()
    started = time.perf_counter()
    peer = make()
    start_seconds = time.perf_counter() - started
    while True:
        workload = pipe.recv()
        started = time.perf_counter()
        measurements = peer.run(workload)
        rate = workload.rate(measurements, time.perf_counter() - started)
        for request, tokens, _ in measurements:
            if tokens != request.new_tokens:
                raise RuntimeError(f"{make} made {tokens} tokens where {request.new_tokens} were due")
        first_token_seconds = median(measurement.first_token_seconds for measurement in measurements)
        pipe.send(Timing(rate, first_token_seconds, _peak_megabytes(), start_seconds))


def _peak_megabytes() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def print_bandwidth_limit(timings: Timings, device: str, size: int) -> None:
    limit = _read_bytes_per_second(device, size) / size
    print(f"torch reads the {size / 1e6:,.0f} MB of weights {limit:.0f} times a second.")
    if "solo" in timings:
        rate = median(timing.rate for timing in next(iter(timings["solo"].values())))
        print(f"On solo, where a token reads them once, we reach {rate / limit:.0%} of that.")


def _read_bytes_per_second(device: str, size: int) -> float:
    """How fast torch reads as many bytes as the weights have. Our kernels, or speculation, can be somewhat faster."""
    block, best = torch.ones(size // 4096 + 1, 1024, device=device), 0.0
    vector = torch.ones(1024, device=device)
    for read in (block.sum, lambda: (block @ vector).sum()) * 10:
        started = time.perf_counter()
        read().item()
        best = max(best, block.nbytes / (time.perf_counter() - started))
    return best
