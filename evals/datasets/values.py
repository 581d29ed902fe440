"""The fields that a reading has left unused, and what their values show them to be."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import fmean, median
from string import digits
from typing import Any, Literal

from rapidfuzz import fuzz

from evals.datasets.cells import is_filled
from evals.datasets.conversations import answer_of, is_message
from evals.datasets.formats import Understood
from evals.datasets.shapes import leaves
from handler_core.errors import RequestError
from handler_core.prompts.fields import as_text, field_name

Kind = Literal["constant", "id", "date", "link", "classes", "number", "short", "long"]

SHORT_BYTES = 40  # a class or a short answer
_ID_WORDS = {"id", "ids", "idx", "index", "uid", "uuid", "key", "unnamed", "nr", "no", "hash"}
_DATE = re.compile(r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4})(?:[T ][\d:.+Z -]+)?|1\d{9}(?:\d{3})?")
_LINK = re.compile(r"\w+://\S+|\S*/\S+\.\w{2,5}")
_CODE = re.compile(r"[\da-f-]{16,}|[A-Za-z][\w./#-]*\d")
_NUMBER = re.compile(r"[-+]?\d[\d.,]*(?:e[-+]?\d+)?")


@dataclass
class Column:
    """A field's values, each beside its row. Rows that lack it are left out."""

    path: str
    cells: list[tuple[Understood, str]]

    @cached_property
    def texts(self) -> list[str]:
        return [text.strip() for _, text in self.cells]

    @property
    def name(self) -> str:
        return field_name(self.path.rpartition(".")[2].removesuffix("[]"))

    @property
    def root(self) -> str:
        return field_name(re.split(r"[.\[]", self.path)[0])

    @cached_property
    def words(self) -> set[str]:
        """Return the words of the field's own name, also where capitals divide them."""
        return {
            *field_name(re.sub("(?<=[a-z])(?=[A-Z])", "_", self.path.rstrip(".").rpartition(".")[2]))
            .strip("[]_")
            .split("_")
        }

    @cached_property
    def kind(self) -> Kind:
        texts, distinct = self.texts, len({*self.texts})
        if distinct == 1 < len(texts):
            return "constant"
        if self._is_id:
            return "id"
        for kind, pattern in (("date", _DATE), ("link", _LINK)):
            if all(map(pattern.fullmatch, texts)):
                return kind  # type: ignore[return-value]
        if median(len(text.encode(errors="replace")) for text in texts) > SHORT_BYTES:
            return "long"
        if distinct <= max(2, len(texts) / 2) and distinct < len(texts):
            return "classes"
        return "number" if all(map(_NUMBER.fullmatch, texts)) else "short"

    @cached_property
    def share_in_prompt(self) -> float:
        return fmean(text.strip().casefold() in read.cases[0].transcript.casefold() for read, text in self.cells)

    @property
    def is_date_in_prompts(self) -> bool:
        """Tell whether the prompts have its dates, in any spelling: by two of the numbers of each."""
        shared = (_numbers_in(text) & _numbers_in(read.cases[0].transcript) for read, text in self.cells)
        return self.kind == "date" and fmean(len(numbers) > 1 for numbers in shared) > 0.8

    @cached_property
    def agreement(self) -> float:
        """Return the share of rows on which it says what the reference says, or nearly."""
        return fmean(_agrees(text, read.cases[0].references) for read, text in self.cells)

    @cached_property
    def differing(self) -> list[Understood]:
        """Return the rows on which it has another answer than the reference."""
        return [
            read
            for read, text in self.cells
            if read.cases[0].references and not _agrees(text, read.cases[0].references, 100)
        ]

    @property
    def is_named_in_prompts(self) -> bool:
        """Tell whether the prompts list its values, as a request to pick one of them does."""
        values = [text.casefold() for text in dict.fromkeys(self.texts)][:50]
        counts = (sum(value in read.cases[0].transcript.casefold() for value in values) for read, _ in self.cells[:50])
        return median(counts) > 1 and min(map(len, values)) > 2

    @property
    def _is_id(self) -> bool:
        texts = self.texts
        if self.words & _ID_WORDS and not any(" " in text for text in texts):
            # Beside a few words that recur, "no" and "key" are no marks of an id.
            has_digit = any(map(str.isdigit, "".join(texts[:50])))
            return bool(self.words & _ID_WORDS - {"no", "key"}) or has_digit or 2 * len({*texts}) > len(texts)
        if len({*texts}) < max(3, len(texts)) or self.share_in_prompt > 0.5 > all(map(str.isdecimal, texts)):
            return False
        if all(map(str.isdecimal, texts)):
            return all(int(after[:18]) - int(before[:18]) == 1 for before, after in pairwise(texts)) and self._is_first
        is_series = len({text.rstrip(digits) for text in texts}) <= len(texts) / 3 or min(map(len, texts)) > 7
        return all(map(_CODE.fullmatch, texts)) and (is_series or self._is_first)

    @property
    def _is_first(self) -> bool:
        return next(iter(self.cells[0][0].row.fields)) == self.root


def unused_columns(rows: list[Understood]) -> list[Column]:
    """Return every unused value of the rows by its path, however deep it lies."""
    cells: dict[str, list[tuple[Understood, str]]] = defaultdict(list)
    for read in rows:
        of_row: dict[str, list[str]] = defaultdict(list)
        for name, value in read.row.unused.items():
            for path, leaf in leaves(read.row.written.get(name, name), value):
                of_row[path] += [text_of(leaf)] if is_filled(leaf) else []
        for path, texts in of_row.items():
            cells[path] += [(read, "\n".join(texts))] if any(map(str.strip, texts)) else []
    return [Column(path, found) for path, found in cells.items() if found]


def text_of(value: Any) -> str:
    try:
        if isinstance(value, list):
            return text_of(value[-1]) if value and is_message(value[-1]) else "\n".join(map(text_of, value))
        return answer_of(value) if is_message(value) else as_text(value)
    except RequestError:  # a turn that we cannot read is still a value
        return as_text(value)


def _numbers_in(text: str) -> set[str]:
    return {number.lstrip("0") for number in re.findall(r"\d+", text)}


def _agrees(text: str, references: list[str], least: float = 80) -> bool:
    """A worked answer agrees with the result that it holds."""
    text = text.strip().casefold()
    pairs = (sorted((text, reference.strip().casefold()), key=len) for reference in references)
    return any(
        short in (long, *long.split("\n"))
        or (least == 100 and len(long) > SHORT_BYTES and short in long)
        or (len(short) > SHORT_BYTES / 2 and fuzz.ratio(short[:500], long[:500]) > least)
        for short, long in pairs
    )
