"""Finds the rows that are not independent of each other. Statistics count each such cluster once."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from evals.datasets.layouts import NAMES
from evals.datasets.paths import value_at
from evals.types.cases import Case
from evals.types.sets import EvalSet, sent_fields
from handler_core.errors import RequestError
from handler_core.prompts.fields import as_text
from handler_core.wording import list_names

ONLY_EQUAL_INPUTS = "none"  # as the value of `cluster`
_NEARLY_ALL = 0.8  # of the inputs: a parent or a context that so many share is no cluster
# Other text that so many share is an instruction. A file may have two long ones, or four of a few sentences.
_INSTRUCTION_SHARE, _SHORT_INSTRUCTION_SHARE, _SHORT_BYTES = 0.4, 0.2, 250
_SENTENCE_BYTES, _SENTENCES_BYTES = 100, 60  # the least that make a passage
_SENTENCE_END = re.compile(r"(?<=[.!?:])\s|(?<=[。！？：])")


def clusters_of(cases: Sequence[Case], sets: Sequence[EvalSet], column: str | None = None) -> dict[str, str]:
    """Map each case's id to the id of the first case of its cluster."""
    fields, has_own_prompt = sent_fields(sets), not all(eval_set.template for eval_set in sets)
    texts = {case.id: _input_texts(case, fields, has_own_prompt=has_own_prompt) for case in cases}
    inputs = {id: " ".join("\n".join(parts).casefold().split()) for id, parts in texts.items()}
    links: list[dict[str, Hashable]] = [dict(inputs)]
    if column != ONLY_EQUAL_INPUTS:
        links.append(_unless_nearly_all({case.id: case.parent for case in cases}, inputs))
        links.append(_unless_nearly_all({case.id: _context(case) for case in cases}, inputs))
        links.append(_passages(texts, inputs))
    if column and column != ONLY_EQUAL_INPUTS:
        links.append(_column_values(cases, column))

    parents = {id: id for id in inputs}  # a union-find; scipy's takes half a second to import

    def root_of(id: str) -> str:
        while parents[id] != id:
            parents[id] = parents[parents[id]]
            id = parents[id]
        return id

    for link in links:
        first_with: dict[Hashable, str] = {}
        for id, shared in link.items():
            if shared:
                parents[root_of(id)] = root_of(first_with.setdefault(shared, id))
    first_of: dict[str, str] = {}
    return {id: first_of.setdefault(root_of(id), id) for id in inputs}


def _input_texts(case: Case, fields: list[str], *, has_own_prompt: bool) -> list[str]:
    """Return the parts of a row that some set sends. A template takes the place of the last turn."""
    turns = [message["content"] for message in case.input.chat.messages]
    columns = [as_text(value) for name in fields if (value := case.column(name)) is not None]
    tools = [json.dumps(case.tools)] if case.tools else []
    later = [turn.content for turn in case.follow_ups]
    return [*(turns if has_own_prompt or not columns else turns[:-1]), *columns, *tools, case.prefill, *later]


def _context(case: Case) -> str:
    """A short `input` is an operand, which unrelated rows may share."""
    named = (case.column(name) for name in NAMES.contexts if name != "input")
    return case.context or "\n".join(as_text(value) for value in named if value)


def _unless_nearly_all(values: dict[str, str], inputs: dict[str, str]) -> dict[str, Hashable]:
    holders = Counter(value for value, _ in {(value, inputs[id]) for id, value in values.items()})
    return {id: value for id, value in values.items() if holders[value] < _NEARLY_ALL * holders.total()}


def _passages(texts: dict[str, list[str]], inputs: dict[str, str]) -> dict[str, Hashable]:
    """Name each row's longest passage by the inputs that share it.

    Only the longest counts, or rows that each hold several retrieved passages would all become one cluster.
    """
    pieces = {inputs[id]: _lines_and_sentences(parts) for id, parts in texts.items()}
    holders: dict[str, list[int]] = defaultdict(list)
    for number, (lines, sentences) in enumerate(pieces.values()):
        for piece in {*lines, *sentences}:
            holders[piece].append(number)
    most = _INSTRUCTION_SHARE * len(pieces)
    groups = {piece: str(hash(tuple(numbers))) for piece, numbers in holders.items() if 1 < len(numbers) <= most}

    shares = {group: len(holders[piece]) / len(pieces) for piece, group in groups.items()}

    longest: dict[str, str] = {}
    for text, splits in pieces.items():
        shared: dict[tuple[int, str], list[int]] = defaultdict(list)  # by split and group, the pieces' bytes
        for number, split in enumerate(splits):
            for piece in filter(groups.__contains__, split):
                shared[number, groups[piece]].append(len(piece.encode()))
        passages = {key: sum(sizes) for key, sizes in shared.items() if _is_passage(sizes, shares[key[1]])}
        longest[text] = max(passages, key=passages.__getitem__)[1] if passages else ""
    return {id: longest.get(text) for id, text in inputs.items()}


def _is_passage(sizes: list[int], share: float) -> bool:
    """Tell whether shared text is a passage. One short sentence is more likely a greeting or an instruction."""
    least = _SENTENCES_BYTES if len(sizes) > 1 else _SENTENCE_BYTES
    return sum(sizes) >= (_SHORT_BYTES if share > _SHORT_INSTRUCTION_SHARE else least)


def _lines_and_sentences(texts: list[str]) -> tuple[list[str], list[str]]:
    lines = [line.strip() for text in texts for line in text.splitlines()]
    return lines, [sentence.strip() for line in lines for sentence in _SENTENCE_END.split(line)]


def _column_values(cases: Sequence[Case], column: str) -> dict[str, Hashable]:
    values = {case.id: value for case in cases if (value := value_at(case.columns, column)) is not None}
    if not values:
        raise RequestError(f"no row has {column[:60]!r}. The first has {list_names(cases[0].columns)}.", "cluster")
    return {id: as_text(value).strip().casefold() for id, value in values.items()}
