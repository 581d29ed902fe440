"""A run as HTML: the parts that the Eval tab shows, and the one-file report made of the same parts."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jinja2
from rapidfuzz.distance import Indel

from evals.analysis.findings import Finding
from evals.analysis.recommendation import Recommendation, recommend
from evals.analysis.remarks import caveats_of, conclusions_of, problems_of, warnings_of
from evals.analysis.results import Results
from evals.analysis.summary import breakdowns_of, summary_of
from evals.analysis.verdicts import within
from evals.analysis.voting import vote_notes
from evals.reports import plot
from evals.reports.insights import Insights
from evals.reports.summary import meanings, readable
from evals.types.outputs import Output
from evals.types.records import RunSet
from evals.types.sets import format_values
from handler_core.models.info import ModelInfo
from handler_core.wording import counted

TEMPLATES = Path(__file__).with_name("templates")
_REPORTED_CASES = 500  # a browser gives up long before 100,000 outputs
_SHOWN_REPEATS = 10

Remedy = Callable[[Finding], str]


def _described(eval_set: RunSet) -> str:
    return format_values(eval_set.values | ({"shots": len(eval_set.examples)} if eval_set.examples else {}))


templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(TEMPLATES),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)
templates.globals |= {"frame": plot, "described": _described, "counted": counted}


def marked(text: str, other: str) -> list[tuple[str, bool]]:
    """The text in pieces, each with whether `other` lacks it."""
    pieces, others = (re.findall(r"\w+ ?|\s+|. ?", reply) for reply in (text, other))
    steps = Indel.opcodes([piece.rstrip(" ") for piece in pieces], [piece.rstrip(" ") for piece in others])
    return [
        ("".join(pieces[step.src_start : step.src_end]), step.tag != "equal") for step in steps if step.tag != "insert"
    ]


def conclusion(results: Results, recommendation: Recommendation, remedy: Remedy = lambda finding: "") -> str:
    """The recommendation and the findings. `remedy` gives what follows a finding's text, as HTML."""
    lines = [*conclusions_of(results), *vote_notes(results)]
    return _render("recommendation.html", recommendation=recommendation, lines=lines, remedy=remedy)


def overview(results: Results, score: str | None = None, baseline: str | None = None) -> str:
    """The plots, a short table and the verdicts."""
    score = results.score_named(score)
    summary = summary_of(results, score)
    return _render(
        "overview.html",
        results=results,
        verdicts=within(results, score, baseline),
        summary=readable(summary, score, is_short=True),
        meanings=meanings(results),
        plots=plot.plots(summary, results.manifest.sets, score, results.score_by("likelihood")),
        notes=[*problems_of(results), *caveats_of(results)],
    )


def details(results: Results, score: str | None = None, by: str | None = None) -> str:
    """All figures, the slices and the scorers' own tables."""
    score, slices = results.score_named(score), results.slices(by) if by else {}
    parts = {"All figures": results} | {f"{by}: {label}": part for label, part in slices.items()}
    is_deciding = score == results.score_named(None)
    return _render(
        "details.html",
        results=results,
        summaries={title: readable(summary_of(part, score), score) for title, part in parts.items()},
        meanings=meanings(results),
        breakdowns=breakdowns_of(results),
        notes=[
            *(
                note.worded(results.wording)
                for note in results.manifest.notes
                if not note.is_finding and (is_deciding or note.kind != "scoring")
            ),
            *warnings_of(results),
        ],
    )


def insight(part: Literal["prompt", "confidence", "mistakes"], insights: Insights, results: Results) -> str:
    return _render("insights.html", part=part, insights=insights, results=results)


def summary_page(results: Results, score: str | None = None, baseline: str | None = None, by: str | None = None) -> str:
    """All of a run but its replies."""
    score = results.score_named(score)
    recommendation = recommend(results, score)
    insights = Insights(results, score, recommendation.leader)
    parts = [conclusion(results, recommendation), overview(results, score, baseline)]
    parts += [insight(part, insights, results) for part in ("prompt", "confidence", "mistakes")]
    return "".join([*parts, details(results, score, by)])


def _render(template: str, **values: Any) -> str:
    return templates.get_template(template).render(values)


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
    table = results.matrix(score)
    disagreements = {*results.matrix(score, "disagreements").index}
    ids = sorted(table.index if listed is None else listed, key=lambda id: id not in disagreements)[:_REPORTED_CASES]
    return templates.get_template("report.html").render(
        results=results,
        score=score,
        overview=summary_page(results, score, baseline, by),
        models=list(dict.fromkeys(_model_line(eval_set.info) for eval_set in results.manifest.sets if eval_set.info)),
        rows=[(results.cases[id], table.loc[id], side_by_side(results, id, baseline)) for id in ids],
    )


def _model_line(model: ModelInfo) -> str:
    return " ".join(filter(None, [model.model, model.revision[:12], model.precision]))
