"""A run's rows as data again: corrected, or to train the next model on."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from evals.analysis.mistakes import mistakes_of
from evals.analysis.results import Results
from evals.datasets.choices import reference_under
from evals.types.cases import Case
from handler_core.errors import RequestError
from handler_core.prompts import Chat
from handler_core.prompts.recipe import Recipe, followed_by
from handler_core.replies.tool_calls import calls_in_json
from handler_core.wording import counted

Kind = Literal["corrected", "sft", "dpo"]
Row = dict[str, Any]


def write_dataset(results: Results, kind: Kind, name: str, path: Path, score: str | None = None) -> list[str]:
    """As JSON lines, with the prompts of the set `name`. Returns what its reader should know."""
    reviews = results.folder.reviews()
    cases = [case.reviewed(reviews.get(case.key)) for case in results.folder.all_cases()]
    # A model that is trained on the task needs no examples before each row.
    recipe = results.set_named(name).recipe.model_copy(update={"examples": []})
    score, notes = results.of_rows(results.score_named(score)), []
    if kind == "corrected":
        if not (rows := _in_own_columns(cases, results.manifest.mapping.reference)):
            rows = [case.as_json() for case in cases]
            notes.append("No one column holds the references as they are, so rows have only prompt and references.")
    elif kind == "sft":
        rows = [_exchange(case, recipe, completion=reference_under(case, recipe)) for case in cases if case.references]
    else:
        rows = list(_preferences(results, name, recipe, score))
        notes.append(f"The rejected replies are those that are wrong by {score}.")
    if not rows:
        raise RequestError(f"This run has no row with a reference{' and a wrong reply' if kind == 'dpo' else ''}.")
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8", newline="\n")
    corrected = counted(sum(case.file_references is not None for case in cases), "corrected reference")
    notes.insert(0, f"Wrote {counted(len(rows), 'row')}. The run has {len(cases):,}, with {corrected}.")
    if kind != "corrected":
        notes.append(f"Their prompts are those of {name}, without few-shot examples or later turns.")
        notes.append("Rows that a model is trained on can no longer test it. Keep others for that.")
    return notes


def _in_own_columns(cases: list[Case], fields: list[str]) -> list[Row]:
    """Empty unless one of the file's columns holds each reference as it is."""
    field = fields[0] if len(fields) == 1 else ""

    def is_in_column(case: Case) -> bool:
        value, references = case.columns.get(field), case.file_references or case.references
        return references in ([], value, [str(value)])

    if not all(case.columns and is_in_column(case) for case in cases):
        return []
    return [
        case.columns
        if case.file_references is None
        else case.columns | {field: _as_cell(case.references, case.columns.get(field))}
        for case in cases
    ]


def _as_cell(references: list[str], old: Any) -> Any:
    """Of the old cell's type where that can hold it, since a dataset's column has one."""
    if isinstance(old, list) or len(references) > 1:
        return references
    with suppress(ValueError):
        if type(old) in (int, float) and str(number := type(old)(references[0])) == references[0]:
            return number
    return references[0]


def _preferences(results: Results, name: str, recipe: Recipe, score: str) -> Iterator[Row]:
    wrong = {
        (output.case_id, output.turns[0].text.strip()): None
        for output in mistakes_of(results, name, score)
        if not output.error and score not in output.unclear and len(output.turns) == 1
    }
    for id, text in wrong:
        if (case := results.cases[id]).references and text:
            yield _exchange(case, recipe, chosen=reference_under(case, recipe), rejected=text)


def _exchange(case: Case, recipe: Recipe, **answers: str) -> Row:
    """In TRL's prompt-completion and preference forms."""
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
