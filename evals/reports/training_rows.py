"""A run's rows as data again: corrected, or to train the next model on."""

import json
from pathlib import Path
from typing import Literal

from evals.analysis.mistakes import mistakes_of
from evals.datasets.choices import reference_under
from evals.reports.corrected_rows import Row, corrected_rows
from evals.runs.stored import StoredRun
from evals.types.cases import Case
from handler_core.errors import RequestError
from handler_core.prompts import Chat
from handler_core.prompts.recipe import Recipe, followed_by
from handler_core.turns.tool_calls import calls_in_json
from handler_core.wording import counted

DatasetKind = Literal["corrected", "sft", "dpo"]


def write_dataset(run: StoredRun, kind: DatasetKind, name: str, path: Path, score: str | None = None) -> list[str]:
    """Write training rows as JSON lines, with the prompts of the set `name`, and return notes on them."""
    cases = run.all_cases
    # A model that is trained on the task needs no examples before each row.
    recipe = run.set_named(name).recipe.model_copy(update={"examples": [], "nearest": 0})
    if kind == "corrected":
        rows, notes = corrected_rows(run)
    elif kind == "sft":
        rows = [_exchange(case, recipe, completion=reference_under(case, recipe)) for case in cases if case.references]
        notes = _left_out(len(cases) - len(rows), "row", "without a reference or a class")
    else:
        rows, notes = _preferences(run, name, recipe, run.of_rows(run.score_named(score)))
    if not rows:
        raise RequestError(f"This run has no row with a reference{' and a wrong reply' if kind == 'dpo' else ''}.")
    lines = "".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    path.write_text(lines, encoding="utf-8", errors="backslashreplace", newline="\n")
    corrected = counted(sum(case.file_references is not None for case in cases), "corrected reference")
    notes.insert(0, f"Wrote {counted(len(rows), 'row')}. The run has {len(cases):,}, with {corrected}.")
    if kind != "corrected":
        notes.append(f"Their prompts are those of {name}, without few-shot examples or later turns.")
        notes.append("Rows that a model is trained on can no longer test it. Keep others for that.")
    return notes


def _left_out(count: int, noun: str, reason: str) -> list[str]:
    return [f"Left out: {counted(count, noun)} {reason}."] if count else []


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
