"""Writes the reference pages from the code: `make docs`. A test fails when they are out of date."""

import json
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from evals.types.options import CONFIG_ONLY, OPTIONS, Options
from evals.types.spec import WEB_OPTIONS
from handler_core.params import ALIASES, Params, group_of, valid_range
from handler_core.profiles import PROFILES, Profile
from handler_core.prompts.recipe import Recipe
from handler_core.settings import DEFAULT_MODEL, Limits, Settings, variable_of
from handler_core.wording import flag_of

_GENERATED = "<!-- Written by `make docs` from the code. -->"
_GROUPS = {
    "basic": "The basics",
    "sampling": "More sampling",
    "stopping": "Stopping",
    "constraints": "Constraints\n\nA request takes one of `regex`, `json_schema` and `choices`. Patterns are in "
    "the syntax of Rust's regex crate, which has no look-around.",
    "adapter": "Adapters",
    "template": "The chat template",
    "output": "Output",
    "generate": "Through transformers' `generate`\n\nRequests that set one of these take turns, outside the batch, "
    "and do not stream.",
}


def pages() -> dict[Path, str]:
    folder = Path(__file__).parent
    parts = {"parameters.md": _parameters(), "settings.md": _settings(), "options.md": _options()}
    return {folder / name: "\n\n".join([_GENERATED, *page]) + "\n" for name, page in parts.items()}


def _parameters() -> Iterable[str]:
    yield "# Parameters"
    yield (
        "The panel, every API and an eval's sets take the same names. A value comes from the request, else the "
        "[profile](#profiles), else the model's generation config, else the neutral default below. A model whose "
        "config does not say `do_sample` is greedy, until a request names a temperature or a filter."
    )
    for group, names in groupby(Params.model_fields, key=group_of):
        yield f"## {_GROUPS[group]}"
        fields = {name: Params.model_fields[name] for name in names}
        rows = [
            (f"`{name}`", _code(field.default), valid_range(name), field.description) for name, field in fields.items()
        ]
        yield _table(("Name", "Default", "Range", "Meaning"), rows)
    yield "## Other spellings"
    yield "`do_sample: false` is temperature 0. Numbers may come as strings, and `null` leaves a name unset."
    yield _table(("Also accepted", "For"), [(f"`{alias}`", f"`{name}`") for alias, name in ALIASES.items()])
    yield "## Profiles"
    yield "A profile holds a handler's defaults and the shape of its replies. It can be [a file](handler.md)."
    own = [(f"`{name}`", _code(field.default), field.description) for name, field in Profile.model_fields.items()]
    yield _table(("Field", "Default", "Meaning"), own)
    stated = {name: profile.model_dump(exclude_defaults=True) for name, profile in PROFILES.items()}
    described = [
        (f"`{name}`", ", ".join(f"{key} {_code(value)}" for key, value in own.items())) for name, own in stated.items()
    ]
    yield _table(("Built-in profile", "What it sets"), described)


def _options() -> Iterable[str]:
    yield "# The options of an eval"
    yield (
        "`evaluate`, a `--config` file, `/evaluate` and the Eval tab take these names, beside `data` and `sets`. "
        "The web cannot set one that names a file, a model or code, and its `judge` is the loaded model."
    )
    for group, names in groupby(OPTIONS, key=lambda name: OPTIONS[name].group):
        yield f"## {group}"
        rows = [
            (
                f"`{name}`",
                "" if group == CONFIG_ONLY else f"`{flag_of(name)}`",
                _code(default) if type(default := Options.model_fields[name].default) in (int, float) else "",
                "Yes" if name in WEB_OPTIONS else "",
                OPTIONS[name].help,
            )
            for name in names
        ]
        yield _table(("Name", "Flag", "Default", "From the web", "Meaning"), rows)


def _settings() -> Iterable[str]:
    def rows(names: Iterable[str]) -> list[tuple[str, str, str | None]]:
        fields = {name: Settings.model_fields[name] for name in names}
        return [
            (
                f"`{variable_of(name)}`",
                _code({"model": DEFAULT_MODEL, "share": False}.get(name, field.default)),
                field.description,
            )
            for name, field in fields.items()
            if field.description
        ]

    yield "# Settings"
    yield (
        "The owner sets these as environment variables. A command-line flag, or a keyword of `EndpointHandler` such "
        "as `batch_size=8`, comes first. `HF_TOKEN` opens private and gated models."
    )
    yield _table(
        ("Variable", "Default", "Meaning"),
        rows(name for name in Settings.model_fields if name not in Limits.model_fields),
    )
    yield "## Limits"
    yield "Every way in is held to these before the costly work starts. A refusal names the variable."
    yield _table(("Variable", "Default", "Meaning"), rows(Limits.model_fields))


def _code(value: Any) -> str:
    if value is None or value in ("", (), {}, Recipe()):
        return ""
    return f"`{value}`" if isinstance(value, str | Path) else f"`{json.dumps(value)}`"


def _table(header: Sequence[str], rows: Iterable[Sequence[str | None]]) -> str:
    return "\n".join(
        "| " + " | ".join(cell or "" for cell in row) + " |" for row in (header, ["---"] * len(header), *rows)
    )


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
