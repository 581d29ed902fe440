"""OpenAI's Responses API, without stored state: a chat completion in other words."""

import time
import uuid
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any

from handler_core.core import Core
from handler_core.engine.types import Chunk
from handler_core.errors import RequestError
from handler_core.serving.call import Call
from handler_core.serving.http import EVENT_SECONDS
from handler_core.serving.openai_calls import ChatCall
from handler_core.serving.openai_tools import call_fields
from handler_core.stream import Reply, Stream

_NEEDS_STATE = ("previous_response_id", "conversation", "background", "prompt")
_RENAMED = ("input", "instructions", "max_output_tokens", "text", "reasoning", "tools", "tool_choice")
_WITHOUT_EFFECT = ("include", "stream_options", "max_tool_calls", "truncation")
_TEXT_ITEMS = {"reasoning": "reasoning_text", "message": "output_text"}  # each to the type of its part

Event = dict[str, Any]


class ResponsesCall(Call):
    def __init__(self, core: Core, body: object) -> None:
        if not isinstance(body, dict):
            raise RequestError("should be a JSON object", "the body")
        if name := next((name for name in _NEEDS_STATE if body.get(name)), None):
            raise RequestError("is not supported, since nothing is stored; send the whole conversation", name)
        try:
            self._chat = ChatCall(core, _as_chat(body))
        except (LookupError, TypeError, AttributeError):
            raise RequestError("`input`, `tools`, `text` or `reasoning` has a shape that we do not know") from None
        self.requests, self.streams = self._chat.requests, self._chat.streams
        if self.requests[0].params.n > 1:
            raise RequestError("is not supported", "n")
        self._items: list[dict[str, Any]] = []
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._chat.model,
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
            "tool_choice": body.get("tool_choice") or "auto",
            "tools": body.get("tools") or [],
        }

    def response(self, replies: list[Reply]) -> Any:
        *_, last = self._events_of(replies[0].as_chunk(), replies[0])
        return last["response"]

    async def events(self, stream: Stream) -> AsyncIterator[list[Event]]:
        numbers, begun = count(), self._head | {"status": "in_progress", "output": []}
        yield [
            {"type": f"response.{kind}", "response": begun, "sequence_number": next(numbers)}
            for kind in ("created", "in_progress")
        ]
        async for chunks in stream.batches(EVENT_SECONDS):
            events = (event for chunk in chunks for event in self._events_of(chunk, stream.replies[0]))
            yield [event | {"sequence_number": next(numbers)} for event in events]

    def _events_of(self, chunk: Chunk, reply: Reply) -> Iterator[Event]:
        parts = self._chat.parts(chunk)
        for kind, text in {"reasoning": parts.reasoning, "message": parts.content}.items():
            if text:
                yield from self._add_text(kind, text)
        for id, function in map(call_fields, parts.calls):
            yield from self._open({"type": "function_call", "call_id": id} | function | {"arguments": ""})
            self._items[-1]["arguments"] = function["arguments"]
            yield self._event("function_call_arguments.delta", delta=function["arguments"])
            yield self._event("function_call_arguments.done", **function)
        if chunk.finish:
            yield from self._close()
            ending = self._ending(reply)
            yield {"type": f"response.{ending['status']}", "response": self._head | {"output": self._items} | ending}

    def _add_text(self, kind: str, text: str) -> Iterator[Event]:
        if not self._items or self._items[-1]["type"] != kind:
            own: dict[str, Any] = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._open({"type": kind, "content": []} | own)
            part = {"type": _TEXT_ITEMS[kind], "text": "", "annotations": []}
            self._items[-1]["content"] = [dict(part)]
            yield self._event("content_part.added", content_index=0, part=part)
        self._items[-1]["content"][0]["text"] += text
        yield self._event(f"{_TEXT_ITEMS[kind]}.delta", content_index=0, delta=text, logprobs=[])

    def _open(self, item: dict[str, Any]) -> Iterator[Event]:
        yield from self._close()
        self._items.append({"id": f"item_{uuid.uuid4().hex}", "status": "in_progress"} | item)
        yield self._event("output_item.added", item=dict(self._items[-1]))

    def _close(self) -> Iterator[Event]:
        for item in self._items[-1:]:
            item["status"] = "completed"
            for part in item.get("content", ()):
                yield self._event(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
                yield self._event("content_part.done", content_index=0, part=part)
            yield self._event("output_item.done", item=item)

    def _event(self, kind: str, **fields: Any) -> Event:
        return {
            "type": f"response.{kind}",
            "item_id": self._items[-1]["id"],
            "output_index": len(self._items) - 1,
        } | fields

    def _ending(self, reply: Reply) -> dict[str, Any]:
        counts = self._chat.usage([reply])
        usage = {
            "input_tokens": counts["prompt_tokens"],
            "input_tokens_details": counts["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},  # they are not counted apart
            "total_tokens": counts["total_tokens"],
        }
        cut_off = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return (
            {"usage": usage}
            | self._chat.warnings
            | (cut_off if reply.finish_reason == "length" else {"status": "completed"})
        )


def _as_chat(body: dict[str, Any]) -> dict[str, Any]:
    given, wanted = body.get("input"), (body.get("text") or {}).get("format")
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    choice = body.get("tool_choice")
    if isinstance(choice, dict) and choice["type"] == "allowed_tools":
        choice = {"type": "allowed_tools", "allowed_tools": choice | {"tools": [*map(_nested, choice["tools"])]}}
    return {name: value for name, value in body.items() if name not in (*_NEEDS_STATE, *_RENAMED, *_WITHOUT_EFFECT)} | {
        "messages": system + _messages([{"role": "user", "content": given}] if isinstance(given, str) else given),
        "max_tokens": body.get("max_output_tokens", body.get("max_tokens")),
        "response_format": wanted | {"json_schema": wanted} if wanted else body.get("response_format"),
        "reasoning_effort": (body.get("reasoning") or {}).get("effort", body.get("reasoning_effort")),
        "tools": [*map(_nested, body.get("tools") or ())],
        "tool_choice": _nested(choice) if isinstance(choice, dict) else choice,
    }


def _nested(tool: dict[str, Any]) -> dict[str, Any]:
    """A chat completion has a function's fields one level down."""
    if tool["type"] != "function":
        return tool
    return {
        "type": "function",
        "function": {name: tool[name] for name in ("name", "description", "parameters") if name in tool},
    }


def _messages(items: Any) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for item in items:
        match item.get("type", "message"):
            case "message":
                messages.append({"role": item["role"], "content": item["content"]})
            case "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                call = {"id": item["call_id"], "name": item["name"], "arguments": item["arguments"]}
                messages[-1].setdefault("tool_calls", []).append(call)
            case "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
            case kind if kind != "reasoning":  # templates leave earlier reasoning out
                raise RequestError(f"items of type {repr(kind)[:40]} are not supported", "input")
    return messages
