"""Paths into a row, such as `translation.en` or `answers[].text`. They are JMESPath's."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jmespath

from evals.datasets.cells import is_filled, parse_cell
from evals.types.cases import digest
from handler_core.errors import RequestError
from handler_core.prompts.fields import field_name

_MAX_PATH = 300
_NAME = re.compile(r"(?:^|(?<=\.))[^.\[\]]+")
# A path may come from a stranger. With these alone, or with one object made, a result cannot outgrow its row by much.
_SELECTING = {
    *("field", "subexpression", "index_expression", "index", "slice", "identity", "flatten", "projection"),
    *("value_projection", "filter_projection", "comparator", "literal", "key_val_pair"),
}


def value_at(fields: Mapping[str, Any], path: str) -> Any:
    """Return the value at a path, or None. The first name matches in any letter case, and may hold dots."""
    by_name = {field_name(name): value for name, value in fields.items()}
    if field_name(path) in by_name:
        return by_name[field_name(path)]
    root = root_of(path)
    value = by_name.get(field_name(root))
    if isinstance(value, str):  # a spreadsheet holds lists and objects as text
        with suppress(RequestError):
            value = parse_cell(value, root)
    return None if value is None else _compiled(f"row{path[len(root) :]}").search({"row": value})


def has(fields: Mapping[str, Any], path: str) -> bool:
    """A column counts even where it is empty."""
    return field_name(path) in map(field_name, fields) or is_filled(value_at(fields, path))


def root_of(path: str) -> str:
    return path.partition(".")[0].partition("[")[0]


class NestedRow(dict[str, Any]):
    """A row that lies inside another."""

    parent: str  # equal for the rows of one parent


def nested_rows(parent: dict[str, Any], path: str) -> Iterator[NestedRow]:
    """Yield the rows that lie inside a row. Each inherits its parents' fields, without their lists of rows."""
    step, _, rest = path.partition(".")
    found = value_at(parent, step.removesuffix("[]"))
    if found is None:
        raise RequestError(f"has no field {step[:60]!r} that holds rows")
    children = found if isinstance(found, list) else [found]
    shape = _keys_of_rows(children)
    inherited = {
        name: value
        for name, value in parent.items()
        if field_name(name) != field_name(root_of(step)) and not (shape and _keys_of_rows(value) == shape)
    }
    parent_digest = digest(repr(parent))
    for child in children:
        row = NestedRow(inherited | (child if isinstance(child, dict) else {root_of(step): child}))
        row.parent = parent_digest
        yield from nested_rows(row, rest) if rest else [row]


def _keys_of_rows(value: Any) -> set[str]:
    return set(value[0]) if isinstance(value, list) and value and isinstance(value[0], dict) else set()


@lru_cache(maxsize=256)
def _compiled(path: str) -> Any:
    """JMESPath wants quotes around a name with a space or an accent, and people leave them out."""
    for source in (path, _NAME.sub(lambda name: json.dumps(name[0]), path)) if len(path) <= _MAX_PATH else ():
        with suppress(jmespath.exceptions.JMESPathError):
            expression = jmespath.compile(source)
            if [kind for kind in _kinds(expression.parsed) if kind not in _SELECTING] in ([], ["multi_select_dict"]):
                return expression
    raise RequestError("a path is written as translation.en, choices[0] or answers[].text")


def _kinds(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        yield node["type"]
        for child in node["children"]:
            yield from _kinds(child)
