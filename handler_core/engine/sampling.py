"""Choose the next token of many sequences at once. A row that cannot be sampled fails alone."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import torch

from handler_core.engine.filters import Candidates, Filters, apply_filters, top
from handler_core.engine.grammar import Grammars
from handler_core.engine.messages import Alternative
from handler_core.engine.noise import gumbel, noise_key
from handler_core.engine.penalties import adjust
from handler_core.engine.sequence import Sequence
from handler_core.errors import GenerationError, HandlerError, RequestError, unexpected


class BrokenLogitsError(GenerationError):
    """The model wrote NaN or infinity, perhaps into the KV pool too."""


@dataclass
class Draw:
    id: int = 0
    logprob: float | None = None
    alternatives: tuple[Alternative, ...] = ()
    error: HandlerError | None = None
    likeliest: list[int] = field(default_factory=list)
    banned_by: dict[int, str] = field(default_factory=dict)


def sample(logits: torch.Tensor, sequences: list[Sequence], grammars: Grammars) -> list[Draw]:
    """`logits` has one row a sequence."""
    raw = logits.float()
    draws = [Draw() for _ in sequences]
    if most := max(sequence.params.logprobs or 0 for sequence in sequences):
        for draw, sequence, ids in zip(draws, sequences, top(raw, min(most, raw.shape[-1]))[1].tolist(), strict=True):
            draw.likeliest = ids[: sequence.params.logprobs or 0]

    adjusted = raw.clone()
    for row, sequence, draw in zip(adjusted, sequences, draws, strict=True):
        _adjust_row(row, sequence, draw, grammars)
    alike: dict[Filters, list[int]] = defaultdict(list)
    for row, (best, best_left) in enumerate(torch.stack([raw.amax(-1), adjusted.amax(-1)], -1).tolist()):
        if not math.isfinite(best):
            draws[row].error = BrokenLogitsError("the model produced NaN or infinite logits; try another dtype")
        elif not draws[row].error and not math.isfinite(best_left):
            draws[row].error = RequestError("the parameters and constraints together rule out every token")
        elif not draws[row].error:
            alike[Filters.of(sequences[row].params)].append(row)

    for filters, rows in alike.items():
        whole, at = len(rows) == len(sequences), torch.tensor(rows, device=raw.device)
        candidates = apply_filters(adjusted if whole else adjusted.index_select(0, at), filters)
        members = [(sequences[row], draws[row]) for row in rows]
        chosen = _choose(candidates, [sequence for sequence, _ in members])
        for (_, draw), id in zip(members, chosen.tolist(), strict=True):
            draw.id = id
        if any(sequence.params.logprobs is not None for sequence, _ in members):
            _report((raw if whole else raw.index_select(0, at)).log_softmax(-1), chosen, candidates, members)
    return draws


def _adjust_row(logits: torch.Tensor, sequence: Sequence, draw: Draw, grammars: Grammars) -> None:
    try:
        if sequence.request.grammar and not sequence.constraint:
            sequence.constraint = grammars.start(sequence.request.grammar)
        for name in adjust(logits, sequence):
            if draw.likeliest:
                for id, score in zip(draw.likeliest, logits[draw.likeliest].tolist(), strict=True):
                    if score == -math.inf:
                        draw.banned_by.setdefault(id, name)
    except Exception as error:
        draw.error = unexpected(error)


def _choose(candidates: Candidates, sequences: list[Sequence]) -> torch.Tensor:
    if candidates.ids.shape[-1] == 1:
        return candidates.ids[:, 0]
    keys = [noise_key(each.seed, len(each.ids), each.avoidance.tries if each.avoidance else 0) for each in sequences]
    winners = (candidates.scores + gumbel(keys, candidates.ids)).argmax(-1, keepdim=True)
    return candidates.ids.gather(-1, winners)[:, 0]


def _report(
    logprobs: torch.Tensor, chosen: torch.Tensor, candidates: Candidates, members: list[tuple[Sequence, Draw]]
) -> None:
    own = logprobs.gather(-1, chosen[:, None])[:, 0].tolist()
    for row, (sequence, draw) in enumerate(members):
        if sequence.params.logprobs is not None:
            draw.logprob = own[row]
        if draw.likeliest:
            # The drawn token goes last when it is not among the likeliest, so that its fate is known too.
            ids = list(dict.fromkeys([*draw.likeliest, draw.id]))
            draw.alternatives = tuple(
                Alternative(*sequence.vocabulary.label(id), logprob, chance, draw.banned_by.get(id, removed_by))
                for id, logprob, (chance, removed_by) in zip(
                    ids, logprobs[row, ids].tolist(), candidates.fate(row, ids), strict=True
                )
            )
