"""Turns a set into something to deploy."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from evals.analysis import analyze
from evals.export.contents import ExportSpec, GgufOptions
from evals.export.demo import demo_profile
from evals.export.floor import write_floor
from evals.export.folders import write_endpoint, write_space
from evals.export.generation_config import write_generation_config
from evals.export.gguf import is_installed, write_gguf
from evals.export.model import write_model
from evals.export.ollama import write_ollama
from evals.export.weights import check_unchanged
from evals.runs.stored import StoredRun
from evals.store.folder import StorageError
from evals.store.guard import check_target
from evals.types.notes import Note
from evals.types.sets import NO_LLM
from handler_core.errors import RequestError
from handler_core.wording import Hint

__all__ = ["GGUF_TARGETS", "TARGETS", "ExportSpec", "GgufOptions", "choose", "demo_profile", "export", "is_installed"]

# Each writes into a folder, and returns what its reader should know.
TARGETS: dict[str, Callable[[ExportSpec, Path], list[Note]]] = {
    "endpoint": write_endpoint,
    "space": write_space,
    "generation-config": write_generation_config,
}
# These load the model once more, and hand out its weights.
GGUF_TARGETS = {"gguf": write_gguf, "ollama": write_ollama}
_WITH_WEIGHTS = GGUF_TARGETS | {"model": write_model}


def choose(
    run: StoredRun, target: str, name: str | None, score: str | None, accuracy: float | None
) -> tuple[ExportSpec, list[Note]]:
    """Return what to export of a run, and what to say of it. Without a name it is the recommended set, if any is."""
    report = analyze(run, score, chosen=name, accuracy=accuracy)
    notes = [] if name else [Note(report.sentence)]
    if not name and run.set_named(report.set).is_floor and target != "endpoint":
        report = analyze(run.without_floor(), score, accuracy=accuracy)
        notes.append(Note(f"{NO_LLM} exports only as an endpoint, so this is the best set with a language model."))
    if not (name or report.recommendation.may_ship):
        raise RequestError(report.sentence, hint=Hint("Export one anyway", "set", (report.set,)))
    if found := report.automation:
        if target not in ("endpoint", "space"):
            raise RequestError("needs our handler, which only the targets endpoint and space have", "accuracy")
        if found.threshold is None:
            raise RequestError(found.message)
        notes.append(Note(found.message))
    spec = replace(ExportSpec.of(run, report.set), abstain_below=found.threshold if found else None, score=score)
    return spec, notes + [note for note in report.findings if note.set in (report.set, None)]


def export(spec: ExportSpec, target: str, folder: Path) -> list[Note]:
    if folder.is_dir() and any(folder.iterdir()):
        raise StorageError(f"{folder} is not empty. Export into a new folder, so that nothing is overwritten.")
    check_target(folder)
    carriers = ("endpoint",) if spec.chosen.is_floor else ("endpoint", "space")
    if spec.chosen.index and target not in carriers:
        claim = f"The set {spec.chosen.name} needs its index of the training rows, which {target} cannot carry."
        raise RequestError(claim, hint=Hint("Export our handler", "to", carriers))
    write = write_floor if spec.chosen.is_floor else (TARGETS | _WITH_WEIGHTS)[target]
    notes, is_new = check_unchanged(spec) if spec.chosen.uses_model else [], not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            return notes + write(spec, folder)
        except BaseException:  # so that nothing half written stays, and the same folder can be named again
            for path in [folder] if is_new else [*folder.iterdir()]:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            raise
    except OSError as error:
        raise StorageError(
            f"Cannot export to {folder.name}: {error.strerror}: {Path(error.filename or '').name}"
        ) from None
