"""The files that the Results view gives. Each comes with what its reader should know."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from evals.analysis.confidence import automation
from evals.analysis.recommendation import findings_on
from evals.analysis.results import Results
from evals.analysis.voting import preference_pairs, vote_notes
from evals.export import ExportSpec
from evals.reports import downloads
from evals.reports.datasets import Kind, write_dataset
from evals.store.folder import explained
from handler_core.errors import RequestError
from handler_core.settings import Settings
from playground.eval.selection import Selection
from playground.exporting import exported
from playground.widgets import new_download

_DATASETS: dict[str, Kind] = {"corrected.jsonl": "corrected", "sft.jsonl": "sft", "dpo.jsonl": "dpo"}


def export(results: Results, selection: Selection, chosen: str, settings: Settings) -> tuple[Path, str]:
    spec, said = ExportSpec.of(results, chosen), [f"Exported the set {chosen}."]
    if selection.abstains:
        found = automation(results, chosen, selection.score, float(selection.accuracy))
        if selection.target == "generation-config":
            raise RequestError("A generation config cannot mark answers.")
        if found.threshold is None:
            raise RequestError(found.message)
        spec, said = replace(spec, abstain_below=found.threshold), [*said, found.message]
    file, notes = exported(spec, selection.target, settings)
    return file, "\n".join([*said, notes, *(found.message for found in findings_on(results, chosen, selection.score))])


def download(results: Results, selection: Selection, chosen: str, name: Any) -> tuple[Path, str]:
    with explained(Path("the downloads")):
        if name in _DATASETS:
            notes = write_dataset(results, _DATASETS[name], chosen, file := new_download(name), selection.score)
            return file, " ".join(notes)
        if name == "preferences.jsonl":
            return _preferences(results)
        return _filtered(results, selection, name)


def _preferences(results: Results) -> tuple[Path, str]:
    notes = " ".join(vote_notes(results))
    if not any(preference_pairs(results)):
        raise RequestError(
            f"No vote has preferred one of two replies to the same prompt, so it would be empty. {notes}"
        )
    downloads.write_preferences(results, file := new_download("preferences.jsonl"))
    return file, notes


def _filtered(results: Results, selection: Selection, name: Any) -> tuple[Path, str]:
    ids = selection.case_ids(results)
    writers = {
        "report.html": lambda file: downloads.write_report(
            results, file, selection.score, selection.baseline, selection.by, ids
        ),
        "results.csv": lambda file: downloads.write_csv(results.only(ids), file, selection.score),
        "results.jsonl": lambda file: downloads.write_jsonl(results.only(ids), file),
    }
    if name not in writers:
        raise RequestError("There is no such download.")
    if name != "report.html" and not results.only(ids).outputs:
        raise RequestError("No output passes the filters, so the file would be empty.")
    writers[name](file := new_download(name))
    is_whole = len(ids) == len(results.asked)
    return (
        file,
        "" if is_whole else f"{name} lists the {len(ids):,} of {len(results.asked):,} prompts that pass the filters.",
    )
