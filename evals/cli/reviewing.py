"""The commands that start from a run folder. Only a scorer may load a model."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

from evals.analysis import Report, analyze
from evals.analysis.basis import gaps_in
from evals.analysis.gates import FailOn, Rules, gate
from evals.backends.loader import BackendLoader
from evals.cli.display import note, progress_line, say, show_details, show_verdicts
from evals.cli.flags import Accuracy, Baseline, Chosen, Fallback, Folder, Score, with_flags
from evals.cli.overview import show_overview
from evals.context import EvalContext
from evals.reports import downloads
from evals.reports.cascade import curve_lines
from evals.reports.formats import FORMATS
from evals.runs import rescoring
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder, explained
from evals.types.options import OPTIONS, SCORING
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.wording import as_flag


def report(
    folder: Folder,
    out: Annotated[Path | None, Option(help="Where the report goes. Default: report.html in the run folder.")] = None,
    format: Annotated[
        Literal["html", "json", "md", "junit"], Option(help="All but html are printed, or go to --out.")
    ] = "html",
    by: Annotated[str | None, Option(metavar="COLUMN", help="Add a table for each value of this column.")] = None,
    score: Score = None,
    baseline: Baseline = None,
    accuracy: Accuracy = None,
    chosen: Chosen = None,
    fallback: Fallback = None,
    margin: Annotated[float | None, Option(metavar="D", min=0, help=OPTIONS["margin"].help)] = None,
    title: Annotated[str | None, Option(help="The report's title. Default: the folder's name.")] = None,
    details: Annotated[bool, Option("--details", help="Print every table and note.")] = False,
) -> None:
    """Print a run's summary, and write it as one HTML file and as CSV; or give it as JSON, Markdown or JUnit."""
    run = StoredRun(RunFolder(folder))
    found = analyze(
        run,
        score,
        baseline,
        by,
        chosen=chosen,
        accuracy=accuracy,
        fallback=fallback,
        margin=margin,
        title=title,
        with_checks=format == "junit",
    )
    if format in FORMATS:
        return (
            write_files(run, found, {format: out})
            if out
            else print(FORMATS[format](found, as_flag).encode(errors="replace").decode())
        )
    paths = {"html": out or run.folder.report_file, "csv": run.folder.csv_file}
    paths |= {"preferences": run.folder.preferences_file} if run.folder.votes() else {}
    write_files(run, found, paths)
    if details:
        show_details(found)
    else:
        for line in curve_lines(found) if fallback else ():
            say(line)
        show_overview(found, str(folder))
    return note(f"Wrote {', '.join(map(str, paths.values()))}")


def write_files(run: StoredRun, found: Report, paths: dict[str, Path]) -> None:
    """Write one file of each kind, unless any would replace what it may not."""
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise RequestError("names another file that this command writes", "--out")
    for kind, path in paths.items():
        downloads.check_report_target(run, path, kind)
    for kind, path in paths.items():
        with explained(path.parent):
            downloads.write_file(kind, found, run, path, as_flag)


def compare(
    folder: Folder,
    newer: Annotated[Path | None, Argument(help="A second run, to judge against the first.")] = None,
    only: Annotated[str | None, Option("--set", help="Judge this set alone.")] = None,
    baseline: Baseline = None,
    scores: Annotated[list[str] | None, Option("--score", help="Repeatable. Default: the run's first.")] = None,
    fail_on: Annotated[FailOn, Option(help="When to exit with 1. --margin takes the place of `worse`.")] = "worse",
    min_score: Annotated[float | None, Option(metavar="X", help="Fail if a judged set's score misses X.")] = None,
    margin: Annotated[
        float | None, Option(metavar="D", min=0, help="Fail unless each set is shown to be within D.")
    ] = None,
) -> None:
    """Judge sets against a baseline, or one run against another. The exit code can gate CI."""
    *old, new = runs = [StoredRun(RunFolder(path)) for path in (folder, newer) if path]
    for line in (f"{run.name}: {gap.worded(as_flag)}" for run in runs for gap in gaps_in(run)):
        note(line)
    rules = Rules(baseline, only, fail_on, min_score, margin)
    gates = [gate(next(iter(old), None), new, score, rules) for score in scores or [""]]
    for each in gates:
        for remark in each.notes:
            note(remark)
        show_verdicts(each.verdicts)
        for check in each.checks:
            say(check.note, "green" if check.passed else "bold red")
    if not all(each.passed for each in gates):
        raise Exit(1)


@with_flags(SCORING)
def rescore(folder: Folder, **flags: Any) -> None:
    """Score a run's outputs again, with other scorers."""
    (run := RunFolder(folder)).manifest()
    spec = Spec.of(flags)
    with BackendLoader(spec, note) as backends, progress_line() as show:
        rescoring.rescore(spec, EvalContext(backends, run, on_progress=show))
    show_overview(analyze(StoredRun(run)), str(folder))
