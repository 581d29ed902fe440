"""Replays prompts under several recipes and compares the results. The names below and the commands are public."""

from evals.api import Run, evaluate, load_run

__all__ = ["Run", "evaluate", "load_run"]
