"""A small model that proposes a lone stream's next tokens. It draws with the reply's own noise, so they often agree."""

from array import array
from typing import Any

from handler_core.engine.kv.block_pool import RESERVED_SLOTS
from handler_core.engine.runners.batched import BatchedRunner
from handler_core.engine.sampling.filters import Filters, apply_filters
from handler_core.engine.sampling.gumbel import gumbel, noise_key
from handler_core.engine.scheduler import Span
from handler_core.engine.sequence import Sequence
from handler_core.models.vocabulary import shared_length

_ALLOWANCE = 0.03  # of the engine's time, which drafts may lose
_MAX_CREDIT_STEPS = 10  # so that what one reply has saved is not lost on the next
_CHUNK_TOKENS = 128
_MAX_TOKENS = 5  # with the token before them, one tile of rows
_UNSURE = 0.3  # the draft ends once it is less likely than this to be right so far


class DraftModel:
    """Drafts tokens with a small model while it has credit: the time that it has saved, plus the allowance."""

    def __init__(self, runner: BatchedRunner, model: Any, size: int) -> None:
        """`size` is the number of tokens that the main model knows."""
        self._runner, self._size = runner, min(size, model.get_input_embeddings().weight.shape[0])
        self._ids: list[int] = []  # whose KV it holds
        self._credit = 0.0
        self._token_seconds = 0.0  # without it
        self._has_worked = False

    def propose(self, sequence: Sequence) -> list[int]:
        room = min(_MAX_TOKENS, sequence.params.max_new_tokens - sequence.new_count - 1)
        fits = len(sequence.ids) + room < self._runner.kv_cache.capacity and max(sequence.ids) < self._size
        if self._credit <= 0 or not (self._token_seconds and sequence.new_count and room > 0 and fits):
            return []
        self._has_worked = True
        del self._ids[min(shared_length(self._ids, sequence.ids), len(sequence.ids) - 1) :]
        tokens = sequence.ids[len(self._ids) :]
        if len(tokens) > _CHUNK_TOKENS:
            self._run(tokens[:_CHUNK_TOKENS])
            return []
        draft, sureness = list[int](), 1.0
        while len(draft) < room and sureness >= _UNSURE:
            logits = self._run(tokens)
            candidates = apply_filters(logits, Filters.of(sequence.params))
            noise = gumbel([noise_key(sequence.seed, len(self._ids))], candidates.ids)
            tokens = [int(candidates.ids[0, (candidates.scores + noise).argmax()])]
            draft += tokens
            sureness *= float(logits[0].softmax(-1)[tokens[0]])
        return draft

    def account(self, seconds: float, new_tokens: int) -> None:
        """Update the credit after a step of a lone stream. `new_tokens` is 0 if the step read its prompt."""
        if self._has_worked:
            self._credit += new_tokens * self._token_seconds - seconds
        elif new_tokens:
            pace = seconds / new_tokens
            self._token_seconds = 0.8 * self._token_seconds + 0.2 * pace if self._token_seconds else pace
        self._credit += _ALLOWANCE * seconds
        if self._token_seconds:
            self._credit = min(self._credit, _MAX_CREDIT_STEPS * self._token_seconds)
        self._has_worked = False

    def _run(self, tokens: list[int]) -> Any:
        slots = array("q", range(RESERVED_SLOTS, RESERVED_SLOTS + len(self._ids) + len(tokens)))
        logits = self._runner.run([Span(tokens, slots, list(slots[-len(tokens) :]), logit_rows=1)], None)
        self._ids += tokens
        return logits[:, : self._size].float()
