"""What a caller can send: raw text, a conversation, or token ids."""

import json
from dataclasses import dataclass, field
from typing import Any

from handler_core.errors import RequestError
from handler_core.settings import Limits
from handler_core.turns.messages import Message, parse_message, valid_text

NO_TEMPLATE = "This model has no chat template, so it cannot take a conversation. Raw completion works."


@dataclass(frozen=True)
class Chat:
    """A conversation to answer. The answer starts with `prefill`."""

    messages: list[Message]
    prefill: str = ""
    tools: list[Any] = field(default_factory=list)

    @classmethod
    def parse(cls, raw: object, prefill: object = "", limits: Limits | None = None) -> "Chat":
        if not isinstance(raw, list | tuple) or not raw:
            raise RequestError("should be a list of at least one {role, content} object", "messages")
        if limits and len(raw) > limits.max_messages + 1:  # the last may be the start of the reply
            limits.enforce("max_messages", len(raw), "messages")
        messages = [parse_message(item, f"messages[{index}]") for index, item in enumerate(raw)]
        return cls(messages, valid_text(prefill, "prefill"))

    def continued(self) -> "Chat":
        """This conversation with a last assistant message turned into the start of the answer."""
        *history, last = self.messages
        is_start = last["role"] == "assistant" and "tool_calls" not in last
        return Chat(history, last["content"] + self.prefill, self.tools) if is_start else self

    def with_prefill_as_message(self) -> list[Message]:
        """What `continued` undoes."""
        return [*self.messages, {"role": "assistant", "content": self.prefill}] if self.prefill else self.messages


Prompt = str | Chat | list[int]


def characters_in(prompt: Prompt) -> int:
    if isinstance(prompt, Chat):
        plain = {"role", "content"}
        structured = [message for message in prompt.messages if message.keys() != plain] + prompt.tools
        texts = [message["content"] for message in prompt.messages if message.keys() == plain]
        return (
            sum(map(len, texts)) + len(prompt.prefill) + sum(len(json.dumps(part, default=str)) for part in structured)
        )
    return len(prompt)


def last_text(prompt: Prompt) -> str:
    """Return a chat's last message, or the raw text."""
    return prompt.messages[-1]["content"] if isinstance(prompt, Chat) else str(prompt)
