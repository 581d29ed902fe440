"""Batches on the model's own cache, for recurrent and hybrid models whose state the KV pool cannot hold."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from handler_core import compat
from handler_core.engine.runners import model_caches
from handler_core.engine.runners.prefix_states import Ids, PrefixStates, State
from handler_core.engine.scheduler import Span
from handler_core.engine.sequence import Sequence
from handler_core.models.adapters import Adapter, Adapters

_MAX_PREFILL_TOKENS = 8192  # in one pass, padding included
CHUNK_TOKENS = 256  # of a prompt in one pass, since some attention holds a score for each pair of tokens


@dataclass
class _Cohort:
    """Sequences that were prefilled together, and take every step together."""

    cache: dict[str, Any]
    mask: Tensor
    adapter: Adapter | None = None
    members: list[tuple[Sequence, int]] = field(default_factory=list)  # each with how many of its tokens are cached

    @classmethod
    def joined(cls, parts: list["_Cohort"]) -> "_Cohort":
        """Join the rows of several, of which the widest comes first."""
        if len(parts) == 1:
            return parts[0]
        masks = [pad(part.mask, (parts[0].mask.shape[1] - part.mask.shape[1], 0)) for part in parts]
        return cls(model_caches.join([part.cache for part in parts]), torch.cat(masks))

    def select(self, rows: list[int]) -> None:
        if rows != list(range(len(self.mask))):
            index = torch.tensor(rows, device=self.mask.device)
            for cache in self.cache.values():
                cache.reorder_cache(index)
            self.mask = self.mask[index]


class LockstepRunner:
    def __init__(
        self,
        model: Any,
        adapters: Adapters,
        *,
        pads: bool,
        masks_decode: bool = True,
        chunk_tokens: int | None = None,
        states: PrefixStates | None = None,
    ) -> None:
        """Unless it `pads`, only prompts of one length share a batch. Without `chunk_tokens` they go in whole."""
        self.pads, self.chunk_tokens, self.states = pads, chunk_tokens, states
        self._masks_decode = masks_decode  # a purely recurrent model has no use for the mask after its prefill
        self._model = model
        self._adapters = adapters
        self._arguments = compat.forward_arguments(model)
        self._cohorts: list[_Cohort] = []

    def run(self, spans: list[Span], adapter: Adapter | None) -> Tensor:
        self._adapters.activate(adapter)
        waiting = {span.owner: span for span in spans if span.owner and span.logit_rows}
        of_adapter = [cohort for cohort in self._cohorts if cohort.adapter == adapter]
        # A pass that fails leaves its caches half written, so they count again only afterwards.
        self._cohorts = [
            cohort
            for cohort in self._cohorts
            if cohort.adapter != adapter and not all(sequence.finished for sequence, _ in cohort.members)
        ]
        logits: dict[Sequence, Tensor] = {}
        for cohort in of_adapter:
            rows = [
                row
                for row, (sequence, held) in enumerate(cohort.members)
                if sequence in waiting and held == len(sequence.ids) - 1 and sequence.new_count
            ]
            if rows:
                logits |= self._decode(cohort, rows)
        new = [span for sequence, span in waiting.items() if sequence not in logits]
        prompts = dict.fromkeys(map(_prompt_of, new))
        if self.states:
            for prompt in prompts:
                self.states.note(adapter, prompt)
        for group in self._groups(new):
            logits |= self._prefill(group, adapter, is_alone=len(prompts) == 1)
        return torch.cat([logits[sequence] for sequence in waiting]) if waiting else torch.empty(0)

    def _groups(self, spans: list[Span]) -> list[list[Span]]:
        """A prompt's samples and sets stay together. One that is scored needs more logits, and goes alone."""
        alike: dict[object, list[Span]] = {}
        for span in spans:
            alike.setdefault(span.owner if span.scoring_rows else _prompt_of(span), []).append(span)
        groups: list[list[list[Span]]] = []
        for same in sorted(alike.values(), key=lambda group: (group[0].scoring_rows, len(group[0].slots))):
            length, last = len(same[0].slots), groups[-1] if groups else None
            fits = last and not same[0].scoring_rows and (len(last) + 1) * length <= _MAX_PREFILL_TOKENS
            if last and fits and (self.pads or len(last[0][0].slots) == length):
                last.append(same)
            else:
                groups.append([same])
        return [[span for same in group for span in same] for group in groups]

    def _prefill(self, spans: list[Span], adapter: Adapter | None, *, is_alone: bool) -> dict[Sequence, Tensor]:
        """Run the prompts, and make one cohort of them."""
        prompts, wanted = {span.owner: _prompt_of(span) for span in spans if span.owner}, spans[0].logit_rows
        # Padding after a state would enter it, so only prompts of one length go on from it together.
        batches: dict[tuple[State | None, int], list[Ids]] = {}
        cached: dict[Ids, int] = {}
        for prompt in sorted(dict.fromkeys(prompts.values()), key=len, reverse=True):
            state, cached[prompt] = self._state_for(prompt, len(prompt) - wanted, adapter, is_alone=is_alone)
            batches.setdefault((state, len(prompt) if state else 0), []).append(prompt)
        parts = [self._extend(state, batch, wanted) for (state, _), batch in batches.items()]
        cohort, logits = _Cohort.joined([part for part, _ in parts]), [row for _, rows in parts for row in rows]
        order = [prompt for batch in batches.values() for prompt in batch]
        cohort.select(rows := [*map(order.index, prompts.values())])
        cohort.adapter, cohort.members = adapter, [(sequence, len(prompt)) for sequence, prompt in prompts.items()]
        self._cohorts.append(cohort)
        for sequence, prompt in prompts.items():
            if sequence.new_count <= 0:
                sequence.cached_tokens = cached[prompt]
        return {sequence: logits[row] for sequence, row in zip(prompts, rows, strict=True)}

    def _state_for(
        self, prompt: Ids, limit: int, adapter: Adapter | None, *, is_alone: bool
    ) -> tuple[State | None, int]:
        """Return a state within the prompt's first `limit` tokens, and how many of them were cached already.

        New states are made where it parts from other prompts. A lone prompt, such as a chat's, also gets one at the
        limit, since the next one is likely to extend it.
        """
        if not self.states:
            return None, 0
        state = self.states.longest(adapter, prompt[:limit])
        cached = state.length if state else 0
        ends = {min(length, limit) for length in self.states.shared_lengths(adapter, prompt)}
        for end in sorted(ends | {limit} if is_alone else ends):
            if end - (state.length if state else 0) >= self.states.min_tokens:
                # A copy holds no views of the pass's larger tensors.
                state = State(end, model_caches.join([self._extend(state, [prompt[:end]], 1)[0].cache]))
                self.states.keep(adapter, prompt[:end], state)
        return state, cached

    def _extend(self, state: State | None, prompts: list[Ids], wanted: int) -> tuple[_Cohort, Tensor]:
        """Run what the prompts have after the state. Returns their rows, and the last `wanted` logits of each."""
        width, device = max(map(len, prompts)), self._model.device
        ids = torch.tensor([[0] * (width - len(prompt)) + [*prompt] for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        cohort = _Cohort(model_caches.join([state.cache] * len(prompts)) if state else {}, mask)
        size, parts = self.chunk_tokens or width, []
        for start in range(state.length if state else 0, width, size):
            end = min(start + size, width)
            cohort.mask, rows_due = mask[:, :end], min(end - start, end - (width - wanted))
            chunk_logits = self._forward(cohort, ids[:, start:end], max(1, rows_due))
            parts += [chunk_logits] if rows_due > 0 else []
        return cohort, torch.cat(parts, 1)

    def _decode(self, cohort: _Cohort, rows: list[int]) -> dict[Sequence, Tensor]:
        sequences = [cohort.members[row][0] for row in rows]
        cohort.select(rows)
        cohort.members = [(sequence, len(sequence.ids)) for sequence in sequences]
        cohort.mask = pad(cohort.mask, (0, 1), value=1)
        logits = self._forward(cohort, cohort.mask.new_tensor([sequence.ids[-1:] for sequence in sequences]), 1)
        self._cohorts.append(cohort)
        return dict(zip(sequences, logits, strict=True))

    def _forward(self, cohort: _Cohort, ids: Tensor, logit_rows: int) -> Tensor:
        count, width = ids.shape[1], cohort.mask.shape[1]
        optional = {
            "attention_mask": cohort.mask if self._masks_decode or not cohort.cache else None,
            "position_ids": (cohort.mask.cumsum(1) - 1).clamp(min=0)[:, -count:],
            "cache_position": torch.arange(width - count, width, device=ids.device),
            "logits_to_keep": logit_rows,
        }
        taken = {name: value for name, value in optional.items() if name in self._arguments}
        output = self._model(input_ids=ids, use_cache=True, **cohort.cache, **taken)
        cohort.cache = compat.cache_of(output)
        logits: Tensor = output.logits[:, -logit_rows:]
        return logits


def _prompt_of(span: Span) -> Ids:
    assert span.owner
    return tuple(span.owner.ids[: len(span.slots)])
