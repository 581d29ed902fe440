"""How the kernels are compiled, cached and entered."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
import torch

from handler_core.engine.kernels.cache import KernelCache

_lock = threading.RLock()  # not every threading layer of Numba takes calls from two threads


def kernel(*, parallel: bool = False, is_inner: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Without fast math, so that no sum is reordered. An inner one is only called by others, and cached in them."""

    def compiled(function: Callable[..., Any]) -> Any:
        options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
        options["parallel"] = parallel
        if is_inner:
            return numba.njit(no_cpython_wrapper=True, **options)(function)
        dispatcher = numba.njit(**options)(function)
        dispatcher._cache = KernelCache(function)
        return dispatcher

    return compiled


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
