"""The names and the layouts in layouts.yaml, and which layout a file has."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from evals.datasets.paths import has, root_of, value_at
from evals.datasets.shapes import holds_prompt, lists_of_rows, names_any, objects_in
from evals.types.mapping import FieldMapping
from handler_core.prompts.fields import field_name, fields_in


class Names(BaseModel):
    instructions: list[str]
    texts: list[str]
    contexts: list[str]
    questions: list[str]
    pairs: list[tuple[str, str]]
    conversations: list[str]
    options: list[str]
    answers: list[str]
    labels: list[str]
    topics: list[str]
    ratings: list[str]
    several_labels: list[str]
    checked: list[str]
    certainty: list[list[str]]
    checks: list[str]
    comments: list[str]
    replies: list[str]
    descriptions: list[str]

    @property
    def turn_parts(self) -> list[str]:
        return [*self.instructions, *self.texts, *self.contexts, *self.questions]

    def certainty_of(self, name: str) -> int:
        """The higher, the surer it is that the field holds the right answer."""
        return next((len(self.certainty) - at for at, names in enumerate(self.certainty) if name in names), 0)


class Layout(BaseModel):
    name: str = ""
    fields: list[str] = []
    without: list[str] = []
    inside: list[tuple[str, ...]] = []
    pair: str = ""
    mapping: FieldMapping = FieldMapping()
    note: str = ""

    def fits(self, row: dict[str, Any]) -> bool:
        sides = value_at(row, self.pair) if self.pair else None
        is_pair = not self.pair or (isinstance(sides, dict) and len(sides) == 2)
        return is_pair and all(has(row, path) for path in self.fields)

    def for_row(self, row: dict[str, Any], stated: FieldMapping) -> "Layout":
        """Give a pair's sides their roles. The first is the prompt, unless the user has said otherwise."""
        if not self.pair:
            return self
        first, second = (f"{self.pair}.{side}" for side in value_at(row, self.pair))
        if second in stated.prompt or first in stated.reference:
            first, second = second, first
        note = "" if stated.prompt or stated.reference else f"{first} was taken as the prompt, since it comes first."
        return self.model_copy(update={"mapping": FieldMapping(prompt=[first], reference=[second]), "note": note})


_TABLE = yaml.safe_load(Path(__file__).with_name("layouts.yaml").read_text(encoding="utf-8"))
NAMES = Names(**_TABLE["names"])
LAYOUTS = [Layout(**entry) for entry in _TABLE["layouts"]]
PROMPT_NAMES = [
    *dict.fromkeys(
        [
            *NAMES.questions,
            *NAMES.turn_parts,
            *NAMES.conversations,
            *("inputs", "turns", "chosen"),
            *(first for first, _ in NAMES.pairs),
            *(root_of(layout.mapping.prompt[-1]) for layout in LAYOUTS if len(layout.mapping.prompt) == 1),
        ]
    )
]


def layout_of(rows: list[Any], stated: FieldMapping, templates: Sequence[str] = ()) -> Layout:
    """Find the layout of a file's first rows: a known one, or else one by their shape."""
    objects = [row for row in rows if isinstance(row, dict)]
    for layout in LAYOUTS:
        fitting = next((row for row in objects if layout.fits(row)), None)
        if fitting and not any(has(row, name) for row in objects for name in layout.without):
            return layout.for_row(fitting, stated)
    return _by_shape(objects[0], stated, templates) if objects else Layout()


def _by_shape(row: dict[str, Any], stated: FieldMapping, templates: Sequence[str]) -> Layout:
    """Find a prompt that lies in a list of rows inside this one, or in one of its objects."""
    sent = [name for text in (*templates, *stated.prompt) for name in fields_in(text) or [field_name(root_of(text))]]
    asking = sent or [*NAMES.questions, *NAMES.instructions, *NAMES.conversations]
    if holds_prompt(row, asking) or (sent and all(has(row, name) for name in sent)):
        return Layout()
    nested = [
        path
        for path, first in lists_of_rows(row)
        if holds_prompt(first, asking) and field_name(root_of(path)) not in (*NAMES.answers, *NAMES.comments)
    ]
    if nested and all(nested[-1].startswith(path) for path in nested) and not (stated.rows or stated.answer_paths):
        return Layout(mapping=FieldMapping(rows=nested[-1]))
    objects = [*objects_in(row)]
    holders = [keys for keys, fields in objects if holds_prompt(fields, sent or PROMPT_NAMES)]
    holders = [keys for keys in holders if field_name(keys[0]) not in (*NAMES.answers, *NAMES.comments, "body")]
    if not holders and {("inputs",), ("outputs",)} <= {keys for keys, _ in objects}:
        holders = [("inputs",)]
    is_request = "parameters" in row or [*row] == ["inputs"]  # a handler's, which its profile reads
    if len(holders) != 1 or holds_prompt(row, PROMPT_NAMES) or (is_request and holders[0] == ("inputs",)):
        return Layout()
    answers = [keys for keys, fields in objects if len(fields) == 1 and names_any(fields, NAMES.answers + NAMES.labels)]
    is_record = answers and field_name(answers[0][-1]) in NAMES.answers and not names_any(row, ["inputs"])
    return Layout(inside=[*holders, *(answers if len(answers) == 1 and not is_record else [])])
