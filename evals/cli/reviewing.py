"""The commands that start from a run folder. Only `export --verify` loads a model."""

from pathlib import Path
from typing import Annotated, Literal

from rapidfuzz.distance import Prefix
from typer import Argument, Exit, Option

from evals import export as exporting
from evals.analysis import report as reporting
from evals.analysis.downloads import write_csv, write_preferences
from evals.analysis.results import Results
from evals.analysis.verdicts import between, within
from evals.cli.display import note, say, show_results, show_verdicts
from evals.cli.options import Baseline, Folder, RunTests, Score, Scorers
from evals.export.verify import verify as replay
from evals.runs import runner
from evals.runs.folder import RunFolder, explained
from evals.scorers import Scoring
from handler_core.errors import RequestError


def report(
    folder: Folder,
    out: Annotated[Path | None, Option(help="Where the HTML goes. Default: report.html in the run folder.")] = None,
    score: Score = None,
    baseline: Baseline = None,
) -> None:
    """Print a run's summary, and write it as one HTML file and as CSV."""
    results = Results(RunFolder(folder))
    show_results(results, score, baseline)
    written = [out or folder / "report.html", folder / "results.csv"]
    with explained(written[0].parent):
        written[0].write_text(reporting.report(results, score, baseline), encoding="utf-8")
        write_csv(results, written[1])
        if results.folder.votes():
            written.append(folder / "preferences.jsonl")
            write_preferences(results, written[-1])
    note(f"Wrote {', '.join(map(str, written))}")


def compare(
    folder: Folder,
    newer: Annotated[Path | None, Argument(help="A second run, to judge against the first.")] = None,
    only: Annotated[str | None, Option("--set", help="Judge this set alone.")] = None,
    baseline: Baseline = None,
    score: Score = None,
    fail_on: Annotated[Literal["worse", "not-better", "never"], Option(help="When to exit with 1.")] = "worse",
) -> None:
    """Judge sets against a baseline, or one run against another. The exit code can gate CI."""
    runs = [Results(RunFolder(path)) for path in (folder, newer) if path]
    verdicts = between(runs[0], runs[1], score, baseline, only) if newer else within(runs[0], score, baseline, only)
    for line in (f"{run.name}: {line}" for run in runs for line in run.problems):
        note(line)
    if not verdicts or any(verdict.difference.count < 2 for verdict in verdicts):
        raise RequestError("Nothing to compare: it takes two sets or two runs, with prompts that are scored in both.")
    show_verdicts(verdicts)
    failing = {"worse": ("worse",), "not-better": ("worse", "unclear"), "never": ()}[fail_on]
    if any(verdict.outcome in failing for verdict in verdicts):
        raise Exit(1)


def rescore(folder: Folder, scorers: Scorers = None, run_tests: RunTests = False) -> None:
    """Score a run's outputs again, with other scorers."""
    run = RunFolder(folder)
    run.manifest()
    runner.rescore(run, Scoring.choose(scorers or [], run.cases(), run_tests=run_tests, own_code=True))
    show_results(Results(run))


def export(
    folder: Folder,
    out: Annotated[Path, Option(help="A new or empty folder.")],
    to: Annotated[Literal["endpoint", "space", "generation-config"], Option(help="What to make.")] = "endpoint",
    chosen: Annotated[str | None, Option("--set", help="The set to ship. Default: the highest score.")] = None,
    verify: Annotated[bool, Option("--verify", help="Replay some outputs through the export.")] = False,
) -> None:
    """Turn a set of a run into an Inference Endpoints folder, a Space or a generation_config.json."""
    if verify and to == "generation-config":
        raise RequestError("needs a handler to replay through: use --to endpoint or --to space", "--verify")
    results = Results(RunFolder(folder))
    manifest = results.manifest
    spec = exporting.ExportSpec(
        manifest.model, manifest.origin, results.set_named(chosen) if chosen else results.best_set()
    )
    notes = exporting.export(spec, to, out)
    say(f"Exported the set {spec.chosen.name} to {out}.", "bold")
    if own := {name for case in results.cases.values() for name in case.parameters} - spec.chosen.parameters.keys():
        notes.insert(0, f"The prompt file's rows set {', '.join(sorted(own))} themselves; a request must do so too.")
    for line in notes:
        say(line)
    if verify:
        replays = replay(results, spec, out)
        differing = [each for each in replays if each.evaluated != each.exported]
        say(f"{len(replays) - len(differing)} of {len(replays)} replayed outputs match the run.", "bold")
        for each in differing:
            at = Prefix.similarity(each.evaluated, each.exported)
            was, now = each.evaluated[at:][:40], each.exported[at:][:40]
            say(f"  case {each.case_id}, from character {at}: {was!r} became {now!r}")
        if differing and manifest.model.dtype != "float32":
            say(
                "In 16 bits, the batch's shape moves logits a little, and texts may part. Only float32 repeats exactly."
            )
        if differing:
            raise Exit(1)
