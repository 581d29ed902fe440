"""Batches on the model's own cache, for recurrent and hybrid models whose state the KV pool cannot hold."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from handler_core import compat
from handler_core.engine.scheduler import Span
from handler_core.engine.sequence import Sequence
from handler_core.models.adapters import Adapter, Adapters

_MAX_PREFILL_TOKENS = 8192  # in one pass, padding included
CHUNK_TOKENS = 256  # of a prompt in one pass, since some attention holds a score for each pair of tokens


@dataclass
class _Cohort:
    """Sequences that were prefilled together, and take every step together."""

    members: list[tuple[Sequence, int]]  # each with the number of tokens that the cache holds of it
    adapter: Adapter | None
    cache: dict[str, Any]
    mask: Tensor

    def select(self, rows: list[int]) -> None:
        if rows != list(range(len(self.mask))):
            index = torch.tensor(rows, device=self.mask.device)
            for cache in self.cache.values():
                cache.reorder_cache(index)
            self.mask = self.mask[index]


class LockstepRunner:
    def __init__(
        self, model: Any, adapters: Adapters, *, pads: bool, masks_decode: bool = True, chunk_tokens: int | None = None
    ) -> None:
        """Unless it `pads`, only prompts of one length share a batch. Without `chunk_tokens` they go in whole."""
        self.pads, self.chunk_tokens = pads, chunk_tokens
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
        for group in self._groups([span for sequence, span in waiting.items() if sequence not in logits]):
            logits |= self._prefill(group, adapter)
        return torch.cat([logits[sequence] for sequence in waiting]) if waiting else torch.empty(0)

    def _groups(self, spans: list[Span]) -> list[list[Span]]:
        """A prompt's samples and sets stay together. One that is scored needs more logits, and goes alone."""
        alike: dict[object, list[Span]] = {}
        for span in spans:
            assert span.owner
            alike.setdefault(span.owner if span.scoring_rows else tuple(span.owner.ids), []).append(span)
        groups: list[list[list[Span]]] = []
        for same in sorted(alike.values(), key=lambda group: (group[0].scoring_rows, len(group[0].slots))):
            length, last = len(same[0].slots), groups[-1] if groups else None
            fits = last and not same[0].scoring_rows and (len(last) + 1) * length <= _MAX_PREFILL_TOKENS
            if last and fits and (self.pads or len(last[0][0].slots) == length):
                last.append(same)
            else:
                groups.append([same])
        return [[span for same in group for span in same] for group in groups]

    def _prefill(self, spans: list[Span], adapter: Adapter | None) -> dict[Sequence, Tensor]:
        sequences = [span.owner for span in spans if span.owner]
        prompts = {ids: row for row, ids in enumerate(dict.fromkeys(tuple(sequence.ids) for sequence in sequences))}
        width, device = max(map(len, prompts)), self._model.device
        ids = torch.tensor([[0] * (width - len(prompt)) + [*prompt] for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        cohort = _Cohort([(sequence, len(sequence.ids)) for sequence in sequences], adapter, {}, mask)
        wanted, size, parts = spans[0].logit_rows, self.chunk_tokens or width, []
        for start in range(0, width, size):
            end = min(start + size, width)
            cohort.mask, rows_due = mask[:, :end], min(end - start, end - (width - wanted))
            chunk_logits = self._forward(cohort, ids[:, start:end], max(1, rows_due))
            parts += [chunk_logits] if rows_due > 0 else []
        logits = torch.cat(parts, 1)
        self._cohorts.append(cohort)
        cohort.select(rows := [prompts[tuple(sequence.ids)] for sequence in sequences])
        return {sequence: logits[row] for sequence, row in zip(sequences, rows, strict=True)}

    def _decode(self, cohort: _Cohort, rows: list[int]) -> dict[Sequence, Tensor]:
        sequences = [cohort.members[row][0] for row in rows]
        cohort.select(rows)
        cohort.members = [(sequence, len(sequence.ids)) for sequence in sequences]
        cohort.mask = torch.nn.functional.pad(cohort.mask, (0, 1), value=1)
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
