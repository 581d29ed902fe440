"""The one check before a command writes a file: it replaces nothing but its own earlier output."""

from collections.abc import Callable, Iterable
from pathlib import Path

from evals.store.folder import RunFolder, StorageError, explained

_HEAD_BYTES = 65_536


def check_target(
    path: Path, is_own_kind: Callable[[str], bool] = lambda head: False, inputs: Iterable[Path] = ()
) -> None:
    """Raise unless `path` may be written. `is_own_kind` tells by a file's start whether we wrote it."""
    real = path.resolve()
    beside = RunFolder(real.parent)
    if beside.exists and real.name.casefold() in (file.name for file in beside.store_files):
        raise StorageError(f"{path} belongs to the run {beside.path.name}. Choose another name.")
    if not real.is_file():
        return
    if any(source.exists() and source.samefile(real) for source in inputs):
        raise StorageError(f"{path} is an input of this run, and is not overwritten. Choose another name.")
    with explained(real.parent), real.open("rb") as file:
        head = file.read(_HEAD_BYTES).decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    if head.strip() and not is_own_kind(head):
        raise StorageError(f"{path} is not a file that this command wrote. Move it, or choose another name.")


def check_inputs(folder: RunFolder, inputs: Iterable[Path]) -> None:
    """Raise where a run would write over a file that it reads."""
    for source in filter(Path.is_file, inputs):
        if any(file.exists() and file.samefile(source) for file in folder.files):
            raise StorageError(f"A run in {folder.path} would overwrite its input, {source}. Choose another folder.")
