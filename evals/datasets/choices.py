"""Multiple choice: a row's options, and which of them its answer means."""

import re
from dataclasses import dataclass, field
from itertools import takewhile
from string import ascii_lowercase
from typing import Any

from evals.datasets.cells import is_filled, parse_cell
from evals.datasets.layouts import NAMES
from evals.datasets.roles import OPTIONS, REFERENCE, Row
from evals.types.cases import LETTERS, Case
from evals.types.mapping import AnswerAs
from evals.types.notes import Note
from handler_core.errors import RequestError
from handler_core.prompts.fields import as_text
from handler_core.prompts.recipe import Recipe
from handler_core.wording import Hint

INSTRUCTION = "Answer with the letter of the correct option.\nAnswer:"
_PREFIXES = ("", "option_", "option", "choice_", "choice", "answer_", "answer", "op", "sol", "ending")
_NUMBERINGS = (ascii_lowercase, *([str(n + start) for n in range(len(LETTERS))] for start in (0, 1)))
_COLUMNS = [[prefix + mark for mark in marks] for prefix in _PREFIXES for marks in _NUMBERINGS]
_MARKED = re.compile(r"\s*\(?([A-Za-z]{1,2})\s*[.):]\s*(.*)", re.DOTALL)
_WORDING = {"letter": "a letter", "text": "the option's text", "index0": "an index from 0", "index1": "an index from 1"}

Readings = dict[str, frozenset[int]]  # each way to read an answer, and the options that it then means


@dataclass
class Choices:
    texts: list[str]
    labels: list[str] = field(default_factory=list)  # the file's own, if it has any
    marked_right: list[int] = field(default_factory=list)

    def shown_after(self, question: str) -> str:
        """A question that lists its options already is left as it is."""
        if is_shown(self.texts, question):
            return question
        lines = [f"{letter}. {text}" for letter, text in zip(LETTERS, self.texts, strict=False)]
        return "\n\n".join([question, "\n".join(lines), INSTRUCTION])

    def readings(self, answer: object) -> Readings:
        if self.marked_right:
            return dict.fromkeys(_WORDING, frozenset(self.marked_right))
        each = [self._positions(one) for one in (answer if isinstance(answer, list) else [answer])]
        found = {way: frozenset(own[way] for own in each) for way in _WORDING if all(way in own for own in each)}
        if not found:
            raise RequestError(f"{as_text(answer)[:60]!r} is none of the {len(self.texts)} options", "the answer")
        return found

    def _positions(self, answer: object) -> dict[str, int]:
        text = as_text(answer).strip()
        folded = [option.strip().casefold() for option in self.texts]
        positions = {}
        if text in self.texts or text.casefold() in folded:
            positions["text"] = self.texts.index(text) if text in self.texts else folded.index(text.casefold())
        marked = re.fullmatch(r"(?i:option[ _]?|choice[ _]?)?\(?(\w+?)(?:\s*[.):]\s*(.*))?", text, re.DOTALL)
        for labels in (self.labels, LETTERS[: len(folded)]):
            at = list(labels).index(marked[1].upper()) if marked and marked[1].upper() in list(labels) else None
            if marked and at is not None and (marked[2] or "").casefold() in ("", folded[at]):
                positions.setdefault("letter", at)
        if "letter" not in positions and (number := re.fullmatch(r"([0-9]{1,3})(?:\.0)?", text)):
            positions |= {
                f"index{base}": int(number[1]) - base for base in (0, 1) if 0 <= int(number[1]) - base < len(folded)
            }
        return positions


def is_shown(options: list[str], prompt: str) -> bool:
    """Whether each option stands in the prompt after its letter."""
    return all(
        re.search(rf"(?<!\w){letter}\s*[.):\]]\s*{re.escape(text.strip())}", prompt)
        for letter, text in zip(LETTERS, options, strict=False)
    )


def reference_under(case: Case, recipe: Recipe) -> str:
    """The first reference. A letter means nothing where the prompt does not show it, so there it is the option."""
    reference = case.references[0]
    if case.options and not is_shown(case.options, case.under(recipe).question):
        return case.options[LETTERS.index(reference)]
    return reference


def read_choices(row: Row, mapped: list[str]) -> Choices | None:
    name = None if len(mapped) > 1 else row.find(mapped or NAMES.options)
    choices = _from_value(_parsed(row.fields[name]), name) if name else None
    if name and choices:
        row.take(REFERENCE if choices.marked_right else OPTIONS, name)
    else:
        choices = _from_columns(row, [mapped] if len(mapped) > 1 else _COLUMNS)
    if choices is None:
        return None
    if len(choices.texts) > len(LETTERS):
        raise RequestError(f"there are {len(choices.texts)}, and only {len(LETTERS)} can be lettered", OPTIONS)
    marks = [_MARKED.fullmatch(text) for text in choices.texts]
    if all(mark and mark[1].upper() == letter for mark, letter in zip(marks, LETTERS, strict=False)):
        choices.texts = [mark[2] for mark in marks if mark]
    return choices


