"""A trainer's output folder: its checkpoints, their base, and the loss that it logged."""

import filecmp
import json
import logging
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from handler_core.models.adapter_files import AdapterFiles, is_adapter, read_config
from handler_core.models.shards import merge_advice
from handler_core.params import BASE
from handler_core.settings import Settings

logger = logging.getLogger(__name__)

FINAL = "final"  # the model in the training folder itself
_STATE = "trainer_state.json"
_WEIGHTS = ("*model*.safetensors", "*_model*.bin")


@dataclass(frozen=True)
class Training:
    checkpoints: dict[str, Path]  # by name, in the order of their steps
    notes: list[str]

    @classmethod
    def read(cls, folder: Path) -> "Training":
        steps = {path: step for path in folder.glob("checkpoint-*") if (step := _step_in_name(path)) is not None}
        found = sorted(steps, key=steps.__getitem__)
        whole = [path for path in found if _has_model(path)]
        # A trainer writes its state after the weights.
        if len(whole) > 1 and (whole[-2] / _STATE).exists() and not (whole[-1] / _STATE).exists():
            whole.pop()
        notes = [
            f"{path.name} is left out. {merge_advice(path) or 'It is not complete, or still being written.'}"
            for path in found
            if path not in whole
        ]
        leftovers = _of_earlier_training(whole)
        notes += [f"{path.name} is left out, since its losses are those of an earlier training." for path in leftovers]
        whole = [path for path in whole if path not in leftovers]
        checkpoints = {path.name: path for path in whole}
        if found and _has_model(folder) and not (whole and _have_equal_weights(folder, whole[-1])):
            checkpoints[FINAL] = folder
        return cls(checkpoints, notes)

    @property
    def last(self) -> Path:
        return list(self.checkpoints.values())[-1]

    @property
    def is_shareable(self) -> bool:
        """Whether all are adapters that one loaded base can serve together."""
        if not all(map(is_adapter, self.checkpoints.values())):
            return False
        bases = {read_config(path).get("base_model_name_or_path") for path in self.checkpoints.values()}
        return len(bases) == 1 and AdapterFiles(self.last).is_plain

    @property
    def base(self) -> str | None:
        """Find the base model in the adapter's config, the model's config or the trainer's model card."""
        if is_adapter(self.last):
            return read_config(self.last).get("base_model_name_or_path")
        with suppress(OSError, ValueError, AttributeError):
            if named := json.loads((self.last / "config.json").read_bytes()).get("_name_or_path"):
                return None if Path(named).resolve() == self.last.resolve() else str(named)
        for card in filter(Path.is_file, (self.last / "README.md", self.last.parent / "README.md")):
            if found := re.search(r"^base_model:[\s-]*(\S+)", card.read_text(errors="replace"), re.MULTILINE):
                return found[1].strip("'\"")
        return None


def with_checkpoints(settings: Settings) -> Settings:
    """Turn a training folder into its last model, with every checkpoint on offer as an adapter."""
    folder = Path(settings.model)
    training = Training.read(folder)
    if not training.checkpoints:
        return settings
    model = folder if _has_model(folder) else training.last
    for note in training.notes:
        logger.warning(note)
    if not training.is_shareable:
        logger.warning("These checkpoints cannot share a base, so only %s is loaded.", model)
        return settings.model_copy(update={"model": str(model)})
    adapters = {name: str(path) for name, path in training.checkpoints.items()}
    return settings.model_copy(update={"model": str(model), "adapters": adapters | settings.adapters})


def checkpoint_names(adapters: Iterable[str]) -> list[str]:
    """Pick the adapters that `with_checkpoints` has added."""
    return [name for name in adapters if name == FINAL or _step_in_name(Path(name)) is not None]


def progress_of(folder: Path) -> tuple[int | None, float | None]:
    """A checkpoint's step, and the last training loss that was logged up to it."""
    step = _step_in_name(folder)
    for file in (folder / _STATE, folder.parent / _STATE) if step is not None else (folder / _STATE,):
        with suppress(OSError, ValueError, LookupError, TypeError):
            state = json.loads(file.read_bytes())
            step = int(state["global_step"]) if step is None else step
            return step, last_loss(state["log_history"], step)
    return step, None


def last_loss(log_history: list[dict[str, Any]], step: int) -> float | None:
    losses = [float(entry["loss"]) for entry in log_history if "loss" in entry and entry["step"] <= step]
    return losses[-1] if losses and math.isfinite(losses[-1]) else None


def logged_losses(folder: Path) -> dict[int, float | None]:
    """Return the training loss at each step at which the checkpoint's trainer logged one."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        history = json.loads((folder / _STATE).read_bytes())["log_history"]
        return {entry["step"]: last_loss([entry], entry["step"]) for entry in history if "loss" in entry}
    return {}


def _of_earlier_training(checkpoints: list[Path]) -> list[Path]:
    """Find the checkpoints whose losses contradict those of the one that was saved last."""
    logs = {path: losses for path in checkpoints if (losses := logged_losses(path))}
    newest = logs[max(reversed(logs), key=lambda path: (path / _STATE).stat().st_mtime)] if logs else {}
    return [
        path for path, losses in logs.items() if any(newest.get(step, loss) != loss for step, loss in losses.items())
    ]


def _step_in_name(folder: Path) -> int | None:
    found = re.fullmatch("checkpoint-([0-9]+)", folder.name)
    return int(found[1]) if found else None


def _weights(folder: Path) -> list[Path]:
    return sorted(file for pattern in _WEIGHTS for file in folder.glob(pattern))


def _has_model(folder: Path) -> bool:
    return bool(_weights(folder)) and (is_adapter(folder) or (folder / "config.json").is_file())


def _have_equal_weights(one: Path, other: Path) -> bool:
    names = [file.name for file in _weights(one)]
    return filecmp.cmpfiles(one, other, names, shallow=False)[0] == names


def adapter_sets(names: list[str]) -> dict[str, dict[str, Any]]:
    return {name: {"adapter": name} for name in [BASE, *names]}
