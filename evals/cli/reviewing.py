"""The commands that start from a run folder. Only a scorer may load a model."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

from evals.analysis import gates
from evals.analysis.confidence import automation
from evals.analysis.recommendation import recommend
from evals.analysis.remarks import problems_of
from evals.analysis.results import Results
from evals.analysis.verdicts import between, left_out, within
from evals.backends.loader import BackendLoader
from evals.cli.display import note, progress_line, say, show_results, show_verdicts
from evals.cli.options import SCORING, Accuracy, Baseline, Folder, Score, with_options
from evals.context import EvalContext
from evals.reports.downloads import check_report_target, write_csv, write_preferences, write_report
from evals.reports.formats import FORMATS
from evals.runs import rescoring
from evals.store.folder import RunFolder, explained
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.wording import as_flag


def report(
    folder: Folder,
    out: Annotated[Path | None, Option(help="Where the report goes. Default: report.html in the run folder.")] = None,
    format: Annotated[
        Literal["html", "json", "md", "junit"], Option(help="All but html go to standard output, or to --out.")
    ] = "html",
    by: Annotated[str | None, Option(metavar="COLUMN", help="Add a table for each value of this column.")] = None,
    score: Score = None,
    baseline: Baseline = None,
    accuracy: Accuracy = None,
    chosen: Annotated[str | None, Option("--set", help="The set for --accuracy. Default: the recommended one.")] = None,
) -> None:
    """Print a run's summary, and write it as one HTML file and as CSV; or give it as JSON, Markdown or JUnit."""
    results = Results(RunFolder(folder), as_flag)
    if chosen and accuracy is None:
        raise RequestError("names the set for --accuracy, so give that too", "--set")
    if accuracy is not None:
        name = results.set_named(chosen or recommend(results, score).leader).name
        results.automation = automation(results, name, results.score_named(score), accuracy)
    if format in FORMATS:
        text = FORMATS[format](results, score, baseline, by)
        if out is None:
            return print(text.encode(errors="replace").decode())
        check_report_target(results, out, format)
        with explained(out.parent):
            out.write_text(text + "\n", encoding="utf-8", errors="replace")
        return None
    written = {"html": out or results.folder.report_file, "csv": results.folder.csv_file}
    written |= {"preferences": results.folder.preferences_file} if results.folder.votes() else {}
    if len({path.resolve() for path in written.values()}) < len(written):
        raise RequestError("names another file that this command writes", "--out")
    for kind, path in written.items():
        check_report_target(results, path, kind)
    show_results(results, score, baseline, by)
    with explained(written["html"].parent):
        write_report(results, written["html"], score, baseline, by)
        write_csv(results, written["csv"], score)
        if "preferences" in written:
            write_preferences(results, written["preferences"])
    return note(f"Wrote {', '.join(map(str, written.values()))}")


def compare(
    folder: Folder,
    newer: Annotated[Path | None, Argument(help="A second run, to judge against the first.")] = None,
    only: Annotated[str | None, Option("--set", help="Judge this set alone.")] = None,
    baseline: Baseline = None,
    scores: Annotated[
        list[str] | None, Option("--score", help="A score to judge by. Repeatable. Default: the run's first.")
    ] = None,
    fail_on: Annotated[
        gates.FailOn, Option(help="When to exit with 1. --margin takes the place of `worse`.")
    ] = "worse",
    min_score: Annotated[float | None, Option(metavar="X", help="Fail if a judged set's score misses X.")] = None,
    margin: Annotated[
        float | None, Option(metavar="D", min=0, help="Fail unless each set is shown to be no more than D worse.")
    ] = None,
) -> None:
    """Judge sets against a baseline, or one run against another. The exit code can gate CI."""
    runs = [Results(RunFolder(path), as_flag) for path in (folder, newer) if path]
    for line in (f"{run.name}: {line}" for run in runs for line in problems_of(run)):
        note(line)
    passed = [
        _passes(runs, runs[0].score_named(score), baseline, only, fail_on, min_score, margin)
        for score in scores or [""]
    ]
    if not all(passed):
        raise Exit(1)


def _passes(
    runs: list[Results],
    score: str,
    baseline: str | None,
    only: str | None,
    fail_on: gates.FailOn,
    min_score: float | None,
    margin: float | None,
) -> bool:
    old, new = runs[0] if len(runs) > 1 else None, runs[-1]
    verdicts = between(old, new, score, baseline, only) if old else within(new, score, baseline, only)
    judged = [verdict.set for verdict in verdicts] or [new.set_named(only).name]
    if old:
        judged = [only] if only else new.set_names
        for remark in left_out(old, new, verdicts, judged):
            note(remark)
    needs_pairs = min_score is None or margin is not None or fail_on == "not-better"
    if needs_pairs and (not verdicts or any(verdict.difference.count < 2 for verdict in verdicts)):
        raise RequestError("Nothing to compare: it takes two sets or two runs, with prompts that are scored in both.")
    show_verdicts(verdicts)

    checks = []
    if margin is not None:
        checks += [gates.margin_check(verdict, margin) for verdict in verdicts]
    if min_score is not None:
        checks += [gates.min_score_check(new, name, score, min_score) for name in judged]
    by_set = {verdict.set: verdict for verdict in verdicts}
    complete = [gates.completeness_check(new, name) for name in judged]
    complete += [
        gates.completeness_check(runs[0], name)
        for name in {verdict.baseline_set for verdict in verdicts}
        if not runs[0].is_finished
    ]
    obstacles = [check for check in complete if not check.passed]
    obstacles += [
        check for name in judged for check in gates.finding_checks(new, score, name, by_set.get(name), old, margin or 0)
    ]
    for check in checks + obstacles:
        say(check.message, "green" if check.passed else "bold red")
    if checks or fail_on != "never":
        checks += obstacles
    if margin is None or fail_on != "worse":
        checks += [gates.verdict_check(verdict, fail_on) for verdict in verdicts]
    return all(check.passed for check in checks)


@with_options(SCORING)
def rescore(folder: Folder, **flags: Any) -> None:
    """Score a run's outputs again, with other scorers."""
    run = RunFolder(folder)
    run.manifest()
    spec = Spec.of(flags | {"data": []})
    with BackendLoader(spec, note) as backends, progress_line() as show:
        rescoring.rescore(spec, EvalContext(backends, run, on_progress=show))
    show_results(Results(run, as_flag))