class AnswerReader:
    """The ways in which a file's answers may point to its options.

    One way holds for a whole file, so each row narrows them down.
    """

    def __init__(self, stated: AnswerAs | None, usual: AnswerAs | None) -> None:
        """`usual` is how the file's layout writes answers, which counts where the rows allow it."""
        self._stated, self._usual = stated, usual
        self._seen: list[Readings] = []
        self._possible = set(_WORDING)

    def add(self, readings: Readings) -> None:
        if self._stated and self._stated not in readings:
            raise RequestError(f"is not {_WORDING[self._stated]}", "the answer")
        self._seen.append(readings)
        self._possible &= readings.keys()

    def resolve(self) -> tuple[list[str], list[Note]]:
        """The readings in order of preference, and a note on them."""
        if not self._seen or self._stated:
            return [self._stated or "letter"], []
        ways: list[str] = [way for way in _WORDING if way in self._possible]
        if not ways:  # rows of several kinds: each takes its letter or its text, and bare numbers share one base
            numbers = [seen for seen in self._seen if not seen.keys() & {"letter", "text"}]
            bases = [way for way in ("index0", "index1") if all(way in number for number in numbers)]
            if not bases:
                raise RequestError("Some answers count from 0, and others from 1. Write them all one way.")
            return ["letter", "text", *self._only(bases, numbers)], []
        (way,) = [self._usual] if self._usual in ways else self._only(ways, self._seen)
        note = Note(f"Each answer was read as {_WORDING[way]}.", Hint("Change that", "answer_as"))
        return [way], [] if way == "letter" else [note]

    @staticmethod
    def _only(ways: list[str], rows: list[Readings]) -> list[str]:
        """A lone index counts from 0, as in a JSON list. Of a file, only its author knows."""
        differ = any(len({row[way] for way in ways}) > 1 for row in rows)
        if differ and (len(rows) > 1 or ways != ["index0", "index1"]):
            raise RequestError(
                f"Each answer could be {' or '.join(_WORDING[way] for way in ways)}, and the file does not settle it.",
                hint=Hint("Say which", "answer_as", tuple(ways)),
            )
        return ways[:1]


def letters_of(readings: Readings, ways: list[str]) -> list[str]:
    return [LETTERS[at] for at in sorted(next(readings[way] for way in ways if way in readings))]


def _parsed(value: object) -> Any:
    """A spreadsheet holds a list as JSON, as Python prints it, one option a line, or with | between them."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("[", "{")):
        return parse_cell(value, OPTIONS)
    return [piece.strip() for piece in value.split("\n" if "\n" in value.strip() else "|") if piece.strip()]


def _from_value(value: Any, name: str) -> Choices | None:
    labels: Any = []
    right: Any = []
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        value, labels = value["text"], value.get("label") or []
    elif isinstance(value, dict) and isinstance(value.get("choices"), list):
        value, right = value["choices"], value.get("labels") or []
    elif isinstance(value, dict) and name == "target_scores":
        value, right = list(value), list(value.values())
    elif isinstance(value, dict):
        labels, value = [key for key in value if is_filled(value[key])], list(filter(is_filled, value.values()))
    elif isinstance(value, list) and all(isinstance(item, dict) and "text" in item for item in value):
        value, labels = [item["text"] for item in value], [item["label"] for item in value if "label" in item]
    if not all(isinstance(cell, list) for cell in (value, labels, right)) or len(value) < 2:
        return None
    if len(labels) not in (0, len(value)) or len(right) not in (0, len(value)):
        raise RequestError("has more or fewer labels than texts", name)
    right = [at for at, mark in enumerate(right) if mark == 1]
    return Choices([*map(as_text, value)], [as_text(label).strip().upper() for label in labels], right)


def _from_columns(row: Row, candidates: list[list[str]]) -> Choices | None:
    for names in candidates:
        if row.find(names[:1]) and row.find(names[1:2]) and REFERENCE not in map(row.roles.get, names):
            present = list(takewhile(row.__contains__, names))
            while present and not is_filled(row.fields[present[-1]]):
                present.pop()
            if len(present) > 1:
                return Choices([as_text(row.take(OPTIONS, name)) for name in present])
    return None
