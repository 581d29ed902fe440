"""OpenAI's `tools`, `tool_choice` and `reasoning_effort`, as a prompt and parameters."""

import json
import uuid
from dataclasses import dataclass, replace
from typing import Any

from handler_core.core import Core
from handler_core.engine.types import Request
from handler_core.errors import RequestError
from handler_core.params import constraints_in
from handler_core.prompts import Chat
from handler_core.replies.formats import CALL_TAGS
from handler_core.turns import tool_calls
from handler_core.turns.messages import ToolCall


@dataclass(frozen=True)
class Tools:
    offered: list[dict[str, Any]]  # what the model is shown
    required: list[dict[str, Any]]  # the functions of which it must call one; empty where it is free

    @classmethod
    def read(cls, tools: Any, choice: Any) -> "Tools":
        if not isinstance(tools or [], list) or not all(map(_is_function, tools or [])):
            raise RequestError('should be a list of {"type": "function", "function": {"name": ...}}', "tools")
        listed: list[dict[str, Any]] = tools or []
        match choice:
            case None | "auto":
                return cls(listed, [])
            case "none":
                return cls([], [])
            case "required" | "any" if listed:
                return cls(listed, [tool["function"] for tool in listed])
            case {"type": "function"}:
                return cls(listed, [tool["function"] for tool in _named([choice], listed)])
            case {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(named)},
            }:
                return cls.read(_named(named, listed), mode)
        raise RequestError("should be none, auto, required, or one of `tools`", "tool_choice")

    def prepare(self, core: Core, chat: Chat, parameters: dict[str, Any]) -> Request:
        chat = replace(chat, tools=self.offered)
        if not self.required:
            return core.prepare(core.profile.with_recipe(chat), parameters)
        if chat.prefill or constraints_in(parameters):
            raise RequestError("cannot require a call beside a response format or the start of a reply", "tool_choice")
        # The grammar writes JSON, so the model's own opening tag helps only where it is trained on that.
        turn_format = core.encoder(core.prepare(chat, parameters).params.adapter).turn_format
        prefill = f"{tool_calls.OPEN}\n" if turn_format.shows_calls and turn_format.calls == CALL_TAGS else ""
        prompt = core.profile.with_recipe(chat)
        try:
            return core.prepare(
                replace(prompt, prefill=prefill) if isinstance(prompt, Chat) else prompt,
                parameters | {"json_schema": tool_calls.call_schema(self.required)},
            )
        except RequestError as error:
            raise type(error)(error.message, "tools" if error.field == "json_schema" else error.field) from None


def with_reasoning_effort(parameters: dict[str, Any], effort: str | None) -> dict[str, Any]:
    """Templates know it either by this name, or as a switch."""
    own = parameters.get("chat_template_kwargs") or {}
    if effort is None or not isinstance(own, dict):
        return parameters
    return parameters | {
        "chat_template_kwargs": {"reasoning_effort": effort, "enable_thinking": effort not in ("none", "minimal")} | own
    }


def call_fields(call: ToolCall) -> tuple[str, dict[str, str]]:
    """A new id, and the function with its arguments as JSON text. Mistral's templates want ids of nine characters."""
    function = call["function"]
    return uuid.uuid4().hex[:9], {
        "name": function["name"],
        "arguments": json.dumps(function["arguments"], ensure_ascii=False),
    }


def _is_function(tool: object) -> bool:
    match tool:
        case {"type": "function", "function": {"name": str()} as function}:
            return isinstance(function.get("parameters") or {}, dict)
    return False


def _named(choices: list[Any], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    by_name = {tool["function"]["name"]: tool for tool in tools}
    if not all(_is_function(choice) and choice["function"]["name"] in by_name for choice in choices):
        raise RequestError("should name a function in `tools`", "tool_choice")
    return [by_name[choice["function"]["name"]] for choice in choices]
