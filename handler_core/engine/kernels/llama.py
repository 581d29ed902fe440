"""The whole forward pass of a Llama-style model, in one call of compiled code."""

import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from handler_core.engine.kernels import simd
from handler_core.engine.kernels.attention import Contexts, Heads, KernelBatch, attend
from handler_core.engine.kernels.matmul import matmul
from handler_core.engine.kernels.projections import UnsupportedLayerError, matrices_of, module_under
from handler_core.engine.kernels.runtime import kernel, running
from handler_core.engine.kernels.tile import PANEL
from handler_core.engine.kernels.weights import padded
from handler_core.engine.runners.fused_llama import sliding_window_of
from handler_core.models.adapters import Adapter, Adapters

_ROPE_BLOCK = 1024
_SPARE_SCALES = 8  # weights are kept for each adapter, and for this many other scales


class _Weights:
    """All that the pass reads under one adapter at one scale."""

    def __init__(self, model: Any, adapter: Adapter | None) -> None:
        layers = model.model.layers
        groups = [group for layer in layers for group in _groups_of(layer)] + [[model.lm_head]]
        self._matrices = [matrices_of(group, adapter) for group in groups]  # the table holds only their addresses
        self.table = np.zeros((len(groups), 3, len(self._matrices[0][0].fields)), np.int64)
        for row, matrices in zip(self.table, self._matrices, strict=True):
            row[: len(matrices)] = [matrix.fields for matrix in matrices]
        norms = [norm for layer in layers for norm in (layer.input_layernorm, layer.post_attention_layernorm)]
        head_norms = [
            norm for layer in layers for name, norm in layer.self_attn.named_children() if name.endswith("_norm")
        ]
        self.norms, self.head_norms = (
            np.array(
                [module_under(adapter, norm).weight.data.numpy() for norm in listed] or np.empty((0, 1)), np.float32
            )
            for listed in ([*norms, model.model.norm], head_norms)
        )
        self.logits_width = len(self._matrices[-1][0].scales)


class CompiledLlama:
    def __init__(self, model: Any, adapters: Adapters) -> None:
        self._body, self._adapters, config = model.model, adapters, model.config
        layers = self._body.layers
        if any(hasattr(part, "modules_to_save") for layer in layers for part in (layer.self_attn, layer.mlp)):
            raise UnsupportedLayerError("an adapter replaces a whole block")
        self._weights_under = lru_cache(len(adapters.loaded) + _SPARE_SCALES)(partial(self._weights, model))
        for adapter in () if adapters.plain else adapters.loaded.values():
            self._weights_under(adapter)
        self._weights_under(None)

        attention = layers[0].self_attn
        size, queries, keys = attention.head_dim, config.num_attention_heads, config.num_key_value_heads
        keys_at = padded(queries * size)
        self._heads = Heads(queries, keys, size, keys_at, keys_at + padded(keys * size), float(attention.scaling), 0.0)
        self._windows = np.array([sliding_window_of(layer, config) or 0 for layer in layers], np.int64)
        self._epsilon, self._vocabulary_size = (
            float(config.rms_norm_eps),
            module_under(None, model.lm_head).out_features,
        )
        self._rope = np.empty((0, 2, size), np.float32)

    def __call__(self, batch: KernelBatch, adapter: Adapter | None) -> Tensor:
        weights = self._weights_under(adapter)
        if not self._adapters.plain:  # it may have trained the embeddings
            self._adapters.activate(adapter)
        embedded = self._body.embed_tokens(batch.tokens).numpy()
        self._extend_rope(int(batch.contexts.positions.max()) + 1)
        pool = batch.pool(None, len(self._windows), self._heads)
        hidden = np.zeros((len(embedded), padded(embedded.shape[1])), np.float32)
        hidden[:, : embedded.shape[1]] = embedded
        logits = torch.empty(len(batch.logit_rows), weights.logits_width, dtype=torch.float32)
        with running() as threads:
            model = (
                weights.table,
                weights.norms,
                weights.head_norms,
                self._epsilon,
                self._rope,
                self._heads,
                self._windows,
            )
            _forward(hidden, *model, pool, batch.contexts, batch.logit_rows.numpy(), logits.numpy(), threads)
        return logits[:, : self._vocabulary_size]

    def _weights(self, model: Any, adapter: Adapter | None) -> _Weights:
        self._adapters.activate(adapter and replace(adapter, scale=1.0))  # peft's layers then hold their own scaling
        return _Weights(model, adapter)

    def _extend_rope(self, length: int) -> None:
        """In fixed blocks, since torch may round a cosine differently in a tensor of another size."""
        blocks = []
        for start in range(len(self._rope), length, _ROPE_BLOCK):
            waves = self._body.rotary_emb(
                torch.empty(0, dtype=torch.float32), torch.arange(start, start + _ROPE_BLOCK)[None]
            )
            blocks.append(torch.stack(waves, 2)[0].numpy())
        if blocks:
            self._rope = np.concatenate([self._rope, *blocks])


