"""Attention that reads the KV pool in place: each token is a row with its own context, and needs no mask or padding."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from handler_core.engine.kernels import simd
from handler_core.engine.kernels.inner import inner, threaded
from handler_core.engine.kernels.runtime import kernel, running
from handler_core.engine.kernels.sharing import counters, next_job
from handler_core.engine.kernels.tables import sum_rows, transpose_rows
from handler_core.engine.kernels.tile import MAX_ROWS, PANEL
from handler_core.engine.kv.attention import KVCache
from handler_core.engine.kv.block_pool import RESERVED_SLOTS
from handler_core.engine.scheduler import Span

_BLOCK = 48  # queries


class Contexts(NamedTuple):
    slots: Any  # of all spans, one after another
    starts: Any  # for each token, where its span's slots start
    positions: Any
    slot_mapping: Any


class Heads(NamedTuple):
    """The layout of a token's queries, keys and values in its row, and how they are compared."""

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
        contexts = Contexts(slots, *(np.array(numbers, np.int64) for numbers in (starts, positions, slot_mapping)))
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
        rows = torch.cat([pad(states, (0, size - states.shape[-1])) for states in (query, key, value)], 1).flatten(1)
        heads = Heads(queries, keys, size, queries * size, (queries + keys) * size, float(scale), float(softcap or 0))
        output = rows.new_empty(count, queries, size)
        with running() as threads:
            _store_and_attend(
                rows.numpy(),
                heads,
                window or 0,
                self.pool(layer, 1, heads)[0],
                self.contexts,
                output.flatten(1).numpy(),
                threads,
            )
        return output[..., : value.shape[-1]].flatten(1)


@kernel
def _store_and_attend(
    rows: Any, heads: Heads, window: int, pool: Any, contexts: Contexts, output: Any, threads: int
) -> None:
    store(rows, heads, pool, contexts.slot_mapping)
    attend(rows, heads, window, pool, contexts, output, threads)


@inner
def attend(rows: Any, heads: Heads, window: int, pool: Any, contexts: Contexts, output: Any, threads: int) -> None:
    """Attend over the pool. All keys and values must be stored first, since a row may see another of this pass."""
    _attend_share(threads, rows, heads, window, pool, contexts, output, counters(threads))


