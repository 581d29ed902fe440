"""Keeps compiled kernels for the user, so that every copy of this code finds them. A broken cache costs only time.

Numba's own cache belongs to one folder of source, misses an edit to a kernel that another calls, and trusts its files.
"""

import hashlib
import logging
import os
import pickle
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = 32


class KernelCache(NullCache):
    """One file for each signature of a function, which starts with its checksum."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        target_context.refresh()
        with suppress(OSError, RuntimeError):  # the second is for a user without a home folder
            data = self._file(signature, target_context.codegen()).read_bytes()
            if hashlib.sha256(data[_CHECKSUM_BYTES:]).digest() == data[:_CHECKSUM_BYTES]:
                return CompileResult._rebuild(target_context, *pickle.loads(data[_CHECKSUM_BYTES:]))
        _announce_compiling()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        data = serialize.dumps(compiled._reduce())
        with suppress(OSError, RuntimeError):
            file = self._file(signature, compiled.codegen)
            file.parent.mkdir(parents=True, exist_ok=True)
            draft = file.with_suffix(f".{secrets.token_hex(4)}")
            try:
                draft.write_bytes(hashlib.sha256(data).digest() + data)
                draft.replace(file)
            finally:
                draft.unlink(missing_ok=True)

    def _file(self, signature: Any, codegen: Any) -> Path:
        cpu = codegen.magic_tuple()
        variant = hashlib.sha256(repr((signature, cpu)).encode()).hexdigest()[:24]
        return cache_folder() / "kernels" / source_digest() / f"{self._name}-{variant}.bin"


@cache
def _announce_compiling() -> None:
    logger.warning("Compiling the kernels for this CPU, which takes a few seconds. Later starts reuse them.")


def cache_folder() -> Path:
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root, "handler-lab")


@cache
def source_digest() -> str:
    digest = hashlib.sha256(repr((numba.__version__, llvmlite.__version__, numpy.__version__, sys.version)).encode())
    for file in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
