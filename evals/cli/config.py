"""Config files and files of sets."""

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from evals.datasets import promptfoo
from evals.datasets.text import parse_yaml, read_text
from evals.types.options import OPTIONS
from handler_core.errors import RequestError

_PATH_KEYS = {"data", *(name for name, option in OPTIONS.items() if option.is_path)}


def read_mapping(path: Path) -> dict[str, Any]:
    """A YAML, TOML or JSON file, by its suffix."""
    parsers: dict[str, Any] = {".toml": tomllib.loads, ".yaml": parse_yaml, ".yml": parse_yaml}
    text = read_text(path)
    try:
        found = parsers.get(path.suffix.lower(), json.loads)(text)
    except ValueError as error:
        raise RequestError(" ".join(str(error).split()), path.name) from None
    if not isinstance(found, dict) or not found:
        raise RequestError("should map names to values", path.name)
    return found


def read_config(path: Path) -> dict[str, Any]:
    """The keys of `evaluate`, with paths that are relative to the file."""
    if promptfoo.is_config(keys := read_mapping(path)):
        return {"data": str(path)}
    return {name: _resolved(name, value, path.parent) for name, value in keys.items()}


def _resolved(name: str, value: Any, folder: Path) -> Any:
    if isinstance(value, dict) and name in ("sets", "adapters"):
        return {key: _resolved("common" if name == "sets" else "model", inner, folder) for key, inner in value.items()}
    if isinstance(value, dict) and name in ("common", "grid", "tune", "space"):
        return {key: _resolved(key, inner, folder) for key, inner in value.items()}
    if isinstance(value, list) and name != "data":
        return [_resolved(name, entry, folder) for entry in value]
    if name == "out" and value is not None:
        return os.path.normpath(folder / str(value))
    if isinstance(value, str) and name == "adapters":
        label, equals, source = value.rpartition("=")
        return f"{label}{equals}{_resolved('model', source, folder)}"
    if isinstance(value, str) and name in _PATH_KEYS:
        # A name that is no file there is a Hub id, or a built-in set, profile or scorer.
        file = re.sub(r":\w+$", "", value) if name in ("shots", "scorers") else value
        is_path = Path(file).suffix in (".py", ".jsonl", ".csv") or os.path.exists(folder / file)  # noqa: PTH110
        return os.path.normpath(folder / value) if is_path else value
    return value
