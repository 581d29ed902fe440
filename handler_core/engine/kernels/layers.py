"""The whole forward pass of a decoder, in one call of compiled code."""

import math
from typing import Any, NamedTuple

import numpy as np

from handler_core.engine.kernels import simd
from handler_core.engine.kernels.attention import Contexts, Heads, attend, capped, store
from handler_core.engine.kernels.inner import inner, threaded
from handler_core.engine.kernels.matmul import multiply, threads_for
from handler_core.engine.kernels.runtime import kernel
from handler_core.engine.kernels.tile import PANEL

# What is done to each row between two products.
_ROTATE, _GATE, _JOIN = range(3)


class Layout(NamedTuple):
    """What is the same in all layers of a model."""

    epsilon: float
    has_norm_before: bool  # the attention and the MLP
    has_norm_after: bool
    query_norm_size: int  # 0 for none; a head's size, or that of all heads together
    key_norm_size: int
    gate_size: int
    up_at: int
    linear: float  # the activation's two coefficients
    cubic: float
    residual_scale: float
    logit_scale: float
    logit_cap: float


class Weights(NamedTuple):
    matrices: Any  # [4 a layer and the head, the weights and an adapter's two, `Matrix.fields`]
    norms: Any  # [4 a layer and the last, hidden size]
    query_norms: Any  # [layers, the queries' size]
    key_norms: Any


@kernel
def forward(
    hidden: Any,
    weights: Weights,
    layout: Layout,
    heads: Heads,
    windows: Any,
    ropes: Any,
    rope_of_layer: Any,
    pool: Any,
    contexts: Contexts,
    logit_rows: Any,
    logit_contexts: Contexts,
    logits: Any,
    threads: int,
) -> None:
    """`ropes` has the cosines and the sines of each row, for each kind of layer."""
    rows, matrices, norms = len(hidden), weights.matrices, weights.norms
    normed, branch = np.zeros(hidden.shape, np.float32), np.zeros(hidden.shape, np.float32)
    qkv = np.empty((rows, matrices[0, 0, 2] * PANEL), np.float32)
    attended = np.zeros((rows, _padded(heads.queries * heads.size)), np.float32)
    gate_up = np.empty((rows, matrices[2, 0, 2] * PANEL), np.float32)
    gated = np.zeros((rows, _padded(layout.gate_size)), np.float32)
    inputs = normed if layout.has_norm_before else hidden
    for row in range(rows if layout.has_norm_before else 0):
        _normalize(hidden[row], norms[0], layout.epsilon, normed[row])
    for layer in range(len(windows)):
        at, rope = 4 * layer, ropes[rope_of_layer[layer]]
        _project(matrices[at], inputs, qkv, threads)
        _each_row(threads, _ROTATE, layout, heads, qkv, rope, qkv, weights.query_norms[layer], weights.key_norms[layer])
        store(qkv, heads, pool[layer], contexts.slot_mapping)
        if layer == len(windows) - 1:  # from here on, only the rows whose logits are read matter
            rows = len(logit_rows)
            if not rows:
                return
            qkv, hidden, contexts = _moved_up(qkv, logit_rows), _moved_up(hidden, logit_rows), logit_contexts
            normed, branch, attended = normed[:rows], branch[:rows], attended[:rows]
            inputs, gate_up, gated = inputs[:rows], gate_up[:rows], gated[:rows]
        attend(qkv, heads, windows[layer], pool[layer], contexts, attended, threads)
        _project(matrices[at + 1], attended, branch, threads)
        _each_row(threads, _JOIN, layout, heads, branch, hidden, normed, norms[at + 1], norms[at + 2])
        _project(matrices[at + 2], inputs, gate_up, threads)
        _each_row(threads, _GATE, layout, heads, gate_up, gate_up, gated, norms[0], norms[0])
        _project(matrices[at + 3], gated, branch, threads)
        _each_row(threads, _JOIN, layout, heads, branch, hidden, normed, norms[at + 3], norms[at + 4])
    _project(matrices[-1], normed, logits, threads)
    if layout.logit_scale != 1 or layout.logit_cap:
        _scale_logits(logits, layout.logit_scale, layout.logit_cap)


@inner
def _padded(width: int) -> int:
    return (width + PANEL - 1) // PANEL * PANEL


