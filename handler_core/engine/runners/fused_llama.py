"""The forward pass of Llama-style models in a third of torch's operations, where the kernels do not run.

A small model spends more time in Python than in arithmetic. The probe compares this with the model's own pass.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from handler_core.engine.kv.attention import Batch
from handler_core.engine.runners.linear import FusedLinear
from handler_core.models.adapters import Adapter

# By class, not by the names of the parts: Granite and others have the same parts and scale them differently.
_LAYERS = ("LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer")


def is_llama_style(model: Any) -> bool:
    layers = getattr(getattr(model, "model", None), "layers", ())
    return (
        bool(layers)
        and all(
            type(layer).__name__ in _LAYERS and type(layer).__module__.startswith("transformers.models")
            for layer in layers
        )
        and model.config.hidden_act == "silu"
        and len({parameter.device for parameter in model.parameters()}) == 1
        and not getattr(model, "is_quantized", False)
    )


def _sliding_window_of(layer: Any, config: Any) -> int | None:
    owner = config if config.model_type == "mistral" else layer.self_attn
    return getattr(owner, "sliding_window", None)


class FusedLlama:
    def __init__(self, model: Any) -> None:
        self._body = model.model
        self._layers = [_Layer(layer, model.config) for layer in self._body.layers]
        self._norm = _Norm(self._body.norm)
        self._head = FusedLinear(model.lm_head)

    def __call__(self, batch: Batch, adapter: Adapter | None) -> Tensor:
        hidden = self._body.embed_tokens(batch.tokens)
        cos, sin = (wave[0, :, None] for wave in self._body.rotary_emb(hidden, batch.positions[None]))
        sin[..., : sin.shape[-1] // 2] *= -1  # so that a roll does the work of rotate_half
        for layer in self._layers:
            hidden = layer(hidden, cos, sin, batch, adapter)
        if not len(batch.logit_rows):
            return hidden[:0]
        return self._head(self._norm(hidden.index_select(0, batch.logit_rows)), adapter)


class _Norm:
    def __init__(self, norm: Any) -> None:
        self._weight, self._epsilon = norm.weight, norm.variance_epsilon

    def __call__(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self._weight.shape, self._weight, self._epsilon)


class _Layer:
    def __init__(self, layer: Any, config: Any) -> None:
        self._attention = attention = layer.self_attn
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._scale: float = attention.scaling
        self._window = _sliding_window_of(layer, config)
        self._halves = [config.intermediate_size] * 2
        self._norms = _Norm(layer.input_layernorm), _Norm(layer.post_attention_layernorm)
        self._head_norms = (_Norm(attention.q_norm), _Norm(attention.k_norm)) if hasattr(attention, "q_norm") else None
        self._projections = (
            FusedLinear(attention.q_proj, attention.k_proj, attention.v_proj),
            FusedLinear(attention.o_proj),
            FusedLinear(layer.mlp.gate_proj, layer.mlp.up_proj),
            FusedLinear(layer.mlp.down_proj),
        )

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, batch: Batch, adapter: Adapter | None) -> Tensor:
        qkv, out, gate_up, down = self._projections
        heads, kv_heads, count = self._heads, self._kv_heads, hidden.shape[0]

        projected = qkv(self._norms[0](hidden), adapter).view(count, heads + 2 * kv_heads, -1)
        query_key, value = projected.split_with_sizes([heads + kv_heads, kv_heads], 1)
        if self._head_norms:
            query_norm, key_norm = self._head_norms
            query_key = torch.cat([query_norm(query_key[:, :heads]), key_norm(query_key[:, heads:])], 1)
        query_key = torch.addcmul(query_key * cos, query_key.roll(cos.shape[-1] // 2, -1), sin)
        query, key = query_key.split_with_sizes([heads, kv_heads], 1)
        attended = batch.attend(self._attention, query, key, value, self._scale, self._window)
        hidden = out(attended, adapter).add_(hidden)

        gate, up = gate_up(self._norms[1](hidden), adapter).split_with_sizes(self._halves, 1)
        return down(silu(gate).mul_(up), adapter).add_(hidden)
