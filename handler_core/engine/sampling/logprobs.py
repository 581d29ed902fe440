"""The logprobs of tokens that are given, not sampled."""

import torch

from handler_core.engine.sampling.filters import top
from handler_core.engine.sampling.sampler import BrokenLogitsError
from handler_core.engine.sequence import Sequence
from handler_core.engine.types import Alternative, Token, TokenWithDistribution

_ROWS_PER_CHUNK = 128  # bounds the memory of the softmax


def scored_tokens(logits: torch.Tensor, ids: list[int], sequence: Sequence) -> list[Token]:
    """`logits` has the row that predicts each of the ids."""
    label, count, tokens = sequence.vocabulary.label, sequence.params.logprobs or 0, []
    for start in range(0, len(ids), _ROWS_PER_CHUNK):
        wanted = ids[start : start + _ROWS_PER_CHUNK]
        rows = logits[start : start + len(wanted)].float().log_softmax(-1)
        of_wanted = rows.gather(-1, torch.tensor(wanted, device=rows.device)[:, None])[:, 0]
        if of_wanted.isnan().any():
            raise BrokenLogitsError()
        if sequence.request.distributions is not None:
            tokens += _with_distributions(rows, wanted, sequence, start)
            continue
        best = [part.tolist() for part in top(rows, count)] if count else [[[]] * len(wanted)] * 2
        for id, logprob, values, others in zip(wanted, of_wanted.tolist(), *best, strict=True):
            alternatives = tuple(Alternative(*label(other), value) for other, value in zip(others, values, strict=True))
            tokens.append(Token(*label(id), logprob, alternatives))
    return tokens


def _with_distributions(rows: torch.Tensor, ids: list[int], sequence: Sequence, offset: int) -> list[Token]:
    request, among = sequence.request, sequence.request.distributions
    assert sequence.score_position is not None and request.score_from
    if isinstance(among, int):
        chosen = top(rows, min(among, rows.shape[-1]))[1]
    else:
        first = sequence.score_position + 1 - request.score_from + offset
        chosen = torch.tensor(among[first : first + len(ids)], dtype=torch.long, device=rows.device)
    by_token = zip(ids, chosen.cpu().numpy(), rows.gather(-1, chosen).cpu().numpy(), strict=True)
    return [
        TokenWithDistribution(*sequence.vocabulary.label(id), ids=others, logprobs=values)
        for id, others, values in by_token
    ]
