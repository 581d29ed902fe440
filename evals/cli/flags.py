"""Makes flags of the options, and a spec of the flags. A flag that is not given is None, so a config's stands."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from typer import Argument, Option

from evals.cli.config import read_config
from evals.scorers import BUILT_IN
from evals.types.options import OPTIONS, Options
from evals.types.sets import given_once, parse_values
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.wording import flag_of

Command = Callable[..., None]
Data = Annotated[
    str | None, Argument(metavar="FILE", help="A data file, a dataset's Hub id or folder, `example` or `general`.")
]
Config = Annotated[Path | None, Option(help="A YAML or TOML file of options. Flags win.")]
Folder = Annotated[Path, Argument(help="A run folder.", show_default=False)]
Score = Annotated[str | None, Option(help="The score to judge by. Default: the run's first.")]
Chosen = Annotated[str | None, Option("--set", help="The set. Default: the recommended one.")]
Accuracy = Annotated[
    float | None, Option(metavar="X", help="Find the confidence from which answers are this accurate.")
]
Fallback = Annotated[str | None, Option(metavar="SET", help="The set that answers where the first is unsure.")]
Baseline = Annotated[str | None, Option(help="The set to compare against. Default: the first.")]

_SCORERS = f" {', '.join(BUILT_IN)}, auto, regex:PATTERN, judge:RUBRIC, pairwise or FILE.py:FUNCTION."


def with_flags(*groups_and_names: str) -> Callable[[Command], Command]:
    """Add the flags of these options to a command, which gets them as keywords."""

    def extended(command: Command) -> Command:
        signature = inspect.signature(command)
        *own, _keywords = signature.parameters.values()
        names = [name for name, option in OPTIONS.items() if {name, option.group} & {*groups_and_names}]
        command.__signature__ = signature.replace(parameters=[*own, *map(_flag, names)])  # type: ignore[attr-defined]
        return command

    return extended


def _flag(name: str) -> inspect.Parameter:
    option, field = OPTIONS[name], Options.model_fields[name]
    kind = _typed_as(field.annotation)
    default = f" Default: {field.default:,}." if type(field.default) in (int, float) else ""
    text = (
        option.help + default + (_SCORERS if name == "scorers" else "") + (" Repeatable." if kind == list[str] else "")
    )
    flag = Option(flag_of(name), help=text, metavar=option.metavar, rich_help_panel=option.group, show_default=False)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, flag]
    )


def _typed_as(annotation: Any) -> Any:
    """Return the type of an option's flag. A list or a mapping is given by repeating the flag."""
    is_union = get_origin(annotation) in (Union, UnionType)
    first = next(kind for kind in get_args(annotation) if kind is not NoneType) if is_union else annotation
    if get_origin(first) in (list, dict):
        return list[str]
    return first if first in (bool, int, float) or get_origin(first) is Literal else str


def options_of(config: Path | None) -> dict[str, Any]:
    return read_config(config) if config else {}


def spec_of(
    flags: dict[str, Any], config: dict[str, Any], defaults: Mapping[str, Any] = {}, unused: Sequence[str] = ()
) -> Spec:
    """Flags win over the config file, and that over the defaults."""
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    given |= {name: given[name].replace("\\n", "\n") for name in ("template", "prefill") if name in given}
    given["system"] = given.get("system") or None
    if "common" in given:
        given["common"] = given_once([pair for text in given["common"] for pair in parse_values(text).items()])
    if given.get("shots", "").isdecimal():
        given["shots"] = int(given["shots"])
    if "mapping" in given:
        try:
            given["mapping"] = json.loads(given["mapping"])
        except ValueError:
            raise RequestError('should be JSON, such as {"context": "passage"}', "--mapping") from None
    if not (given.get("data") or config.get("data")):
        raise RequestError("Name a prompt file, or give `data` in --config.")
    return Spec.of(defaults, config | dict.fromkeys(["progress", *unused]), given)
