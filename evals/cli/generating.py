"""The commands that start from data. Their flags are the options of a spec."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from evals.analysis import analyze
from evals.backends.loader import BackendLoader
from evals.cli.config import read_mapping
from evals.cli.display import note, progress_line
from evals.cli.flags import Config, Data, options_of, spec_of, with_flags
from evals.cli.overview import show_overview
from evals.cli.reviewing import write_files
from evals.context import EvalContext
from evals.execution import execute
from evals.runs.plan import Plan, make_plan
from evals.runs.rerun import plan_in_folder
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from evals.training.checkpoints import base_of, defaults_after, notes_on_earlier_run, spec_of_training
from evals.types.notes import Note
from evals.types.options import COMPARING, MODEL, READING, RECIPE, RUN, SCORING, SEARCH
from evals.types.sets import by_name, parse_set
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.wording import list_names, shortened

_NAMED_SETS = 4


@with_flags(READING, RECIPE, "profile")
def cases(data: Data = None, config: Config = None, **flags: Any) -> None:
    """Print what is understood of a prompt file, one JSON line a case, as the first set would send it."""
    spec = spec_of(flags | {"data": data, "scorers": ["auto"]}, options_of(config))
    plan = make_plan(spec, spec.settings())
    for line in plan.notes + plan.scoring.notes:
        note(line)
    note(f"As a config file would say it: mapping: {json.dumps(plan.mapping.stated, ensure_ascii=False)}")
    for case in plan.cases:
        print(json.dumps(case.under(plan.sets[0].recipe).as_json()))


@with_flags(READING, RECIPE, RUN, SCORING, COMPARING, MODEL)
def run(
    data: Data = None,
    sets: Annotated[
        list[str] | None, Option("--set", help="NAME:k=v,k=v. Repeatable; the first is the baseline.")
    ] = None,
    sets_file: Annotated[Path | None, Option("--sets", help="A JSON, YAML or TOML file of names and values.")] = None,
    config: Config = None,
    **flags: Any,
) -> None:
    """Replay a prompt file under several sets, and say which is better.

    A set holds any parameter, and model, endpoint, system, template, shots, prefill, mode, constrain or replies.
    """
    named = by_name([*(read_mapping(sets_file) if sets_file else {}).items(), *map(parse_set, sets or [])])
    _evaluate(spec_of(flags | {"data": data, "sets": named or None}, options_of(config)))


@with_flags(READING, RECIPE, RUN, SCORING, SEARCH, "budget", MODEL)
def tune(
    data: Data = None,
    baseline: Annotated[str | None, Option("--set", help="NAME:k=v,k=v: the set to beat, and to start from.")] = None,
    config: Config = None,
    **flags: Any,
) -> None:
    """Search for a better prompt, or in --space for better values, and test the winner on prompts held back."""
    options = options_of(config)
    sets = [baseline or "baseline"] if baseline or "sets" not in options else None
    _evaluate(spec_of(flags | {"data": data, "tune": True, "sets": sets}, options))


@with_flags(
    READING,
    RECIPE,
    RUN,
    SCORING,
    "repeats",
    "until_sure",
    "margin",
    "budget",
    "base",
    "dtype",
    "quantization",
    "profile",
)
def checkpoints(
    training: Annotated[Path, Argument(metavar="TRAINING_DIR", help="The folder that holds checkpoint-N.")],
    data: Data = None,
    sets: Annotated[
        list[str] | None,
        Option("--set", help="NAME:k=v,k=v: a set to compare with, such as logged replies. Repeatable."),
    ] = None,
    config: Config = None,
    **flags: Any,
) -> None:
    """Say which checkpoint of a training to ship. Run again, it does only the new ones."""
    options = options_of(config)
    folder = RunFolder(Path(flags["out"] or options.get("out") or ""))
    earlier = StoredRun(folder) if folder.exists else None
    of_training, notes = spec_of_training(training, flags.pop("base") or options.get("base") or base_of(earlier))
    named = [*map(parse_set, sets or [])]
    of_training["sets"] = by_name([*named, *of_training["sets"].items()])  # so the first of them is the baseline
    if replaced := sorted(options.keys() & of_training.keys() - {"base", "checkpoints"}):
        notes.append(Note(f"The training's checkpoints take the place of the config's {list_names(replaced)}."))
    spec = spec_of(flags | of_training | {"data": data}, options, defaults_after(earlier), unused=["base"])
    stored = _evaluate(spec, notes + (notes_on_earlier_run(earlier, training, spec) if earlier else []))
    write_files(stored, analyze(stored), {"html": stored.folder.report_file})
    note(f"The curves are in {stored.folder.report_file}")


def _evaluate(spec: Spec, notes: Sequence[Note] = ()) -> StoredRun:
    if not spec.out:
        raise RequestError("Name the run folder with --out, or give `out` in --config.")
    folder = RunFolder(Path(spec.out))
    plan = plan_in_folder(spec, folder)
    plan = replace(plan, notes=[*notes, *plan.notes])
    said = [*plan.notes, *_on_sets(plan)]
    for line in said:
        note(line)
    with BackendLoader(plan.spec, note) as backends, progress_line() as show:
        progress = execute(plan, EvalContext(backends, folder, on_progress=show), keep_other_sets=True)
    if not spec.tune:
        note(str(progress))
    (stored := StoredRun(folder)).raise_if_all_failed()
    show_overview(analyze(stored), spec.out, said)
    return stored


def _on_sets(plan: Plan) -> list[Note]:
    """Name the sets before the work starts, so that a grid that was split otherwise than meant can be stopped."""
    names = shortened([eval_set.name for eval_set in plan.sets[:_NAMED_SETS]], 44)
    more = f"; and {len(plan.sets) - len(names):,} more" if len(plan.sets) > len(names) else ""
    return [Note(f"Sets: {'; '.join(names)}{more}")] if len(names) > 1 and not plan.spec.checkpoints else []
