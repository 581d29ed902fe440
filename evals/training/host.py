"""Running inside someone's training or notebook."""

import gc
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from handler_core.errors import RequestError

_OF_LOADING = ("revision", "base", "adapters", "dtype", "quantization", "endpoint", "ray")


def refuse_loading_keys(options: Mapping[str, Any]) -> None:
    if key := next((key for key in _OF_LOADING if options.get(key)), None):
        raise RequestError("does not apply to a model in memory, which runs as it is", key)


@contextmanager
def unnoticed() -> Iterator[None]:
    """Puts back what a scorer, a judge or a collator may change, and returns our memory."""
    python_state, numpy_state, threads = random.getstate(), np.random.get_state(), torch.get_num_threads()
    has_cuda = torch.cuda.is_initialized()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if has_cuda else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        if has_cuda:
            gc.collect()
            torch.cuda.empty_cache()
