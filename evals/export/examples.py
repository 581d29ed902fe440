"""A request and a reply in the shape of a run's rows, without any of their text."""

import json
from contextlib import suppress
from typing import Any

from evals.export.contents import ExportSpec
from evals.scorers.structure import json_or_none
from handler_core.prompts.fields import fields_in


def example_input(spec: ExportSpec) -> Any:
    """Make an example input in the shape of the first row's, without its text."""
    if not spec.recipe.template:
        return "Your text"
    inputs = spec.inputs_of(spec.cases[0]) if spec.cases else dict.fromkeys(fields_in(spec.recipe.template), "")
    return _placeholders(inputs, fields_in(spec.recipe.template)[0])


def example_reply(spec: ExportSpec) -> Any:
    """Make a reply in the shape that the handler gives, with a record's fields and none of its values."""
    record = json_or_none(next((reference for case in spec.cases for reference in case.references), ""))
    text = json.dumps(dict.fromkeys(record, "…"), ensure_ascii=False) if isinstance(record, dict) else "The reply"
    remarks = {} if spec.abstain_below is None else {"confidence": 0.98, "abstain": False}
    if spec.chosen.is_floor:
        return [{"generated_text": text, "confidence": 0.98} | remarks]
    if spec.profile.get("reply") == "choices":
        return {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": "stop"} | remarks]}
    item = {"generated_text": text} | remarks
    return item if spec.profile.get("reply") == "object" else [item]


def _placeholders(value: Any, name: str) -> Any:
    if isinstance(value, str) and value.startswith(("[", "{")):  # a spreadsheet's cell, which a template may index
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict):
        return {key: inner if key == "role" else _placeholders(inner, key) for key, inner in value.items()}
    return [_placeholders(entry, name) for entry in value] if isinstance(value, list) else f"Your {name}"
