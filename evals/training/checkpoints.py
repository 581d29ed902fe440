"""From a training folder to the part of a spec that compares its checkpoints."""

from pathlib import Path
from typing import Any

from evals.runs.stored import StoredRun
from evals.store.trainer_folder import Training, adapter_sets, logged_losses
from evals.types.notes import Note
from evals.types.options import OPTIONS, READING
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.models.adapter_files import is_adapter
from handler_core.params import BASE
from handler_core.wording import Hint, list_names


def spec_of_training(folder: Path, base: str | None) -> tuple[dict[str, Any], list[Note]]:
    """Make the options that compare a training's checkpoints.

    Adapters share one loaded base where they can, and other checkpoints load in turn.
    """
    if not folder.is_dir():
        raise RequestError(f"{folder} is not a folder. Give the trainer's output_dir.")
    training = Training.read(folder)
    if not training.checkpoints:
        raise RequestError(" ".join([f"{folder} has no checkpoint-N folder with a model in it.", *training.notes]))
    paths = {name: str(path.resolve()) for name, path in training.checkpoints.items()}
    base, notes = base or training.base, [*map(Note, training.notes)]
    if base and training.is_shareable:
        stated = {"model": base, "adapters": paths, "sets": adapter_sets([*paths])}
    else:
        sets = {name: {"model": path} for name, path in paths.items()}
        stated = {"model": base or next(iter(paths.values())), "sets": {BASE: {}} | sets if base else sets}
        if base and is_adapter(training.last):  # the run's own model is the one that takes `base`
            stated = {"model": next(iter(paths.values())), "base": base, "sets": {BASE: {"model": base}} | sets}
    if not base:
        notes.append(
            Note("The training does not name its base, so that and drift are left out.", Hint("Give it", "base"))
        )
    return stated | {"checkpoints": True}, notes


def base_of(earlier: StoredRun | None) -> str | None:
    """Return the full model that the callback recorded as a training's base, which its checkpoints do not name."""
    base = earlier.set_named(BASE) if earlier and earlier.is_from_training and BASE in earlier.set_names else None
    is_full = earlier and not any(each.info and each.info.adapters for each in earlier.sets)
    return base.info.model if base and base.info and is_full and not base.is_gone else None


def defaults_after(earlier: StoredRun | None) -> dict[str, Any]:
    """A run that the callback began goes on under the callback's options, so that nothing is generated again."""
    if not (earlier and earlier.is_from_training):
        return {"forgetting": True}
    names = {name for name, option in OPTIONS.items() if option.group == READING}
    keys = earlier.spec.model_dump(
        include={*names, "common", "repeats", "seed", "cluster", "forgetting", "embedder"}, exclude_defaults=True
    )
    is_4bit = any(eval_set.info and eval_set.info.quantization == "4bit" for eval_set in earlier.sets)
    return keys | {"quantization": "4bit" if is_4bit else None}


def notes_on_earlier_run(earlier: StoredRun, training: Path, spec: Spec) -> list[Note]:
    """A trainer deletes old checkpoints, whose results stay. Refuses where those would not compare with the new."""
    checkpoints = [eval_set for eval_set in earlier.sets if eval_set.checkpoint and eval_set.name != BASE]
    for eval_set in checkpoints:
        source = eval_set.weights_path
        if source.is_absolute() and source.exists() and not source.is_relative_to(training.resolve()):
            raise RequestError(
                f"holds the results of another training, such as {source}. Choose another folder.", "out"
            )
    gone = [eval_set.name for eval_set in checkpoints if eval_set.name not in spec.sets]
    losses = logged_losses(Training.read(training).last) if gone else {}
    for eval_set in (eval_set for eval_set in checkpoints if eval_set.name in gone):
        step, loss = (eval_set.checkpoint.step, eval_set.checkpoint.training_loss) if eval_set.checkpoint else (0, None)
        if loss is not None and losses.get(step or 0, loss) != loss:
            claim = f"holds {eval_set.name} of another training, which logged another loss. Choose another folder."
            raise RequestError(claim, "out")
    if gone and earlier.spec.common != spec.common:
        raise RequestError(
            f"holds {list_names(gone)}, which the training folder now lacks, under another prompt or other parameters. "
            "Give those again, or choose another folder.",
            "out",
        )
    note = Note(f"{list_names(gone)} can no longer be exported: the training folder lacks it. Its results stay.")
    return [note] if gone else []
