"""Shares numbered jobs among threads. Cores differ in speed, and other programs take some of their time.

Each thread has a run of the jobs, and goes through it in order. One that has finished helps with the others' runs.
"""

from typing import Any

import numpy as np
from numba import types

from handler_core.engine.kernels.inner import inner
from handler_core.engine.kernels.simd import I64, address_of, instruction

_APART = 16  # counts, so that no two threads write to one cache line


@inner
def counters(threads: int) -> Any:
    """How many jobs of each run are taken."""
    return np.zeros((threads, _APART), np.int64)


@inner
def next_job(thread: int, taken: Any, jobs: int) -> int:
    """Take a job for this thread. Returns -1 when none is left."""
    threads = len(taken)
    for step in range(threads):
        run = (thread + step) % threads
        job: int = jobs * run // threads + _count(address_of(taken) + run * taken.strides[0])
        if job < jobs * (run + 1) // threads:
            return job
    return -1


@instruction(types.int64, types.int64)
def _count(builder: Any, address: Any) -> Any:
    """Adds one, and gives what was there."""
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), I64(1), "monotonic")
