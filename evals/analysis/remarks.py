"""What is said of a run beside its figures."""

from collections import Counter

from evals.analysis.results import Results
from handler_core.wording import counted, list_names

_MAX_WARNINGS = 10


def notes_of(results: Results) -> list[str]:
    return [*conclusions_of(results), *remarks_of(results)]


def conclusions_of(results: Results) -> list[str]:
    return [*filter(None, [results.tuning_conclusion, results.automation.message if results.automation else ""])]


def remarks_of(results: Results) -> list[str]:
    notes = [note.worded(results.wording) for note in results.manifest.notes if not note.is_finding]
    return [*notes, *caveats_of(results), *problems_of(results), *warnings_of(results)]


def caveats_of(results: Results) -> list[str]:
    """What the scores rest on."""
    notes, deciding = [], results.score_named(None)
    if unclear := [output.case_id for output in results.outputs if deciding in output.unclear]:
        replies = counted(len(unclear), "reply", "replies")
        notes.append(f"{replies} gave no clear answer, and scored 0. Cases: {list_names(dict.fromkeys(unclear))}.")
    if results.is_finished and len(results.asked) < len(results.cases):
        notes.append(f"It stopped after {len(results.asked):,} of {len(results.cases):,} prompts.")
    if corrected := sum(case.file_references is not None for case in results.cases.values()):
        notes.append(
            f"{counted(corrected, 'reference was', 'references were')} corrected in a review. "
            "Checking only failures can only raise a score."
        )
    if unknown := _unknown_classes(results):
        notes.append(f"The review gave answers that are none of the file's classes: {list_names(unknown)}.")
    return notes


def _unknown_classes(results: Results) -> list[str]:
    known = {name.casefold() for name in results.manifest.mapping.classes}
    corrected = (case for case in results.cases.values() if known and case.file_references is not None)
    return [name for case in corrected for name in case.labels or case.references if name.casefold() not in known]


def problems_of(results: Results) -> list[str]:
    notes = []
    if results.state.reason:
        notes.append(f"The run failed. {results.state.reason.worded(results.wording)}")
    if not results.is_finished:
        bias = " Short replies finish first, so these scores are biased, and the order of the sets may still change."
        is_biased = results.state.open_phases[0] == "generation"
        notes.append(f"The run is not finished. {results.what_is_left}{bias if is_biased else ''}")
    for outcome, field in {"failed, which no score counts": "error", "could not be scored": "score_error"}.items():
        if failed := [output for output in results.outputs if getattr(output, field)]:
            notes.append(
                f"{counted(len(failed), 'output')} {outcome}. Case {failed[0].case_id}: {getattr(failed[0], field)}"
            )
    deciding = results.score_named(None)
    scorable = (output for output in results.outputs if not (output.error or output.score_error))
    unscored = [output.case_id for output in scorable if deciding not in output.scores]
    if unscored and not results.scores[deciding].loads_model:
        notes.append(
            f"{len(set(unscored)):,} of {len(results.cases):,} prompts count in no mean of {deciding}, since it has "
            f"nothing to check them against. The first is case {unscored[0]}."
        )
    if thinking := sum(output.turns[-1].is_unfinished for output in results.outputs):
        notes.append(
            f"{counted(thinking, 'reply was', 'replies were')} cut off while thinking, which scores 0. "
            "Raise max_new_tokens."
        )
    return notes


def warnings_of(results: Results) -> list[str]:
    counts = Counter(warning for output in results.outputs for warning in set(output.warnings))
    return [
        f"{count:,} of {len(results.outputs):,} outputs: {text}" for text, count in counts.most_common(_MAX_WARNINGS)
    ]
