"""The value of one field."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from handler_core.errors import RequestError
from handler_core.prompts.fields import as_text

_LONGEST_WORD = 24  # bytes; a longer text without a space is in a script that has none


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


def texts_in_cell(cell: object) -> list[str] | None:
    """The list of texts that a spreadsheet's cell spells out, if it does."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(RequestError):
            value = parse_cell(cell, "")
            return value if is_list_of_texts(value) else None
    return None


def is_list_of_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(entry, str) for entry in value)


def as_prose(value: Any) -> str:
    """A list of passages as paragraphs. A list of words is data, and stays a list."""
    is_prose = is_list_of_texts(value) and (
        len(value) == 1 or any(" " in text or len(text.encode(errors="replace")) > _LONGEST_WORD for text in value)
    )
    return "\n\n".join(value) if is_prose else as_text(value)