@inner
def _project(matrices: Any, inputs: Any, output: Any, threads: int) -> None:
    multiply(matrices[0], inputs, output, 0, threads)
    if matrices[1, 0]:
        low_rank = np.empty((len(inputs), matrices[1, 2] * PANEL), np.float32)
        multiply(matrices[1], inputs, low_rank, 0, threads)
        multiply(matrices[2], low_rank, output, 1, threads)


@inner
def _moved_up(values: Any, rows: Any) -> Any:
    """Move these rows, which are in order, to the start of the array, and return that part."""
    for place in range(len(rows)):
        for at in range(values.shape[1]):
            values[place, at] = values[rows[place], at]
    return values[: len(rows)]


@inner
def _each_row(
    threads: int,
    work: int,
    layout: Layout,
    heads: Heads,
    source: Any,
    other: Any,
    output: Any,
    norm: Any,
    next_norm: Any,
) -> None:
    threads = threads_for(len(source), threads)
    _share_of_rows(threads, threads, work, layout, heads, (source, other, output), (norm, next_norm))


@threaded
def _share_of_rows(thread: int, threads: int, work: int, layout: Layout, heads: Heads, arrays: Any, norms: Any) -> None:
    source, other, output = arrays
    for row in range(len(source) * thread // threads, len(source) * (thread + 1) // threads):
        _one_row(work, layout, heads, source[row], other[row], output[row], norms[0], norms[1])


@inner
def _one_row(
    work: int, layout: Layout, heads: Heads, source: Any, other: Any, output: Any, norm: Any, next_norm: Any
) -> None:
    if work == _ROTATE:
        queries, keys = source[: heads.queries * heads.size], source[heads.keys_at :][: heads.keys * heads.size]
        _rotate(queries, heads.size, other, norm, layout.query_norm_size, layout.epsilon)
        _rotate(keys, heads.size, other, next_norm, layout.key_norm_size, layout.epsilon)
    elif work == _GATE:
        _gate(source, layout, output)
    else:
        if layout.has_norm_after:
            _normalize(source, norm, layout.epsilon, source)
        scale = np.float32(layout.residual_scale)
        for at in range(len(norm)):
            other[at] += source[at] * scale
        _normalize(other, next_norm, layout.epsilon, output)


@inner
def _normalize(values: Any, weight: Any, epsilon: float, output: Any) -> None:
    size, squares = len(weight), simd.splat(0.0)
    whole = size - size % simd.WIDTH
    for at in range(0, whole, simd.WIDTH):
        part = simd.load(simd.address_of(values) + 4 * at)
        squares = simd.fma(part, part, squares)
    total = simd.sum_of(squares)
    for at in range(whole, size):
        total += values[at] * values[at]
    factor = np.float32(1 / math.sqrt(total / size + epsilon))
    for at in range(size):
        output[at] = values[at] * factor * weight[at]


@inner
def _rotate(values: Any, size: int, rope: Any, norm: Any, norm_size: int, epsilon: float) -> None:
    """All heads of one row, after their norm. `rope` may cover only the start of a head."""
    for start in range(0, len(values) if norm_size else 0, max(norm_size, 1)):
        _normalize(values[start:], norm[:norm_size], epsilon, values[start:])
    half = len(rope) // 2
    cos, sin = rope[:half], rope[half:]
    for start in range(0, len(values), size):
        low, high = values[start:], values[start + half :]
        for at in range(half):
            low[at], high[at] = low[at] * cos[at] - high[at] * sin[at], high[at] * cos[at] + low[at] * sin[at]


@inner
def _gate(gate_up: Any, layout: Layout, output: Any) -> None:
    source, target = simd.address_of(gate_up), simd.address_of(output)
    linear, cubic, one = simd.splat(-layout.linear), simd.splat(-layout.cubic), simd.splat(1.0)
    for at in range(0, 4 * layout.gate_size, simd.BYTES):
        gate = simd.load(source + at)
        exponent = simd.multiply(gate, simd.fma(simd.multiply(gate, cubic), gate, linear))
        activated = simd.divide(gate, simd.add(one, simd.exp(exponent)))
        simd.store(simd.multiply(activated, simd.load(source + 4 * layout.up_at + at)), target + at)
    output[layout.gate_size :] = 0


@inner
def _scale_logits(logits: Any, scale: float, cap: float) -> None:
    start = simd.address_of(logits)
    for address in range(start, start + logits.nbytes, simd.BYTES):
        part = simd.multiply(simd.load(address), simd.splat(scale))
        simd.store(capped(part, cap) if cap else part, address)