def _groups_of(layer: Any) -> list[list[Any]]:
    """The linear layers that share an input."""
    attention, mlp = layer.self_attn, layer.mlp
    return [
        [attention.q_proj, attention.k_proj, attention.v_proj],
        [attention.o_proj],
        [mlp.gate_proj, mlp.up_proj],
        [mlp.down_proj],
    ]


@kernel()
def _forward(
    hidden: Any,
    table: Any,
    norms: Any,
    head_norms: Any,
    epsilon: float,
    rope: Any,
    heads: Heads,
    windows: Any,
    pool: Any,
    contexts: Contexts,
    logit_rows: Any,
    logits: Any,
    threads: int,
) -> None:
    rows, overwrites, accumulates = len(hidden), np.int64(0), np.int64(1)
    normed = np.zeros((rows, hidden.shape[1]), np.float32)
    qkv, attended = np.empty((rows, table[0, 0, 2] * PANEL), np.float32), np.zeros((rows, heads.keys_at), np.float32)
    gate_up = np.empty((rows, table[2, 0, 2] * PANEL), np.float32)
    gated = np.empty((rows, gate_up.shape[1] // 2), np.float32)
    for layer in range(len(windows)):
        _normalize_rows(hidden, norms[2 * layer], epsilon, normed)
        _project(table[4 * layer], normed, qkv, overwrites)
        for row in range(rows):
            cos, sin = rope[contexts.positions[row], 0], rope[contexts.positions[row], 1]
            for head in range(heads.queries + heads.keys):
                is_key = head >= heads.queries
                start = heads.keys_at + (head - heads.queries) * heads.size if is_key else head * heads.size
                values = qkv[row, start : start + heads.size]
                if len(head_norms):
                    _normalize(values, head_norms[2 * layer + 1 if is_key else 2 * layer], epsilon, values)
                _rotate(values, cos, sin)
        attend(qkv, heads, windows[layer], pool[layer], contexts, attended, threads)
        _project(table[4 * layer + 1], attended, hidden, accumulates)
        _normalize_rows(hidden, norms[2 * layer + 1], epsilon, normed)
        _project(table[4 * layer + 2], normed, gate_up, overwrites)
        _swiglu(gate_up, gated)
        _project(table[4 * layer + 3], gated, hidden, accumulates)
    for at, row in enumerate(logit_rows):
        _normalize(hidden[row], norms[-1], epsilon, normed[at])
    _project(table[-1], normed[: len(logit_rows)], logits, overwrites)


@kernel(is_inner=True)
def _project(matrices: Any, inputs: Any, output: Any, accumulates: int) -> None:
    matmul(matrices[0], inputs, output, accumulates)
    if matrices[1, 0]:
        low_rank = np.empty((len(inputs), matrices[1, 2] * PANEL), np.float32)
        matmul(matrices[1], inputs, low_rank, np.int64(0))
        matmul(matrices[2], low_rank, output, np.int64(1))


@kernel(is_inner=True)
def _normalize_rows(rows: Any, weight: Any, epsilon: float, output: Any) -> None:
    for row in range(len(rows)):
        _normalize(rows[row], weight, epsilon, output[row])


@kernel(is_inner=True)
def _normalize(values: Any, weight: Any, epsilon: float, output: Any) -> None:
    size, squares = len(weight), simd.splat(0.0)
    whole = size - size % simd.WIDTH
    for at in range(0, whole, simd.WIDTH):
        part = simd.load(np.int64(values.ctypes.data) + 4 * at)
        squares = simd.fma(part, part, squares)
    total = simd.sum_of(squares)
    for at in range(whole, size):
        total += values[at] * values[at]
    factor = np.float32(1 / math.sqrt(total / size + epsilon))
    for at in range(size):
        output[at] = values[at] * factor * weight[at]


@kernel(is_inner=True)
def _rotate(values: Any, cos: Any, sin: Any) -> None:
    half = len(values) // 2
    low, high = values[:half], values[half:]
    for at in range(half):
        low[at], high[at] = low[at] * cos[at] - high[at] * sin[at], high[at] * cos[at] + low[at] * sin[at]


@kernel(is_inner=True)
def _swiglu(gate_up: Any, output: Any) -> None:
    size, zero, one = output.strides[0], simd.splat(0.0), simd.splat(1.0)
    for row in range(len(output)):
        source, target = np.int64(gate_up.ctypes.data) + 2 * row * size, np.int64(output.ctypes.data) + row * size
        for at in range(0, size, simd.BYTES):
            gate = simd.load(source + at)
            silu = simd.divide(gate, simd.add(one, simd.exp(simd.subtract(zero, gate))))
            simd.store(simd.multiply(silu, simd.load(source + size + at)), target + at)
