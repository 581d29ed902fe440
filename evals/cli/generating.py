"""The commands that start from data. Their flags are the keys of a spec."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from evals.analysis.results import Results
from evals.backends.loader import BackendLoader
from evals.cli import options
from evals.cli.config import read_config, read_mapping
from evals.cli.display import note, progress_line, show_results
from evals.execution import execute, plan_for_folder
from evals.reports.downloads import write_report
from evals.runs.context import EvalContext
from evals.runs.plan import make_plan
from evals.store.folder import RunFolder, explained
from evals.strategies.tuning import DEFAULT_SPACE, Tuning
from evals.training.checkpoints import notes_on_earlier_run, spec_of_training
from evals.types.sets import by_name, parse_set, parse_values
from evals.types.spec import SHORTHANDS, Spec
from handler_core.errors import RequestError


def cases(
    data: options.Data = None,
    config: options.Config = None,
    limit: options.Limit = None,
    prompt_field: options.PromptField = None,
    reference_field: options.ReferenceField = None,
    id_field: options.IdField = None,
    answer_as: options.AnswerAs = None,
    split: options.Split = None,
    subset: options.Subset = None,
    skip_bad_rows: options.SkipBadRows = None,
    template: options.Template = None,
    system: options.System = None,
    shots: options.Shots = None,
    prefill: options.Prefill = None,
    mode: options.Mode = None,
    profile: options.Profile = None,
) -> None:
    """Print what is understood of a prompt file, one JSON line a case, as the first set would send it."""
    spec, _ = _spec(locals() | {"scorers": ["auto"]})
    plan = make_plan(spec, spec.settings())
    for line in plan.notes + plan.scoring.notes:
        note(line)
    for case in plan.cases:
        print(json.dumps(case.under(plan.sets[0].recipe).as_json()))


def run(
    data: options.Data = None,
    out: options.Out = None,
    config: options.Config = None,
    sets: Annotated[
        list[str] | None, Option("--set", help="NAME:k=v,k=v. Repeatable; the first is the baseline.")
    ] = None,
    grid: Annotated[list[str] | None, Option(help="k=v1,v2. Repeatable: one set for each combination.")] = None,
    sets_file: Annotated[
        Path | None, Option("--sets", help="A JSON, YAML or TOML file: each set's name to its values.")
    ] = None,
    repeats: Annotated[int | None, Option(min=1, help="Samples of each prompt under each set. Default: 1.")] = None,
    until_sure: options.UntilSure = None,
    margin: options.Margin = None,
    budget: options.Budget = None,
    limit: options.Limit = None,
    prompt_field: options.PromptField = None,
    reference_field: options.ReferenceField = None,
    id_field: options.IdField = None,
    answer_as: options.AnswerAs = None,
    split: options.Split = None,
    subset: options.Subset = None,
    skip_bad_rows: options.SkipBadRows = None,
    template: options.Template = None,
    system: options.System = None,
    shots: options.Shots = None,
    prefill: options.Prefill = None,
    mode: options.Mode = None,
    profile: options.Profile = None,
    common: options.Common = None,
    seed: options.Seed = None,
    scorers: options.Scorers = None,
    run_tests: options.RunTests = None,
    judge: options.Judge = None,
    train: options.Train = None,
    model: options.Model = None,
    revision: options.Revision = None,
    base: options.Base = None,
    adapters: options.Adapters = None,
    dtype: options.Dtype = None,
    quantization: options.Quantization = None,
    endpoint: options.Endpoint = None,
    concurrency: options.Concurrency = None,
    ray: options.Ray = None,
    workers: options.Workers = None,
) -> None:
    """Replay a prompt file under several sets, and say which is better.

    A set holds any parameter, and model, endpoint, system, template, shots, prefill or mode.
    """
    flags = dict(locals())
    listed = read_mapping(flags.pop("sets_file")) if sets_file else {}
    _evaluate(*_spec(flags | {"sets": by_name([*listed.items(), *map(parse_set, sets or [])]) or None}))


def tune(
    data: options.Data = None,
    out: options.Out = None,
    config: options.Config = None,
    budget: Annotated[
        int | None, Option(min=1, help="Generated tokens for the search and its confirmation. Default: 100,000.")
    ] = None,
    space: Annotated[
        list[str] | None, Option(help=f"k=low:high or k=a,b. Repeatable. Default: {' '.join(DEFAULT_SPACE)}")
    ] = None,
    baseline: Annotated[str | None, Option("--set", help="NAME:k=v,k=v: the set to beat, and to start from.")] = None,
    limit: options.Limit = None,
    prompt_field: options.PromptField = None,
    reference_field: options.ReferenceField = None,
    id_field: options.IdField = None,
    answer_as: options.AnswerAs = None,
    split: options.Split = None,
    subset: options.Subset = None,
    skip_bad_rows: options.SkipBadRows = None,
    template: options.Template = None,
    system: options.System = None,
    shots: options.Shots = None,
    prefill: options.Prefill = None,
    mode: options.Mode = None,
    profile: options.Profile = None,
    common: options.Common = None,
    seed: options.Seed = None,
    scorers: options.Scorers = None,
    run_tests: options.RunTests = None,
    judge: options.Judge = None,
    train: options.Train = None,
    model: options.Model = None,
    revision: options.Revision = None,
    base: options.Base = None,
    adapters: options.Adapters = None,
    dtype: options.Dtype = None,
    quantization: options.Quantization = None,
    endpoint: options.Endpoint = None,
    concurrency: options.Concurrency = None,
    ray: options.Ray = None,
    workers: options.Workers = None,
) -> None:
    """Search for a better set, then test the winner on prompts that the search never saw."""
    flags = dict(locals())
    stated = read_config(config) if config else {}
    search = {name: value for name in ("budget", "space") if (value := flags.pop(name))}
    flags["sets"] = [flags.pop("baseline") or "baseline"] if baseline or "sets" not in stated else None
    if not isinstance(in_config := stated.get("tune") or {}, dict):
        raise RequestError("should be an object with budget and space", "tune")
    _evaluate(*_spec(flags | {"tune": in_config | search}))


def checkpoints(
    training: Annotated[Path, Argument(metavar="TRAINING_DIR", help="The folder that holds checkpoint-N.")],
    data: options.Data = None,
    out: options.Out = None,
    train: options.Train = None,
    config: options.Config = None,
    repeats: Annotated[int | None, Option(min=1, help="Samples of each prompt. Default: 1.")] = None,
    until_sure: options.UntilSure = None,
    margin: options.Margin = None,
    budget: options.Budget = None,
    limit: options.Limit = None,
    prompt_field: options.PromptField = None,
    reference_field: options.ReferenceField = None,
    id_field: options.IdField = None,
    answer_as: options.AnswerAs = None,
    split: options.Split = None,
    subset: options.Subset = None,
    skip_bad_rows: options.SkipBadRows = None,
    template: options.Template = None,
    system: options.System = None,
    shots: options.Shots = None,
    prefill: options.Prefill = None,
    mode: options.Mode = None,
    profile: options.Profile = None,
    common: options.Common = None,
    seed: options.Seed = None,
    scorers: options.Scorers = None,
    run_tests: options.RunTests = None,
    judge: options.Judge = None,
    base: Annotated[
        str | None, Option(help="The model that the training started from. Default: the one it names.")
    ] = None,
    dtype: options.Dtype = None,
    quantization: options.Quantization = None,
) -> None:
    """Say which checkpoint of a training to ship. Run again, it does only the new ones."""
    flags = dict(locals())
    given, notes = spec_of_training(training, flags.pop("base"))
    spec, out = _spec(flags | given)
    if out and RunFolder(out).exists:
        notes += notes_on_earlier_run(RunFolder(out).manifest(), training, spec)
    results = _evaluate(spec, out, notes)
    with explained(results.folder.path):
        write_report(results, curves := results.folder.path / "report.html")
    note(f"The curves are in {curves}")


def _spec(flags: dict[str, Any]) -> tuple[Spec, Path | None]:
    """With the run folder. Flags win over the config file."""
    stated = read_config(flags["config"]) if flags["config"] else {}
    out = flags.get("out") or stated.get("out")
    given = {name: value for name, value in flags.items() if name in (*Spec.model_fields, *SHORTHANDS) and value != []}
    for name in ("template", "prefill"):
        given[name] = given[name] and given[name].replace("\\n", "\n")
    if given.get("common"):
        given["common"] = {name: value for each in given["common"] for name, value in parse_values(each).items()}
    if given["shots"] and given["shots"].isdecimal():
        given["shots"] = int(given["shots"])
    if not (given["data"] or stated.get("data")):
        raise RequestError("Name a prompt file, or give `data` in --config.")
    spec = Spec.of(stated | {"out": None, "progress": None}, given | {"system": given["system"] or None})
    return spec, Path(out) if out else None


def _evaluate(spec: Spec, out: Path | None, notes: Sequence[str] = ()) -> Results:
    if out is None:
        raise RequestError("Name the run folder with --out, or give `out` in --config.")
    folder = RunFolder(out)
    plan = plan_for_folder(spec, folder)
    plan = replace(plan, notes=[*notes, *plan.notes])
    for line in plan.notes:
        note(line)
    with BackendLoader(plan.spec, note) as backends, progress_line() as show:
        outcome = execute(plan, EvalContext(backends, folder, on_progress=show), keep_other_sets=True)
    if not isinstance(outcome, Tuning):
        note(str(outcome))
    results = Results(folder)
    results.raise_if_all_failed()
    show_results(results)
    note(f"For the outputs side by side: handler-eval report {out}")
    return results
