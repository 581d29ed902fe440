"""Notes on what a run's scores lack, and what they rest on."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from evals.runs.stored import StoredRun
from evals.runs.tasks import parameters_of
from evals.scorers.structure import schema_fault
from evals.types.notes import Note
from evals.types.outputs import Output, Usage
from handler_core.errors import RequestError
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
    return [*(Note(text, kind="basis") for text in _basis(run)), *gaps_in(run), *warnings, *_on_servers(run)]


def _on_servers(run: StoredRun) -> Iterator[Note]:
    for eval_set in (eval_set for eval_set in run.sets if eval_set.origin.endpoint):
        name, outputs = eval_set.name, run.by_set[eval_set.name]
        usage = Usage.total({output.key: output.usage for output in outputs}.values())
        if usage and any(usage):
            thinking = f", {usage.thinking:,} of them for thinking" if usage.thinking else ""
            text = f"{name} used {usage.prompt:,} prompt tokens and {usage.reply:,} reply tokens{thinking}."
            yield Note(text, kind="usage", set=name)
        if broken := sum(
            _breaks_schema(output, parameters_of(run.cases[output.case_id], eval_set)) for output in outputs
        ):
            replies = counted(broken, "reply breaks", "replies break")
            yield Note(f"The server of {name} does not enforce json_schema: {replies} it.", kind="outputs", set=name)
    of_sets = {eval_set.info.model for eval_set in run.sets if eval_set.info}
    for model, server in run.folder.servers().items() if run.spec.judge or run.spec.proposer else ():
        yield from (Note(f"{model}: {text}", kind="outputs") for text in server.warnings if model not in of_sets)


def _breaks_schema(output: Output, parameters: dict[str, Any]) -> bool:
    if (schema := parameters.get("json_schema")) is None or output.finish_reason != "stop":
        return False
    try:
        return bool(schema_fault(json.loads(output.turns[-1].answer), json.dumps(schema)))
    except RequestError:  # a schema that cannot be checked here
        return False
    except ValueError:
        return True


def _basis(run: StoredRun) -> Iterator[str]:
    if unclear := [output for output in run.outputs if run.deciding in output.unclear]:
        by_set, ids = Counter(output.set for output in unclear), dict.fromkeys(output.case_id for output in unclear)
        whose = ", ".join(f"{count if len(by_set) > 1 else 'all'} from {name}" for name, count in by_set.most_common())
        replies = counted(len(unclear), "reply", "replies")
        yield f"{replies} gave no clear answer, and scored 0: {whose}. Cases: {list_names(ids)}."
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
