"""What a new run takes over from the one that “Edit and run again” started it from."""

from dataclasses import replace
from typing import Any

from evals.analysis.results import Results
from evals.runs.plan import Plan
from evals.store.folder import RunFolder
from evals.types.cases import Case
from evals.types.notes import Note
from evals.types.records import TUNED, Manifest, Review
from evals.types.sets import RECIPE_KEYS
from handler_core.params import is_parameter
from handler_core.wording import counted, list_names
from playground.eval.wording import LABELS


def mapping_after(earlier: RunFolder, prompt_field: str | None, reference_field: str | None) -> dict[str, Any]:
    """Stored rows are read anew only if a column is picked. Then the other stays what it was."""
    mapping = earlier.manifest().mapping
    kept = mapping.model_dump(include={"prompt", "reference", "labels", "sequence"})
    has_same_classes = not reference_field or [reference_field] == mapping.answer_paths
    return (kept if prompt_field or reference_field else {}) | {"classes": mapping.classes if has_same_classes else []}


def as_rerun(plan: Plan, earlier: RunFolder) -> Plan:
    """Stored rows say neither which column was what, nor which of them were trained on, searched on or reviewed."""
    manifest, stated = earlier.manifest(), plan.spec.stated_mapping
    cases = earlier.all_cases() if manifest.train_overlap else []  # this runs at every edit
    seen = {case.row_identity: manifest.train_overlap[case.id] for case in cases if case.id in manifest.train_overlap}
    notes = list(plan.notes)
    if decided := len(earlier.reviews()):
        kept = f"{len(carried_reviews(plan, earlier)):,} of the {counted(decided, 'decision')}"
        notes.append(Note(f"It keeps {kept} of the review of {earlier.path.name}."))
    return replace(
        plan,
        reviews=carried_reviews(plan, earlier),
        notes=notes,
        mapping=plan.mapping if stated.prompt or stated.answer_paths else manifest.mapping,
        train_overlap={case.id: how for case in plan.cases if seen and (how := seen.get(case.row_identity))},
    ).with_searched({row for eval_set in manifest.sets for row in eval_set.chosen_on})


def carried_reviews(plan: Plan, earlier: RunFolder) -> list[Review]:
    """Those of rows whose references are still the ones that were reviewed, the newest last."""
    if not (reviews := earlier.reviews()):
        return []
    old = {case.key: (case.row_identity, *case.references) for case in earlier.all_cases()}
    new: dict[tuple[str, ...], Case] = {(case.row_identity, *case.references): case for case in plan.cases}
    return [
        Review(case_id=case.id, case_key=case.key, references=references)
        for key, references in reviews.items()
        if (case := new.get(old.get(key, ())))
    ]


def rerun_notes(results: Results, name: str, model: str) -> list[str]:
    notes = [f"Run makes a new run. {name} stays as it is, and lends its outputs."]
    if results.folder.votes():
        notes.append("Its votes stay with it, and do not count in the new run.")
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
