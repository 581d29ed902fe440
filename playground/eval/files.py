"""The files that the Results view gives. Each comes with what its reader should know."""

from pathlib import Path

from evals.analysis import Report, preference_pairs
from evals.export import ExportSpec
from evals.reports import DatasetKind, write_dataset, write_file
from evals.runs.stored import StoredRun
from evals.store.folder import explained
from evals.types import Note
from handler_core.errors import RequestError
from handler_core.settings import Settings
from playground.eval.selection import Selection
from playground.eval.wording import as_control
from playground.exporting import exported
from playground.widgets import new_download

_DATASETS: dict[str, DatasetKind] = {"corrected.jsonl": "corrected", "sft.jsonl": "sft", "dpo.jsonl": "dpo"}


_KINDS = {"report.html": "html", "results.csv": "csv", "results.jsonl": "jsonl"}


def export(spec: ExportSpec, notes: list[Note], target: str, settings: Settings) -> tuple[Path, str]:
    file, said = exported(spec, target, settings)
    return file, "\n".join(
        [f"Exported the set {spec.chosen.name}.", said, *(note.worded(as_control) for note in notes)]
    )


def download(run: StoredRun, report: Report, selection: Selection, name: str) -> tuple[Path, str]:
    with explained(Path("the downloads")):
        if name in _DATASETS:
            notes = write_dataset(run, _DATASETS[name], report.set, file := new_download(name), selection.score)
            return file, " ".join(notes)
        if name == "preferences.jsonl":
            return _preferences(run, report)
        return _filtered(run, report, selection.case_ids(run), name)


def _preferences(run: StoredRun, report: Report) -> tuple[Path, str]:
    notes = " ".join(note.text for note in report.notes_of("votes"))
    if not any(preference_pairs(run)):
        raise RequestError(
            f"No vote has preferred one of two replies to the same prompt, so it would be empty. {notes}"
        )
    write_file("preferences", report, run, file := new_download("preferences.jsonl"), as_control)
    return file, notes


def _filtered(run: StoredRun, report: Report, ids: list[str], name: str) -> tuple[Path, str]:
    if name not in _KINDS:
        raise RequestError("There is no such download.")
    if name != "report.html" and not run.only(ids).outputs:
        raise RequestError("No output passes the filters, so the file would be empty.")
    write_file(_KINDS[name], report, run, file := new_download(name), as_control, ids)
    is_whole = len(ids) == len(run.asked)
    return (
        file,
        "" if is_whole else f"{name} lists the {len(ids):,} of {len(run.asked):,} prompts that pass the filters.",
    )
