"""The commands that start from data. Their flags are the keys of a spec."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from evals.analysis.results import Results
from evals.backends.loader import BackendLoader
from evals.cli.config import read_config, read_mapping
from evals.cli.display import note, progress_line, show_results
from evals.cli.options import DATA, MODEL, RUN, SCORING, STOPPING, with_options
from evals.context import EvalContext
from evals.execution import execute, plan_for_folder
from evals.reports.downloads import check_report_target, write_report
from evals.runs.plan import make_plan
from evals.store.folder import RunFolder, explained
from evals.strategies.space import DEFAULT_SPACE
from evals.training.checkpoints import defaults_after, notes_on_earlier_run, spec_of_training
from evals.types.notes import Note
from evals.types.sets import by_name, format_values, given_once, parse_set, parse_values
from evals.types.spec import SHORTHANDS, Spec
from handler_core.errors import RequestError
from handler_core.wording import as_flag, list_names, program


@with_options(DATA)
def cases(**flags: Any) -> None:
    """Print what is understood of a prompt file, one JSON line a case, as the first set would send it."""
    spec, _ = _spec(flags | {"scorers": ["auto"]})
    plan = make_plan(spec, spec.settings())
    for line in plan.notes + plan.scoring.notes:
        note(line)
    note(f"As a config file would say it: mapping: {json.dumps(plan.mapping.stated, ensure_ascii=False)}")
    for case in plan.cases:
        print(json.dumps(case.under(plan.sets[0].recipe).as_json()))


@with_options(DATA, RUN, SCORING, STOPPING, MODEL)
def run(
    sets: Annotated[
        list[str] | None, Option("--set", help="NAME:k=v,k=v. Repeatable; the first is the baseline.")
    ] = None,
    grid: Annotated[list[str] | None, Option(help="k=v1,v2. Repeatable: one set for each combination.")] = None,
    sets_file: Annotated[
        Path | None, Option("--sets", help="A JSON, YAML or TOML file: each set's name to its values.")
    ] = None,
    **flags: Any,
) -> None:
    """Replay a prompt file under several sets, and say which is better.

    A set holds any parameter, and model, endpoint, system, template, shots, prefill, mode, constrain or replies.
    """
    listed = read_mapping(sets_file) if sets_file else {}
    named = by_name([*listed.items(), *map(parse_set, sets or [])])
    _evaluate(*_spec(flags | {"sets": named or None, "grid": grid}))


@with_options(DATA, RUN, SCORING, MODEL)
def tune(
    budget: Annotated[
        int | None, Option(min=1, help="Generated tokens for the search and its confirmation. Default: 100,000.")
    ] = None,
    space: Annotated[
        list[str] | None, Option(help=f"k=low:high or k=a,b. Repeatable. Without references: {' '.join(DEFAULT_SPACE)}")
    ] = None,
    prompt_budget: Annotated[
        int | None, Option(min=1, help="Prompt tokens that the search for a prompt may compute. Default: 200,000.")
    ] = None,
    proposer: Annotated[
        str | None, Option(metavar="MODEL_OR_URL", help="Reads failures and writes instructions. A server's: URL#NAME.")
    ] = None,
    baseline: Annotated[str | None, Option("--set", help="NAME:k=v,k=v: the set to beat, and to start from.")] = None,
    **flags: Any,
) -> None:
    """Search for a better prompt, or in --space for better values, and test the winner on prompts held back."""
    config = _config(flags)
    if not isinstance(search := config.get("tune") or {}, dict):
        raise RequestError("should be an object with budget and space", "tune")
    given = {"budget": budget, "space": space, "prompt_budget": prompt_budget}
    search |= {name: value for name, value in given.items() if value}
    sets = [baseline or "baseline"] if baseline or "sets" not in config else None
    _evaluate(*_spec(flags | {"tune": search, "sets": sets, "proposer": proposer}))


@with_options(DATA, RUN, SCORING, STOPPING)
def checkpoints(
    training: Annotated[Path, Argument(metavar="TRAINING_DIR", help="The folder that holds checkpoint-N.")],
    base: Annotated[
        str | None, Option(help="The model that the training started from. Default: the one it names.")
    ] = None,
    **flags: Any,
) -> None:
    """Say which checkpoint of a training to ship. Run again, it does only the new ones."""
    config = _config(flags)
    of_training, notes = spec_of_training(training, base or config.get("base"))
    if replaced := sorted(config.keys() & of_training.keys() - {"base", "checkpoints"}):
        notes.append(Note(f"The training's checkpoints take the place of the config's {list_names(replaced)}."))
    out = flags.get("out") or config.get("out")
    earlier = RunFolder(Path(out)).manifest() if out and RunFolder(Path(out)).exists else None
    spec, out = _spec(flags | of_training, defaults=defaults_after(earlier), unused=["base"])
    if earlier:
        notes += notes_on_earlier_run(earlier, training, spec)
    results = _evaluate(spec, out, notes)
    check_report_target(results, curves := results.folder.report_file, "html")
    with explained(results.folder.path):
        write_report(results, curves)
    note(f"The curves are in {curves}")


def _config(flags: dict[str, Any]) -> dict[str, Any]:
    return read_config(flags["config"]) if flags["config"] else {}


def _spec(
    flags: dict[str, Any], defaults: Mapping[str, Any] = {}, unused: Sequence[str] = ()
) -> tuple[Spec, Path | None]:
    """With the run folder. Flags win over the config file, and that over the defaults."""
    config = _config(flags)
    out = flags.get("out") or config.get("out")
    keys = {name: value for name, value in flags.items() if name in (*Spec.model_fields, *SHORTHANDS) and value != []}
    for name in ("template", "prefill"):
        keys[name] = keys[name] and keys[name].replace("\\n", "\n")
    if keys.get("common"):
        keys["common"] = given_once([pair for text in keys["common"] for pair in parse_values(text).items()])
    if keys["shots"] and keys["shots"].isdecimal():
        keys["shots"] = int(keys["shots"])
    if not (keys["data"] or config.get("data")):
        raise RequestError("Name a prompt file, or give `data` in --config.")
    config |= dict.fromkeys(["out", "progress", *unused])
    return Spec.of(defaults, config, keys | {"system": keys["system"] or None}), Path(out) if out else None


def _evaluate(spec: Spec, out: Path | None, notes: Sequence[Note] = ()) -> Results:
    if out is None:
        raise RequestError("Name the run folder with --out, or give `out` in --config.")
    folder = RunFolder(out)
    plan = plan_for_folder(spec, folder)
    plan = replace(plan, notes=[*notes, *plan.notes])
    for line in plan.notes:
        note(line)
    for eval_set in plan.sets if len(plan.sets) > 1 and not spec.checkpoints else ():
        note(f"Set {eval_set.name}: {format_values(eval_set.values)[:200] or 'the defaults'}")
    with BackendLoader(plan.spec, note) as backends, progress_line() as show:
        progress = execute(plan, EvalContext(backends, folder, on_progress=show), keep_other_sets=True)
    if not spec.tune:
        note(str(progress))
    results = Results(folder, as_flag)
    results.raise_if_all_failed()
    show_results(results, noted=plan.notes)
    note(f"For the outputs side by side: {program()} report {out}")
    return results
