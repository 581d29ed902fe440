"""Keeps the Trainer from stopping, choosing or deleting by a score of ours that is missing."""

import math
from collections.abc import Callable
from typing import Any

from transformers import EarlyStoppingCallback

from evals.runs.plan import Plan
from evals.training.live_run import Metrics, metric_name


class Selection:
    def __init__(self, plan: Plan, say: Callable[[str], None]) -> None:
        self._ours = {*map(metric_name, ["score", "cut_off", *plan.scoring.names])}
        self._say = say
        self._stated: dict[str, Any] = {}  # the trainer's own arguments, once we have changed them
        self._missing_step: int | None = None

    def prepare(self, trainer: Any, callback: Any) -> None:
        """Move early stopping behind our callback, since it would otherwise never see our metric."""
        self.restore(trainer.args)
        handler = trainer.callback_handler
        early = [other for other in handler.callbacks[: handler.callbacks.index(callback)] if _stops_early(other)]
        handler.callbacks = [other for other in handler.callbacks if other not in early] + early

    def after_resume(self, trainer: Any, *, is_comparable: bool) -> None:
        """Keep all checkpoints if an earlier step has no score, or one that was taken on another test."""
        args, history, watched = trainer.args, trainer.state.log_history, _watched(trainer.args)
        evaluated = {entry["step"] for entry in history if any(name.startswith("eval_") for name in entry)}
        has_all = evaluated <= {entry["step"] for entry in history if watched in entry}
        if watched in self._ours and not (has_all and is_comparable):
            self._say(
                f"An earlier step has no {watched} that compares with the new ones, so no checkpoint is deleted. "
                "`checkpoints` compares them all."
            )
            self._stated["save_total_limit"], args.save_total_limit = args.save_total_limit, None

    def after_evaluation(self, trainer: Any, metrics: Metrics) -> None:
        args, step, watched = trainer.args, trainer.state.global_step, _watched(trainer.args)
        if watched not in self._ours:
            return
        if watched in metrics:
            self._put_back(args, "load_best_model_at_end", "save_strategy")
            return
        metrics[watched] = math.nan  # the Trainer would raise without it
        if step == self._missing_step:  # it evaluates each of several datasets in turn
            return
        self._missing_step = step
        for callback in filter(_stops_early, trainer.callback_handler.callbacks):
            callback.early_stopping_patience_counter -= 1  # our failure says nothing of the model
        if not self._stated:
            self._say(
                f"Step {step} has no {watched}, so it may be the best. From here on no checkpoint is deleted, and an "
                "earlier one is loaded at the end only if the last has a score. `checkpoints` compares them all."
            )
        changes = {"save_total_limit": None, "load_best_model_at_end": False}
        if args.save_strategy == "best":
            changes["save_strategy"], trainer.control.should_save = args.eval_strategy, True
        for name, value in changes.items():
            self._stated.setdefault(name, getattr(args, name))
            setattr(args, name, value)

    def restore(self, args: Any) -> None:
        self._put_back(args, *self._stated)
        self._stated, self._missing_step = {}, None

    def _put_back(self, args: Any, *names: str) -> None:
        for name in self._stated.keys() & names:
            setattr(args, name, self._stated[name])


def _watched(args: Any) -> str:
    return f"eval_{(args.metric_for_best_model or '').removeprefix('eval_')}"


def _stops_early(callback: Any) -> bool:
    return isinstance(callback, EarlyStoppingCallback)
