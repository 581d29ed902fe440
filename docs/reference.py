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
    "constraints": "Constraints\n\nA constraint lets the model write only replies of a given form. A request may have "
    "only one of `regex`, `json_schema` and `choices`. Patterns are in the syntax of Rust's regex crate, which has no "
    "look-ahead or look-behind.",
    "adapter": "Adapters",
    "template": "The chat template",
    "output": "Output",
    "generate": "Through transformers' `generate`\n\nOur own engine lacks these parameters, so a request that sets "
    "one is passed to transformers' `generate`. Such requests run one at a time, outside the batch, and do not stream.",
}
_PARAMETERS_INTRO = """\
This page lists the decoding parameters, which control how a model writes its reply. They have the same names in the
app's parameter panel, in [every API](apis.md), and in the [sets](glossary.md) of an eval.

For example, this request asks the app for twelve tokens, sampled with a fixed seed. The app was started with
`python app.py --model HuggingFaceTB/SmolLM2-135M-Instruct`.

```sh
curl http://127.0.0.1:7860/ -H 'Content-Type: application/json' \\
    -d '{"inputs": "Once upon a time,", "parameters": {"max_new_tokens": 12, "temperature": 0.7, "seed": 1}}'
```

```json
[{"generated_text":" I was a young and ambitious digital nomad. I was"}]
```

Each parameter takes its value from the first of these places that has one:

1. The request.
2. The `parameters` of the handler's [profile](#profiles).
3. The model's `generation_config.json`.
4. The profile's `fallback_parameters`, if it has any.
5. The default in the tables below, which turns each filter and penalty off.

If the model's config does not set `do_sample`, decoding is greedy, although the default `temperature` below is 1. The
model starts to sample once a request names a temperature, or a filter such as `top_p`."""
_SETTINGS_INTRO = """\
Settings control the app and the handler as a whole: which model is loaded, where the app listens, and how large a
request may be. Whoever starts the app sets them as environment variables. What a single request can choose is under
[Parameters](parameters.md).

For example, this lowers the limit on the length of a reply, and then asks for more:

```sh
HANDLER_MAX_NEW_TOKENS=100 python -c "
from handler_core import EndpointHandler
handler = EndpointHandler('HuggingFaceTB/SmolLM2-135M-Instruct', profile='instruct')
print(handler({'inputs': 'Hello', 'parameters': {'max_new_tokens': 500}}))"
```

```
[{'error': 'max_new_tokens: 500 is past the limit of 100 (HANDLER_MAX_NEW_TOKENS)'}]
```

A command-line flag overrides its variable, and so does a keyword of `EndpointHandler`, such as `batch_size=8` for
`HANDLER_BATCH_SIZE`. To load a private or gated model, also set Hugging Face's own variable `HF_TOKEN`."""


def pages() -> dict[Path, str]:
    folder = Path(__file__).parent
    parts = {"parameters.md": _parameters(), "settings.md": _settings(), "options.md": _options()}
    return {folder / name: "\n\n".join([_GENERATED, *page]) + "\n" for name, page in parts.items()}


def _parameters() -> Iterable[str]:
    yield "# Parameters"
    yield _PARAMETERS_INTRO
    for group, names in groupby(Params.model_fields, key=group_of):
        yield f"## {_GROUPS[group]}"
        fields = {name: Params.model_fields[name] for name in names}
        rows = [
            (f"`{name}`", _code(field.default), valid_range(name), field.description) for name, field in fields.items()
        ]
        yield _table(("Name", "Default", "Range", "Meaning"), rows)
    yield "## Other spellings"
    yield (
        "Clients of other servers can keep their own names for these parameters. `do_sample: false` means temperature "
        "0. A number may be sent as a string, and `null` leaves a parameter unset."
    )
    yield _table(("Also accepted", "For"), [(f"`{alias}`", f"`{name}`") for alias, name in ALIASES.items()])
    yield "## Profiles"
    yield (
        "A [profile](glossary.md) holds a handler's default parameters, its recipe and the shape of its replies. "
        "[Replacing a handler](handler.md) shows how to choose one, and how to write your own as a file with these "
        "fields:"
    )
    own = [(f"`{name}`", _code(field.default), field.description) for name, field in Profile.model_fields.items()]
    yield _table(("Field", "Default", "Meaning"), own)
    stated = {name: profile.model_dump(exclude_defaults=True) for name, profile in PROFILES.items()}
    described = [
        (f"`{name}`", ", ".join(f"{key} {_code(value)}" for key, value in own.items())) for name, own in stated.items()
    ]
    yield "Each built-in profile changes some of those fields, and leaves the others at their defaults:"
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
    yield _SETTINGS_INTRO
    yield "## The model, the server and the engine"
    yield _table(
        ("Variable", "Default", "Meaning"),
        rows(name for name in Settings.model_fields if name not in Limits.model_fields),
    )
    yield "## Limits"
    yield (
        "The page, the APIs and the handler all check a request against these limits before the costly work starts. "
        "If a request is past a limit, the error names the variable to raise."
    )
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
