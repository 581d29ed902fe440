"""From a training folder to the part of a spec that compares its checkpoints."""

from pathlib import Path
from typing import Any

from evals.training.trainer_folder import Training
from evals.types.records import Manifest
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.models.adapter_files import is_adapter
from handler_core.params import BASE
from handler_core.wording import list_names


def spec_of_training(folder: Path, base: str | None) -> tuple[dict[str, Any], list[str]]:
    """With notes. Adapters share one loaded base where they can, and other checkpoints load in turn."""
    if not folder.is_dir():
        raise RequestError(f"{folder} is not a folder. Give the trainer's output_dir.")
    training = Training.read(folder)
    if not training.checkpoints:
        raise RequestError(" ".join([f"{folder} has no checkpoint-N folder with a model in it.", *training.notes]))
    paths = {name: str(path.resolve()) for name, path in training.checkpoints.items()}
    base, notes = base or training.base, training.notes
    if base and training.is_shareable:
        given = {"model": base, "adapters": paths, "sets": adapter_sets([*paths])}
    else:
        sets = {name: {"model": path} for name, path in paths.items()}
        given = {"model": base or next(iter(paths.values())), "sets": {BASE: {}} | sets if base else sets}
        if base and is_adapter(training.last):  # the run's own model is the one that takes `base`
            given = {"model": next(iter(paths.values())), "base": base, "sets": {BASE: {"model": base}} | sets}
    if not base:
        notes.append("The training does not name its base, so that and drift are left out. Give it with --base.")
    return given | {"forgetting": True}, notes


def notes_on_earlier_run(earlier: Manifest, training: Path, spec: Spec) -> list[str]:
    """A trainer deletes old checkpoints, whose results stay. Refuses where those would not compare with the new."""
    checkpoints = [each for each in earlier.sets if each.checkpoint and each.name != BASE]
    for each in checkpoints:
        source = Path(each.model or each.origin.adapters.get(each.name, ""))
        if source.is_absolute() and source.exists() and not source.is_relative_to(training.resolve()):
            raise RequestError(
                f"holds the results of another training, such as {source}. Choose another folder.", "out"
            )
    gone = [each.name for each in checkpoints if each.name not in spec.sets]
    if gone and earlier.spec.get("common") != spec.common:
        raise RequestError(
            f"holds {list_names(gone)}, which the training folder now lacks, under another prompt or other parameters. "
            "Give those again, or choose another folder.",
            "out",
        )
    return (
        [f"{list_names(gone)} can no longer be exported: the training folder lacks it. Its results stay."]
        if gone
        else []
    )


def adapter_sets(names: list[str]) -> dict[str, dict[str, Any]]:
    return {name: {"adapter": name} for name in [BASE, *names]}
