"""Parameter sets: named ones, grids, and files of them."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from evals.datasets.rows import read_text
from handler_core.errors import RequestError
from handler_core.params import ALIASES, clean, is_parameter
from handler_core.prompts import valid_text

_MAX_SETS = 1000
_TEXT_VALUED = ("system", "regex", "adapter", "stop", "stop_strings", "choices", "avoid")
_STRING = r'"(?:[^"\\]|\\.)*"'


class ParameterSet(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    parameters: dict[str, Any] = {}
    system: str | None = None

    @classmethod
    def of(cls, name: str, values: object) -> "ParameterSet":
        """`values` holds parameters, and perhaps `system`."""
        try:
            if not isinstance(values, Mapping):
                raise RequestError("should be an object of names and values")
            system = values.get("system")
            parameters = clean({key: value for key, value in values.items() if key != "system"})
            if parameters.pop("n", 1) != 1:
                raise RequestError("use repeats for more samples", "n")
            return cls(
                name=valid_text(name, "name"), parameters=parameters, system=system and valid_text(system, "system")
            )
        except RequestError as error:
            raise RequestError(str(error), f"set {ascii(name)[:80]}") from None

    @property
    def values(self) -> dict[str, Any]:
        return self.parameters | ({} if self.system is None else {"system": self.system})


def parse_set(spec: str) -> ParameterSet:
    """`NAME:k=v,k=v`. Without a name, the values are the name."""
    name, _, values = spec.partition(":")
    key, equals, _ = (part.strip() for part in name.partition("="))
    if equals and (is_parameter(key) or key == "system" or not values):
        name, values = "", spec
    return ParameterSet.of(name.strip() or values.strip() or "default", parse_values(values))


def parse_values(text: str) -> dict[str, Any]:
    """`k=v,k=v`. A comma ends a value only where another `k=` follows, so a system prompt may hold commas."""
    pairs: list[str] = []
    for part in _split(text.strip().removesuffix(",")):
        if re.match(r"\s*\w+\s*=", part):
            pairs.append(part)
        elif pairs:
            pairs[-1] += f",{part}"
        elif part.strip():
            raise RequestError(f"write parameters as name=value,name=value, not {ascii(text)[:80]}")
    named = [pair.partition("=") for pair in pairs]
    return {name.strip(): _value(name.strip(), value) for name, _, value in named}


def format_values(values: Mapping[str, Any]) -> str:
    """What `parse_values` reads back."""
    return ", ".join(f"{name}={_written(value)}" for name, value in values.items())


def parse_axis(spec: str) -> tuple[str, list[Any]]:
    """`k=v1,v2`."""
    name, equals, values = (part.strip() for part in spec.partition("="))
    if not (name and equals and values):
        raise RequestError(f"write a grid as name=value,value, not {ascii(spec)[:80]}")
    return name, [_value(name, value) for value in _split(values) if value.strip()]


def read_sets(path: Path) -> list[ParameterSet]:
    """A JSON or TOML file that maps each set's name to its values."""
    text = read_text(path)
    try:
        sets = tomllib.loads(text) if path.suffix.lower() == ".toml" else json.loads(text)
    except ValueError as error:
        raise RequestError(str(error), path.name) from None
    if not isinstance(sets, dict) or not sets:
        raise RequestError("should map each set's name to its parameters", path.name)
    return [ParameterSet.of(name, values) for name, values in sets.items()]


def combine(
    sets: Sequence[ParameterSet], grid: Sequence[str] = (), common: Mapping[str, Any] = {}
) -> list[ParameterSet]:
    """The named sets, then one for each point of the grid, all on top of the `common` values."""
    axes = [parse_axis(spec) for spec in grid]
    grid_size = prod(len(values) for _, values in axes) if axes else 0
    if (count := len(sets) + grid_size) > _MAX_SETS:
        raise RequestError(f"{count:,} sets are past the limit of {_MAX_SETS:,}")
    if len({ALIASES.get(name, name) for name, _ in axes}) < len(axes):
        raise RequestError("the grid names a parameter twice")
    points = [dict(zip(dict(axes), values, strict=True)) for values in product(*dict(axes).values())] if axes else []
    named = [(each.name, each.values) for each in sets]
    named += [(format_values(point).replace(", ", ","), point) for point in points]
    if twice := [name for name, uses in Counter(name for name, _ in named).items() if uses > 1]:
        raise RequestError(f"two sets are named {twice[0]!r}")
    return [ParameterSet.of(name, {**common, **values}) for name, values in named or [("default", {})]]


def _split(text: str) -> list[str]:
    """At the commas outside brackets and JSON strings."""
    parts, depth = [""], 0
    for piece in re.findall(rf"{_STRING}|[^,\"\[\]{{}}]+|.", text, re.DOTALL):
        if piece in ("[", "{"):
            depth += 1
        elif piece in ("]", "}"):
            depth -= 1
        if piece == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += piece
    return parts


def _value(name: str, written: str) -> Any:
    written = written.strip()
    try:
        value = json.loads(written)
    except (ValueError, RecursionError):
        return written if name == "regex" else written.replace("\\n", "\n")
    is_text = isinstance(value, str) or (isinstance(value, list) and name != "regex")
    return written if name in _TEXT_VALUED and not is_text else value


def _written(value: Any) -> str:
    bare = isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w.-]*", value) and value not in ("true", "false", "null")
    return value if bare else json.dumps(value, ensure_ascii=False)
