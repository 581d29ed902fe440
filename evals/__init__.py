"""Replays prompts under several recipes and compares the results. The names below and the commands are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evals.api import Run, evaluate, load_run
    from evals.training.callback import EvalCallback

__all__ = ["EvalCallback", "Run", "evaluate", "load_run"]


def __getattr__(name: str) -> Any:
    """Import a name when it is first used. The callback's Trainer takes seconds, which a command need not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'evals' has no attribute {name!r}")
    return getattr(import_module("evals.training.callback" if name == "EvalCallback" else "evals.api"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
