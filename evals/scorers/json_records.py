"""A JSON reply against its reference: the whole record, the share of its fields, and each field alone."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from statistics import fmean
from typing import Any

from evals.scorers.numerals import COMMA_FIRST, POINT_FIRST, in_digits
from evals.scorers.structure import json_or_none, json_values, same_json, whole_json, without_spare_nulls
from evals.scorers.types import Answer, Score, Scorer, TurnScorer, quoted
from evals.types.records import ScoreInfo
from handler_core.errors import RequestError
from handler_core.prompts.fields import as_text
from handler_core.wording import list_names

RECORD, FIELDS = "json_record", "json_fields"
LIST_ITEMS, MADE_UP = "(list items)", "(made up)"  # in the detail of json_fields, beside the fields
NULL, MISSING = "null", "(missing)"  # in the detail of one field
_MAX_FIELDS = 40  # that get a score of their own
_MAX_VALUES = 20  # of a field that counts as classes


def json_record(answer: Answer) -> Score | None:
    scores = []
    for value, wanted in _pairs(answer):
        is_right = value is not None and same_json(value, wanted)
        scores.append(
            Score(float(is_right), _fields_against(value, wanted).reason if not is_right else "all fields are right")
        )
    return max(scores, key=lambda score: score.value, default=None)


def json_fields(answer: Answer) -> Score | None:
    """Score the share of the reference's fields that the reply has right. Nested fields count one by one."""
    return max((_fields_against(*pair) for pair in _pairs(answer)), key=lambda score: score.value, default=None)


def field_scorers(references: list[str]) -> list[Scorer]:
    """Make a scorer for each field that the references have, which is analysed as what its values are."""
    scorers: list[Scorer] = []
    by_use = sorted(values_by_field(references).items(), key=lambda field: -len(field[1]))[:_MAX_FIELDS]
    for path, values in by_use:
        filled = [value for value in values if value is not None]
        are_numbers = filled and all(type(value) in (int, float) for value in filled)
        kind = "field_classes" if are_classes(filled) else "field_numbers" if are_numbers else "field"
        info = ScoreInfo(evidence="class" if kind == "field_classes" else "match", aggregate=kind, field=path)
        scorers.append(TurnScorer(f"{FIELDS}.{path}", info, lambda answer, path=path: _field(answer, path)))  # type: ignore[misc]
    return scorers


def values_by_field(references: list[str]) -> dict[str, list[Any]]:
    values = defaultdict(list)
    for record in map(json_or_none, references):
        for path, value in _leaves(record, in_lists=False) if isinstance(record, dict) and record else ():
            values[path].append(value)
    return {path: found for path, found in values.items() if any(found) or not _is_parent(path, values)}


def are_classes(values: list[Any]) -> bool:
    """Tell whether a field's values are a few that recur."""
    are_plain = all(isinstance(value, str | int) for value in values)
    return (
        bool(values)
        and are_plain
        and len({*values})
        <= min(_MAX_VALUES, max(len(values) / 3, 2 * all(isinstance(value, bool) for value in values)))
    )


@lru_cache(maxsize=64)  # each field's scorer reads the same texts
def record_in(text: str, *, is_list: bool = False) -> Any:
    return next(chain(whole_json(text), json_values(text, any_list=is_list)), None)


def with_field(record: Any, path: str, other: Any) -> Any:
    """Return a record in which one field has its value from another record."""
    if not (isinstance(record, dict) and isinstance(other, dict)):
        return other
    key = next(key for key in (*record, *other) if path == key or path.startswith(f"{key}."))
    rest = path[len(key) + 1 :]
    return record | {key: with_field(record.get(key), rest, other.get(key)) if rest else other.get(key)}


def _pairs(answer: Answer) -> Iterator[tuple[Any, Any]]:
    """Yield what the reply holds beside each reference."""
    for reference in answer.references:
        wanted = record_in(reference) if whole_json(reference) else None
        if not isinstance(wanted, dict | list):
            raise RequestError(f"the reference {quoted(reference)} is no JSON object")
        value = without_spare_nulls(record_in(answer.text, is_list=isinstance(wanted, list)), wanted)
        if answer.case.is_untyped and isinstance(value, dict) and isinstance(wanted, dict):
            alike = (key for key in value.keys() & wanted.keys() if _is_same_cell(value[key], wanted[key]))
            value |= {key: wanted[key] for key in alike}
        yield value, wanted


