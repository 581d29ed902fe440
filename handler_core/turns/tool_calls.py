"""Tool calls in a model's text."""

import json
import re
from typing import Any

from handler_core.errors import RequestError
from handler_core.turns import reasoning
from handler_core.turns.messages import ToolCall, parse_tool_call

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
    """Read the JSON of one call or a list of them. Any other text gives none."""
    try:
        value: Any = json.loads(text)
        listed = value if isinstance(value, list) else [value]
        is_call = (
            entry.keys() & {"function", "arguments", "parameters"} or entry.keys() == {"name"} for entry in listed
        )
        return [parse_tool_call(entry, "") for entry in listed] if all(is_call) else []
    except (RequestError, ValueError, AttributeError, RecursionError):
        return []


def as_tagged(call: ToolCall) -> str:
    return f"{OPEN}{json.dumps(call['function'], ensure_ascii=False)}{CLOSE}"


def as_one_text(thought: str, content: str, calls: list[ToolCall], *, is_cut_off: bool) -> str:
    """The parts of a reply in the tagged form, whatever form the model or a server gave them in."""
    answer = content + "".join(map(as_tagged, calls))
    if not thought:
        return answer
    return reasoning.OPEN + thought + ("" if is_cut_off and not answer else reasoning.CLOSE + answer)


def call_schema(functions: list[dict[str, Any]]) -> dict[str, Any]:
    """The JSON schema of one call to any of these."""
    definitions, calls = {}, []
    for number, function in enumerate(functions):
        root = f"#/$defs/tool{number}"
        arguments = {"type": "object", "properties": {}} | (function.get("parameters") or {})
        if arguments["properties"] or not function.get("parameters"):  # or the model could invent arguments for ever
            arguments = {"additionalProperties": False} | arguments
        definitions[f"tool{number}"] = _rooted(arguments, root)
        fields = {"name": {"const": function["name"]}, "arguments": {"$ref": root}}
        calls.append({"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False})
    return {"anyOf": calls, "$defs": definitions}


def _rooted(schema: Any, root: str) -> Any:
    """Rewrite a schema's references, so that they lead to where it now stands."""
    if isinstance(schema, list):
        return [_rooted(part, root) for part in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: root + value[1:]
        if key == "$ref" and isinstance(value, str) and value.startswith("#")
        else _rooted(value, root)
        for key, value in schema.items()
        if key != "$schema"
    }
