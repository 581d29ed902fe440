"""Settings of the whole process, which only our own commands may change."""

import atexit
import gc
import os
import sys

_OBJECTS_PER_COLLECTION = 200_000


def own_process() -> None:
    """Call it before torch and transformers are imported."""
    gc.set_threshold(_OBJECTS_PER_COLLECTION)  # their imports make millions of objects, and nearly no garbage
    atexit.register(gc.freeze)  # or the exit would walk them all once more
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
