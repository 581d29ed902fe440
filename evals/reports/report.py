"""A run as HTML: the parts that the Eval tab shows, and the one-file report made of the same parts."""

import re
from pathlib import Path
from typing import Any

import jinja2
from rapidfuzz.distance import Indel

from evals.analysis.recommendation import Recommendation, recommend
from evals.analysis.results import Results
from evals.analysis.summary import breakdowns_of, summary_of
from evals.analysis.verdicts import within
from evals.analysis.voting import vote_notes
from evals.reports import plot
from evals.reports.summary import readable
from evals.types.outputs import Output
from evals.types.sets import RECIPE_KEYS, format_values
from handler_core.models.info import ModelInfo

TEMPLATES = Path(__file__).with_name("templates")
_REPORTED_CASES = 500  # a browser gives up long before 100,000 outputs
_SHOWN_REPEATS = 10

templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
templates.globals |= {"frame": plot, "format_values": format_values}


def marked(text: str, other: str) -> list[tuple[str, bool]]:
    """The text in pieces, each with whether `other` lacks it."""
    pieces, others = (re.findall(r"\w+ ?|\s+|. ?", reply) for reply in (text, other))
    steps = Indel.opcodes([piece.rstrip(" ") for piece in pieces], [piece.rstrip(" ") for piece in others])
    return [
        ("".join(pieces[step.src_start : step.src_end]), step.tag != "equal") for step in steps if step.tag != "insert"
    ]


def conclusion(results: Results, recommendation: Recommendation, run: str = "") -> str:
    """The recommendation and the findings. With the `run`'s name in the app, a remedy has a button."""
    lines = [*results.conclusions, *vote_notes(results)]
    return templates.get_template("recommendation.html").render(
        recommendation=recommendation, lines=lines, run=run, set_keys=RECIPE_KEYS
    )


def tables(results: Results, score: str | None = None, baseline: str | None = None, by: str | None = None) -> str:
    score = results.score_named(score)
    summary, slices = summary_of(results, score), results.slices(by) if by else {}
    return templates.get_template("overview.html").render(
        results=results,
        verdicts=within(results, score, baseline),
        summary=readable(summary, score),
        plots=plot.plots(summary, results.manifest.sets, score, results.score_by("likelihood")),
        slices={f"{by}: {label}": readable(summary_of(part, score), score) for label, part in slices.items()},
        breakdowns=breakdowns_of(results),
        notes=results.remarks,
    )


def side_by_side(results: Results, case_id: str, baseline: str | None = None, *, in_app: bool = False) -> str:
    """Differences are marked against the baseline's output, and in that one against the next set's."""
    baseline = results.set_named(baseline).name
    repeats: dict[int, list[Output]] = {}
    for output in results.by_case.get(case_id, []):
        repeats.setdefault(output.repeat, []).append(output)
    rows: list[list[Any]] = []
    for outputs in list(repeats.values())[:_SHOWN_REPEATS]:
        ranked = sorted(outputs, key=lambda output: output.set != baseline)
        compared_with = [ranked[min(1, len(ranked) - 1)], *[ranked[0]] * (len(ranked) - 1)]
        rows.append(
            [(output, marked(output.text, other.text)) for output, other in zip(ranked, compared_with, strict=True)]
        )
    return templates.get_template("case.html").render(
        case=results.as_sent(case_id, baseline), results=results, rows=rows, repeats=len(repeats), in_app=in_app
    )


def report(
    results: Results,
    score: str | None = None,
    baseline: str | None = None,
    by: str | None = None,
    listed: list[str] | None = None,
) -> str:
    """`listed` are the prompts to show one by one. The verdicts are always of all."""
    score = results.score_named(score)
    table = results.per_case(score)
    disagreements = {*results.matrix(score, "disagreements").index}
    ids = sorted(table.index if listed is None else listed, key=lambda id: id not in disagreements)[:_REPORTED_CASES]
    return templates.get_template("report.html").render(
        results=results,
        score=score,
        overview=conclusion(results, recommend(results, score)) + tables(results, score, baseline, by),
        models=list(dict.fromkeys(_model_line(eval_set.info) for eval_set in results.manifest.sets if eval_set.info)),
        rows=[(results.cases[id], table.loc[id], side_by_side(results, id, baseline)) for id in ids],
    )


def _model_line(model: ModelInfo) -> str:
    return " ".join(filter(None, [model.model, model.revision[:12], model.precision]))
