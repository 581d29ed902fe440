"""Prompt templates: text with `{field}`, `{choices[0]}` or `{meta.topic}` in it. Other braces are plain text."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from handler_core.errors import LimitError, RequestError
from handler_core.wording import list_names

_PLACEHOLDER = re.compile(r"\{(\w[\w -]*)((?:\[[\w '\"-]+\]|\.\w+)*)\}")
_STEP = re.compile(r"\[['\"]?([\w -]+)['\"]?\]|\.(\w+)")
_MAX_FILLED_CHARS = 20_000_000  # a short template can repeat a long field many times


@lru_cache(maxsize=4096)
def field_name(written: str) -> str:
    """Names match in any letter case, and with spaces, dashes or underscores."""
    return re.sub(r"[\s_-]+", "_", str(written).strip()).lower()


def fields_in(template: str) -> list[str]:
    return list(dict.fromkeys(field_name(name) for name, _ in _PLACEHOLDER.findall(template)))


def fill(template: str, fields: Mapping[str, Any]) -> str:
    by_name = {field_name(name): value for name, value in fields.items()}
    size = 0

    def text_of(placeholder: re.Match[str]) -> str:
        nonlocal size
        name = placeholder[1]
        if field_name(name) not in by_name:
            raise RequestError(f"has no field {name!r} for the template; it has {list_names(fields)}")
        value = fields[name] if name in fields else by_name[field_name(name)]
        try:
            for index, attribute in _STEP.findall(placeholder[2]):
                value = _item(value, index or attribute)
        except LookupError:
            raise RequestError(f"has no {placeholder[0][1:-1][:80]} for the template") from None
        text = as_text(value)
        if (size := size + len(text)) > _MAX_FILLED_CHARS:
            raise LimitError(f"fills in more than {_MAX_FILLED_CHARS:,} characters", "template")
        return text

    return _PLACEHOLDER.sub(text_of, template)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _item(container: object, key: str) -> Any:
    if isinstance(container, str):  # a spreadsheet holds lists and objects as JSON text
        with suppress(ValueError, RecursionError):
            container = json.loads(container)
    if isinstance(container, list) and re.fullmatch(r"-?[0-9]{1,9}", key):
        return container[int(key)]
    if isinstance(container, Mapping):
        return container[key]
    raise LookupError(key)
