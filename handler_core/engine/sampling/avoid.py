"""Sampling without replacement over whole replies, for the `avoid` parameter.

A reply is only known to be unwanted once it has ended. Its probability is then taken out of every token along its
path, and the sequence starts again. So no path is tried twice, and the others keep their relative odds.
"""

import math
from collections import defaultdict

import torch

_SPARE_TRIES = 64  # one text can be spelled by several token paths


class AvoidedReplies:
    def __init__(self, texts: tuple[str, ...], temperature: float) -> None:
        self._texts = {text.strip() for text in texts}
        self._temperature = temperature
        self._left: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)  # path > token > share not ruled out
        self._steps: list[tuple[float, float]] = []  # per token: its probability, and what its alternatives have left
        self.tries = 0

    def rejects(self, text: str) -> bool:
        return text.strip() in self._texts

    def may_reject(self, start: str) -> bool:
        start = start.strip()
        return any(text.startswith(start) for text in self._texts)

    def apply(self, logits: torch.Tensor, path: list[int]) -> None:
        self._probabilities = (logits.cpu().double() / self._temperature).softmax(-1)
        for token, left in self._left.get(tuple(path), {}).items():
            logits[token] += self._temperature * math.log(left) if left else -math.inf

    def record(self, token: int, path: list[int]) -> None:
        alternatives = self._probabilities
        own = float(alternatives[token])
        for other, left in self._left.get(tuple(path), {}).items():
            alternatives[other] *= left
        alternatives[token] = 0
        self._steps.append((own, float(alternatives.sum())))

    def exclude(self, path: list[int]) -> bool:
        """Take the path out. False when nothing is left to try."""
        left = 0.0
        for depth in reversed(range(len(path))):
            self._left[tuple(path[:depth])][path[depth]] = left
            own, alternatives = self._steps[depth]
            left = own * left + alternatives
        self._steps.clear()
        self.tries += 1
        return left > 0 and self.tries < _SPARE_TRIES + 4 * len(self._texts)
