"""The whole forward pass of a Llama-style model, in one call of compiled code."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from handler_core.engine.kernels import simd
from handler_core.engine.kernels.attention import Contexts, Heads, KernelBatch, attend
from handler_core.engine.kernels.matmul import matmul
from handler_core.engine.kernels.runtime import kernel, running
from handler_core.engine.kernels.tile import PANEL
from handler_core.engine.kernels.weights import Matrix, padded
from handler_core.engine.runners.fused_llama import sliding_window_of
from handler_core.engine.runners.linear import low_rank_updates
from handler_core.models.adapters import Adapter

_ROPE_BLOCK = 1024


class CompiledLlama:
    def __init__(self, model: Any) -> None:
        self._body, config = model.model, model.config
        layers, attention = self._body.layers, self._body.layers[0].self_attn
        groups = [group for layer in layers for group in _groups_of(layer)] + [[model.lm_head]]
        linears = [[getattr(each, "base_layer", each) for each in group] for group in groups]
        self._matrices = [
            Matrix.joined([each.weight.matrix for each in own], [each.bias for each in own]) for own in linears
        ]
        updates = [
            low_rank_updates(group, [padded(each.out_features) for each in own])
            for group, own in zip(groups, linears, strict=True)
        ]
        self._low_rank = {
            name: [[Matrix.of(each.T, torch.float32) for each in own.get(name, ())] for own in updates]
            for name in {name for own in updates for name in own}
        }
        self._tables = {name: self._table(name) for name in (None, *self._low_rank)}
        size, queries, keys = attention.head_dim, config.num_attention_heads, config.num_key_value_heads
        keys_at = padded(queries * size)
        self._heads = Heads(queries, keys, size, keys_at, keys_at + padded(keys * size), float(attention.scaling), 0.0)
        self._windows = np.array([sliding_window_of(layer, config) or 0 for layer in layers], np.int64)
        norms = [norm for layer in layers for norm in (layer.input_layernorm, layer.post_attention_layernorm)]
        self._norms = torch.stack([norm.weight.data for norm in (*norms, self._body.norm)]).numpy()
        head_norms = [
            each.weight.data
            for layer in layers
            for name, each in layer.self_attn.named_children()
            if name.endswith("_norm")
        ]
        self._head_norms = (torch.stack(head_norms) if head_norms else torch.empty(0, size)).numpy()
        self._epsilon, self._vocabulary_size = float(config.rms_norm_eps), linears[-1][0].out_features
        self._rope = np.empty((0, 2, size), np.float32)

    def __call__(self, batch: KernelBatch, adapter: Adapter | None) -> Tensor:
        embedded = self._body.embed_tokens(batch.tokens).numpy()
        self._extend_rope(int(batch.contexts.positions.max()) + 1)
        table = self._tables.get(adapter.peft_name if adapter else None, self._tables[None])
        pool = batch.pool(None, len(self._windows), self._heads)
        hidden = np.zeros((len(embedded), padded(embedded.shape[1])), np.float32)
        hidden[:, : embedded.shape[1]] = embedded
        logits = torch.empty(len(batch.logit_rows), len(self._matrices[-1].scales))
        scale = float(adapter.scale) if adapter else 1.0
        with running() as threads:
            weights = table, self._norms, self._head_norms, self._epsilon, self._rope, self._heads, self._windows
            _forward(hidden, *weights, scale, pool, batch.contexts, batch.logit_rows.numpy(), logits.numpy(), threads)
        return logits[:, : self._vocabulary_size]

    def _table(self, adapter: str | None) -> Any:
        """For each projection: its matrix, and the adapter's two, or zeros."""
        table = np.zeros((len(self._matrices), 3, len(self._matrices[0].fields)), np.int64)
        for at, matrix in enumerate(self._matrices):
            for place, each in enumerate([matrix, *(self._low_rank[adapter][at] if adapter else ())]):
                table[at, place] = each.fields
        return table

    def _extend_rope(self, length: int) -> None:
        """In fixed blocks, since torch may round a cosine differently in a tensor of another size."""
        blocks = []
        for start in range(len(self._rope), length, _ROPE_BLOCK):
            waves = self._body.rotary_emb(torch.empty(0), torch.arange(start, start + _ROPE_BLOCK)[None])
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
    scale: float,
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
        _project(table[4 * layer], scale, normed, qkv, overwrites)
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
        _project(table[4 * layer + 1], scale, attended, hidden, accumulates)
        _normalize_rows(hidden, norms[2 * layer + 1], epsilon, normed)
        _project(table[4 * layer + 2], scale, normed, gate_up, overwrites)
        _swiglu(gate_up, gated)
        _project(table[4 * layer + 3], scale, gated, hidden, accumulates)
    for at, row in enumerate(logit_rows):
        _normalize(hidden[row], norms[-1], epsilon, normed[at])
    _project(table[-1], scale, normed[: len(logit_rows)], logits, overwrites)


@kernel(is_inner=True)
def _project(matrices: Any, scale: float, inputs: Any, output: Any, accumulates: int) -> None:
    matmul(matrices[0], inputs, output, 1.0, accumulates)
    if matrices[1, 0]:
        low_rank = np.empty((len(inputs), matrices[1, 2] * PANEL), np.float32)
        matmul(matrices[1], inputs, low_rank, 1.0, np.int64(0))
        matmul(matrices[2], low_rank, output, scale, np.int64(1))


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
