"""Splits a reply, as it arrives, into its reasoning, its answer and its tool calls."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from handler_core.engine.types import Chunk
from handler_core.models.vocabulary import Vocabulary
from handler_core.turns import reasoning, tool_calls
from handler_core.turns.messages import ToolCall, parse_tool_call
from handler_core.turns.reasoning import REASONING_FIELDS


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class TagParser:
    """Knows the `<think>` and `<tool_call>` tags. The parts that `feed` gives join to the same in any chunks."""

    def __init__(self, *, in_reasoning: bool, has_tools: bool, is_call: bool = False) -> None:
        """Start a reply. With `is_call`, a grammar holds the whole reply to one call's JSON."""
        self._state = "call" if is_call else "reasoning" if in_reasoning else "start"
        self._has_tools, self._is_call = has_tools, is_call
        self._held = ""
        self._after_tag = in_reasoning  # white space next to a tag is layout

    def feed(self, chunk: Chunk) -> Parts:
        parts, is_last = Parts(), chunk.finish is not None
        self._held += chunk.text
        while getattr(self, f"_in_{self._state}")(parts, is_last):
            pass
        return parts

    def _in_start(self, parts: Parts, is_last: bool) -> bool:
        text = self._held.lstrip()
        if text.startswith(reasoning.OPEN):
            return self._enter("reasoning", text.removeprefix(reasoning.OPEN))
        if is_last or not reasoning.OPEN.startswith(text):
            self._state = "content"
        return self._state == "content"

    def _in_reasoning(self, parts: Parts, is_last: bool) -> bool:
        text, rest = self._until(reasoning.CLOSE, is_last)
        parts.reasoning += text
        return rest is not None and self._enter("content", rest)

    def _in_content(self, parts: Parts, is_last: bool) -> bool:
        text, rest = self._until(tool_calls.OPEN if self._has_tools else None, is_last)
        parts.content += text
        return rest is not None and self._enter("call", rest)

    def _in_call(self, parts: Parts, is_last: bool) -> bool:
        block, closing, rest = (self._held, "", "") if self._is_call else self._held.partition(tool_calls.CLOSE)
        if not (closing or is_last):
            return False
        parts.calls += (found := tool_calls.calls_in_json(block))
        if not found:  # what the model wrote is never lost
            parts.content += block if self._is_call else tool_calls.OPEN + block + closing
        return self._enter("content", rest)

    def _enter(self, state: str, text: str) -> bool:
        self._state, self._held, self._after_tag = state, text, True
        return True

    def _until(self, tag: str | None, is_last: bool) -> tuple[str, str | None]:
        """The text that surely lies before the tag, and what follows the tag once it is there."""
        text = self._held.lstrip() if self._after_tag else self._held
        if tag and tag in text:
            before, _, after = text.partition(tag)
            return before.rstrip(), after
        end = len(text)
        if tag and not is_last:
            end -= next((size for size in range(len(tag) - 1, 0, -1) if text.endswith(tag[:size])), 0)
            end = len(text[:end].rstrip())
        self._held, self._after_tag = text[end:], self._after_tag and not end
        return text[:end], None


class TemplateParser:
    """Follows a response template of transformers, whose marks may be special tokens."""

    def __init__(self, template: dict[str, Any], prefix: str, tools: list[Any], vocabulary: Vocabulary) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._parser: Any = ResponseParser(template, prefix, tools=tools or None)
        self._vocabulary, self._tools = vocabulary, tools
        self._unparsed = ""  # since the last part that came out
        self._spaces = ""  # held back, since white space next to a mark is layout
        self._after_mark = not any(event.get("text", "").strip() for event in self._parser.initial_events[-1:])

    def feed(self, chunk: Chunk) -> Parts:
        parts = Parts()
        self._unparsed += chunk.marked_text
        try:
            # In pieces, since transformers loses all events of a text in which a call is broken.
            for piece in re.split(r"(?=[<\[])", chunk.marked_text) if self._parser else ():
                self._take(self._parser.feed(piece), parts)
            if self._parser and chunk.finish:
                self._take(self._parser.finalize()[1], parts)
        except (ValueError, LookupError, TypeError, RecursionError):  # such as a call that is cut off
            self._parser = None
        if not self._parser:  # what the model wrote is never lost
            parts.content += self._vocabulary.without_special_tokens(self._unparsed)
            self._unparsed = ""
        return parts

    def _take(self, events: list[dict[str, Any]], parts: Parts) -> None:
        for event in events:
            if event["type"] == "region_close":
                self._spaces, self._after_mark = "", True
                if event["field"] == "tool_calls":
                    parts.calls += [_with_literals(call, self._tools) for call in _calls_of(event["value"])]
                    self._unparsed = ""
            elif event["type"] == "region_chunk" and event["field"] in ("content", *REASONING_FIELDS):
                self._unparsed = self._unparsed.partition(event["text"])[2]
                text = event["text"].lstrip() if self._after_mark else self._spaces + event["text"]
                words = text.rstrip()
                self._spaces, self._after_mark = text[len(words) :], self._after_mark and not words
                if event["field"] == "content":
                    parts.content += words
                else:
                    parts.reasoning += words


Parser = TagParser | TemplateParser


def _calls_of(value: Any) -> list[ToolCall]:
    if isinstance(value, str):  # one Python call a line
        from transformers.utils.chat_parsing.content_parsers import parse_content

        value = parse_content(f"[{','.join(value.splitlines())}]", "python-call-list", {})
    return [parse_tool_call(call, "") for call in (value if isinstance(value, list) else [value])]


def _with_literals(call: ToolCall, tools: list[Any]) -> ToolCall:
    """Some templates write a list or an object as Python prints it, which transformers leaves as text."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    for key, value in arguments.items():
        with suppress(ValueError, SyntaxError, LookupError, TypeError, AttributeError, MemoryError, RecursionError):
            schemas = {
                tool.get("function", tool)["name"]: tool.get("function", tool).get("parameters") for tool in tools
            }
            if isinstance(value, str) and schemas[name]["properties"][key]["type"] in ("array", "object"):
                arguments[key] = json.loads(json.dumps(ast.literal_eval(value)))
    return call
