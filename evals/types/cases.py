"""One row of an eval: all its columns, and what was understood of them."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from itertools import product
from string import ascii_uppercase
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from handler_core.prompts import Chat, Prompt
from handler_core.prompts.fields import as_text, field_name
from handler_core.prompts.recipe import Input, Recipe, render
from handler_core.turns.messages import Message

LETTERS = (*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2)))  # of options; AA follows Z
ID_FIELDS = ("id", "case_id", "task_id", "question_id", "custom_id", "key", "uid")


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


class FollowUp(BaseModel):
    """A later user message, sent once the model has answered the one before."""

    content: str
    references: list[str] = []


class Case(BaseModel):
    """A row of the data, with its own input and references. A recipe is applied only when a prompt is needed."""

    model_config = ConfigDict(frozen=True)

    id: str
    messages: list[Message] | None = None  # when empty, only a template can make a prompt of the row
    prompt: str | None = None  # raw text, where there are no messages
    system: str = ""  # goes before raw text; messages hold their own
    prefill: str = ""
    options: list[str] = []  # of a multiple-choice question, whose references are then letters
    references: list[str] = []
    labels: list[str] | None = None  # classes, all of which are wanted; the reference lists them
    is_unanswerable: bool = False  # it has no reference, and a right reply declines
    is_untyped: bool = False  # its record comes from a spreadsheet's cells, so 12 and "12" are the same
    context: str = ""  # where a mapping names it
    follow_ups: list[FollowUp] = []
    parameters: dict[str, Any] = {}
    tools: list[Any] = []
    test: str = ""  # Python that defines `check(candidate)` or asserts by itself
    entry_point: str = ""
    answer_schema: dict[str, Any] | None = None
    assertions: list[dict[str, Any]] = []
    columns: dict[str, Any] = {}  # the row as it was written
    parent: str = ""  # equal for rows that were nested in the same row
    seed_name: str = ""  # the id that it had when it first ran, so that a new order keeps its seeds
    file_references: list[str] | None = Field(None, exclude=True)  # where a review has corrected them

    file_labels: list[str] | None = Field(None, exclude=True)

    @model_validator(mode="after")
    def _references_are_letters(self) -> "Case":
        if self.options and not {*self.references} <= {*self.letters}:
            raise ValueError("with options, each reference should be the letter of one")
        return self

    @property
    def letters(self) -> tuple[str, ...]:
        """Return the letters of the options."""
        return LETTERS[: len(self.options)]

    @property
    def space_before_answer(self) -> str:
        """Return the space that an answer needs after raw text, or a prefill, that ends in a word."""
        return " " if ((self.prompt or "") + self.prefill)[-1:].strip() else ""

    def as_json(self, *, with_columns: bool = False) -> dict[str, Any]:
        """Return a row of a prompt file that reads back as this case."""
        raw = {"mode": "raw"} if self.messages is None else {}
        fields = self.model_dump(
            exclude_defaults=True, exclude=None if with_columns else {"columns", "parent", "seed_name"}
        )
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
        """Apply a recipe to this case, for showing it."""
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
        of_file = {"file_references": self.references, "file_labels": self.labels}
        return self.model_copy(update={"references": references, "labels": labels} | of_file)

    @property
    def as_in_file(self) -> "Case":
        """Return this case without its review."""
        if self.file_references is None:
            return self
        unreviewed = {
            "references": self.file_references,
            "labels": self.file_labels,
            "file_references": None,
            "file_labels": None,
        }
        return self.model_copy(update=unreviewed)

    def column(self, name: str) -> Any:
        """Return a column's value in any letter case, or None where the row lacks it."""
        return next((value for written, value in self.columns.items() if field_name(written) == field_name(name)), None)

    def has_reference_in(self, names: Iterable[str]) -> bool:
        """Tell whether one of these columns holds a reference."""
        return any(as_text(self.column(name)) in self.references for name in names)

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
    def fingerprint(self) -> str:
        """A digest of all that the file gives a scorer of this row. Stored scores hold while it stays the same."""
        return digest(self.as_in_file.model_dump(exclude={"id", "parent", "seed_name"}, exclude_defaults=True))

    def identity(self, fields: Sequence[str] = ()) -> str:
        """Name the row by its input: its own prompt, and the `fields` that templates send. The name lists them."""
        text = "\n\n".join(message["content"] for message in self.input.chat.messages)
        later, sent = [turn.content for turn in self.follow_ups], [as_text(self.column(name)) for name in fields]
        return " ".join([digest(text, self.prefill, later, self.tools, sent), *map(field_name, fields)])


def cases_named(identities: Iterable[str], cases: Sequence[Case]) -> dict[str, list[Case]]:
    """Find the cases of each identity, by the fields that the identity itself lists."""
    found: dict[str, list[Case]] = {identity: [] for identity in identities}
    for fields in {tuple(identity.split()[1:]) for identity in found}:
        for case in cases:
            found.get(case.identity(fields), []).append(case)
    return found


def fields_of(prompt: Prompt) -> dict[str, Any]:
    """A prompt as the fields of a case."""
    if isinstance(prompt, Chat):
        return {"messages": prompt.messages, "prefill": prompt.prefill, "tools": prompt.tools}
    return {"prompt": prompt}
