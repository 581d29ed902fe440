"""Temperature, top-k, top-p, min-p and typical-p as transformers defines them, without sorting the vocabulary."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from handler_core.params import Params

_FIRST_WIDTH = 64
_WIDEN = 16
_BLOCK = 32


class Filters(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float

    @classmethod
    def of(cls, params: Params) -> "Filters":
        if params.greedy:
            return cls(0.0, 0, 1.0, 0.0, 1.0)
        return cls(params.temperature, params.top_k, params.top_p, params.min_p, params.typical_p)


@dataclass
class Candidates:
    """Each row's surviving tokens, among others whose score is minus infinity."""

    ids: torch.Tensor
    scores: torch.Tensor
    stages: list[tuple[str, torch.Tensor]]  # each filter that ran, and the scores that it left

    def explain(self, row: int, ids: list[int]) -> list[tuple[float, str | None]]:
        """Return each token's probability of being sampled, and the filter that removed it."""
        matches = self.ids[row] == self.ids.new_tensor(ids)[:, None]
        sampling_probs = (matches * self.scores[row].softmax(-1)).sum(-1).tolist()
        kept = [(name, (matches & scores[row].isfinite()).any(-1).tolist()) for name, scores in self.stages]
        return [
            (sampling_prob, next((name for name, alive in kept if not alive[at]), None))
            for at, sampling_prob in enumerate(sampling_probs)
        ]


def apply_filters(logits: torch.Tensor, filters: Filters) -> Candidates:
    if filters.temperature == 0:
        best = logits.argmax(-1, keepdim=True)
        scores = torch.zeros_like(best, dtype=logits.dtype)
        return Candidates(best, scores, [("greedy", scores)])
    scaled = logits / filters.temperature
    size = scaled.shape[-1]
    if filters.top_k or filters.top_p < 1 or filters.min_p:
        # Look at the likeliest few. Only when the last of them survives can there be survivors beyond.
        width = min(size, filters.top_k + _FIRST_WIDTH)
        while (candidates := _filter_likeliest(scaled, filters, width)) is None:
            width = min(size, width * _WIDEN)
    else:
        candidates = Candidates(torch.arange(size, device=scaled.device).expand_as(scaled), scaled, [])
    if filters.typical_p < 1:
        candidates.scores = _typical(candidates.scores, filters.typical_p)
        candidates.stages.append(("typical_p", candidates.scores))
    return candidates


def _filter_likeliest(scaled: torch.Tensor, filters: Filters, width: int) -> Candidates | None:
    scores, ids = top(scaled, width)
    stages = []

    def remove(name: str, unwanted: torch.Tensor) -> torch.Tensor:
        stages.append((name, scores.masked_fill(unwanted, -math.inf)))
        return stages[-1][1]

    if filters.top_k:
        scores = remove("top_k", scores < scores[:, min(filters.top_k, width) - 1, None])
    if filters.top_p < 1:
        # A softmax sums each row in one order, where `logsumexp` may split a lone row among threads.
        probabilities = scores.softmax(-1) if filters.top_k else scaled.softmax(-1).gather(-1, ids)
        beyond = probabilities.cumsum(-1) - probabilities >= filters.top_p
        beyond[:, 0] = False
        scores = remove("top_p", beyond)
    if filters.min_p:
        scores = remove("min_p", scores < scores[:, :1] + math.log(filters.min_p))
    # top-p divides by all that top-k kept, ties included, so there top-k's own edge must be in view.
    edge = stages[0][1] if filters.top_k else scores
    return None if width < scaled.shape[-1] and edge[:, -1].isfinite().any() else Candidates(ids, scores, stages)


def top(scores: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """`topk`, which is slow on a CPU, of only the blocks that can hold a winner: those with the highest maxima."""
    rows, size = scores.shape
    if not scores.is_cpu or size % _BLOCK or size < 4 * count * _BLOCK:
        return scores.topk(count)
    blocks = scores.view(rows, -1, _BLOCK).amax(-1).topk(count, sorted=False).indices
    ids = (blocks[..., None] * _BLOCK + torch.arange(_BLOCK)).flatten(1)
    best, places = scores.gather(1, ids).topk(count)
    return best, ids.gather(1, places)


def _typical(scores: torch.Tensor, mass: float) -> torch.Tensor:
    logprobs = scores.log_softmax(-1)
    entropy = -(logprobs * logprobs.exp()).nansum(-1, keepdim=True)
    distance = (logprobs + entropy).abs()
    ranked, order = distance.sort(-1)
    last = (logprobs.gather(-1, order).exp().cumsum(-1) < mass).sum(-1, keepdim=True).clamp(max=scores.shape[-1] - 1)
    return scores.masked_fill(distance > ranked.gather(-1, last), -math.inf)
