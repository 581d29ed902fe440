"""Replays prompts under several recipes and compares the results. The names below and the commands are public."""

from typing import TYPE_CHECKING, Any

from evals.api import Run, evaluate, load_run

if TYPE_CHECKING:
    from evals.training.callback import EvalCallback

__all__ = ["EvalCallback", "Run", "evaluate", "load_run"]


def __getattr__(name: str) -> Any:
    if name != "EvalCallback":
        raise AttributeError(f"module 'evals' has no attribute {name!r}")
    from evals.training.callback import EvalCallback  # it imports the Trainer, which takes seconds

    return EvalCallback
