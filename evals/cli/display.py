"""What the command line prints. Names and texts are users' and models', so none is read as markup."""

import re
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import pandas as pd
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from evals.analysis import Report
from evals.analysis.verdicts import Verdict
from evals.reports.cascade import curve_lines
from evals.reports.columns import readable, tuned_parts
from evals.reports.formats import OTHER_NOTES
from evals.scorers.types import quoted
from evals.types.notes import Note
from evals.types.progress import Progress
from handler_core.wording import as_flag, shortened

_LOG_SECONDS, _MAX_LOG_SECONDS = 15, 600  # between progress lines, where there is no terminal to redraw
_BREAKDOWNS = 5
_COLUMNS_PER_TABLE = 5
_GROUPS = 5
_NAME_WIDTH = 40
_MAX_BREAKDOWN_COLUMNS = 6
_COLOURS = {"better": "green", "worse": "red", "unclear": "", "same": ""}

_out = Console(highlight=False, soft_wrap=True)
_err = Console(highlight=False, soft_wrap=True, stderr=True)


def say(text: str | Note, style: str = "") -> None:
    _out.print(_plain(worded(text), style))


def worded(text: str | Note) -> str:
    if isinstance(text, str):
        return text
    return (f"{text.kind}: " if text.is_finding else "") + text.worded(as_flag)


def note(text: str | Note) -> None:
    _err.print(_plain(text.worded(as_flag) if isinstance(text, Note) else text, "dim"))


@contextmanager
def progress_line(*, is_resumable: bool = True) -> Iterator[Callable[[Progress], None]]:
    logged, pause = time.monotonic(), _LOG_SECONDS

    def show(progress: Progress) -> None:
        nonlocal logged, pause
        if _err.is_terminal:
            line = Table.grid(padding=(0, 1))
            line.add_row(ProgressBar(progress.total, progress.done, width=20), str(progress))
            live.update(line)
        elif time.monotonic() - logged > pause:
            logged, pause = time.monotonic(), min(3 * pause, _MAX_LOG_SECONDS)
            note(str(progress))

    with Live(console=_err, transient=True) as live:
        try:
            yield show
        except KeyboardInterrupt:
            kept = (
                "What was finished is kept; the same command goes on from there."
                if is_resumable
                else "Nothing is kept."
            )
            note(f"Stopped. {kept}")
            raise


def show_details(report: Report) -> None:
    """Print all that a report says, with the verdict last."""
    _show_table(readable(report.whole.summary, report.score).T)  # sets as columns, since the measures do not fit across
    if report.tuned_prompt:
        say("The prompt of tuned, on one row:", "bold")
        say(textwrap.indent(report.tuned_prompt, "    "))
    if report.tuned_parts:
        say("What each part adds, on the searched rows")
        _show_table(tuned_parts(report.tuned_parts))
    if len(report.coverage.table):
        say(report.coverage.title)
        _show_table(report.coverage.cells)
    _say_all([*report.notes_of("confidence"), *map(Note, curve_lines(report))])
    if report.failures:
        say(f"What {report.set} gets wrong")
    for group in report.failures[:_GROUPS]:
        say(f"  {len(group.case_ids):,} × {group.label}, such as case {group.case_ids[0]}: {quoted(group.examples[0])}")
    _say_all(report.notes_of("suspects"))
    for breakdown in report.breakdowns[:_BREAKDOWNS]:
        if len(breakdown.table.columns) <= _MAX_BREAKDOWN_COLUMNS:  # the report has the others
            say(breakdown.title)
            _show_table(breakdown.cells)
    _say_all(report.notes_of(*OTHER_NOTES, "votes"))
    show_verdicts(report.whole.verdicts)
    for label, part in report.slices.items():
        say(f"\n{report.by}: {label}", "bold")
        _show_table(readable(part.summary, report.score).T)
    _say_all(report.findings, "yellow")
    _say_all(report.notes_of("conclusion"), "bold")
    say(report.sentence, "bold")


def _say_all(notes: Iterable[Note], style: str = "") -> None:
    for line in notes:
        say(line, style)


def _show_table(cells: pd.DataFrame) -> None:
    names = shortened([*map(str, cells.columns)], _NAME_WIDTH)
    for start in range(0, len(cells.columns), _COLUMNS_PER_TABLE):
        part = cells.iloc[:, start : start + _COLUMNS_PER_TABLE]
        table = Table("")
        for name in names[start : start + _COLUMNS_PER_TABLE]:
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
