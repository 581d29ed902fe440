"""Scores for the form of a text. Patterns and schemas may come from a stranger, so none can stall us or fetch."""

import json
import re
import time
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from evals.scorers.types import Answer, Score, quoted
from handler_core.errors import RequestError
from handler_core.turns.tool_calls import calls_in_json, split_tool_calls

_SCHEMA_SECONDS = 0.5
_DECODER = json.JSONDecoder(parse_constant=int)  # `int` refuses NaN and Infinity
_OPENING = re.compile(r'\{\s*["}]|\[\s*[\[{"\]]')
_ANY_OPENING = re.compile(r'\{\s*["}]|\[')  # [1] is a list only where one is expected, and else a citation
_CALL_MARK = re.compile(r"<tool_call>|<function|\[TOOL_CALLS\]|<\|python_tag\|>|^\s*\[\w+\(")
_ANNOTATION = re.compile(
    r"[$].*|x-.*|title|description|default|examples|definitions|format|deprecated|then|else|nullable"
)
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


def is_json(text: str) -> Score:
    return Score(1, "it is JSON") if whole_json(text) else Score(0, "it is not JSON")


def has_pattern(text: str, pattern: str) -> Score:
    found = matches(text, pattern)
    return Score(found, f"it {'matches' if found else 'does not match'} {quoted(pattern)}")


def fits_schema(answer: Answer) -> Score | None:
    """The schema is the row's `schema`, or else its reference."""
    schema = answer.case.answer_schema
    sources = [json.dumps(schema)] if schema is not None else answer.references
    if not sources:
        return None
    for reference in answer.references if schema is None else ():
        require_schema(reference)
    if not (values := whole_json(answer.text)):
        return Score(0, "it is not JSON")
    faults = [schema_fault(values[0], source) for source in sources]
    return Score(0, faults[0]) if all(faults) else Score(1, "it fits the schema")


@lru_cache(maxsize=64)
def require_schema(reference: str) -> None:
    """Any JSON object is a valid schema, since unknown keywords are ignored. But such a one would pass everything."""
    from jsonschema import Draft202012Validator

    schema = json_or_none(reference)
    rules = Draft202012Validator.VALIDATORS.keys() - {"format"}
    names = schema.keys() if isinstance(schema, dict) else set()
    is_known = names & rules and all(name in rules or _ANNOTATION.fullmatch(name) for name in names)
    if not (is_known and Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(schema)):
        raise RequestError(
            f"the reference {quoted(reference)} is no JSON schema. To compare values, use json_fields.", "scorer"
        )


def calls_in(text: str) -> list[Any]:
    """Tagged, or as JSON anywhere in the text."""
    calls = split_tool_calls(text)[1] or [
        call for value in json_values(text) for call in calls_in_json(json.dumps(value))
    ]
    return [call["function"] for call in calls]


def tool_calls(answer: Answer) -> Score | None:
    """The same names and arguments, in any order. A reference without a call is met by a reply without one."""
    written, scores = calls_in(answer.text), []
    if answer.references and not written and _CALL_MARK.search(answer.text):
        return Score(0, "its call is not JSON with a name and arguments")
    for wanted in map(calls_in, answer.references):
        left = list(written)
        for call in wanted:
            left = next(
                (
                    [*left[:at], *left[at + 1 :]]
                    for at, other in enumerate(left)
                    if same_json(without_spare_nulls(other, call), call)
                ),
                left,
            )
        is_right = len(written) == len(wanted) and not left and bool(answer.text.strip())
        shown = "; ".join(f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in written)
        scores.append(Score(float(is_right), f"it calls {shown[:200] or 'no tool'}"))
    return max(scores, key=lambda score: score.value, default=None)


def same_json(one: Any, other: Any) -> bool:
    """1 is 1.0, and is not true."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same_json(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(same_json, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def without_spare_nulls(value: Any, wanted: Any) -> Any:
    """Copy a value without the nulls that the reference does not have. Both ways say that there is none."""
    if isinstance(value, dict) and isinstance(wanted, dict):
        kept = {key: inner for key, inner in value.items() if inner is not None or key in wanted}
        return {key: without_spare_nulls(inner, wanted.get(key)) for key, inner in kept.items()}
    if isinstance(value, list) and isinstance(wanted, list) and len(value) == len(wanted):
        return [*map(without_spare_nulls, value, wanted)]
    return value


def whole_json(text: str) -> list[Any]:
    """The one value that the text is, bare or in a code fence; nothing if it is not JSON."""
    fenced = _FENCED.fullmatch(text.strip())
    try:
        return [_DECODER.decode(fenced[1] if fenced else text)]
    except (ValueError, RecursionError):
        return []


def json_or_none(text: str) -> Any:
    return next(iter(whole_json(text)), None)


def json_values(text: str, *, any_list: bool = False) -> Iterator[Any]:
    """Yield the objects and lists in a text, from its start. No inner part of a broken one counts."""
    position, openings = 0, _ANY_OPENING if any_list else _OPENING
    while opening := openings.search(text, position):
        try:
            value, position = _DECODER.raw_decode(text, opening.start())
            yield value
        except (ValueError, RecursionError) as error:
            position = max(getattr(error, "pos", len(text)), opening.end())


def schema_fault(value: Any, source: str) -> str:
    """Say how a value breaks a schema, or nothing if it fits."""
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
    validator = validators.extend(Draft202012Validator, keywords)(schema, registry=Registry())
    return next((str(error.message)[:200] for error in validator.iter_errors(value)), "")


def _guarded(part: dict[str, Any]) -> dict[str, Any]:
    if "patternProperties" in part:  # jsonschema matches those with Python's own regular expressions
        raise RequestError("patternProperties is not supported", "schema")
    part.pop("$schema", None)  # it would switch to a validator without our guards
    return part
