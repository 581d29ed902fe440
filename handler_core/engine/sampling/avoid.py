"""Sampling without replacement over whole replies, for the `avoid` parameter.

A reply is only known to be unwanted once it has ended. Its probability is then taken out of every token along its
path, and the sequence starts again. So no path is tried twice, and the others keep their relative odds.
"""

import bisect
import math
from dataclasses import dataclass, field

import torch

_SPARE_TRIES = 64  # one text can be spelled by several token paths
_SPARE_TOKENS = 8192  # and white space around it can be of any length
_MAX_TOKENS = 100_000  # of all tries together, since each is remembered


@dataclass(slots=True)
class _Node:
    """The end of a path that has been tried."""

    left: float = 1.0  # the share of its probability that is not ruled out
    children: dict[int, "_Node"] = field(default_factory=dict)  # by token


class AvoidedReplies:
    def __init__(self, texts: tuple[str, ...], temperature: float) -> None:
        self._texts = sorted({text.strip() for text in texts})
        self._temperature = temperature
        self._root = _Node()
        self._node: _Node | None = self._root  # where this try stands, until it leaves the tried paths
        self._steps: list[tuple[int, float, float]] = []  # each token, its probability, and what the others have left
        self._tokens_left = _SPARE_TOKENS + min(16 * sum(map(len, self._texts)), _MAX_TOKENS)
        self.tries = 0

    def rejects(self, text: str) -> bool:
        return self._first_from(text.strip()) == text.strip()

    def may_reject(self, start: str) -> bool:
        text = self._first_from(start.strip())
        return text is not None and text.startswith(start.strip())

    def apply(self, logits: torch.Tensor) -> None:
        self._probabilities = (logits.cpu().double() / self._temperature).softmax(-1)
        for token, node in self._tried.items():
            logits[token] += self._temperature * math.log(node.left) if node.left else -math.inf

    def record(self, token: int) -> None:
        alternatives = self._probabilities
        probability = float(alternatives[token])
        for other, node in self._tried.items():
            alternatives[other] *= node.left
        alternatives[token] = 0
        self._steps.append((token, probability, float(alternatives.sum())))
        self._node = self._tried.get(token)

    def exclude(self) -> bool:
        """Take this try's path out. False when nothing is left to try."""
        path = [self._root]
        for token, _, _ in self._steps:
            path.append(path[-1].children.setdefault(token, _Node()))
        left = 0.0
        for node, (_, probability, alternatives) in zip(reversed(path), reversed(self._steps), strict=False):
            node.left = left
            left = probability * left + alternatives
        self._tokens_left -= len(self._steps)
        self._node, self._steps = self._root, []
        self.tries += 1
        return left > 0 and self._tokens_left > 0 and self.tries < _SPARE_TRIES + 4 * len(self._texts)

    @property
    def _tried(self) -> dict[int, _Node]:
        return self._node.children if self._node else {}

    def _first_from(self, text: str) -> str | None:
        at = bisect.bisect_left(self._texts, text)
        return self._texts[at] if at < len(self._texts) else None
