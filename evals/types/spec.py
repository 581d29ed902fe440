"""The spec of an eval. The command line, a config file, Python, `/evaluate` and the Eval tab each only build one."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from evals.types.mapping import AnswerAs, FieldMapping
from evals.types.sets import EvalSet, by_name, combine, parse_grid, parse_set, parse_values
from handler_core.errors import RequestError
from handler_core.settings import Settings

# Each stands for the same key under `common`.
SHORTHANDS = ("system", "template", "shots", "prefill", "mode", "constrain")
# What a visitor may give. The others name a path, a URL, a model to load or code to run.
_WEB_KEYS = {
    *("sets", "grid", "common", "repeats", "seed", "scorers", "tune", *SHORTHANDS),
    *("until_sure", "margin", "budget", "judge", "checkpoints", "forgetting"),
    *("limit", "prompt_field", "reference_field", "id_field", "answer_as", "split", "skip_bad_rows"),
    *("rows", "columns", "mapping", "cluster"),
}


_MAY_BE_URLS = ("endpoint", "model", "judge", "proposer")
KEY_VARIABLE = "HANDLER_ENDPOINT_KEY"


class Tune(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    budget: int = Field(100_000, ge=1)  # generated tokens
    space: dict[str, list[Any]] = {}  # each name to its choices, or to one "low:high"
    prompt_budget: int = Field(200_000, ge=1)  # prompt tokens that the search for a recipe may compute
    search: Literal["recipe", "parameters"] | None = None  # by default the recipe, given references and no space

    @field_validator("space", mode="before")
    @classmethod
    def _as_typed(cls, space: Any) -> Any:
        return _axes(space)


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    data: str | list[Any]  # a path, a dataset's id, a built-in set's name, or rows
    limit: int | None = Field(None, ge=1)
    mapping: FieldMapping = FieldMapping()
    # Each of these six wins over its part of the mapping.
    rows: str | None = None
    columns: str | list[str] | None = None
    prompt_field: str | None = None
    reference_field: str | None = None
    id_field: str | None = None
    answer_as: AnswerAs | None = None
    split: str | None = None
    subset: str | None = None
    skip_bad_rows: bool = False
    cluster: str | None = None

    sets: dict[str, Any] = {}
    grid: dict[str, list[Any]] = {}
    common: dict[str, Any] = {}
    repeats: int = Field(1, ge=1)
    seed: int = Field(0, ge=0)
    tune: Tune | None = None
    proposer: str | None = None  # writes instructions for a tuning; named as a judge is
    until_sure: bool = False
    margin: float | None = Field(None, ge=0, allow_inf_nan=False)
    budget: int | None = Field(None, ge=1)  # generated tokens

    scorers: list[str | Callable[..., Any]] = Field([], max_length=20)
    run_tests: bool = False
    judge: str | None = None  # a model, or a server's URL with an optional #MODEL
    latency: int | None = Field(None, ge=1, le=1000)  # so many rows are timed, one at a time
    train: str | None = None  # the training data, in which no test row should stand
    checkpoints: bool = False  # the sets are the checkpoints of one training, so their steps and losses are shown
    forgetting: bool = False  # also measure each set on the general set, and its drift from the set `base`

    model: str | None = None
    revision: str | None = None
    base: str | None = None
    adapters: dict[str, str] | list[str] = {}
    dtype: str | None = None
    quantization: str | None = None
    draft: str | None = None
    profile: str | None = None
    endpoint: str | None = None
    concurrency: int = Field(8, ge=1)
    ray: str | None = None
    workers: int | None = Field(None, ge=1)

    @classmethod
    def of(cls, *sources: Mapping[str, Any]) -> "Spec":
        """A later source wins, key by key, and within `common` name by name. None is not given."""
        merged: dict[str, Any] = {}
        for source in sources:
            stated = {name: _with_text_paths(name, value) for name, value in source.items() if value is not None}
            shorthands = {name: stated.pop(name) for name in SHORTHANDS if name in stated}
            common = merged.get("common", {}) | shorthands | _values(stated.pop("common", {}))
            merged |= stated | {"common": common}
        _refuse_unknown(merged, {*cls.model_fields, *SHORTHANDS})
        try:
            spec = cls.model_validate(merged)
        except ValidationError as error:
            raise RequestError.from_validation(error) from None
        layers = [vars(spec), spec.common, spec.grid, spec.tune.space if spec.tune else {}, *spec.sets.values()]
        for layer in (layer for layer in layers if isinstance(layer, Mapping)):
            for name in _MAY_BE_URLS:
                _refuse_key_in_url(name, layer.get(name))
        return spec

    @classmethod
    def from_web(cls, data: str | list[Any], options: Mapping[str, Any]) -> "Spec":
        """`data` must be the server's own path, or rows."""
        if unsafe := sorted(cls.model_fields.keys() & options.keys() - _WEB_KEYS):
            raise RequestError("cannot be set from the web, which uses what the owner has loaded", unsafe[0])
        return cls.of(options, {"data": data})

    @property
    def all_sets(self) -> list[EvalSet]:
        return combine(self.sets, self.grid, self.common)

    @property
    def stated_mapping(self) -> FieldMapping:
        keys = {"rows": self.rows, "columns": self.columns, "answer_as": self.answer_as, "id": self.id_field}
        keys |= {"prompt": self.prompt_field, "reference": self.reference_field}
        try:
            return FieldMapping.model_validate({key: value for key, value in keys.items() if value}).over(self.mapping)
        except ValidationError as error:
            raise RequestError.from_validation(error) from None

    @property
    def compares_checkpoints(self) -> bool:
        return self.checkpoints or self.forgetting

    @property
    def judge_set(self) -> EvalSet | None:
        return _set_of("the judge", self.judge)

    @property
    def proposer_set(self) -> EvalSet | None:
        return _set_of("the proposer", self.proposer)

    def settings(self) -> Settings:
        keys = {"model", "revision", "base", "adapters", "dtype", "quantization", "draft", "profile"}
        return Settings.read(**self.model_dump(include=keys))

    def stored(self) -> dict[str, Any]:
        """As JSON. Rows are in the run's cases.jsonl, and a function is known only by its name."""
        scorers = [scorer if isinstance(scorer, str) else f"python:{function_name(scorer)}" for scorer in self.scorers]
        data = self.data if isinstance(self.data, str) else None
        return {"data": data} | self.model_dump(exclude={"data", "scorers"}) | {"scorers": scorers}

    @model_validator(mode="after")
    def _one_way_to_stop(self) -> "Spec":
        if self.until_sure and self.tune:
            raise ValueError("until_sure cannot be combined with tune, which has a budget of its own")
        if self.proposer and not self.tune:
            raise ValueError("proposer writes instructions for tune, so give that too")
        if not self.until_sure and self.budget:
            raise ValueError("budget says when until_sure stops, so give that too")
        return self

    @field_validator("sets", mode="before")
    @classmethod
    def _named(cls, sets: Any) -> Any:
        if isinstance(sets, list) and all(isinstance(text, str) for text in sets):
            return by_name([parse_set(text) for text in sets])
        if not isinstance(sets, Mapping):
            raise ValueError("should map each set's name to its values")
        return {str(name): parse_values(values) if isinstance(values, str) else values for name, values in sets.items()}

    @field_validator("grid", mode="before")
    @classmethod
    def _grid_as_typed(cls, grid: Any) -> Any:
        return _axes(grid)

    @field_validator("scorers", mode="before")
    @classmethod
    def _one_or_several(cls, scorers: Any) -> Any:
        return [scorers] if isinstance(scorers, str) or callable(scorers) else scorers


