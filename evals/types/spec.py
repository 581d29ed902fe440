"""The spec of an eval. The command line, a config file, Python, `/evaluate` and the Eval tab each only build one."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from pydantic import Field, ValidationError, field_serializer, field_validator, model_validator

from evals.types.mapping import NO_REFERENCE, FieldMapping
from evals.types.options import KEY_VARIABLE, OPTIONS, RECIPE, Options
from evals.types.sets import EvalSet, by_name, combine, parse_grid, parse_set, parse_values
from handler_core.errors import RequestError
from handler_core.settings import Settings

WEB_OPTIONS = {"sets", *(name for name, option in OPTIONS.items() if option.label or option.on_web)}
_SHORTHANDS = [name for name, option in OPTIONS.items() if option.group == RECIPE and name != "common"]
_MAY_BE_URLS = ("endpoint", "model", "judge", "proposer")
_SECRET = re.compile("key|token|secret|sig|auth|pass|cred|code", re.IGNORECASE)
_LONGEST_PLAIN = 20  # characters of a query's value, such as an API version; keys are longer
SEARCH_BUDGET = 100_000
EQUAL_WITHIN = 0.02


class Spec(Options):
    data: str | list[Any] = Field([])  # a path, a dataset's id, a built-in set's name, or rows
    sets: dict[str, Any] = Field({})

    @classmethod
    def of(cls, *sources: Mapping[str, Any]) -> "Spec":
        """Merge options. A later source wins, key by key, and within `common` name by name. None is not given."""
        merged: dict[str, Any] = {}
        for source in sources:
            stated = {name: _with_text_paths(name, value) for name, value in source.items() if value is not None}
            if isinstance(stated.get("tune"), Mapping):
                stated = stated["tune"] | stated | {"tune": True}
            shorthands = {name: stated.pop(name) for name in _SHORTHANDS if name in stated}
            own = _values(stated.pop("common", {}))
            if twice := [name for name, value in shorthands.items() if value and own.get(name, value) != value]:
                raise RequestError("is given twice, once among the common values. Leave one out.", twice[0])
            common = merged.get("common", {}) | shorthands | own
            merged |= stated | {"common": common}
        _refuse_unknown(merged, {*cls.model_fields})
        try:
            spec = cls.model_validate(merged)
        except ValidationError as error:
            raise RequestError.from_validation(error) from None
        for layer in (vars(spec), spec.common, spec.grid, spec.space, *spec.sets.values()):
            for name in _MAY_BE_URLS if isinstance(layer, Mapping) else ():
                _refuse_key_in_url(name, layer.get(name))
        return spec

    @classmethod
    def from_web(cls, data: str | list[Any], options: Mapping[str, Any]) -> "Spec":
        """Refuse the options that name a path, a URL, a model or code. `data` is the server's own path, or rows."""
        given = {*options, *(options["tune"] if isinstance(options.get("tune"), Mapping) else ())}
        if unsafe := sorted(cls.model_fields.keys() & given - WEB_OPTIONS):
            raise RequestError("cannot be set from the web, which uses what the owner has loaded", unsafe[0])
        return cls.of(options, {"data": data})

    @property
    def input_files(self) -> list[Path]:
        shots = [layer.get("shots") for layer in (self.common, *self.sets.values()) if isinstance(layer, Mapping)]
        names = (name for name in (self.data, self.train, *shots, *self.grid.get("shots", ())) if isinstance(name, str))
        return [Path(path) for name in names for path in (name, name.rpartition(":")[0]) if path]

    @property
    def all_sets(self) -> list[EvalSet]:
        return combine(self.sets, self.grid, self.common)

    @property
    def stated_mapping(self) -> FieldMapping:
        keys: dict[str, Any] = {
            "rows": self.rows,
            "columns": self.columns,
            "answer_as": self.answer_as,
            "id": self.id_field,
        }
        keys |= {"prompt": self.prompt_field, "answer_after": (self.answer_after or "").replace("\\n", "\n")}
        fields = [self.reference_field] if isinstance(self.reference_field, str) else self.reference_field or []
        keys["record" if len(fields) > 1 else "reference"] = [*filter(None, fields)]
        stated = {key: value for key, value in keys.items() if value}
        if fields == [NO_REFERENCE]:
            stated |= {"reference": [], "has_reference": False}
        try:
            return FieldMapping.model_validate(stated).over(self.mapping)
        except ValidationError as error:
            raise RequestError.from_validation(error) from None

    @property
    def equal_within(self) -> float:
        return EQUAL_WITHIN if self.margin is None else self.margin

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
        keys = {"model", "revision", "base", "adapters", "dtype", "quantization", "draft", "profile", "llama_cpp"}
        return Settings.read(**self.model_dump(include=keys))

    @field_serializer("data")
    def _without_rows(self, data: str | list[Any]) -> str | list[Any]:
        return data if isinstance(data, str) else []  # rows are in cases.jsonl

    @field_serializer("scorers")
    def _by_name(self, scorers: list[Any]) -> list[str]:
        return [scorer if isinstance(scorer, str) else f"python:{function_name(scorer)}" for scorer in scorers]

    @model_validator(mode="after")
    def _one_way_to_stop(self) -> "Spec":
        if self.until_sure and self.tune:
            raise ValueError("until_sure cannot be combined with tune, which has a budget of its own")
        if not self.tune and (of_search := [name for name in ("proposer", "space", "search") if getattr(self, name)]):
            raise ValueError(f"{of_search[0]} belongs to tune, so give that too")
        if self.budget and not (self.until_sure or self.tune):
            raise ValueError("budget says when until_sure or tune stops, so give that too")
        return self

    @field_validator("sets", mode="before")
    @classmethod
    def _named(cls, sets: Any) -> Any:
        if isinstance(sets, list) and all(isinstance(text, str) for text in sets):
            return by_name([parse_set(text) for text in sets])
        if not isinstance(sets, Mapping):
            raise ValueError("should map each set's name to its values")
        return {str(name): parse_values(values) if isinstance(values, str) else values for name, values in sets.items()}

    @field_validator("grid", "space", mode="before")
    @classmethod
    def _grid_as_typed(cls, grid: Any) -> Any:
        return _axes(grid)

    @field_validator("scorers", mode="before")
    @classmethod
    def _one_or_several(cls, scorers: Any) -> Any:
        return [scorers] if isinstance(scorers, str) or callable(scorers) else scorers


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
        query = parse_qsl(url.partition("?")[2].partition("#")[0], keep_blank_values=True)
        has_secret = any(
            _SECRET.search(field) or len(max(field, text, key=len)) > _LONGEST_PLAIN for field, text in query
        )
        if (name == "endpoint" or "://" in url) and (has_secret or "@" in url.partition("://")[2].partition("/")[0]):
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
    """Read axes from a mapping, or from text as on the command line."""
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
