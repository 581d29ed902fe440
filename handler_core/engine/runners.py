"""Two ways to turn spans into logits: batched over our KV pool, or solo with the model's own cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from handler_core import compat
from handler_core.adapters import Adapter, Adapters
from handler_core.engine.attention import Batch, KVStore
from handler_core.engine.graphs import DecodeGraphs
from handler_core.engine.scheduler import Span
from handler_core.engine.sequence import Sequence

Forward = Callable[[Batch, Adapter | None], Tensor]

_ATTENTION = "handler_lab"
# What models pass along to every attention function, and which does not change the result.
_HARMLESS = frozenset(
    {"dropout", "position_ids", "cache_position", "use_cache", "output_attentions", "output_hidden_states"}
    | {"output_router_logits", "return_dict", "logits_to_keep", "is_causal"}
)


class UnsupportedAttentionError(Exception):
    pass


class BatchedRunner:
    def __init__(self, model: Any, forward: Forward, capacity: int, *, shared_attention: bool = False) -> None:
        self.store = KVStore(capacity)
        self.graphs: DecodeGraphs | None = None
        self.forward = forward
        self._model = model
        self._shared_attention = shared_attention

    def run(self, spans: list[Span], adapter: Adapter | None) -> Tensor:
        """The logits of every span's `logit_rows`, in order."""
        if self.graphs and (logits := self.graphs.run(spans, adapter)) is not None:
            return logits
        return self.forward(Batch.of(spans, self.store, self._model.device, share=self._shared_attention), adapter)


class OwnForward:
    """The model's own forward pass, with our attention function in the place of its own."""

    def __init__(self, model: Any, adapters: Adapters) -> None:
        compat.register_attention(_ATTENTION, _attention)
        self._model = model
        self._adapters = adapters
        self._selects_logits = "logits_to_keep" in compat.forward_arguments(model)

    def __call__(self, batch: Batch, adapter: Adapter | None) -> Tensor:
        self._adapters.activate(adapter)
        config = self._model.config
        own, config._attn_implementation = config._attn_implementation, _ATTENTION
        try:
            logits: Tensor = self._model(
                input_ids=batch.tokens[None],
                position_ids=batch.positions[None],
                use_cache=False,
                handler_batch=batch,
                **compat.attention_mask_argument(batch.tokens.device),
                **({"logits_to_keep": batch.logit_rows} if self._selects_logits else {}),
            ).logits[0]
        finally:
            config._attn_implementation = own
        return logits if self._selects_logits else logits[batch.logit_rows.to(logits.device)]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    handler_batch: Batch | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if handler_batch is None:
        raise UnsupportedAttentionError("the model does not pass arguments on to its attention")
    if unknown := [name for name, argument in others.items() if argument is not None and name not in _HARMLESS]:
        raise UnsupportedAttentionError(f"its attention takes `{unknown[0]}`")
    handler_batch.store.windows.add(sliding_window)
    handler_batch.store.can_share_prefix &= not (sliding_window or softcap) and key.shape[-1] == value.shape[-1]
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    attended = handler_batch.attend(module, query, key, value, scale, sliding_window, softcap)
    return attended.reshape(1, *query.shape[:2], -1).contiguous(), None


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
        if not span.samplers:  # recurrent layers may not resume in mid-prompt, so a prompt goes in whole
            return torch.empty(0)
        self._adapters.activate(adapter)
        (sequence,) = span.samplers
        ids = sequence.ids
        resumes = self._cached == (sequence, len(ids) - 1)
        cache = self._cache if resumes and len(ids) - 1 != self._rope_switch else {}
        self._cache, self._cached = {}, None
        start = len(ids) - 1 if cache else 0
        positions = torch.arange(start, len(ids), device=self._model.device)
        optional = {"position_ids": positions[None], "cache_position": positions, "logits_to_keep": 1}
        output = self._model(
            input_ids=positions.new_tensor([ids[start:]]),
            use_cache=True,
            **cache,
            **{name: value for name, value in optional.items() if name in self._arguments},
        )
        self._cache, self._cached = compat.cache_of(output), (sequence, len(ids))
        logits: Tensor = output.logits[:, -1]
        return logits
