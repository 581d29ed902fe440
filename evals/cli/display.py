"""What the command line prints. Names and texts are users' and models', so none is read as markup."""

import re
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import pandas as pd
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from evals.analysis.findings import Finding
from evals.analysis.recommendation import recommend
from evals.analysis.remarks import conclusions_of, remarks_of
from evals.analysis.results import Results
from evals.analysis.summary import breakdowns_of, summary_of
from evals.analysis.verdicts import Verdict, within
from evals.analysis.voting import vote_notes
from evals.reports.insights import Insights
from evals.reports.summary import readable
from evals.scorers.types import quoted
from evals.types.notes import Note
from evals.types.progress import Progress
from handler_core.wording import as_flag

_LOG_SECONDS = 15  # between progress lines, where there is no terminal to redraw
_BREAKDOWNS = 5
_COLUMNS_PER_TABLE = 5
_GROUPS = 5
_MAX_BREAKDOWN_COLUMNS = 6
_COLOURS = {"better": "green", "worse": "red", "unclear": "", "same": ""}

_out = Console(highlight=False, soft_wrap=True)
_err = Console(highlight=False, soft_wrap=True, stderr=True)


def say(text: str, style: str = "") -> None:
    _out.print(_plain(text, style))


def note(text: str | Note) -> None:
    _err.print(_plain(text.worded(as_flag) if isinstance(text, Note) else text, "dim"))


@contextmanager
def progress_line() -> Iterator[Callable[[Progress], None]]:
    logged = 0.0

    def show(progress: Progress) -> None:
        nonlocal logged
        if _err.is_terminal:
            line = Table.grid(padding=(0, 1))
            line.add_row(ProgressBar(progress.total, progress.done, width=20), str(progress))
            live.update(line)
        elif time.monotonic() - logged > _LOG_SECONDS:
            logged = time.monotonic()
            note(str(progress))

    with Live(console=_err, transient=True) as live:
        try:
            yield show
        except KeyboardInterrupt:
            note("Stopped. What was finished is kept; the same command goes on from there.")
            raise


def show_results(
    results: Results,
    score: str | None = None,
    baseline: str | None = None,
    by: str | None = None,
    noted: Sequence[Note] = (),
) -> None:
    """`noted` were printed before the run."""
    score = results.score_named(score)
    slices = results.slices(by) if by else {}
    recommendation = recommend(results, score)
    say(recommendation.sentence, "bold")
    show_findings(recommendation.findings)
    for line in conclusions_of(results):
        say(line, "bold")
    _show_summary(results, score)
    _show_insights(results, Insights(results, score, recommendation.leader))
    for breakdown in breakdowns_of(results)[:_BREAKDOWNS]:
        if len(breakdown.table.columns) <= _MAX_BREAKDOWN_COLUMNS:  # the report has the others
            say(breakdown.title)
            _show_table(breakdown.cells)
    for line in [*remarks_of(results), *vote_notes(results)]:
        if line not in (earlier.worded(as_flag) for earlier in noted if earlier.kind == "columns"):
            say(line)
    show_verdicts(within(results, score, baseline))
    for label, part in slices.items():
        say(f"\n{by}: {label}", "bold")
        _show_summary(part, score)


def show_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        say(f"{finding.kind}: {finding.message}", "yellow")


def _show_insights(results: Results, insights: Insights) -> None:
    if insights.winning_prompt:
        say("The prompt of tuned, on one row:", "bold")
        say(textwrap.indent(insights.winning_prompt, "    "))
    if len(insights.parts):
        say("What each part adds, on the searched rows")
        _show_table(insights.parts)
    if len(insights.coverage.table):
        say(insights.coverage.title)
        _show_table(insights.coverage.cells)
    for line in insights.confidence_notes:
        say(line)
    if insights.groups:
        say(f"What {insights.leader} gets wrong")
    for group in insights.groups[:_GROUPS]:
        id = group.case_ids[0]
        say(f"  {len(group.case_ids):,} × {group.label}, such as case {id}: {quoted(insights.excerpt(id))}")
    for line in insights.suspect_notes:
        say(line)


def _show_summary(results: Results, score: str) -> None:
    _show_table(readable(summary_of(results, score), score).T)  # sets as columns, since the measures do not fit across


def _show_table(cells: pd.DataFrame) -> None:
    for start in range(0, len(cells.columns), _COLUMNS_PER_TABLE):
        part = cells.iloc[:, start : start + _COLUMNS_PER_TABLE]
        table = Table("")
        for name in part.columns:
            table.add_column(_plain(name), justify="right", overflow="fold")
        for name, row in part.iterrows():
            table.add_row(_plain(name), *row)
        _out.print(table, soft_wrap=False)


def show_verdicts(verdicts: list[Verdict]) -> None:
    for verdict in verdicts:
        say(verdict.sentence, f"bold {_COLOURS[verdict.outcome]}")
        say(f"  {verdict.figures}", "dim")


def _plain(text: str, style: str = "") -> Text:
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text), style)
