"""Where a file's rows are, and which field has which role."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

from evals.types.cases import LETTERS

AnswerAs = Literal["letter", "text", "index0", "index1"]
MAX_CLASSES = 500
NO_REFERENCE = "none"  # as the reference's field
_PATH_ROLES = ("prompt", "context", "reference", "labels", "sequence", "record", "options", "id", "system", "tools")


class FieldMapping(BaseModel):
    """Fields are paths, such as `answers[].text`. A role that is left out is found by the fields' names."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    rows: str = ""  # nested rows, which keep their parents' fields
    columns: list[str] = Field([], max_length=1000)  # of a table without a header
    prompt: list[str] = Field([], max_length=20)  # the parts of the user's turn: fields, or text with {field} in it
    context: list[str] = Field([], max_length=20)  # the parts that a reply should rest on
    reference: list[str] = Field([], max_length=20)  # each of their values is a right answer
    labels: str = ""  # classes, all of which are wanted
    sequence: str = ""  # a list that is one answer, in its order
    record: list[str] = Field([], max_length=100)  # fields that make up one JSON object, which is the answer
    answer_after: str = ""  # the marker at which a text is split into its prompt and its answer
    has_reference: bool = True
    options: list[str] = Field([], max_length=len(LETTERS))  # one list, or a field for each
    answer_as: AnswerAs | None = None
    id: str = ""
    system: str = ""
    tools: str = ""
    classes: list[str] = Field([], max_length=MAX_CLASSES)
    unused: list[str] = Field([], max_length=1000)  # left out on purpose, so that nothing is asked about them

    @field_validator("prompt", "context", "reference", "options", "unused", mode="before")
    @classmethod
    def _one_or_several(cls, paths: Any) -> Any:
        return [paths] if isinstance(paths, str) else paths

    @field_validator("columns", mode="before")
    @classmethod
    def _as_typed(cls, names: Any) -> Any:
        return [name.strip() for name in names.split(",")] if isinstance(names, str) else names

    @property
    def stated(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)

    @property
    def answer_paths(self) -> list[str]:
        return [*self.reference, *self.record, *filter(None, [self.labels, self.sequence])]

    @property
    def states_reference(self) -> bool:
        return bool(self.answer_paths or self.answer_after or not self.has_reference)

    @property
    def paths(self) -> list[str]:
        values = [getattr(self, role) for role in _PATH_ROLES]
        return [path for value in values for path in (value if isinstance(value, list) else [value]) if path]

    @property
    def template(self) -> str:
        """The prompt's parts as one template."""
        return "\n\n".join(part if "{" in part else f"{{{part}}}" for part in self.prompt)

    def over(self, other: "FieldMapping") -> Self:
        """The other fills the roles that this one leaves out, with the fields that this one leaves free."""
        taken = {path.casefold() for path in [*self.prompt, *self.answer_paths, *self.unused]}
        below = other.stated
        for role in ("prompt", "reference"):
            below[role] = [path for path in below.get(role, ()) if path.casefold() not in taken]
        if self.states_reference:
            below |= {
                "reference": [],
                "labels": "",
                "sequence": "",
                "record": [],
                "answer_after": "",
                "has_reference": True,
            }
        return self.model_validate(below | self.stated)
