"""Scores for the form of a text. Patterns and schemas may come from a stranger, so none can stall us or fetch."""

import json
import re
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from evals.cases import Case
from handler_core.errors import RequestError

_SCHEMA_SECONDS = 0.5
_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)


def matches(text: str, pattern: str) -> float:
    return float(_compiled(pattern).isinstance_python(text))


@lru_cache(maxsize=64)
def _compiled(pattern: str) -> SchemaValidator:
    """pydantic's patterns are Rust's: linear in the text, where Python's own can take for ever."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern))
    except SchemaError as error:
        raise RequestError(str(error).strip().rpartition("\n")[2].strip()[:200], "regex") from None


def is_json(text: str) -> float:
    return float(bool(_parsed(text)))


def fits_schema(text: str, references: list[str], case: Case) -> float | None:
    """The schema is the row's `schema`, or else its reference."""
    sources = [json.dumps(case.answer_schema)] if case.answer_schema is not None else references
    if not sources:
        return None
    return float(any(_is_valid(value, source) for value in _parsed(text) for source in sources))


def _parsed(text: str) -> list[Any]:
    """The one value that the text is, bare or in a code fence; nothing if it is not JSON."""
    fenced = _FENCED.fullmatch(text.strip())
    try:
        return [json.loads(fenced[1] if fenced else text, parse_constant=int)]  # `int` refuses NaN and Infinity
    except (ValueError, RecursionError):
        return []


def _is_valid(value: Any, source: str) -> bool:
    from jsonschema import Draft202012Validator, ValidationError, validators
    from referencing import Registry

    deadline = time.monotonic() + _SCHEMA_SECONDS

    def timed(check: Any) -> Any:
        def keyword(*arguments: Any) -> Any:
            if time.monotonic() > deadline:
                raise RequestError("takes too long to check", "schema")
            return check(*arguments)

        return keyword

    def pattern(validator: Any, wanted: str, instance: Any, schema: Any) -> Iterator[Any]:
        if isinstance(instance, str) and not matches(instance, wanted):
            yield ValidationError("does not match")

    keywords = {name: timed(check) for name, check in (Draft202012Validator.VALIDATORS | {"pattern": pattern}).items()}
    schema = json.loads(source, object_hook=_guarded)
    return bool(validators.extend(Draft202012Validator, keywords)(schema, registry=Registry()).is_valid(value))


def _guarded(part: dict[str, Any]) -> dict[str, Any]:
    if "patternProperties" in part:  # jsonschema matches those with Python's own regular expressions
        raise RequestError("patternProperties is not supported", "schema")
    part.pop("$schema", None)  # it would switch to a validator without our guards
    return part
