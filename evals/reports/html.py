"""A run as HTML: the parts that the Eval tab shows, and the one-file report made of the same parts."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import jinja2
from rapidfuzz.distance import Indel

from evals.analysis import Report
from evals.reports import cascade, columns, plot
from evals.runs.stored import StoredRun
from evals.types.notes import Note
from evals.types.outputs import Output
from evals.types.records import RunSet
from evals.types.sets import format_values
from handler_core.models.info import ModelInfo
from handler_core.wording import Wording, counted

TEMPLATES = Path(__file__).with_name("templates")
_REPORTED_CASES = 500  # a browser gives up long before 100,000 outputs
_SHOWN_REPEATS = 10

Part = Literal["recommendation", "overview", "prompt", "confidence", "mistakes", "details"]


def _described(eval_set: RunSet) -> str:
    if eval_set.is_floor:
        return eval_set.info.model if eval_set.info else ""
    return format_values(eval_set.values | ({"shots": len(eval_set.examples)} if eval_set.examples else {}))


def _once_each(findings: list[Note], leader: str) -> list[tuple[Note, list[Note]]]:
    """Return each finding to show, with those of its kind that say the like of other sets. The leader's comes first."""
    of_sets = sorted((note for note in findings if note.set), key=lambda note: note.set != leader)
    shown = [(note, list[Note]()) for note in findings if not note.set or note.set == of_sets[0].set]
    if others := [note for note in of_sets if note.set != of_sets[0].set]:
        last = shown.pop(max(at for at, (note, _) in enumerate(shown) if note.set))[0]
        alike = (name for note in (last, *others) if note.hint == last.hint for name in note.hinted_sets or [note.set])
        shown.append((replace(last, hinted_sets=(*filter(None, alike),)), others))
    return shown


templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
templates.globals |= {"frame": plot, "columns": columns, "described": _described, "counted": counted}
templates.globals |= {"once_each": _once_each, "cascade": cascade}


def marked(text: str, other: str) -> list[tuple[str, bool]]:
    """The text in pieces, each with whether `other` lacks it."""
    pieces, others = (re.findall(r"\w+ ?|\s+|. ?", reply) for reply in (text, other))
    steps = Indel.opcodes([piece.rstrip(" ") for piece in pieces], [piece.rstrip(" ") for piece in others])
    return [
        ("".join(pieces[step.src_start : step.src_end]), step.tag != "equal") for step in steps if step.tag != "insert"
    ]


def render_part(
    name: Part, report: Report, wording: Wording, remedy: Callable[[Note], str] = lambda finding: ""
) -> str:
    """Render one part of a report. `remedy` gives the HTML that follows a finding's text."""
    return templates.get_template(f"{name}.html").render(report=report, wording=wording, remedy=remedy)


def all_parts(report: Report, wording: Wording) -> str:
    return "".join(render_part(name, report, wording) for name in get_args(Part))


def side_by_side(run: StoredRun, case_id: str, baseline: str | None = None, *, in_app: bool = False) -> str:
    """Differences are marked against the baseline's output, and in that one against the next set's."""
    baseline = run.set_named(baseline).name
    repeats: dict[int, list[Output]] = {}
    for output in run.by_case.get(case_id, []):
        repeats.setdefault(output.repeat, []).append(output)
    rows: list[list[Any]] = []
    for outputs in list(repeats.values())[:_SHOWN_REPEATS]:
        ranked = sorted(outputs, key=lambda output: output.set != baseline)
        compared_with = [ranked[min(1, len(ranked) - 1)], *[ranked[0]] * (len(ranked) - 1)]
        rows.append(
            [(output, marked(output.text, other.text)) for output, other in zip(ranked, compared_with, strict=True)]
        )
    return templates.get_template("case.html").render(
        case=run.as_sent(case_id, baseline), run=run, rows=rows, repeats=len(repeats), in_app=in_app
    )


def page(report: Report, run: StoredRun, wording: Wording, listed: list[str] | None = None) -> str:
    """Render the one-file report. `listed` are the prompts to show one by one; the verdicts are always of all."""
    table, baseline = run.matrix(report.score), report.baseline
    disagreements = {*run.matrix(report.score, "disagreements").index}
    ids = sorted(table.index if listed is None else listed, key=lambda id: id not in disagreements)[:_REPORTED_CASES]
    return templates.get_template("report.html").render(
        run=run,
        report=report,
        score=report.score,
        overview=all_parts(report, wording),
        models=list(dict.fromkeys(_model_line(eval_set.info) for eval_set in run.sets if eval_set.info)),
        rows=[(run.cases[id], table.loc[id], side_by_side(run, id, baseline)) for id in ids],
    )


def _model_line(model: ModelInfo) -> str:
    return " ".join(filter(None, [model.model, model.revision[:12], model.precision]))
