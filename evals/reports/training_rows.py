"""A run's rows as data again: corrected, or to train the next model on."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from evals.analysis.mistakes import mistakes_of
from evals.datasets.choices import reference_under
from evals.datasets.layouts import NAMES
from evals.runs.stored import StoredRun
from evals.types.cases import Case
from handler_core.errors import RequestError
from handler_core.prompts import Chat
from handler_core.prompts.fields import field_name
from handler_core.prompts.recipe import Recipe, followed_by
from handler_core.turns.tool_calls import calls_in_json
from handler_core.wording import counted

DatasetKind = Literal["corrected", "sft", "dpo"]
Row = dict[str, Any]


def write_dataset(run: StoredRun, kind: DatasetKind, name: str, path: Path, score: str | None = None) -> list[str]:
    """Write training rows as JSON lines, with the prompts of the set `name`, and return notes on them."""
    cases = run.all_cases
    # A model that is trained on the task needs no examples before each row.
    recipe = run.set_named(name).recipe.model_copy(update={"examples": [], "nearest": 0})
    if kind == "corrected":
        rows, notes = _corrected(cases, run.manifest.mapping.reference)
    elif kind == "sft":
        rows = [_exchange(case, recipe, completion=reference_under(case, recipe)) for case in cases if case.references]
        notes = _left_out(len(cases) - len(rows), "row", "without a reference or a class")
    else:
        rows, notes = _preferences(run, name, recipe, run.of_rows(run.score_named(score)))
    if not rows:
        raise RequestError(f"This run has no row with a reference{' and a wrong reply' if kind == 'dpo' else ''}.")
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    path.write_text(lines, encoding="utf-8", errors="backslashreplace", newline="\n")
    corrected = counted(sum(case.file_references is not None for case in cases), "corrected reference")
    notes.insert(0, f"Wrote {counted(len(rows), 'row')}. The run has {len(cases):,}, with {corrected}.")
    if kind != "corrected":
        notes.append(f"Their prompts are those of {name}, without few-shot examples or later turns.")
        notes.append("Rows that a model is trained on can no longer test it. Keep others for that.")
    return notes


def _left_out(count: int, noun: str, reason: str) -> list[str]:
    return [f"Left out: {counted(count, noun)} {reason}."] if count else []


def _corrected(cases: list[Case], fields: list[str]) -> tuple[list[Row], list[str]]:
    """Return the corrected rows, in the file's own columns if one of them holds each reference as it is."""
    field = fields[0] if len(fields) == 1 else ""

    def is_in_column(case: Case) -> bool:
        value, references = case.columns.get(field), case.file_references or case.references
        return references in ([], value, [str(value)])

    if not all(case.columns and is_in_column(case) for case in cases):
        note = "No one column holds the references as they are, so rows have only prompt and references."
        return [case.as_json() for case in cases], [note]
    if field_name(field) in (*NAMES.labels, *NAMES.topics) and any(len(case.references) > 1 for case in cases):
        others = ({name: value for name, value in case.columns.items() if name != field} for case in cases)
        note = f"{field} is now references, any of which is right. A list under {field} would mean that all are wanted."
        return [row | {"references": case.references} for row, case in zip(others, cases, strict=True)], [note]
    return [
        case.columns
        if case.file_references is None
        else case.columns | {field: _as_cell(case.references, case.columns.get(field))}
        for case in cases
    ], []


def _as_cell(references: list[str], old: Any) -> Any:
    """Convert references to the old cell's type where it can hold them, since a dataset's column has one type."""
    if isinstance(old, list) or len(references) > 1:
        return references
    with suppress(ValueError):
        if type(old) in (int, float) and str(number := type(old)(references[0])) == references[0]:
            return number
    return references[0]


def _preferences(run: StoredRun, name: str, recipe: Recipe, score: str) -> tuple[list[Row], list[str]]:
    mistakes = mistakes_of(run, name, score)
    usable = [
        (output.case_id, text)
        for output in mistakes
        if not output.error and score not in output.unclear and len(output.turns) == 1
        if run.cases[output.case_id].references and (text := output.turns[0].text.strip())
    ]
    rows = [
        _exchange(run.cases[id], recipe, chosen=reference_under(run.cases[id], recipe), rejected=text)
        for id, text in dict.fromkeys(usable)
    ]
    note = f"The rejected replies are wrong by {score}, on the {counted(len(run.asked), 'row')} with a reply."
    return rows, [note, *_left_out(len(mistakes) - len(usable), "failure", "without one clear reply and a reference")]


def _exchange(case: Case, recipe: Recipe, **answers: str) -> Row:
    """Build a row in TRL's prompt-completion or preference form."""
    prompt, prefill = case.to_send(recipe), case.under(recipe).prefill
    if not isinstance(prompt, Chat):
        endings = {
            role: followed_by(prompt, text.removeprefix(prefill))[len(prompt) :] for role, text in answers.items()
        }
        return {"prompt": prompt, **endings}
    row: Row = {"prompt": prompt.messages} | ({"tools": prompt.tools} if prompt.tools else {})
    for role, text in answers.items():
        calls = calls_in_json(text) if prompt.tools else None
        content = text if text.startswith(prefill) else followed_by(prefill, text)
        row[role] = [{"role": "assistant", **({"content": "", "tool_calls": calls} if calls else {"content": content})}]
    return row
