"""Splits a reply, as it arrives, into its reasoning, its answer and its tool calls."""

from dataclasses import dataclass, field
from typing import Any

from handler_core.engine.types import Chunk, Request
from handler_core.errors import RequestError
from handler_core.models.vocabulary import Vocabulary
from handler_core.prompts.messages import ToolCall, parse_tool_call
from handler_core.replies import reasoning, tool_calls

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Knows the `<think>` and `<tool_call>` tags. The parts that `feed` gives join to the same in any chunks."""

    def __init__(self, *, in_reasoning: bool, has_tools: bool, is_call: bool = False) -> None:
        """With `is_call`, a grammar holds the whole reply to one call's JSON."""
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
    """Follows the tokenizer's response template, which may mark the parts with special tokens."""

    def __init__(self, vocabulary: Vocabulary, request: Request, tools: list[Any]) -> None:
        prefix = vocabulary.decode(request.prompt_ids)
        self._parser = vocabulary.tokenizer.get_response_parser(prefix=prefix, tools=tools or None)
        self._has_stops = bool(request.params.stop)  # then only the text is cut where it should be
        self._unparsed = ""  # since the last part that came out
        self._failed = False

    def feed(self, chunk: Chunk) -> Parts:
        self._unparsed += chunk.text
        if not self._failed:
            try:
                return self._parse(chunk)
            except (ValueError, LookupError, TypeError, RequestError):  # such as a call that is cut off
                self._failed = True
        text, self._unparsed = self._unparsed, ""
        return Parts(content=text)

    def _parse(self, chunk: Chunk) -> Parts:
        parts, events = Parts(), []
        for text in [chunk.text] if self._has_stops else [token.text for token in chunk.tokens]:
            events += self._parser.feed(text)
        if chunk.finish:
            message, last_events = self._parser.finalize()
            events += last_events
            parts.calls = [parse_tool_call(call, "") for call in message.get("tool_calls") or ()]
        for event in events:
            if event["type"] == "region_chunk" and event["field"] in _REASONING_FIELDS:
                parts.reasoning += event["text"]
            elif event["type"] == "region_chunk" and event["field"] == "content":
                parts.content += event["text"]
        if parts.reasoning or parts.content:
            self._unparsed = ""
        return parts


def has_response_template(vocabulary: Vocabulary) -> bool:
    return bool(getattr(vocabulary.tokenizer, "response_template", None)) and hasattr(
        vocabulary.tokenizer, "get_response_parser"
    )


def parser_for(
    vocabulary: Vocabulary, request: Request, tools: list[Any], *, is_call: bool = False
) -> ReplyParser | TemplateParser:
    """Under a grammar, the reply is all answer: it cannot write the tags that would end its reasoning."""
    if has_response_template(vocabulary) and not request.grammar:
        return TemplateParser(vocabulary, request, tools)
    return ReplyParser(
        in_reasoning=request.starts_in_reasoning and not request.grammar, has_tools=bool(tools), is_call=is_call
    )
