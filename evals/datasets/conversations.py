"""Conversations in the spellings of the common training formats, also one that is already rendered as text."""

import json
import re
from typing import Any

from handler_core.errors import RequestError
from handler_core.prompts import Chat
from handler_core.prompts.fields import as_text, field_name
from handler_core.turns.messages import Message

_SPEAKERS = ("role", "from", "speaker", "author", "sender", "type")
_TEXTS = ("content", "value", "parts", "text", "message", "utterance")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter", "customer"), "user"),
    **dict.fromkeys(("gpt", "bot", "chatbot", "ai", "agent", "model", "function_call", "tool_call"), "assistant"),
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
    """Return the fields of a case. A last turn of the assistant is not sent, and is its `last_answer`."""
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
    # Trainers learn nothing from such a turn, often because it is a bad one.
    is_trained = all(raw[-1].get(flag) not in (0, "0", "false") for flag in ("weight", "train", "training"))
    return {"messages": messages[:-1], "last_answer": answer_of(raw[-1]) if is_trained else None}


def answer_of(raw: object) -> str:
    """An assistant's message as a reference: its tool calls as JSON, or else its text."""
    fields = _message(raw)
    calls = fields.get("tool_calls") or fields.get("function_call")
    return as_text(calls) if calls else Chat.parse([fields]).messages[0]["content"]


def is_message(value: object) -> bool:
    """Tell a turn by its shape: someone whom we know speaks, or it has nothing but a role and a text."""
    if not isinstance(value, dict):
        return False
    fields = {field_name(name): inner for name, inner in value.items()}
    has_content = fields.keys() & {*_TEXTS, "tool_calls", "function_call"}
    return bool(has_content and _speaker(fields) in _ROLES) or fields.keys() in ({"role", "content"}, {"from", "value"})


def is_assistants(value: object) -> bool:
    """Tell whether a value is a turn of the assistant, under any of its names."""
    return isinstance(value, dict) and is_message(value) and _role(value) == "assistant"


def is_reply(value: object) -> bool:
    """Tell whether a value is a turn of the assistant, which says so as its role."""
    return isinstance(value, dict) and is_message(value) and value.get("role") in ("assistant", "model")


def is_conversation(value: object) -> bool:
    """Tell whether a value is a list of turns that has something to send, and is more than an assistant's reply."""
    if not (isinstance(value, list) and value):
        return False
    if isinstance(value[0], list):
        return len(value) == 1 and is_conversation(value[0])
    return is_message(value[0]) and any(is_message(turn) and _role(turn) != "assistant" for turn in value)


def text_in(value: object) -> object:
    """Return the text of a system prompt that is written as parts, or as a turn."""
    if isinstance(value, dict) and "parts" in value:
        value = value["parts"]
    is_parts = isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value)
    return "".join(str(part["text"]) for part in value) if isinstance(value, list) and is_parts else value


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
    written, role = _speaker(fields), _role(fields)
    content = next((fields[name] for name in _TEXTS if name in fields), None)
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
        content = [_part(part) for part in content if not (isinstance(part, dict) and "reasoningContent" in part)]
    return fields | {"role": role, "content": content}


def _speaker(fields: dict[str, Any]) -> str:
    named = {field_name(name): str(value).lower() for name, value in fields.items() if field_name(name) in _SPEAKERS}
    return next((named[name] for name in _SPEAKERS if name in named), "")


def _role(fields: dict[str, Any]) -> str:
    return _ROLES.get(_speaker(fields), _speaker(fields))


def _part(part: object) -> object:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, dict) and (part.get("type") or ("text" in part and "text")) == "text":
        return {"type": "text", "text": part.get("text") or part.get("value") or part.get("content", "")}
    return part
