"""What a new run takes over from the one that “Edit and run again” started it from."""

from dataclasses import replace
from typing import Any

from evals.analysis.results import Results
from evals.runs.plan import Plan
from evals.store.folder import RunFolder
from evals.strategies.tuning import halves
from evals.types.records import TUNED, Manifest
from evals.types.sets import RECIPE_KEYS
from handler_core.params import is_parameter
from handler_core.wording import counted, list_names
from playground.eval.wording import LABELS


def as_rerun(plan: Plan, earlier: RunFolder) -> Plan:
    """Stored rows say neither which column was what, nor which of them were trained or searched on."""
    manifest, stated = earlier.manifest(), plan.spec.stated_mapping
    overlap = dict(manifest.train_overlap)
    if _is_tuned(manifest) and earlier.tuning_cases_file.exists():
        searched, _ = halves(earlier.all_cases(), manifest.seed)
        overlap |= {case.id: "searched" for case in searched if case.id not in overlap}
    if plan.spec.tune:  # it holds rows back anew
        overlap = {id: how for id, how in overlap.items() if how != "searched"}
    is_read_anew = stated.prompt or stated.answer_paths
    return replace(plan, mapping=plan.mapping if is_read_anew else manifest.mapping, train_overlap=overlap)


def rerun_notes(results: Results, name: str, model: str) -> list[str]:
    notes = [f"Run makes a new run. {name} stays as it is, and lends its outputs."]
    if results.reviewed:
        notes.append(f"The new run keeps the {counted(len(results.reviewed), 'decision')} of its review.")
    if results.manifest.judge not in ("", model):
        notes.append(f"Its judge was {results.manifest.judge}; here the loaded model judges.")
    if _is_tuned(results.manifest) and not results.folder.tuning_cases_file.exists():
        notes.append("It kept only the prompts that its search held back. For all of them, upload the file again.")
    return notes


def apply_remedy(sets: dict[str, dict[str, Any]], remedy: dict[str, Any], faulty_sets: list[Any]) -> list[str]:
    """To the faulty sets, and to those that share their value, so that they stay comparable. Says what changed."""
    notes = []
    for key, value in remedy.items():
        if key in RECIPE_KEYS or is_parameter(str(key)):
            faulty_values = [values.get(key) for name, values in sets.items() if name in faulty_sets or not faulty_sets]
            changed = [name for name, values in sets.items() if values.get(key) in faulty_values]
            sets |= {name: sets[name] | {key: value} for name in changed}
            notes.append(f"“{LABELS.get(key, key)}” is changed in {list_names(changed)}.")
    return notes


def _is_tuned(manifest: Manifest) -> bool:
    return bool(manifest.spec.get("tune")) and any(eval_set.name == TUNED for eval_set in manifest.sets)
