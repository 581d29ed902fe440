"""The options that several commands share, each group as the function that makes something of them."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from evals.backends import Backend
from evals.backends.cluster import RayBackend
from evals.backends.endpoint import KEY_VARIABLE, EndpointBackend
from evals.cli.display import note
from evals.datasets import EXAMPLE, PromptSet, ReadOptions, read_cases
from handler_core.errors import RequestError
from handler_core.profiles import load_profile
from handler_core.settings import Settings

Folder = Annotated[Path, Argument(help="A run folder.", show_default=False)]
Out = Annotated[Path, Option(help="The run folder. What it already holds is not generated again.")]
Seed = Annotated[int, Option(min=0, help="The seeds of all outputs derive from this one.")]
Scorers = Annotated[
    list[str] | None,
    Option(
        "--scorer",
        help="exact, contains, regex[:PATTERN], number, f1, chrf, json, json_schema, tests or FILE.py:FUNCTION. "
        "Repeatable; the first decides. Default: chosen from the file.",
    ),
]
RunTests = Annotated[
    bool, Option("--run-tests", help="Run the model's code against the file's tests, on this machine.")
]
Score = Annotated[str | None, Option(help="The score to judge by. Default: the run's first.")]
Baseline = Annotated[str | None, Option(help="The set to compare against. Default: the first.")]


def _reading(help: str, *names: str, **others: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="Reading the file", **others)


def _model(help: str, *names: str, **others: Any) -> Any:
    return Option(*names, help=help, rich_help_panel="The model", **others)


Profile = Annotated[str | None, _model("The handler profile whose defaults apply: a name or a file.")]


def prompt_set(
    file: Annotated[Path, Argument(help="JSONL, JSON, CSV, TSV or text; `example` for the built-in set.")],
    limit: Annotated[int | None, _reading("Only the first N prompts.", min=1)] = None,
    prompt_field: Annotated[str | None, _reading("The field that holds the prompt.")] = None,
    reference_field: Annotated[str | None, _reading("The field that holds the right answer.")] = None,
    id_field: Annotated[str | None, _reading("The field that names a row.")] = None,
    template: Annotated[str | None, _reading(r"Build the prompt from fields: 'Q: {question}\nA:'.")] = None,
    system: Annotated[str | None, _reading("A system prompt for every row.")] = None,
    mode: Annotated[Literal["auto", "chat", "raw"], _reading("Send prompts as chat or as raw text.")] = "auto",
    skip_bad_rows: Annotated[bool, _reading("Go on without rows that cannot be read.", "--skip-bad-rows")] = False,
    profile: Profile = None,
) -> PromptSet:
    settings = Settings.read(profile=profile)
    template = template and template.replace("\\n", "\n")
    options = ReadOptions(
        prompt_field,
        reference_field,
        id_field,
        template,
        system,
        mode,
        limit,
        skip_bad_rows,
        load_profile(settings.profile),
    )
    found = read_cases(EXAMPLE if str(file) == "example" and not file.exists() else file, options, settings)
    if found.faults:
        note(f"Skipped:\n{found.describe_faults()}")
    return found


def backend_opener(
    model: Annotated[str | None, _model("A Hub id or a folder; with --endpoint, the server's name for it.")] = None,
    revision: Annotated[str | None, _model("The model's branch, tag or commit.")] = None,
    adapter: Annotated[list[str] | None, _model("NAME=ID_OR_DIR, which a set picks as adapter=NAME.")] = None,
    dtype: Annotated[str | None, _model("auto, float32, bfloat16 or float16.")] = None,
    profile: Profile = None,
    endpoint: Annotated[str | None, _model(f"A server's URL (…/v1 for OpenAI's API). Key: {KEY_VARIABLE}.")] = None,
    concurrency: Annotated[int, _model("Requests at one time to --endpoint.", min=1)] = 8,
    ray: Annotated[str | None, _model("A Ray cluster's address, or `local`.")] = None,
    workers: Annotated[int | None, _model("Engines on the cluster. Default: one a GPU, else by CPUs.", min=1)] = None,
) -> Callable[[], Backend]:
    """Loading waits until everything cheaper has been checked."""
    if endpoint and (ray or adapter or dtype or revision):
        raise RequestError(
            "the server has loaded its model; leave out --ray, --adapter, --dtype and --revision", "--endpoint"
        )
    settings = Settings.read(model=model, revision=revision, adapters=adapter, dtype=dtype, profile=profile)

    def open_backend() -> Backend:
        if endpoint:
            return EndpointBackend(endpoint, model, concurrency)
        note(f"Loading {settings.model}")
        if ray:
            return RayBackend(ray, settings, workers)
        from evals.backends.local import LocalBackend  # these import torch, which takes seconds
        from handler_core.core import Core

        return LocalBackend(Core(settings))

    return open_backend


@dataclass(frozen=True)
class Group:
    """In `Annotated`, it stands for all the options of `make`, and the command gets what `make` returns."""

    make: Callable[..., Any]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    groups: dict[str, Callable[..., Any]] = {}
    parameters: dict[str, inspect.Parameter] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        marker = getattr(parameter.annotation, "__metadata__", [None])[0]
        if isinstance(marker, Group):
            groups[name] = marker.make
        parameters |= inspect.signature(marker.make).parameters if isinstance(marker, Group) else {name: parameter}

    def call(function: Callable[..., Any], values: dict[str, Any]) -> Any:
        return function(**{name: values[name] for name in inspect.signature(function).parameters})

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        call(command, values | {name: call(make, values) for name, make in groups.items()})

    expanded.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters.values()])  # type: ignore[attr-defined]
    expanded.__annotations__ = {name: each.annotation for name, each in parameters.items()}
    return expanded


Prompts = Annotated[PromptSet, Group(prompt_set)]
OpenBackend = Annotated[Callable[[], Backend], Group(backend_opener)]
