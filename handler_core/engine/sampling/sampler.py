"""Choose the next token of many sequences at once. A row that cannot be sampled fails alone."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from handler_core.engine.sampling.filters import Candidates, Filters, apply_filters, top
from handler_core.engine.sampling.grammar import Grammars
from handler_core.engine.sampling.gumbel import gumbel, noise_key
from handler_core.engine.sampling.processors import process_logits
from handler_core.engine.sequence import Sequence
from handler_core.engine.types import Alternative
from handler_core.errors import GenerationError, HandlerError, RequestError, unexpected


class BrokenLogitsError(GenerationError):
    """The model wrote NaN or infinity, perhaps into the KV pool too."""

    def __init__(
        self, message: str = "the model produced NaN or infinite logits; try another dtype", *rest: Any
    ) -> None:
        super().__init__(message, *rest)


@dataclass
class SampledToken:
    id: int = 0
    logprob: float | None = None
    alternatives: tuple[Alternative, ...] = ()
    allowed_logprob: float = 0.0
    error: HandlerError | None = None
    top_ids: list[int] = field(default_factory=list)
    banned_by: dict[int, str] = field(default_factory=dict)


def sample(logits: torch.Tensor, sequences: list[Sequence], grammars: Grammars) -> list[SampledToken]:
    """`logits` has one row a sequence, and may be overwritten."""
    raw = logits.float()
    sampled = [SampledToken() for _ in sequences]
    if most := max(sequence.params.logprobs or 0 for sequence in sequences):
        for token, sequence, ids in zip(
            sampled, sequences, top(raw, min(most, raw.shape[-1]))[1].tolist(), strict=True
        ):
            token.top_ids = ids[: sequence.params.logprobs or 0]

    bests = raw.amax(-1)
    adjusted = raw.clone() if any(sequence.params.logprobs is not None for sequence in sequences) else raw
    for row, sequence, token in zip(adjusted, sequences, sampled, strict=True):
        _process_row(row, sequence, token, grammars)
    by_filters: dict[Filters, list[int]] = defaultdict(list)
    for row, (best, best_left) in enumerate(torch.stack([bests, adjusted.amax(-1)], -1).tolist()):
        if not math.isfinite(best):
            sampled[row].error = BrokenLogitsError()
        elif not sampled[row].error and not math.isfinite(best_left):
            sampled[row].error = RequestError("the parameters and constraints together rule out every token")
        elif not sampled[row].error:
            by_filters[Filters.of(sequences[row].params)].append(row)

    for filters, rows in by_filters.items():
        whole, at = len(rows) == len(sequences), torch.tensor(rows, device=raw.device)
        candidates = apply_filters(adjusted if whole else adjusted.index_select(0, at), filters)
        members = [(sequences[row], sampled[row]) for row in rows]
        chosen = _draw(candidates, [sequence for sequence, _ in members])
        for (_, token), id in zip(members, chosen.tolist(), strict=True):
            token.id = id
        if any(sequence.params.logprobs is not None for sequence, _ in members):
            _add_logprobs((raw if whole else raw.index_select(0, at)).log_softmax(-1), chosen, candidates, members)
    return sampled


def _process_row(logits: torch.Tensor, sequence: Sequence, token: SampledToken, grammars: Grammars) -> None:
    try:
        if sequence.request.grammar and not sequence.constraint:
            sequence.constraint = grammars.start(sequence.request.grammar)
        for name in process_logits(logits, sequence):
            if token.top_ids:
                for id, score in zip(token.top_ids, logits[token.top_ids].tolist(), strict=True):
                    if score == -math.inf:
                        token.banned_by.setdefault(id, name)
    except Exception as error:
        token.error = unexpected(error)


def _draw(candidates: Candidates, sequences: list[Sequence]) -> torch.Tensor:
    if candidates.ids.shape[-1] == 1:
        return candidates.ids[:, 0]
    keys = [
        noise_key(sequence.seed, len(sequence.ids), sequence.avoided.tries if sequence.avoided else 0)
        for sequence in sequences
    ]
    winners = (candidates.scores + gumbel(keys, candidates.ids)).argmax(-1, keepdim=True)
    return candidates.ids.gather(-1, winners)[:, 0]


def _add_logprobs(
    logprobs: torch.Tensor, chosen: torch.Tensor, candidates: Candidates, members: list[tuple[Sequence, SampledToken]]
) -> None:
    of_chosen = logprobs.gather(-1, chosen[:, None])[:, 0].tolist()
    for row, (sequence, token) in enumerate(members):
        if sequence.params.logprobs is not None:
            token.logprob = of_chosen[row]
            if sequence.constraint and (mask := sequence.constraint.mask) is not None:
                forbidden = mask[: logprobs.shape[-1]].to(logprobs.device)
                token.allowed_logprob = logprobs[row][~forbidden].logsumexp(-1).item()
        if token.top_ids:
            # The drawn token goes last when it is not among the top ones, so that it is explained too.
            ids = list(dict.fromkeys([*token.top_ids, token.id]))
            token.alternatives = tuple(
                Alternative(*sequence.vocabulary.label(id), logprob, sampling_prob, token.banned_by.get(id, removed_by))
                for id, logprob, (sampling_prob, removed_by) in zip(
                    ids, logprobs[row, ids].tolist(), candidates.explain(row, ids), strict=True
                )
            )
