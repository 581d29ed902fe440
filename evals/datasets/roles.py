"""One row's fields, and what each of them was used as."""

import re
from collections.abc import Iterable
from typing import Any

from evals.datasets.cells import is_filled
from evals.datasets.paths import root_of, value_at
from handler_core.prompts.fields import field_name
from handler_core.settings import Limits
from handler_core.wording import list_names

PROMPT, REFERENCE, REPLIES, LEFT_OUT = "prompt", "reference", "replies", "left out"
VERDICT, SYSTEM, OPTIONS = "whether the reply is right", "system prompt", "options"
PROMPT_AND_REFERENCE, FIELDS = "prompt and reference", "the row's fields"


class Row:
    """Fields are found by name in any letter case."""

    def __init__(self, fields: dict[str, Any], limits: Limits) -> None:
        self.fields = {field_name(name): value for name, value in fields.items()}
        self.written = {field_name(name): name for name in fields}  # each field's path, as the file spells it
        self.roles: dict[str, str] = {}
        self.notes: list[str] = []
        self.parts: list[str] = []  # of its user turn, as a mapping would name them
        self.limits = limits

    def add_paths(self, paths: Iterable[str]) -> None:
        """Make a field of each path, and of what else the objects on its way hold, so that none is overlooked."""
        nested = {
            field_name(path): (field_name(root_of(path)), value_at(self.fields, path))
            for path in paths
            if field_name(path) not in self
        }
        for root, _ in nested.values():
            whole = self.fields.pop(root, None)
            for name, value in whole.items() if isinstance(whole, dict) else ():
                if not any(path.startswith(field_name(f"{root}.{name}")) for path in nested):
                    self.fields[field_name(f"{root}.{name}")] = value
                    self.written[field_name(f"{root}.{name}")] = f"{self.written[root]}.{name}"
        self.fields |= {path: value for path, (_, value) in nested.items()}

    @property
    def unused(self) -> dict[str, Any]:
        return {name: value for name, value in self.fields.items() if name not in self.roles and is_filled(value)}

    def __contains__(self, name: str) -> bool:
        return name in self.fields

    def find(self, names: Iterable[str]) -> str | None:
        """The first of these that is filled in."""
        filled = (name for name in names if is_filled(self.fields.get(name)))
        return next((name for name in filled if self.roles.get(name) not in (LEFT_OUT, REPLIES, FIELDS)), None)

    def take(self, role: str, *names: str) -> Any:
        """The value of the first of these that is filled in, or None."""
        name = self.find(names)
        if name is None:
            return None
        self.roles[name] = role
        return self.fields[name]

    def take_structure(self, role: str, *names: str) -> Any:
        """A list or an object, which a spreadsheet holds as JSON text."""
        value = self.take(role, *names)
        if isinstance(value, str) and re.match(r"\s*[\[{]", value):
            return self.limits.parse_json(value, str(self.find(names)))
        return value

    @property
    def names(self) -> str:
        return list_names(self.fields)
