"""What `constrain` and `{classes}` mean for a file."""

import re
from collections import defaultdict
from statistics import fmean
from typing import Any

from genson import SchemaBuilder

from evals.scorers import choice, numbers, structure
from evals.scorers.json_records import are_classes, values_by_field
from evals.scorers.registry import references_of
from evals.types.cases import LETTERS, Case
from evals.types.records import RunSet
from evals.types.sets import CLASSES, EvalSet
from handler_core.errors import RequestError
from handler_core.params import constraints_in
from handler_core.prompts.fields import fields_in
from handler_core.prompts.recipe import Recipe
from handler_core.wording import Hint

_NUMBER = r"-?[0-9]{1,15}([./][0-9]{1,10})?"
_CHECKED, _MOSTLY = 200, 0.8
_LISTED_CLASSES = f"{{{CLASSES}}}"


def with_classes(eval_set: EvalSet, classes: list[str], cases: list[Case]) -> EvalSet:
    """A file's own column of that name comes first."""
    texts = {
        name: text for name in ("template", "system") if _LISTED_CLASSES in (text := getattr(eval_set, name) or "")
    }
    if not texts or cases[0].column(CLASSES) is not None:
        return eval_set
    if not classes:
        hint = Hint("Name their column", "reference_field")
        raise RequestError(f"has {_LISTED_CLASSES}, and the file's references are no classes", "template", hint)
    if fields_in(listed := ", ".join(classes)):
        raise RequestError("cannot list classes whose names hold braces", "template")
    resolved = {name: text.replace(_LISTED_CLASSES, listed) for name, text in texts.items()}
    return EvalSet.of(eval_set.name, eval_set.values | resolved)


def constraint_of(eval_set: RunSet, classes: list[str], cases: list[Case]) -> dict[str, Any]:
    """The parameter that allows only answers of the kind that the file has."""
    if taken := constraints_in(eval_set.parameters):
        raise RequestError(f"cannot be combined with {taken[0]}", "constrain")
    sent = cases[0].under(eval_set.recipe)
    space = sent.space_before_answer
    references = [reference for case in cases for reference in references_of(case)]
    values = [value for reference in references for value in structure.whole_json(reference)]
    counts = [choice.option_count(case) for case in cases if case.options or case.references]
    if any(case.options for case in cases) or (counts and all(counts) and not classes):
        options = max(counts)
        return {"choices": [space + letter for letter in LETTERS[:options]]}
    if classes and any(len(case.labels or ()) > 1 for case in cases):
        either = f"(?:{'|'.join(map(re.escape, classes))})"
        return {"regex": f"{space}{either}(?:, {either}){{0,{len(classes) - 1}}}"}
    if classes:
        # In raw text a line ends an answer, and only so can a class end whose name starts another's.
        is_prefix = any(one != other and other.startswith(one) for one in classes for other in classes)
        end = "\n" if is_prefix and sent.messages is None else ""
        return {"choices": [f"{space}{name}{end}" for name in classes]}
    if schema := cases[0].answer_schema:
        return {"json_schema": schema}
    if references and len(values) == len(references) and all(isinstance(value, dict | list) for value in values):
        builder = SchemaBuilder(schema_uri=None)
        for value in values:
            builder.add_object(value)
        copied = _copied_fields(cases[:_CHECKED], eval_set.template)
        chosen = {path: found for path, found in values_by_field(references).items() if path not in copied}
        return {"json_schema": _with_classes(_closed(builder.to_schema()), chosen)}
    if references and all(map(numbers.states_number, references)):
        return {"regex": space + _NUMBER}
    raise RequestError("needs references that are classes, options, numbers or JSON; these are free text", "constrain")


def constraint_for_row(eval_set: RunSet, case: Case) -> dict[str, Any]:
    """Fit the constraint to a row, which may have fewer or more options than the run's, or a schema of its own."""
    choices = eval_set.constraint.get("choices", [])
    if choices and [*map(str.strip, choices)] == [*LETTERS[: len(choices)]]:
        count = len(case.options) or max(len(choices), 0 if case.references else choice.listed_count(case.question))
        return {"choices": [choices[0].removesuffix("A") + letter for letter in LETTERS[:count]]}
    if case.answer_schema and "json_schema" in eval_set.constraint:
        return {"json_schema": case.answer_schema}
    return eval_set.constraint


def _copied_fields(cases: list[Case], template: str | None) -> set[str]:
    """Find the fields that are copied from the prompt. However few their values are here, new rows bring new ones."""
    is_copied: dict[str, list[bool]] = defaultdict(list)
    for case in cases:
        prompt = case.under(Recipe(template=template)).question.casefold()
        for path, (value,) in values_by_field(references_of(case)[:1]).items():
            is_copied[path] += [value.casefold() in prompt] if isinstance(value, str) else []
    return {path for path, marks in is_copied.items() if marks and fmean(marks) >= _MOSTLY}


def _with_classes(schema: dict[str, Any], values: dict[str, list[Any]], path: str = "") -> dict[str, Any]:
    """Hold each field whose texts are a few that recur to those."""
    texts = [value for value in values.get(path, ()) if value is not None]
    if are_classes(texts) and all(isinstance(text, str) for text in texts):
        return {"enum": [*sorted({*texts}), *([None] if None in values[path] else [])]}
    fields = {
        key: _with_classes(inner, values, f"{path}.{key}" if path else key)
        for key, inner in schema.get("properties", {}).items()
    }
    return schema | {"properties": fields} if fields else schema


def _closed(schema: Any) -> Any:
    """Close a schema's objects, so that it allows no field that the references lack."""
    if isinstance(schema, list):
        return [*map(_closed, schema)]
    if not isinstance(schema, dict):
        return schema
    closed = {key: _closed(value) for key, value in schema.items()}
    return closed | {"additionalProperties": False} if schema.get("type") == "object" else closed
