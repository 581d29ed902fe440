"""The reasoning that a model marks with `<think>` tags, apart from its answer."""

from typing import NamedTuple

OPEN, CLOSE = "<think>", "</think>"
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # of a message: each template reads one of these


class Split(NamedTuple):
    reasoning: str
    answer: str
    unfinished: bool = False  # the text ends inside its reasoning


def split_reasoning(text: str, *, opened: bool = False) -> Split:
    """`opened` says that the prompt ended inside the tags. A reply that only closes them shows that by itself."""
    before, closing, after = text.partition(CLOSE)
    if before.lstrip().startswith(OPEN):
        before, opened = before.lstrip().removeprefix(OPEN), True
    elif closing and OPEN in before:
        start, _, reasoning = before.partition(OPEN)
        return Split(reasoning.strip(), start + after)
    if closing:
        return Split(before.strip(), after.lstrip())
    return Split(before.strip(), "", True) if opened else Split("", text)
