"""Runs one sequence at a time, on the model's own cache."""

from typing import Any

import torch
from torch import Tensor

from handler_core import compat
from handler_core.engine.scheduler import Span
from handler_core.engine.sequence import Sequence
from handler_core.models.adapters import Adapter, Adapters


class SoloRunner:
    """One sequence at a time, the way `generate` runs it. Right for any architecture."""

    def __init__(self, model: Any, adapters: Adapters) -> None:
        self._model = model
        self._adapters = adapters
        self._arguments = compat.forward_arguments(model)
        self._cache: dict[str, Any] = {}
        self._cached: tuple[Sequence, int] | None = None  # whose cache it is, and how many tokens it holds
        config = model.config.get_text_config()
        # Past this length LongRoPE rotates every key differently, which outdates the cache.
        longrope = "longrope" in compat.rope_types(config)
        self._rope_switch = getattr(config, "original_max_position_embeddings", None) if longrope else None

    def run(self, spans: list[Span], adapter: Adapter | None) -> Tensor:
        (span,) = spans
        sequence = span.owner
        assert sequence
        if len(span.slots) < len(
            sequence.ids
        ):  # recurrent layers may not resume in mid-prompt, so a prompt goes in whole
            return torch.empty(0)
        self._adapters.activate(adapter)
        ids = sequence.ids
        resumes = self._cached == (sequence, len(ids) - 1)
        cache = self._cache if resumes and len(ids) - 1 != self._rope_switch else {}
        self._cache, self._cached = {}, None
        start = len(ids) - 1 if cache else 0
        positions = torch.arange(start, len(ids), device=self._model.device)
        optional = {"position_ids": positions[None], "cache_position": positions, "logits_to_keep": span.logit_rows}
        output = self._model(
            input_ids=positions.new_tensor([ids[start:]]),
            use_cache=True,
            **cache,
            **{name: value for name, value in optional.items() if name in self._arguments},
        )
        self._cache, self._cached = compat.cache_of(output), (sequence, len(ids))
        logits: Tensor = output.logits[0, -span.logit_rows :]
        return logits
