"""Attention that reads the KV pool in place: each token is a row with its own context, and needs no mask or padding."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn.functional import pad

from handler_core.engine.kernels import simd
from handler_core.engine.kernels.runtime import kernel, running
from handler_core.engine.kv.attention import KVCache
from handler_core.engine.kv.block_pool import RESERVED_SLOTS
from handler_core.engine.scheduler import Span

_BLOCK = 24  # queries
_VALUES_PER_STEP = 32


class Contexts(NamedTuple):
    slots: Any  # of all spans, one after another
    starts: Any  # for each token, where its span's slots start
    positions: Any
    slot_mapping: Any


class Heads(NamedTuple):
    """Where a token's queries, keys and values lie in its row, and how they are compared."""

    queries: int
    keys: int
    size: int
    keys_at: int
    values_at: int
    scale: float
    softcap: float


@dataclass
class KernelBatch:
    """One forward pass, like `kv.attention.Batch`."""

    kv_cache: KVCache
    tokens: Tensor
    logit_rows: Tensor
    contexts: Contexts

    @classmethod
    def of(cls, spans: list[Span], kv_cache: KVCache, device: torch.device) -> "KernelBatch":
        tokens, starts, positions, slot_mapping, logit_rows = (list[int]() for _ in range(5))
        start = 0
        for span in spans:
            tokens += span.tokens
            starts += [start] * len(span.tokens)
            positions += range(span.start, len(span.slots))
            slot_mapping += span.slot_mapping
            logit_rows += range(len(tokens) - span.logit_rows, len(tokens))
            start += len(span.slots)
        slots = np.concatenate([np.frombuffer(span.slots, np.int64) for span in spans])
        contexts = Contexts(slots, *(np.array(each, np.int64) for each in (starts, positions, slot_mapping)))
        return cls(kv_cache, torch.tensor(tokens), torch.tensor(logit_rows, dtype=torch.long), contexts)

    @cached_property
    def positions(self) -> Tensor:
        return torch.from_numpy(self.contexts.positions)

    def pool(self, name: Any, layers: int, heads: Heads) -> Any:
        """[layers, keys and values, heads, slots, size]. Its memory is taken only as slots are first written."""
        if name not in self.kv_cache.layers:
            size = math.ceil(heads.size / simd.WIDTH) * simd.WIDTH
            pool = torch.empty(
                layers, 2, heads.keys, RESERVED_SLOTS + self.kv_cache.capacity, size, dtype=torch.float32
            )
            self.kv_cache.layers[name] = pool.movedim(3, 0)  # the cache counts by slot
        return self.kv_cache.layers[name].movedim(0, 3).numpy()

    def attend(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Store this pass's keys and values, then attend. They come as [tokens, heads, size]."""
        size, (count, queries, _), keys = max(key.shape[-1], value.shape[-1]), query.shape, key.shape[1]
        rows = torch.cat([pad(each, (0, size - each.shape[-1])) for each in (query, key, value)], 1).flatten(1)
        heads = Heads(queries, keys, size, queries * size, (queries + keys) * size, float(scale), float(softcap or 0))
        output = rows.new_empty(count, queries, size)
        with running() as threads:
            attend(
                rows.numpy(),
                heads,
                window or 0,
                self.pool(layer, 1, heads)[0],
                self.contexts,
                output.flatten(1).numpy(),
                threads,
            )
        return output[..., : value.shape[-1]].flatten(1)


@kernel(parallel=True)
def attend(rows: Any, heads: Heads, window: int, pool: Any, contexts: Contexts, output: Any, threads: int) -> None:
    """All keys and values are stored first, since a row may attend to another of this pass."""
    _store(rows, heads, pool, contexts.slot_mapping)
    slots, starts, positions, _ = contexts
    queries, keys, size, _, _, scale, softcap = heads
    for thread in prange(threads):
        _attend_share(
            rows,
            queries // keys,
            size,
            scale,
            softcap,
            window,
            pool,
            slots,
            starts,
            positions,
            output,
            np.int64(thread),
            threads,
        )


@kernel(is_inner=True)
def _store(rows: Any, heads: Heads, pool: Any, slot_mapping: Any) -> None:
    for row in range(len(rows)):
        for half in range(2):
            for head in range(heads.keys):
                entry = pool[half, head, slot_mapping[row]]
                source = rows[row, (heads.values_at if half else heads.keys_at) + head * heads.size :]
                for at in range(len(entry)):
                    entry[at] = source[at] if at < heads.size else 0


@kernel(is_inner=True)
def _attend_share(
    rows: Any,
    group: int,
    size: int,
    scale: float,
    softcap: float,
    window: int,
    pool: Any,
    slots: Any,
    starts: Any,
    positions: Any,
    output: Any,
    thread: int,
    threads: int,
) -> None:
    """One thread's share of the queries, in blocks that have one KV head.

    A block goes through its contexts together, so what they have in common is read from memory once.
    """
    longest = 0
    for position in positions:
        longest = max(longest, position + 1)
    per_head, row_bytes = len(rows) * group, pool.strides[2]
    total = pool.shape[1] * per_head
    # With few queries, a lone row's heads are split among the threads too.
    block = min(_BLOCK, -(-total // threads))
    blocks = -(-per_head // block)
    buffers = np.empty((block, pool.shape[3]), np.float32)
    scores = np.empty((block, (longest // simd.WIDTH + 2) * simd.WIDTH), np.float32)
    spans = np.empty((block, 2), np.int64)  # the address of each query's slots, and their number
    for job in range(thread, pool.shape[1] * blocks, threads):
        kv_head, first = job // blocks, job % blocks * block
        count, most = min(block, per_head - first), 0
        for at in range(count):
            row, column = (first + at) // group, (kv_head * group + (first + at) % group) * size
            skipped = max(0, positions[row] + 1 - window) if window else 0
            spans[at, 0], spans[at, 1] = (
                np.int64(slots.ctypes.data) + 8 * (starts[row] + skipped),
                positions[row] + 1 - skipped,
            )
            most = max(most, spans[at, 1])
            for each in range(buffers.shape[1]):
                buffers[at, each] = rows[row, column + each] if each < size else 0
        keys = np.int64(pool.ctypes.data) + kv_head * pool.strides[1]
        buffer, score = np.int64(buffers.ctypes.data), np.int64(scores.ctypes.data)
        for start in range(0, most, simd.WIDTH):
            for at in range(count):
                if start < spans[at, 1]:
                    dots = simd.dot_rows(
                        buffer + at * row_bytes, keys, row_bytes, spans[at, 0] + 8 * start, spans[at, 1] - start
                    )
                    simd.store(dots, score + at * scores.strides[0] + 4 * start)
        for at in range(count):
            _softmax(score + at * scores.strides[0], spans[at, 1], scale, softcap)
            for offset in range(0, row_bytes, simd.BYTES):
                simd.store(simd.splat(0.0), buffer + at * row_bytes + offset)
        for start in range(0, most, _VALUES_PER_STEP):
            for at in range(count):
                weights, indices = score + at * scores.strides[0] + 4 * start, spans[at, 0] + 8 * start
                _add_values(
                    weights,
                    keys + pool.strides[0],
                    row_bytes,
                    indices,
                    min(_VALUES_PER_STEP, spans[at, 1] - start),
                    buffer + at * row_bytes,
                )
        for at in range(count):
            row, column = (first + at) // group, (kv_head * group + (first + at) % group) * size
            for each in range(size):
                output[row, column + each] = buffers[at, each]


@kernel(is_inner=True)
def capped(values: Any, cap: float) -> Any:
    """cap * tanh(values / cap)"""
    grown, one = simd.exp(simd.multiply(values, simd.splat(2 / cap))), simd.splat(1.0)
    return simd.multiply(simd.divide(simd.subtract(grown, one), simd.add(grown, one)), simd.splat(cap))


@kernel(is_inner=True)
def _softmax(scores: int, count: int, scale: float, softcap: float) -> None:
    end, highest, total = scores + 4 * count, simd.splat(-np.inf), simd.splat(0.0)
    for address in range(scores, end, simd.BYTES):
        part = simd.multiply(simd.load(address), simd.splat(scale))
        if softcap:
            part = capped(part, softcap)
        highest = simd.maximum(highest, part)
        simd.store(part, address)
    simd.store(simd.splat(-np.inf), end)
    highest = simd.splat(simd.max_of(highest))
    for address in range(scores, end, simd.BYTES):
        part = simd.exp(simd.subtract(simd.load(address), highest))
        total = simd.add(total, part)
        simd.store(part, address)
    share = simd.splat(1 / simd.sum_of(total))
    for address in range(scores, end, simd.BYTES):
        simd.store(simd.multiply(simd.load(address), share), address)


@kernel(is_inner=True)
def _add_values(weights: int, values: int, row_bytes: int, indices: int, count: int, output: int) -> None:
    """Four vectors at a time, whose sums do not wait for each other. Past the row's end, the last one is repeated."""
    last = row_bytes - simd.BYTES
    for at_a in range(0, row_bytes, 4 * simd.BYTES):
        at_b, at_c, at_d = (
            min(at_a + simd.BYTES, last),
            min(at_a + 2 * simd.BYTES, last),
            min(at_a + 3 * simd.BYTES, last),
        )
        a, b, c, d = (
            simd.load(output + at_a),
            simd.load(output + at_b),
            simd.load(output + at_c),
            simd.load(output + at_d),
        )
        for at in range(count):
            row, weight = values + simd.load_index(indices + 8 * at) * row_bytes, simd.load_splat(weights + 4 * at)
            a, b = simd.fma(weight, simd.load(row + at_a), a), simd.fma(weight, simd.load(row + at_b), b)
            c, d = simd.fma(weight, simd.load(row + at_c), c), simd.fma(weight, simd.load(row + at_d), d)
        simd.store(a, output + at_a)
        simd.store(b, output + at_b)
        simd.store(c, output + at_c)
        simd.store(d, output + at_d)
