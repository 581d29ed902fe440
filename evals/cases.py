"""One prompt of an eval, with what counts as a good answer."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel, ConfigDict

from handler_core.prompts import Chat, Message, Prompt


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


class Turn(BaseModel):
    """A later user message, sent once the model has answered the one before."""

    content: str
    references: list[str] = []


class Case(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: str
    messages: list[Message] | None = None
    prompt: str | None = None  # raw text, where there are no messages
    prefill: str = ""
    references: list[str] = []
    follow_ups: list[Turn] = []
    parameters: dict[str, Any] = {}
    tools: list[Any] = []
    test: str = ""  # Python that defines `check(candidate)` or asserts by itself
    entry_point: str = ""
    answer_schema: dict[str, Any] | None = None

    def as_json(self) -> dict[str, Any]:
        """As a row of a prompt file, which reads back as this case."""
        raw = {"mode": "raw"} if self.messages is None else {}
        return self.model_dump(exclude_defaults=True) | raw | {"references": self.references}

    def to_send(self, system: str | None = None) -> str | Chat:
        """The prompt, under another system prompt if one is given. An empty one takes the case's own away."""
        if self.messages is None:
            return "\n\n".join(filter(None, [system, self.prompt])) + self.prefill
        return Chat(self.messages if system is None else with_system(self.messages, system), self.prefill, self.tools)

    def as_raw(self) -> "Case":
        if self.messages is None:
            return self
        text = "\n\n".join(message["content"] for message in self.messages)
        return self.model_copy(update={"messages": None, "prompt": text, "follow_ups": [], "tools": []})

    @property
    def headline(self) -> str:
        """The part that tells this case from its neighbours."""
        return self.messages[-1]["content"] if self.messages else self.prompt or ""

    @property
    def transcript(self) -> str:
        if self.messages is None:
            return (self.prompt or "") + self.prefill
        turns = [f"{message['role']}: {message['content']}" for message in self.messages]
        if self.prefill:
            turns.append(f"assistant: {self.prefill}")
        return "\n\n".join(turns + [f"then user: {turn.content}" for turn in self.follow_ups])

    @property
    def content_digest(self) -> str:
        """Equal for the same case in two files, wherever it stands in them."""
        return digest(self.model_dump(exclude={"id", "parameters"}, exclude_defaults=True))


def fields_of(prompt: Prompt) -> dict[str, Any]:
    """A prompt as the fields of a case."""
    return {"messages": prompt.messages, "prefill": prompt.prefill} if isinstance(prompt, Chat) else {"prompt": prompt}


def with_system(messages: list[Message], system: str) -> list[Message]:
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": system}, *others] if system else others or messages
