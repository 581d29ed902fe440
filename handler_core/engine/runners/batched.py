"""Runs the spans of many sequences in one forward pass, over the shared KV cache."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from handler_core import compat
from handler_core.engine.kv.attention import Batch, KVCache
from handler_core.engine.runners.cuda_graphs import DecodeGraphs
from handler_core.engine.scheduler import Span
from handler_core.models.adapters import Adapter, Adapters

Forward = Callable[[Any, Adapter | None], Tensor]

_ATTENTION = "handler_lab"
# What models pass along to every attention function, and which does not change the result.
_IGNORED_ARGUMENTS = frozenset(
    {"dropout", "position_ids", "cache_position", "use_cache", "output_attentions", "output_hidden_states"}
    | {"output_router_logits", "return_dict", "logits_to_keep", "is_causal"}
)


class UnsupportedAttentionError(Exception):
    pass


class BatchedRunner:
    def __init__(self, model: Any, forward: Forward, capacity: int, batch_type: Any = Batch) -> None:
        """`batch_type` decides whose attention runs: torch's, or the kernels'."""
        self.kv_cache = KVCache(capacity)
        self.graphs: DecodeGraphs | None = None
        self.forward = forward
        self._model = model
        self._batch_type = batch_type

    def run(self, spans: list[Span], adapter: Adapter | None) -> Tensor:
        """The logits of every span's `logit_rows`, in order."""
        if self.graphs and (logits := self.graphs.run(spans, adapter)) is not None:
            return logits
        return self.forward(self._batch_type.of(spans, self.kv_cache, self._model.device), adapter)


class HfForward:
    """The model's own forward pass, with our attention function in the place of its own."""

    def __init__(self, model: Any, adapters: Adapters) -> None:
        AttentionInterface.register(_ATTENTION, _attention)
        self._model = model
        self._adapters = adapters
        self._selects_logits = "logits_to_keep" in compat.forward_arguments(model)
        self._is_sharded = len({parameter.device for parameter in model.parameters()}) > 1

    def __call__(self, batch: Batch, adapter: Adapter | None) -> Tensor:
        self._adapters.activate(adapter)
        config = self._model.config
        rows = batch.logit_rows.cpu() if self._is_sharded else batch.logit_rows  # these can index any device
        original, config._attn_implementation = config._attn_implementation, _ATTENTION
        try:
            logits: Tensor = self._model(
                input_ids=batch.tokens[None],
                position_ids=batch.positions[None],
                use_cache=False,
                handler_batch=batch,
                **compat.attention_mask_argument(batch.tokens.device),
                **({"logits_to_keep": rows} if self._selects_logits else {}),
            ).logits[0]
        finally:
            config._attn_implementation = original
        return logits if self._selects_logits else logits[rows]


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
    if unknown := [
        name for name, argument in others.items() if argument is not None and name not in _IGNORED_ARGUMENTS
    ]:
        raise UnsupportedAttentionError(f"its attention takes `{unknown[0]}`")
    handler_batch.kv_cache.windows.add(sliding_window)
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    attended = handler_batch.attend(module, query, key, value, scale, sliding_window, softcap)
    return attended.reshape(1, *query.shape[:2], -1).contiguous(), None