@threaded
def _attend_share(
    thread: int, rows: Any, heads: Heads, window: int, pool: Any, contexts: Contexts, output: Any, taken: Any
) -> None:
    per_head = len(rows) * heads.queries // heads.keys
    # With few queries, a lone row's heads are split among the threads too.
    block = min(_BLOCK, math.ceil(heads.keys * per_head / len(taken)))
    blocks = math.ceil(per_head / block)
    while True:
        job = next_job(thread, taken, heads.keys * blocks)
        if job < 0:
            break
        first = job % blocks * block
        _attend_block(rows, heads, window, pool, contexts, output, job // blocks, first, min(block, per_head - first))


@inner
def store(rows: Any, heads: Heads, pool: Any, slot_mapping: Any) -> None:
    for row in range(len(rows)):
        for half in range(2):
            for head in range(heads.keys):
                entry = pool[half, head, slot_mapping[row]]
                source = rows[row, (heads.values_at if half else heads.keys_at) + head * heads.size :]
                for at in range(len(entry)):
                    entry[at] = source[at] if at < heads.size else 0


@inner
def _attend_block(
    rows: Any, heads: Heads, window: int, pool: Any, contexts: Any, output: Any, kv_head: int, first: int, count: int
) -> None:
    """Some queries of one KV head. They go through their contexts together, 64 positions at a time.

    Each sum has one order, and what a query may not see adds an exact zero. So its neighbours do not change its bits.
    """
    slots, starts, positions, _ = contexts
    group, width, row_bytes = heads.queries // heads.keys, pool.shape[3], pool.strides[2]
    queries, mixed = np.zeros((count, width), np.float32), np.zeros((count, width), np.float32)
    seen = np.empty((count, 3), np.int64)  # where a query's slots start, and the range of positions that it sees
    longest = 0
    for at in range(count):
        row, column = (first + at) // group, (kv_head * group + (first + at) % group) * heads.size
        end = positions[row] + 1
        seen[at, 0], seen[at, 1], seen[at, 2] = starts[row], max(0, end - window) if window else 0, end
        longest = max(longest, end)
        for place in range(heads.size):
            queries[at, place] = rows[row, column + place] * np.float32(heads.scale)
    # One vector longer, so that the rows do not all fall into one set of the CPU's cache.
    scores = np.empty((count, math.ceil(longest / PANEL) * PANEL + simd.WIDTH), np.float32)
    panel, runs = np.zeros((width, PANEL), np.float32), _runs(slots, seen, longest)
    in_order = np.empty((1, width), np.int64)[0]  # `arange`, or one more kind of array, would slow the first start
    for at in range(width):
        in_order[at] = at
    for begin, end, position, slot, length in runs:
        transpose_rows(
            simd.address_of(pool[0, kv_head]), row_bytes, simd.address_of(slots[slot:]), length, simd.address_of(panel)
        )
        _sum_tiles(queries[begin:end], 0, panel, in_order, scores[begin:end], position, False)
    shares = [_exponentiate(scores[at], seen[at, 1], seen[at, 2], heads.softcap) for at in range(count)]
    for begin, end, position, slot, length in runs:
        _sum_tiles(
            scores[begin:end], position, pool[1, kv_head], slots[slot : slot + length], mixed[begin:end], 0, True
        )
    for at in range(count):
        row, column = (first + at) // group, (kv_head * group + (first + at) % group) * heads.size
        for place in range(heads.size):
            output[row, column + place] = mixed[at, place] * shares[at]


@inner
def _runs(slots: Any, seen: Any, longest: int) -> Any:
    """The neighbouring queries that have the same keys in 64 positions, as those of a prompt or of a shared prefix do.

    A run is its first query, the end of its queries, the first position, its place in `slots`, and the number of keys.
    """
    runs, count = np.empty((math.ceil(longest / PANEL) * len(seen), 5), np.int64), 0
    for position in range(0, longest, PANEL):
        for at in range(len(seen)):
            slot, length = seen[at, 0] + position, min(PANEL, seen[at, 2] - position)
            if length <= 0 or seen[at, 1] >= position + PANEL:
                continue
            run = runs[max(count - 1, 0)]
            joins = count > 0 and run[1] == at and run[2] == position
            if joins and run[3] != slot:
                joins = run[4] == length == PANEL
                for place in range(PANEL if joins else 0):
                    joins &= slots[run[3] + place] == slots[slot + place]
            if not joins:
                run, count = runs[count], count + 1
                run[0], run[2] = at, position
            run[1], run[3], run[4] = at + 1, slot, length
    return runs[:count]


@inner
def _sum_tiles(
    weights: Any, weights_at: int, table: Any, indices: Any, output: Any, output_at: int, accumulates: bool
) -> None:
    """output[:, output_at:] = weights[:, weights_at:] @ table[indices]"""
    for first in range(0, len(weights), MAX_ROWS):
        sum_rows(
            min(MAX_ROWS, len(weights) - first),
            simd.address_of(weights) + first * weights.strides[0] + 4 * weights_at,
            weights.strides[0],
            simd.address_of(table),
            table.strides[0],
            simd.address_of(indices),
            len(indices),
            simd.address_of(output) + first * output.strides[0] + 4 * output_at,
            output.strides[0],
            accumulates,
        )


@inner
def capped(values: Any, cap: float) -> Any:
    """cap * tanh(values / cap)"""
    grown, one = simd.exp(simd.multiply(values, simd.splat(2 / cap))), simd.splat(1.0)
    return simd.multiply(simd.divide(simd.subtract(grown, one), simd.add(grown, one)), simd.splat(cap))


@inner
def _exponentiate(scores: Any, first: int, end: int, softcap: float) -> Any:
    """A softmax but for its division: gives the factor. Outside the range, its blocks of 64 become zero."""
    low, high = first - first % PANEL, math.ceil(end / PANEL) * PANEL
    addresses = range(simd.address_of(scores) + 4 * low, simd.address_of(scores) + 4 * high, simd.BYTES)
    if softcap:
        for address in addresses:
            simd.store(capped(simd.load(address), softcap), address)
    scores[low:first] = scores[end:high] = -np.inf
    highest, total = simd.splat(-np.inf), simd.splat(0.0)
    for address in addresses:
        highest = simd.maximum(highest, simd.load(address))
    highest = simd.splat(simd.max_of(highest))
    for address in addresses:
        part = simd.exp(simd.subtract(simd.load(address), highest))
        total = simd.add(total, part)
        simd.store(part, address)
    return np.float32(1) / simd.sum_of(total)
