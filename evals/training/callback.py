"""Evaluates a model inside transformers' Trainer."""

import inspect
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from tqdm.auto import tqdm
from transformers import Trainer, TrainerCallback

from evals.analysis import headline
from evals.datasets.frames import path_or_rows
from evals.runs.plan import make_plan
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from evals.store.guard import check_inputs
from evals.store.trainer_folder import last_loss
from evals.training.batch_check import faults_in_batch
from evals.training.host import refuse_loading_keys, unnoticed
from evals.training.live_run import LiveRun, Metrics, folder_for, metrics_of, name_at
from evals.training.saving import record_saved
from evals.training.selection import Selection
from evals.types.notes import Note
from evals.types.records import Checkpoint
from evals.types.spec import Spec
from handler_core.encoder import PromptEncoder
from handler_core.errors import HandlerError, RequestError
from handler_core.models.live import LiveModel
from handler_core.models.vocabulary import Vocabulary
from handler_core.params import BASE

_NOT_IN_TRAINING = ("model", "tune", "until_sure", "forgetting")


class EvalCallback(TrainerCallback):
    """Scores the model on `data` at each evaluation, or else at each save, and reports `eval_score`.

    Bad data or options raise here. Once the training runs, a failure is printed, and never ends it.

    `options` are the keys of `evaluate`. `out` is the run folder; by default, `evals` in the trainer's `output_dir`.
    `tokenizer` is needed only where neither the trainer nor the model names one.
    """

    def __init__(
        self,
        data: Any,
        sets: Any = None,
        *,
        out: str | os.PathLike[str] | None = None,
        tokenizer: Any = None,
        progress: bool = True,
        **options: Any,
    ) -> None:
        refuse_loading_keys(options)
        if key := next((key for key in _NOT_IN_TRAINING if options.get(key)), None):
            raise RequestError("cannot be used inside a training; give it to `checkpoints` or `tune` afterwards", key)
        spec = Spec.of(options, {"data": path_or_rows(data), "sets": sets, "checkpoints": True})
        if len(spec.all_sets) > 1:
            raise RequestError(
                "a training's sets are its checkpoints, so give one prompt and one set of values", "sets"
            )
        spec = spec.model_copy(update={"common": spec.all_sets[0].values, "sets": {}, "grid": {}})
        if out:
            check_inputs(RunFolder(Path(out)), spec.input_files)
        self._plan = make_plan(spec, spec.settings())
        self._out, self._tokenizer, self._shows_scores = out, tokenizer, progress
        self._is_training = False
        self._step: int | None = None  # of the last evaluation
        self._metrics: Metrics = {}
        self._run: LiveRun | None = None
        self._selection = Selection(self._plan, _say)

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        trainer = _calling_trainer()
        self._selection.prepare(trainer, self)
        self._run, self._is_training = None, True
        self._metrics = _on_first_process(state, lambda: self._begin(trainer, train_dataloader))
        self._step = state.global_step if self._metrics else None
        if self._metrics and not state.global_step:
            _reported(lambda: Trainer.log(trainer, dict(self._metrics)))

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        trainer = _calling_trainer()
        if self._is_training:
            self._evaluate_step(trainer)
        else:  # the weights may be those of any step, or of none
            self._metrics = _on_first_process(state, lambda: self._evaluate_aside(trainer))
        for name, value in self._metrics.items():
            metrics.setdefault(name, value)
        if self._is_training:
            self._selection.after_evaluation(trainer, metrics)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.eval_strategy == "no":
            self._evaluate_step(_calling_trainer())
        if state.is_world_process_zero and self._step == state.global_step and self._metrics:
            name = name_at(state.global_step)
            self._record_saved(name, str(Path(args.output_dir, name).resolve()))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_training = False
        self._selection.restore(args)
        if (run := self._run) and run.folder.exists and self._shows_scores:
            _reported(lambda: _say(f"{headline(StoredRun(run.folder))} See {run.folder.path}."))

    def _begin(self, trainer: Any, loader: Any) -> Metrics:
        model = self._live_model(trainer)
        encoder = PromptEncoder(Vocabulary(model.tokenizer, trainer.model), self._plan.spec.settings())
        faults = _reported(lambda: [*map(Note, faults_in_batch(loader, encoder, self._plan))]) or []
        plan = replace(self._plan, notes=[*self._plan.notes, *faults])
        for note in plan.scoring.notes + plan.notes:
            _say(str(note))
        state, output_dir = trainer.state, Path(trainer.args.output_dir)
        folder, moved = folder_for(
            plan, Path(self._out or output_dir / "evals"), state.global_step, state.log_history, output_dir
        )
        if moved:
            _say(f"{folder.path} held another run, which is now in {moved.path}.")
        self._run = LiveRun(plan, model, folder)
        if step := trainer.state.global_step:
            self._selection.after_resume(trainer, is_comparable=not moved)
            is_known = name_at(step) in (eval_set.name for eval_set in self._run.go_back_to(step))
            return metrics_of(StoredRun(self._run.folder), name_at(step)) if is_known else {}
        metrics = self._evaluate(trainer.state)
        if _reported(model.is_as_loaded):
            self._record_saved(BASE, model.source)
        else:
            _say(f"The set base is the model as it is now, and not as {model.source or 'any folder'} holds it.")
        return metrics

    def _evaluate_step(self, trainer: Any) -> None:
        state = trainer.state
        if self._step != state.global_step:
            self._step = state.global_step
            self._metrics = _on_first_process(state, lambda: self._evaluate(state))
            if self._metrics:  # a subclass's own `log` would flush its running means
                _reported(lambda: Trainer.log(trainer, dict(self._metrics)))

    def _evaluate(self, state: Any) -> Metrics:
        if not self._run:
            raise HandlerError("There is no score, for the reason that was given at the start of the training.")
        name = name_at(state.global_step)
        loss = last_loss(state.log_history, state.global_step)
        results = self._run.evaluate(name, Checkpoint(step=state.global_step, training_loss=loss, in_training=True))
        metrics, deciding = metrics_of(results, name), results.score_named(None)
        if self._shows_scores:
            _say(f"{name}: {deciding} {results.means(deciding)[name]:.3f}")
        for message in self._run.new_findings(results):
            _say(message)
        return metrics

    def _evaluate_aside(self, trainer: Any) -> Metrics:
        with tempfile.TemporaryDirectory(prefix="eval-") as scratch:
            run = LiveRun(self._plan, self._live_model(trainer), RunFolder(Path(scratch)))
            return metrics_of(run.evaluate("model", Checkpoint()), "model")

    def _record_saved(self, name: str, source: str) -> None:
        if run := self._run:
            with unnoticed():
                _reported(lambda: record_saved(run.folder, name, source, run.model.source))

    def _live_model(self, trainer: Any) -> LiveModel:
        if trainer.is_fsdp_enabled or getattr(trainer.accelerator.state.deepspeed_plugin, "zero_stage", 0) == 3:
            raise HandlerError("It cannot run under FSDP or ZeRO-3. Run `checkpoints` on the saved folders.")
        of_trainer = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        return LiveModel(trainer.model, self._tokenizer or of_trainer)


def _calling_trainer() -> Any:
    """A callback is not given its trainer, and only that can log, or tell the order of the callbacks."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if not frame:
        raise HandlerError("EvalCallback works only in a Trainer. In your own loop, call evaluate(model=MODEL).")
    return frame.f_locals["self"]


def _on_first_process(state: Any, work: Callable[[], Metrics]) -> Metrics:
    """Run on the first process, and share the metrics with all. There are none where the work fails."""
    outcome: list[Metrics] = [{}]
    try:
        if state.is_world_process_zero:
            with unnoticed():
                outcome[0] = _reported(work) or {}
    finally:
        broadcast_object_list(outcome)  # also after Ctrl-C, so that no process waits
    return outcome[0]


def _reported(work: Callable[[], Any]) -> Any:
    """Run the work, and report a failure in place of raising it, so that the training goes on."""
    try:
        return work()
    except Exception as error:
        _say(f"This failed, and the training goes on: {type(error).__name__}: {error}")
        return None


def _say(text: str) -> None:
    tqdm.write(f"EvalCallback: {text}")
