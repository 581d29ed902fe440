"""Changes to one row of logits that depend on its own sequence, in the order that transformers applies them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

import torch

from handler_core.engine.sequence import Sequence


def adjust(logits: torch.Tensor, sequence: Sequence) -> Iterator[str]:
    """Change `logits` in place, yielding the name of each step that can rule tokens out, once it is done."""
    params = sequence.params

    def at(ids: Iterable[int]) -> torch.Tensor:
        return torch.tensor(list(ids), dtype=torch.long, device=logits.device)

    if params.logit_bias:
        logits[at(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
    if params.repetition_penalty != 1:
        seen = at(set(sequence.ids))
        scores = logits[seen]
        logits[seen] = torch.where(scores < 0, scores * params.repetition_penalty, scores / params.repetition_penalty)
    if params.presence_penalty or params.frequency_penalty:
        counts = Counter(sequence.new_ids)
        uses = logits.new_tensor(list(counts.values()))
        logits[at(counts)] -= params.presence_penalty + params.frequency_penalty * uses

    for name, banned in _bans(sequence):
        logits[at(banned)] = -math.inf
        yield name
    if sequence.request.healed is not None and sequence.new_count == 0:
        forbidden = torch.ones_like(logits, dtype=torch.bool)
        forbidden[at(sequence.vocabulary.extensions(sequence.request.healed))] = False
        logits.masked_fill_(forbidden, -math.inf)
        yield "token_healing"
    if sequence.constraint:
        logits.masked_fill_(sequence.constraint.forbidden()[: len(logits)].to(logits.device), -math.inf)
        yield "constraint"
    if sequence.avoidance:
        sequence.avoidance.steer(logits, sequence.new_ids)
        yield "avoid"


def _bans(sequence: Sequence) -> Iterator[tuple[str, Iterable[int]]]:
    params = sequence.params
    if params.no_repeat_ngram_size:
        yield "no_repeat_ngram_size", _ngram_endings(sequence.ids, params.no_repeat_ngram_size)
    if sequence.new_count < params.min_new_tokens:
        yield "min_new_tokens", sequence.eos_ids
    if params.suppress_tokens:
        yield "suppress_tokens", params.suppress_tokens


def _ngram_endings(ids: list[int], size: int) -> set[int]:
    """The tokens that would complete an n-gram that is already in `ids`."""
    start = ids[len(ids) - size + 1 :]
    return {ids[end] for end in range(size - 1, len(ids)) if ids[end - size + 1 : end] == start}
