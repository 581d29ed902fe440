"""Prompts that were put together when the data was read, as from an instruction and an input, or with options."""

import json

from evals.datasets.layouts import NAMES
from evals.types.cases import Case
from handler_core.prompts.fields import field_name, fields_in


def is_assembled(case: Case) -> bool:
    """Whether no column holds the whole of its prompt."""
    if not case.columns or any(case.column(name) for name in NAMES.conversations):
        return False
    return json.dumps(case.question)[1:-1] not in json.dumps(case.columns)


def shared_template(cases: list[Case]) -> str | None:
    """Find the template of assembled prompts that differ in one column alone, so that an export can ship it."""
    if len({case.question for case in cases}) < 2 or not all(map(is_assembled, cases)):
        return None
    for name in cases[0].columns:
        templates = {_template_around(case, name) for case in cases}
        if len(templates) == 1 and fields_in(template := templates.pop()) == [field_name(name)]:
            return template
    return None


def _template_around(case: Case, name: str) -> str:
    value = case.columns.get(name)
    if not (isinstance(value, str) and value and value in case.question):
        return ""
    before, _, after = case.question.rpartition(value)
    return "" if fields_in(before + after) else f"{before}{{{name}}}{after}"