def _is_same_cell(value: Any, wanted: Any) -> bool:
    """Compare a value with a spreadsheet's cell, in which a number and its text are the same."""
    if isinstance(value, str) and type(wanted) in (int, float):
        spellings = (in_digits(value.strip(), locales) for locales in (POINT_FIRST, COMMA_FIRST))
        return wanted in map(_number_or_none, spellings)
    return as_text(value).strip() == as_text(wanted)


def _number_or_none(text: str) -> float | None:
    return float(text) if re.fullmatch(r"-?(?:0|[1-9]\d*)(?:\.\d+)?", text) else None


def _field(answer: Answer, path: str) -> Score | None:
    """Score one field, against the reference that the reply comes nearest to. Where that lacks it, it is null."""
    if not (pairs := [*_pairs(answer)]):
        return None
    value, wanted = max(pairs, key=lambda pair: _fields_against(*pair).value) if len(pairs) > 1 else pairs[0]
    written, leaves = (dict(_leaves(record, in_lists=False)) for record in (value, wanted))
    is_there = path in written or (isinstance(value, dict) and path not in leaves)
    expected, given = _shown(leaves.get(path)), _shown(written.get(path)) if is_there else MISSING
    is_right = is_there and same_json(written.get(path), leaves.get(path))
    if is_right:
        return Score(1, "", [expected, expected])
    given = json.dumps(written[path], ensure_ascii=False)[:200] if given == expected else given
    return Score(0, _difference(path, written, leaves), [expected, given])


def _shown(value: Any) -> str:
    return NULL if value is None else as_text(value)[:200]


def _difference(path: str, written: dict[str, Any], leaves: dict[str, Any]) -> str:
    def text(of: dict[str, Any]) -> str:
        return json.dumps(of.get(path), ensure_ascii=False)[:60]

    return f"{path or 'it'} is {text(written) if path in written else 'missing'}, expected {text(leaves)}"


def _fields_against(value: Any, wanted: Any) -> Score:
    written, leaves = dict(_leaves(value)), dict(_leaves(wanted))
    right = {path: path in written and same_json(written[path], leaf) for path, leaf in leaves.items()}
    known = {*map(_without_indexes, leaves)}
    made_up = [path for path in map(_without_indexes, written) if not any(_overlap(path, other) for other in known)]
    items, given = Counter(_list_items(wanted)), Counter(_list_items(value))
    found = (items & given).total()
    parts = [_difference(path, written, leaves) for path, is_right in right.items() if not is_right][:5]
    parts += [f"made up: {list_names(dict.fromkeys(made_up))}"] if made_up else []
    if items != given:
        parts.append(f"its lists have {found} of the {items.total()} items, and {given.total() - found} more")
    reason = "it holds no JSON" if value is None else "; ".join(parts) or "all fields are right"
    detail = right | {LIST_ITEMS: [items.total(), given.total(), found], MADE_UP: [*dict.fromkeys(made_up)]}
    return Score(fmean(right.values()), reason, detail)


def _is_parent(path: str, paths: Any) -> bool:
    return any(other.startswith(f"{path}.") for other in paths)


def _without_indexes(path: str) -> str:
    return re.sub(r"\[\d+\]", "[]", path)


def _overlap(path: str, other: str) -> bool:
    """Tell whether one field is the other, or lies in it."""
    short, long = sorted((path, other), key=len)
    return not short or short == long or long.startswith((f"{short}.", f"{short}["))


def _list_items(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield every item of every list, with the path of its list."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _list_items(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for entry in value:
            yield path, json.dumps(json.loads(json.dumps(entry), parse_int=float), sort_keys=True)


def _leaves(value: Any, path: str = "", *, in_lists: bool = True) -> Iterator[tuple[str, Any]]:
    """Yield each field with its path. A list of plain values is one field, and so is any list unless `in_lists`."""
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}" if path else key, in_lists=in_lists)
    elif in_lists and isinstance(value, list) and any(isinstance(entry, dict) for entry in value):
        for at, inner in enumerate(value):
            yield from _leaves(inner, f"{path}[{at}]")
    else:
        yield path, value
