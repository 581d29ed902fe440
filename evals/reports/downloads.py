"""A run as files to take away."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evals.analysis import Report
from evals.analysis.voting import preference_pairs
from evals.reports import html
from evals.reports.formats import FORMATS
from evals.runs.stored import StoredRun
from evals.store.folder import as_line
from evals.store.guard import check_target
from evals.types.cases import Case, digest
from handler_core.prompts.fields import as_text
from handler_core.wording import Wording

_SIGNED_NUMBER = re.compile(r" *[+-](?:[0-9][0-9,]*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?%? *")
_PLAIN_FIELDS = (
    "finish_reason",
    "seed",
    "prompt_tokens",
    "new_tokens",
    "mean_logprob",
    "tokens_per_second",
    "error",
    "confidence",
)


_MARK = "\n<!-- Handler Lab report "
# How the start of each kind of file shows that we wrote it.
_SIGNATURES = {
    "html": ("<!doctype html>", " · Handler Lab</title>"),
    "csv": ('"case_id","set","repeat",', '"finish_reason"'),
    "json": ('{\n  "recommended": ', '"recommendation": '),
    "junit": ('<?xml version="1.0" encoding="utf-8"?>\n<testsuites>\n  <testsuite tests=', ': complete"'),
    "preferences": ('{"prompt": ', '"rejected": '),
}


def check_report_target(run: StoredRun, path: Path, kind: str) -> None:
    def is_own_kind(head: str) -> bool:
        if kind == "md":  # people write around such a report, so only an unchanged one is ours
            text = path.read_text(encoding="utf-8", errors="replace")
            return text == _signed(text.rpartition(_MARK)[0])
        start, part = _SIGNATURES[kind]
        return head.startswith(start) and part in head

    check_target(path, is_own_kind, run.spec.input_files)


def _signed(markdown: str) -> str:
    return f"{markdown}{_MARK}{digest(markdown.encode(errors='replace').decode().split())} -->\n"


def write_file(
    kind: str, report: Report, run: StoredRun, path: Path, wording: Wording, listed: list[str] | None = None
) -> None:
    """Write a file of one kind. `listed` are the cases that it shows one by one, if not all."""
    shown = run if listed is None else run.only(listed)
    if kind == "csv":
        _write_csv(shown, path, report.score)
        return
    if kind == "html":
        text = html.page(report, run, wording, listed)
    elif kind == "jsonl":
        text = "".join(map(as_line, shown.outputs))
    elif kind == "preferences":
        text = "".join(json.dumps(pair) + "\n" for pair in preference_pairs(run))
    else:
        text = FORMATS[kind](report, wording) + "\n"
    path.write_text(_signed(text) if kind == "md" else text, encoding="utf-8", errors="replace", newline="\n")


def output_rows(run: StoredRun, score: str | None = None) -> Iterator[dict[str, Any]]:
    """Yield one flat row for each output. Later turns get `prompt_2`, `reference_2` and `text_2`.

    The data's own columns come last, with `data.` before a name that is taken.
    """
    turns = 1 + max((len(case.follow_ups) for case in run.cases.values()), default=0)
    deciding = run.of_rows(run.score_named(score))
    has_history = any(_history(case) for case in run.cases.values())
    data_columns = {name: None for case in run.cases.values() for name in case.columns}
    for output in run.outputs:
        case = run.as_sent(output.case_id, output.set)
        row: dict[str, Any] = {"case_id": output.case_id, "set": output.set, "repeat": output.repeat}
        if has_history:
            row["history"] = _history(run.cases[output.case_id])
        prompts = [case.question, *(turn.content for turn in case.follow_ups)]
        references = [" | ".join(texts) for texts in case.references_by_turn]
        columns = {"prompt": prompts, "reference": references, "text": [turn.text for turn in output.turns]}
        for turn in range(turns):
            for name, cells in columns.items():
                row[f"{name}_{turn + 1}" if turn else name] = cells[turn] if turn < len(cells) else ""
        others = {"faults": " ".join(output.faults)} | {name: getattr(output, name) for name in _PLAIN_FIELDS}
        for name in run.scores:
            row[f"{name} score" if name in row or name in others else name] = output.scores.get(name)
        row |= {"reason": output.reasons.get(deciding, ""), "unclear": deciding in output.unclear} | others
        own = run.cases[output.case_id].columns
        yield row | {f"data.{name}" if name in row else name: own.get(name) for name in data_columns}


def _write_csv(run: StoredRun, path: Path, score: str | None = None) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # without the mark, Excel guesses the encoding
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for number, row in enumerate(output_rows(run, score)):
            if number == 0:
                writer.writerow(map(escape_formula, row))
            cells = (as_text(cell) if isinstance(cell, dict | list) else cell for cell in row.values())
            writer.writerow(map(escape_formula, cells))


def _history(case: Case) -> str:
    """The turns of a conversation before its last."""
    earlier = [message for message in (case.messages or [])[:-1] if message["role"] != "system"]
    return "\n\n".join(f"{message['role']}: {message['content']}" for message in earlier)


def escape_formula(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula. A signed number is none."""
    if not isinstance(cell, str) or _SIGNED_NUMBER.fullmatch(cell):
        return cell
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell
