"""What can be wrong with a reply, whatever the question was."""

import re
import zlib

from handler_core.replies.reasoning import Split, split_reasoning

FAULTS = ("cut_off", "empty", "looping", "leaking", "still_thinking")

_ROLE_MARKER = re.compile(
    r"<\|[\w:]{2,30}\|>|\[/?INST\]|<</?SYS>>|</?s>(?!\w)|<(?:start|end)_of_turn>"
    r"|^(?:#{2,3} ?)?(?:user|assistant|human|system) ?:|^### ?(?:instruction|response):|^(?:user|assistant)$",
    re.IGNORECASE | re.MULTILINE,
)
_MIN_LOOP_BYTES = 60
_TAIL_BYTES = 600
_LOOP_RATIO = 3.2


def faults_of(text: str, finish_reason: str, split: Split | None = None) -> list[str]:
    split = split or split_reasoning(text)
    is_empty = not text.strip() or not (split.answer.strip() or split.unfinished)
    found = (finish_reason == "length", is_empty, _loops(text), bool(_ROLE_MARKER.search(text)), split.unfinished)
    return [name for name, present in zip(FAULTS, found, strict=True) if present]


def _loops(text: str) -> bool:
    """Prose and code shrink to about half. An ending that shrinks to under a third says one thing over and over."""
    data = re.sub(r"\s+", " ", text).encode()
    tails = (data[-size:] for size in (_TAIL_BYTES, _TAIL_BYTES // 4))
    return any(len(tail) >= _MIN_LOOP_BYTES and len(tail) / len(zlib.compress(tail)) > _LOOP_RATIO for tail in tails)
