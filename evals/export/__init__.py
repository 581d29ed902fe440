"""Turns a set into something to deploy."""

import shutil
from collections.abc import Callable
from pathlib import Path

from evals.export.folders import write_endpoint, write_space
from evals.export.generation_config import write_generation_config
from evals.export.model import write_model
from evals.export.ollama import write_ollama
from evals.export.spec import ExportSpec
from evals.export.weights import check_unchanged
from evals.store.folder import StorageError
from evals.types.notes import Note
from handler_core.errors import RequestError

__all__ = ["TARGETS", "ExportSpec", "export"]

# Each writes into a folder, and returns what its reader should know.
TARGETS: dict[str, Callable[[ExportSpec, Path], list[Note]]] = {
    "endpoint": write_endpoint,
    "space": write_space,
    "generation-config": write_generation_config,
}
# These load the model once more, and so are not offered on the web.
_WITH_WEIGHTS = {"model": write_model, "ollama": write_ollama}


def export(spec: ExportSpec, target: str, folder: Path) -> list[Note]:
    if folder.is_dir() and any(folder.iterdir()):
        raise StorageError(f"{folder} is not empty. Export into a new folder, so that nothing is overwritten.")
    notes = check_unchanged(spec)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return notes + (TARGETS | _WITH_WEIGHTS)[target](spec, folder)
    except RequestError:  # so that the same folder can be named again
        for path in folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        raise
    except OSError as error:
        raise StorageError(
            f"Cannot export to {folder.name}: {error.strerror}: {Path(error.filename or '').name}"
        ) from None
