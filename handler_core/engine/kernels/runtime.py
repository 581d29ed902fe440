"""How the kernels are compiled, cached and entered."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
import torch

from handler_core.engine.kernels.cache import KernelCache

_lock = threading.RLock()  # not every threading layer of Numba takes calls from two threads


def kernel(function: Callable[..., Any], *, is_called_by_address: bool = False) -> Any:
    """Compile a function at its first call, without fast math, so that no sum is reordered."""
    wrappers = {"no_cpython_wrapper": is_called_by_address, "no_cfunc_wrapper": not is_called_by_address}
    dispatcher = numba.njit(nogil=True, error_model="numpy", **wrappers)(function)
    dispatcher._cache = KernelCache(function)
    return dispatcher


@contextmanager
def running() -> Iterator[int]:
    """Gives the number of threads, which is torch's."""
    with _lock:
        wanted = torch.get_num_threads()
        threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(threads)
        if torch.get_num_threads() != wanted:  # Numba's start sets it for the OpenMP that both share
            torch.set_num_threads(wanted)
        yield threads
