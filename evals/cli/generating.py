"""The commands that start from a prompt file."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from evals.analysis.results import Results
from evals.cli.display import note, progress_line, say, show_results
from evals.cli.options import OpenBackend, Out, Prompts, RunTests, Scorers, Seed, with_groups
from evals.runs import runner, tuning
from evals.runs.folder import RunFolder
from evals.runs.plan import Plan
from evals.runs.runner import EvalContext
from evals.scorers import Scoring
from evals.sets import combine, parse_set, parse_values, read_sets
from handler_core.errors import HandlerError


@with_groups
def cases(prompts: Prompts) -> None:
    """Print what is understood of a prompt file, one JSON line a case."""
    for case in prompts.cases:
        print(json.dumps(case.as_json()))


@with_groups
def run(
    prompts: Prompts,
    open_backend: OpenBackend,
    out: Out,
    named: Annotated[
        list[str] | None, Option("--set", help="NAME:k=v,k=v. Repeatable; the first is the baseline.")
    ] = None,
    grid: Annotated[list[str] | None, Option(help="k=v1,v2. Repeatable: one set for each combination.")] = None,
    sets_file: Annotated[
        Path | None, Option("--sets", help="A JSON or TOML file: each set's name to its values.")
    ] = None,
    common: Annotated[str, Option(help="k=v,k=v that every set starts from.")] = "",
    repeats: Annotated[int, Option(min=1, help="Samples of each prompt under each set.")] = 1,
    seed: Seed = 0,
    scorers: Scorers = None,
    run_tests: RunTests = False,
) -> None:
    """Replay a prompt file under parameter sets, and say which is better."""
    listed = [*(read_sets(sets_file) if sets_file else []), *map(parse_set, named or [])]
    plan = Plan(prompts.name, prompts.cases, combine(listed, grid or [], parse_values(common)), repeats, seed)
    scoring = Scoring.choose(scorers or [], prompts.cases, run_tests=run_tests, own_code=True)
    folder, backend = RunFolder(out), open_backend()
    with progress_line() as show:
        progress = runner.run(plan, EvalContext(backend, folder, scoring, on_progress=show), keep_other_sets=True)
    note(str(progress))
    results = Results(folder)
    if progress.failed == progress.total:
        raise HandlerError(f"Every output failed. The first: {results.outputs[0].error}")
    show_results(results)
    note(f"For the outputs side by side: handler-eval report {out}")


@with_groups
def tune(
    prompts: Prompts,
    open_backend: OpenBackend,
    out: Out,
    budget: Annotated[int, Option(min=1, help="Generated tokens for the search and its confirmation.")] = 100_000,
    space: Annotated[
        list[str] | None, Option(help=f"k=low:high or k=a,b. Repeatable. Default: {' '.join(tuning.DEFAULT_SPACE)}")
    ] = None,
    baseline: Annotated[str, Option("--set", help="NAME:k=v,k=v: the set to beat, and to start from.")] = "baseline",
    seed: Seed = 0,
    scorers: Scorers = None,
    run_tests: RunTests = False,
) -> None:
    """Search for better parameters, then test the winner on prompts that the search never saw."""
    plan, ranges = Plan(prompts.name, prompts.cases, [parse_set(baseline)], seed=seed), tuning.parse_space(space or [])
    scoring = Scoring.choose(scorers or [], prompts.cases, run_tests=run_tests, own_code=True)
    folder, backend = RunFolder(out), open_backend()
    with progress_line() as show:
        conclusion = tuning.tune(plan, EvalContext(backend, folder, scoring, on_progress=show), budget, ranges)
    show_results(Results(folder))
    say(str(conclusion), "bold")
