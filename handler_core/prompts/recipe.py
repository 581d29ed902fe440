"""From an input to the prompt that is sent. An eval and the exported handler both call `render`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, InstanceOf, NonNegativeInt

from handler_core.errors import RequestError
from handler_core.prompts import Chat
from handler_core.prompts.fields import field_name, fields_in, fill
from handler_core.retrieval.index import Index
from handler_core.turns.messages import Message
from handler_core.wording import list_names

Mode = Literal["chat", "raw"]


class Example(BaseModel):
    """A few-shot example, with its template already filled in."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    input: str
    output: str


class Recipe(BaseModel):
    """What is put around an input. A part that is None leaves the input's own, and an empty one removes it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    system: str | None = None
    default_system: str | None = None  # for an input without a system prompt
    template: str | None = None
    examples: list[Example] = []
    nearest: NonNegativeInt = 0  # so many of the index's rows are the examples, picked for each input
    index: InstanceOf[Index] | None = Field(None, exclude=True)
    prefill: str | None = None
    mode: Mode | None = None

    def examples_for(self, text: str) -> list[Example]:
        if not self.nearest:
            return self.examples
        if not self.index:
            raise RequestError("needs the index of the training rows that it was evaluated with", "nearest")
        return [Example(input=given, output=answer) for given, answer in self.index.nearest(text, self.nearest)]

    def removing_what_it_replaces(self) -> "Recipe":
        """A recipe that only takes out the input's system prompt and prefill, where this one has its own."""
        return Recipe(system=None if self.system is None else "", prefill=None if self.prefill is None else "")


@dataclass(frozen=True)
class Input:
    """What a row or a client gives. Raw text is one user message, in raw mode."""

    chat: Chat
    mode: Mode = "chat"
    fields: Mapping[str, Any] = field(default_factory=dict)


def render(source: Input, recipe: Recipe) -> str | Chat:
    messages = source.chat.messages
    if recipe.template:
        history = messages[:-1] if messages and messages[-1]["role"] == "user" else messages
        messages = [*history, {"role": "user", "content": fill(recipe.template, source.fields)}]
    elif not messages:
        raise RequestError(f"has no prompt, and there is no template to make one of {list_names(source.fields)}")
    if recipe.system is not None:
        messages = with_system(messages, recipe.system)
    elif recipe.default_system and messages[0]["role"] != "system":
        messages = with_system(messages, recipe.default_system)
    prefill = source.chat.prefill if recipe.prefill is None else recipe.prefill
    start = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    is_raw = (recipe.mode or source.mode) == "raw"
    shown = recipe.examples_for(messages[-1]["content"])
    examples = [message for example in shown for message in _as_messages(example, prefill, is_raw)]
    messages = [*messages[:start], *examples, *messages[start:]]
    if is_raw:
        return "\n\n".join(message["content"] for message in messages) + prefill
    return Chat(messages, prefill, source.chat.tools)


def fields_of_message(template: str, message: str) -> Mapping[str, Any]:
    """Return what a message gives a template: a JSON object fills any, and other text one of a single field."""
    names = fields_in(template)
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(message), dict) and {*names} <= {*map(field_name, fields)}:
            return fields
    if len(names) > 1:
        raise RequestError(f"should be a JSON object with the template's fields: {', '.join(names)}", "Message")
    return dict.fromkeys(names, message)


def with_system(messages: list[Message], system: str) -> list[Message]:
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": system}, *others] if system else others or messages


def followed_by(text: str, answer: str) -> str:
    """Join a text and an answer by a space, unless either has white space there."""
    return f"{text} {answer}" if text[-1:].strip() and answer[:1].strip() else text + answer


def _as_messages(example: Example, prefill: str, is_raw: bool) -> list[Message]:
    """Turn an example into messages. Its answer starts with the prefill, as the reply will."""
    answer = example.output if example.output.startswith(prefill) else followed_by(prefill, example.output)
    if is_raw:
        return [{"role": "user", "content": example.input + answer if prefill else followed_by(example.input, answer)}]
    return [{"role": "user", "content": example.input}, {"role": "assistant", "content": answer}]
