"""One row of an eval: all its columns, and what was understood of them."""

import hashlib
import json
from string import ascii_uppercase
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from handler_core.prompts import Chat, Prompt
from handler_core.prompts.fields import as_text, field_name
from handler_core.prompts.messages import Message
from handler_core.prompts.recipe import Input, Recipe, render

ID_FIELDS = ("id", "case_id", "task_id", "question_id", "custom_id", "key", "uid")


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


class FollowUp(BaseModel):
    """A later user message, sent once the model has answered the one before."""

    content: str
    references: list[str] = []


class Case(BaseModel):
    """It holds the row's own input. A set's recipe is applied only when a prompt is needed."""

    model_config = ConfigDict(frozen=True)

    id: str
    messages: list[Message] | None = None  # when empty, only a template can make a prompt of the row
    prompt: str | None = None  # raw text, where there are no messages
    system: str = ""  # goes before raw text; messages hold their own
    prefill: str = ""
    options: list[str] = []  # of a multiple-choice question, whose references are then letters
    references: list[str] = []
    labels: list[str] | None = None  # classes, all of which are wanted; the reference lists them
    context: str = ""  # where a mapping names it
    follow_ups: list[FollowUp] = []
    parameters: dict[str, Any] = {}
    tools: list[Any] = []
    test: str = ""  # Python that defines `check(candidate)` or asserts by itself
    entry_point: str = ""
    answer_schema: dict[str, Any] | None = None
    assertions: list[dict[str, Any]] = []
    columns: dict[str, Any] = {}  # the row as it was written; empty in a run of format 1
    parent: str = ""  # equal for rows that were nested in the same row
    file_references: list[str] | None = Field(None, exclude=True)  # where a review has corrected them

    @model_validator(mode="after")
    def _references_are_letters(self) -> "Case":
        if self.options and not {*self.references} <= {*self.letters}:
            raise ValueError("with options, each reference should be the letter of one")
        return self

    @property
    def letters(self) -> str:
        """Of its options."""
        return ascii_uppercase[: len(self.options)]

    @property
    def space_before_answer(self) -> str:
        """Where an answer goes on from raw text or a prefill that ends in a word."""
        return " " if ((self.prompt or "") + self.prefill)[-1:].strip() else ""

    def as_json(self, *, with_columns: bool = False) -> dict[str, Any]:
        """As a row of a prompt file, which reads back as this case."""
        raw = {"mode": "raw"} if self.messages is None else {}
        fields = self.model_dump(exclude_defaults=True, exclude=None if with_columns else {"columns", "parent"})
        return fields | raw | {"references": self.references}

    @property
    def input(self) -> Input:
        if self.messages is not None:
            return Input(Chat(self.messages, self.prefill, self.tools), "chat", self.columns)
        parts = {"system": self.system, "user": self.prompt}
        messages = [Message(role=role, content=text) for role, text in parts.items() if text]
        return Input(Chat(messages, self.prefill), "raw", self.columns)

    def to_send(self, recipe: Recipe) -> str | Chat:
        return render(self.input, recipe)

    def under(self, recipe: Recipe) -> "Case":
        """This case with the recipe applied, for showing it."""
        prompt = self.to_send(recipe)
        if isinstance(prompt, Chat):
            return self.model_copy(update={"prompt": None, "system": ""} | fields_of(prompt))
        prefill = self.prefill if recipe.prefill is None else recipe.prefill
        raw = {"prompt": prompt.removesuffix(prefill), "prefill": prefill}
        return self.model_copy(update=raw | {"messages": None, "system": "", "tools": []})

    def reviewed(self, references: list[str] | None) -> "Case":
        if references in (None, self.references):
            return self
        assert references
        labels = None if self.labels is None else [name.strip() for name in references[-1].split(",") if name.strip()]
        return self.model_copy(update={"references": references, "labels": labels, "file_references": self.references})

    def column(self, name: str) -> Any:
        """None where the row lacks it."""
        return next((value for written, value in self.columns.items() if field_name(written) == field_name(name)), None)

    @property
    def references_by_turn(self) -> list[list[str]]:
        return [self.references, *(turn.references for turn in self.follow_ups)]

    @property
    def question(self) -> str:
        """The last message, or the raw text."""
        return self.messages[-1]["content"] if self.messages else self.prompt or ""

    @property
    def headline(self) -> str:
        """The part that tells this case from its neighbours."""
        return self.question or " · ".join(map(as_text, self.columns.values()))

    @property
    def transcript(self) -> str:
        if self.messages is None:
            return (self.prompt or "") + self.prefill
        turns = [f"{message['role']}: {message['content']}" for message in self.messages]
        if self.prefill:
            turns.append(f"assistant: {self.prefill}")
        return "\n\n".join(turns + [f"then user: {turn.content}" for turn in self.follow_ups])

    @property
    def key(self) -> str:
        """Changes with anything that the case holds, but not with its place in the file."""
        return digest(self.model_dump(exclude={"id", "parent"}, exclude_defaults=True))

    @property
    def row_digest(self) -> str | None:
        """Equal for the same row in two files, however it was understood."""
        content = {field_name(name): value for name, value in self.columns.items() if field_name(name) not in ID_FIELDS}
        return digest(content) if content else None

    @property
    def row_identity(self) -> str:
        return self.row_digest or self.key

    @property
    def content_digest(self) -> str | None:
        """Equal for the same input and references, as a chat or as raw text, whatever other columns there are."""
        text = "\n\n".join(message["content"] for message in self.input.chat.messages)
        later = [turn.model_dump() for turn in self.follow_ups]
        return digest(text, self.prefill, self.references, later) if self.question else None


def fields_of(prompt: Prompt) -> dict[str, Any]:
    """A prompt as the fields of a case."""
    if isinstance(prompt, Chat):
        return {"messages": prompt.messages, "prefill": prompt.prefill, "tools": prompt.tools}
    return {"prompt": prompt}
