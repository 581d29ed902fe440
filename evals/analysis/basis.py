"""Notes on what a run's scores lack, and what they rest on."""

from collections import Counter
from collections.abc import Iterator

from evals.runs.stored import StoredRun
from evals.types.notes import Note
from handler_core.wording import counted, list_names

_MAX_WARNINGS = 10


def gaps_in(run: StoredRun) -> list[Note]:
    failure = (
        [Note(f"The run failed. {reason.text}", reason.hint, "incomplete")] if (reason := run.state.reason) else []
    )
    return failure + [Note(text, kind="incomplete") for text in _gaps(run)]


def basis_of(run: StoredRun) -> list[Note]:
    counts = Counter(warning for output in run.outputs for warning in set(output.warnings)).most_common(_MAX_WARNINGS)
    warnings = [Note(f"{count:,} of {len(run.outputs):,} outputs: {text}", kind="outputs") for text, count in counts]
    return [*(Note(text, kind="basis") for text in _basis(run)), *gaps_in(run), *warnings]


def _basis(run: StoredRun) -> Iterator[str]:
    if unclear := [output.case_id for output in run.outputs if run.deciding in output.unclear]:
        replies = counted(len(unclear), "reply", "replies")
        yield f"{replies} gave no clear answer, and scored 0. Cases: {list_names(dict.fromkeys(unclear))}."
    if run.is_finished and len(run.asked) < len(run.cases):
        yield f"It stopped after {len(run.asked):,} of {len(run.cases):,} prompts."
    if corrected := [case for case in run.cases.values() if case.file_references is not None]:
        references = counted(len(corrected), "reference was", "references were")
        yield f"{references} corrected in a review. Checking only failures can only raise a score."
    known = {name.casefold() for name in run.manifest.mapping.classes}
    if known and (
        unknown := [
            name for case in corrected for name in case.labels or case.references if name.casefold() not in known
        ]
    ):
        yield f"The review gave answers that are none of the file's classes: {list_names(unknown)}."


def _gaps(run: StoredRun) -> Iterator[str]:
    if not run.is_finished:
        bias = " Short replies finish first, so these scores are biased, and the order of the sets may still change."
        yield f"The run is not finished. {run.what_is_left}{bias if run.state.open_phases[0] == 'generation' else ''}"
    for outcome, field in {"failed, which no score counts": "error", "could not be scored": "score_error"}.items():
        if failed := [output for output in run.outputs if getattr(output, field)]:
            yield f"{counted(len(failed), 'output')} {outcome}. Case {failed[0].case_id}: {getattr(failed[0], field)}"
    scorable = (output for output in run.outputs if not (output.error or output.score_error))
    unscored = [output.case_id for output in scorable if run.deciding not in output.scores]
    if unscored and not run.scores[run.deciding].loads_model:
        yield (
            f"{len(set(unscored)):,} of {len(run.cases):,} prompts count in no mean of {run.deciding}, since it has "
            f"nothing to check them against. The first is case {unscored[0]}."
        )
    if thinking := sum(output.turns[-1].is_unfinished for output in run.outputs):
        yield f"{counted(thinking, 'reply was', 'replies were')} cut off while thinking, which scores 0."
