"""One row's fields, and what each of them was used as."""

import ast
import json
import re
from collections.abc import Iterable
from typing import Any

from handler_core.errors import RequestError
from handler_core.prompts.fields import field_name
from handler_core.settings import Limits
from handler_core.wording import list_names

PROMPT, REFERENCE = "prompt", "reference"


class Row:
    """Fields are found by name in any letter case."""

    def __init__(self, fields: dict[str, Any], limits: Limits) -> None:
        self.fields = {field_name(name): value for name, value in fields.items()}
        self.roles: dict[str, str] = {}
        self.notes: list[str] = []
        self.limits = limits

    def __contains__(self, name: str) -> bool:
        return name in self.fields

    def find(self, names: Iterable[str]) -> str | None:
        """The first of these that is filled in."""
        return next((name for name in names if is_filled(self.fields.get(name))), None)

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

    def require(self, name: str | None) -> None:
        if name and field_name(name) not in self:
            raise RequestError(f"has no field {name!r}; it has {self.names}")

    @property
    def names(self) -> str:
        return list_names(self.fields)


def is_filled(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None and value != []


def parse_cell(text: str, name: str) -> Any:
    """A list or an object, as JSON or as Python prints it."""
    try:
        if re.search(r"""['"]\s+['"]""", text) and "," not in re.sub(r"'[^']*'|\"[^\"]*\"", "", text):
            raise ValueError("NumPy prints no commas, and Python would join the texts")
        is_json = text.lstrip()[1:].lstrip().startswith('"') and not re.search(r"""(?<!\\)",\s*'""", text)
        return json.loads(text if is_json else json.dumps(ast.literal_eval(text.strip()[:100_000])))
    except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        raise RequestError("should be a JSON list", name) from None
