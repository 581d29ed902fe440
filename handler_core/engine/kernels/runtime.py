"""How the kernels are compiled, cached and entered."""

import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
import torch
from numba.core.codegen import get_host_cpu_features

from handler_core.engine.kernels.cache import KernelCache

# NUMBA_CPU_NAME and NUMBA_CPU_FEATURES lower the target.
_STATED = numba.config.CPU_FEATURES
FEATURES = {
    name[1:] for name in (get_host_cpu_features() if _STATED is None else _STATED).split(",") if name.startswith("+")
}
IS_SUPPORTED = {"avx2", "fma", "f16c"} <= FEATURES or platform.machine().lower() in ("arm64", "aarch64")

_lock = threading.RLock()  # not every threading layer of Numba takes calls from two threads
_PID = os.getpid()


def is_forked() -> bool:
    """Numba's OpenMP ends a process that was forked after the kernels started, once it calls one."""
    return os.getpid() != _PID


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
