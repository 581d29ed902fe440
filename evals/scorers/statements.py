"""Where a reply states its answer."""

import re
from collections.abc import Callable

# The words before a stated answer, with the markup that may follow them.
STATES = r"(?i:answer[*\"]*(?: is\b:?| would be\b|:|>)|answer\**(?=\n)|答案[是为]?[:\uff1a]?)"
MARKUP = r"[\s*_$\"'`]|\\[(\[]"
_TOP, _RANGE = r"[$€£]?\d+(?:[.,]\d+| \d{3}\b)*\b", r"\d+ ?(?:to|-) ?\d+"
_SCALE = re.compile(
    rf"(?<=\d)(?:(?: [^\W\d]+){{0,2}} out of (?:the |a (?:\w+ ){{1,2}})?|(?: [^\W\d]+)? (?:von|sur|sobre|su) "
    rf"){_TOP}|(?<=\d) of \d+(?= (?:stars|points))|(?<=(?<![\d/])\d) (?:of|de) (?:5|10)\b(?![.,]?\d)"
    rf"|\bon a scale (?:of|from) (?:{_RANGE}|{_TOP})|\b{_RANGE} scale\b|\bout of {_TOP}"
)
_NEXT_QUESTION = re.compile(r"\n[#* ]*(?:Q|Question|Problem|User|Human) ?\d*\**:")


def without_scale(text: str) -> str:
    """Turn "2 out of 5" into "2", since the top of a scale is no answer."""
    return _SCALE.sub("", text)


def states_answer(text: str) -> bool:
    return bool(re.search(rf"{STATES}|\\boxed", text))


def before_next_question(text: str, has_answer: Callable[[str], object] = states_answer) -> str:
    """A base model may answer, and then make up another question and answer that too."""
    first = _NEXT_QUESTION.split(text, maxsplit=1)[0]
    return first if first != text and has_answer(first) else text