def input_files(options: Mapping[str, Any]) -> list[Path]:
    """Return the files that a spec's options name as data."""
    layers = [options.get("common"), *(options.get("sets") or {}).values()]
    shots = [layer.get("shots") for layer in layers if isinstance(layer, Mapping)]
    names = [options.get("data"), options.get("train"), *shots, *(options.get("grid") or {}).get("shots", ())]
    return [Path(path) for name in names if isinstance(name, str) for path in (name, name.rpartition(":")[0]) if path]


def function_name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def _set_of(name: str, model_or_url: str | None) -> EvalSet | None:
    if not model_or_url:
        return None
    if not re.match("https?://", model_or_url):
        return EvalSet(name=name, model=model_or_url, endpoint="")
    url, _, model = model_or_url.partition("#")
    return EvalSet(name=name, model=model or None, endpoint=url)


def _refuse_key_in_url(name: str, value: object) -> None:
    """A spec is stored whole, also the parts that no set uses. The error must not quote the URL either."""
    for url in map(str, value if isinstance(value, list) else [value]):
        if (name == "endpoint" or "://" in url) and ("?" in url or "@" in url.partition("://")[2].partition("/")[0]):
            raise RequestError(f"give a plain http(s) URL, and its key in {KEY_VARIABLE}", name)


def _with_text_paths(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if name == "data":
        return value
    if isinstance(value, Mapping):
        return {key: _with_text_paths(key, inner) for key, inner in value.items()}
    return [_with_text_paths(name, entry) for entry in value] if isinstance(value, list | tuple) else value


def _values(common: object) -> dict[str, Any]:
    if not isinstance(common, str | dict):
        raise RequestError("should be an object of names and values", "common")
    return parse_values(common) if isinstance(common, str) else common


def _axes(axes: Any) -> Any:
    """As a mapping, or typed as on the command line."""
    if isinstance(axes, list) and all(isinstance(axis, str) for axis in axes):
        return parse_grid(axes)
    if isinstance(axes, dict) and all(values != [] for values in axes.values()):
        return {name: values if isinstance(values, list) else [values] for name, values in axes.items()}
    raise ValueError("should map each name to a list of its values")


def _refuse_unknown(options: Mapping[str, Any], known: set[str]) -> None:
    for name in options.keys() - known:
        close = difflib.get_close_matches(str(name)[:60], known, n=1)
        advice = f"did you mean {close[0]}?" if close else "a parameter goes under `common` or in a set"
        raise RequestError(f"unknown option; {advice}", str(name)[:60])
