"""A run as files to take away."""

import csv
import json
from collections.abc import Callable
from pathlib import Path

from evals.analysis.report import report
from evals.analysis.results import Results
from evals.analysis.voting import preference_pairs
from evals.runs.folder import as_line

_PLAIN_FIELDS = ("finish_reason", "seed", "prompt_tokens", "new_tokens", "mean_logprob", "tokens_per_second", "error")


def write_jsonl(results: Results, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(map(as_line, results.outputs))


def write_csv(results: Results, path: Path) -> None:
    scores = results.manifest.scorers
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # without the mark, Excel guesses the encoding
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        header = ["case_id", "set", "repeat", "prompt", "reference", "text", *scores, "faults", *_PLAIN_FIELDS]
        writer.writerow(map(_escape_formula, header))
        for output in results.outputs:
            case = results.cases[output.case_id]
            row = [output.case_id, output.set, output.repeat, case.headline, " | ".join(case.references), output.text]
            row += [*map(output.scores.get, scores), " ".join(output.faults)]
            writer.writerow(map(_escape_formula, row + [getattr(output, field) for field in _PLAIN_FIELDS]))


def write_report(results: Results, path: Path) -> None:
    path.write_text(report(results), encoding="utf-8")


def write_preferences(results: Results, path: Path) -> None:
    path.write_text("".join(json.dumps(pair) + "\n" for pair in preference_pairs(results)), encoding="utf-8")


DOWNLOADS: dict[str, Callable[[Results, Path], None]] = {
    "report.html": write_report,
    "results.csv": write_csv,
    "results.jsonl": write_jsonl,
    "preferences.jsonl": write_preferences,
}


def _escape_formula(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and (
        cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    )
    return f"'{cell}" if is_formula else cell
