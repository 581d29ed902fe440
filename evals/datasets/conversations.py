"""Conversations in the spellings of the common training formats, also one that is already rendered as text."""

import json
import re
from typing import Any

from handler_core.errors import RequestError
from handler_core.prompts import Chat
from handler_core.prompts.fields import as_text, field_name
from handler_core.turns.messages import Message

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
_ASSISTANT_STARTS = re.compile(
    r"<\|im_start\|>assistant\n?|<\|start_header_id\|>assistant<\|end_header_id\|>\n*|<start_of_turn>model\n?"
    r"|<\|assistant\|>\n?|<｜Assistant｜>|\[/INST\]|<bot>:"
    r"|### ?(?:Assistant|Response|Answer|Output) ?:?\n?|(?:^|(?<=\n))Assistant:|(?<=\s)ASSISTANT:",
    re.MULTILINE,
)
_TURN_ENDS = re.compile(
    r"<\|im_end\|>|<\|eot_id\|>|<end_of_turn>|<\|end\|>|<\|endoftext\|>|<\|end_of_text\|>|</s>|<eos>|<\|user\|>"
    r"|<｜end▁of▁sentence｜>|### ?(?:Human|User|Instruction)|\n(?:Human|User|USER):|<human>:|\[INST\]"
)


def read_conversation(raw: object) -> dict[str, Any]:
    """The fields of a case. A last turn of the assistant is not sent, and is its `last_answer`."""
    if isinstance(raw, list) and raw and all(isinstance(conversation, list) for conversation in raw):
        if len(raw) > 1:
            raise RequestError(f"holds {len(raw)} conversations, and a row can have only one", "the prompt")
        raw = raw[0]
    listed = [_message(entry) for entry in raw] if isinstance(raw, list) else raw
    messages = Chat.parse(listed).messages
    if messages[-1]["role"] != "assistant":
        return {"messages": messages}
    if len(messages) == 1:
        raise RequestError("hold only the assistant's answer, and nothing to send", "messages")
    assert isinstance(raw, list)
    return {"messages": messages[:-1], "last_answer": answer_of(raw[-1])}


def answer_of(raw: object) -> str:
    """An assistant's message as a reference: its tool calls as JSON, or else its text."""
    fields = _message(raw)
    calls = fields.get("tool_calls") or fields.get("function_call")
    return as_text(calls) if calls else Chat.parse([fields]).messages[0]["content"]


def is_message(value: object) -> bool:
    return isinstance(value, dict) and any(field_name(name) in ("role", "from") for name in value)


def read_history(history: object) -> list[Message]:
    """Alpaca's pairs of an instruction and its reply, or messages."""
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        history = [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
    if not isinstance(history, list) or not all(map(is_message, history)):
        raise RequestError("should be a list of [instruction, reply] pairs", "history")
    return Chat.parse([_message(turn) for turn in history]).messages


def split_rendered(text: str) -> tuple[str, str] | None:
    """A rendered chat up to where the assistant's last answer starts, and that answer."""
    for start in reversed(list(_ASSISTANT_STARTS.finditer(text))):
        answer = _TURN_ENDS.split(text[start.end() :], maxsplit=1)[0].rstrip()
        if start.start() and answer:
            return text[: start.end()], answer
    return None


def _message(raw: object) -> Any:
    if not isinstance(raw, dict):
        return raw
    fields = {field_name(name): value for name, value in raw.items() if value is not None}
    written = str(fields.get("role", fields.get("from"))).lower()
    role, content = _ROLES.get(written, written), fields.get("content", fields.get("value"))
    if written in ("function_call", "tool_call") and isinstance(content, str):
        fields["tool_calls"], content = content, ""
    if isinstance(calls := fields.get("tool_calls"), str) and calls:
        try:
            calls = json.loads(calls)
        except (ValueError, RecursionError):
            raise RequestError("should be JSON", "tool_calls") from None
        fields["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if role == "tool" and not isinstance(content, str | list):
        content = as_text(content)
    elif isinstance(content, list):
        content = [_part(part) for part in content]
    return fields | {"role": role, "content": content}


def _part(part: object) -> object:
    if isinstance(part, dict) and part.get("type") == "text":
        return {"type": "text", "text": part.get("text") or part.get("value") or part.get("content", "")}
    return part
