"""The messages of a conversation, as chat templates take them."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic takes the standard one only from Python 3.12

from handler_core.errors import RequestError
from handler_core.turns.reasoning import REASONING_FIELDS

ROLES = ("system", "user", "assistant", "tool")


class Function(TypedDict):
    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    type: Literal["function"]
    function: Function
    id: NotRequired[str]


class Message(TypedDict):
    role: str
    content: str
    tool_calls: NotRequired[list[ToolCall]]  # the assistant's
    reasoning_content: NotRequired[str]
    tool_call_id: NotRequired[str]  # of a tool's result
    name: NotRequired[str]


def valid_text(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise RequestError("should be a string", where)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"holds half of a surrogate pair at character {error.start}", where) from None
    return value


def parse_message(raw: object, where: str) -> Message:
    if not isinstance(raw, Mapping):
        raise RequestError("should be a {role, content} object", where)
    if raw.get("audio"):
        raise RequestError("is not supported", f"{where}.audio")
    role = {"developer": "system", "function": "tool"}.get(str(raw.get("role")), raw.get("role"))
    if role not in ROLES:
        raise RequestError(f"should be one of {', '.join(ROLES)}", f"{where}.role")
    calls = raw.get("tool_calls") or ([raw["function_call"]] if raw.get("function_call") else [])
    content = "" if calls and raw.get("content") is None else raw.get("content")
    if isinstance(content, list):
        content = "".join(_text_part(part, f"{where}.content") for part in content)
    message: Message = {"role": str(role), "content": valid_text(content, f"{where}.content")}
    if calls:
        if role != "assistant" or not isinstance(calls, list):
            raise RequestError("should be a list, in a message of the assistant", f"{where}.tool_calls")
        message["tool_calls"] = [parse_tool_call(call, f"{where}.tool_calls") for call in calls]
    for key in reversed(REASONING_FIELDS) if role == "assistant" else ():
        if raw.get(key) and isinstance(raw[key], str):
            message["reasoning_content"] = valid_text(raw[key], f"{where}.{key}")
    for name in ("tool_call_id", "name") if role == "tool" else ():
        if raw.get(name):
            message[name] = valid_text(raw[name], f"{where}.{name}")
    return message


def parse_tool_call(raw: object, where: str) -> ToolCall:
    """OpenAI's form, whose arguments are JSON text, or a bare `{name, arguments}`."""
    function = raw.get("function", raw) if isinstance(raw, Mapping) else None
    if not isinstance(raw, Mapping) or not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError("should each name a function", where)
    arguments = function.get("arguments", function.get("parameters")) or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        valid_text(json.dumps([function["name"], arguments], ensure_ascii=False, allow_nan=False), where)
    except (ValueError, TypeError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise RequestError("should each have a JSON object as their arguments", where)
    call: ToolCall = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    if raw.get("id"):
        call["id"] = valid_text(str(raw["id"]), where)
    return call


def _text_part(part: object, where: str) -> str:
    if not isinstance(part, Mapping):
        raise RequestError("should be a string or a list of text parts", where)
    if part.get("type") not in ("text", "input_text", "output_text"):
        raise RequestError(f"parts of type {repr(part.get('type'))[:40]} are not supported, only text", where)
    return valid_text(part.get("text"), where)
