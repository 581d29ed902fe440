"""Which field of a JSON answer a model was least sure of."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from json import JSONDecoder

_KEY = re.compile(r'\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_END_OF_VALUE = re.compile(r"\s*([,}])")
_OPENING = re.compile(r'\{(?=\s*")|\A(?=\s*"[^"]*"\s*:)')  # a prefill may have held the brace
_DECODER = JSONDecoder(strict=False)


def least_sure_field(tokens: Sequence[tuple[str, float]], reasoning: str = "") -> str:
    """Return the path of the field whose value is the least likely, or nothing where there is no JSON object.

    `tokens` are the text and the logprob of each that was generated. A list is one field.
    """
    text = "".join(piece for piece, _ in tokens)
    if not (opening := _OPENING.search(text, text.find(reasoning) + len(reasoning))):
        return ""
    ends = [*accumulate(len(piece) for piece, _ in tokens)]
    try:
        logprobs = {
            path: sum(logprob for _, logprob in tokens[bisect_right(ends, start) : bisect_left(ends, end) + 1])
            for path, start, end in _values(text, opening.end(), "")
        }
    except (ValueError, RecursionError):
        return ""
    return min(logprobs, key=logprobs.__getitem__, default="")


def _values(text: str, position: int, parent: str) -> Iterator[tuple[str, int, int]]:
    """Yield the path, the start and the end of each value of the object whose first key is at this position."""
    while key := _KEY.match(text, position):
        path = parent + _DECODER.decode(key[1])
        value, end = _DECODER.raw_decode(text, key.end())
        if isinstance(value, dict) and value:
            yield from _values(text, key.end() + 1, f"{path}.")
        else:  # only the next character tells 12 from 120
            yield path, key.end(), end + (type(value) in (int, float))
        if not (after := _END_OF_VALUE.match(text, end)) or after[1] == "}":
            return
        position = after.end()
