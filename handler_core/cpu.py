"""Whether this process can run the compiled kernels. Importing this needs Numba."""

import os
import platform

import numba
from numba.core.codegen import get_host_cpu_features

# NUMBA_CPU_NAME and NUMBA_CPU_FEATURES lower the target.
_STATED = numba.config.CPU_FEATURES
FEATURES = {
    name[1:] for name in (get_host_cpu_features() if _STATED is None else _STATED).split(",") if name.startswith("+")
}
IS_SUPPORTED = {"avx2", "fma", "f16c"} <= FEATURES or platform.machine().lower() in ("arm64", "aarch64")

_PID = os.getpid()


def is_forked() -> bool:
    """Numba's OpenMP ends a process that was forked after the kernels started, once it calls one."""
    return os.getpid() != _PID
