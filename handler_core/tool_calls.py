"""Tool calls in a model's text."""

import json
import re
from typing import Any

from handler_core.errors import RequestError
from handler_core.messages import ToolCall, parse_tool_call

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_TAGGED = re.compile(rf"{OPEN}(.*?)(?:{CLOSE}|\Z)", re.DOTALL)


def split_tool_calls(text: str) -> tuple[str, list[ToolCall]]:
    """The text without its `<tool_call>` blocks, and their calls. A block that holds no call stays text."""
    calls: list[ToolCall] = []

    def take(block: re.Match[str]) -> str:
        calls.extend(found := calls_in_json(block[1]))
        return "" if found else block[0]

    rest = _TAGGED.sub(take, text)
    return (rest.strip() if calls else text), calls


def calls_in_json(text: str) -> list[ToolCall]:
    """Of one call or a list of them. Any other text gives none."""
    try:
        value: Any = json.loads(text)
        listed = value if isinstance(value, list) else [value]
        is_call = (each.keys() & {"function", "arguments", "parameters"} or each.keys() == {"name"} for each in listed)
        return [parse_tool_call(each, "") for each in listed] if all(is_call) else []
    except (RequestError, ValueError, AttributeError, RecursionError):
        return []


def as_tagged(call: ToolCall) -> str:
    return f"{OPEN}{json.dumps(call['function'], ensure_ascii=False)}{CLOSE}"
