"""The inner loops of attention. Both read the rows of a table that indices pick, such as the keys of a context."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from handler_core.engine.kernels.simd import (
    F32,
    I64,
    constant,
    emit_fma,
    emit_load,
    emit_shuffle,
    emit_splat,
    emit_store,
    instruction,
)
from handler_core.engine.kernels.tile import FLOATS, LANES, PANEL, SUMS, each_row_count, prefetch, vectors_for

_REGISTER_BYTES = 4 * LANES


@instruction(types.void, *[types.int64] * 5)
def transpose_rows(builder: Any, table: Any, row_bytes: Any, indices: Any, count: Any, panel: Any) -> None:
    """Each of up to 64 rows becomes a column of the panel. What the panel has past `count` columns is of no use."""
    halves = [[lane // 2 + start + LANES * (lane % 2) for lane in range(LANES)] for start in (0, LANES // 2)]
    with cgutils.for_range_slice(builder, I64(0), count, I64(LANES)) as (first, _):
        places = [_at_most(builder, builder.add(first, I64(lane)), builder.sub(count, I64(1))) for lane in range(LANES)]
        rows = [_row(builder, table, row_bytes, indices, place) for place in places]
        with cgutils.for_range_slice(builder, I64(0), row_bytes, I64(_REGISTER_BYTES)) as (offset, _):
            square = [emit_load(builder, FLOATS, builder.add(row, offset)) for row in rows]
            for row in rows:  # the CPU does not foresee this order. Slots mostly follow each other.
                prefetch(builder, builder.add(builder.add(row, offset), builder.mul(row_bytes, I64(LANES))))
            for _ in range(LANES.bit_length() - 1):  # interleaving the two halves this often transposes it
                pairs = zip(square[: LANES // 2], square[LANES // 2 :], strict=True)
                square = [emit_shuffle(builder, one, other, lanes) for one, other in pairs for lanes in halves]
            target = builder.add(panel, builder.add(builder.mul(offset, I64(PANEL)), builder.mul(first, I64(4))))
            for number, line in enumerate(square):
                emit_store(builder, line, target, 4 * PANEL * number)


@instruction(types.void, *[types.int64] * 10)
def sum_rows(builder: Any, sums: Any, *arguments: Any) -> None:
    """Takes up to six weighted sums of the same rows. `_emit_sums` names the other arguments."""
    for count in each_row_count(builder, sums):
        _emit_sums(builder, count, *arguments)


def _emit_sums(
    builder: Any,
    sums: int,
    weights: Any,
    weight_stride: Any,
    table: Any,
    row_bytes: Any,
    indices: Any,
    count: Any,
    output: Any,
    output_stride: Any,
    accumulates: Any,
) -> None:
    """output = weights @ table[indices], summed in their order, after what is there if it `accumulates`."""
    vectors, last = vectors_for(sums, SUMS), builder.sub(row_bytes, I64(_REGISTER_BYTES))
    keeps = builder.trunc(accumulates, ir.IntType(1))
    sources = [builder.add(weights, builder.mul(weight_stride, I64(number))) for number in range(sums)]
    with cgutils.for_range_slice(builder, I64(0), row_bytes, I64(vectors * _REGISTER_BYTES)) as (column, _):
        # Past the row's end, the last vector is repeated.
        offsets = [_at_most(builder, builder.add(column, I64(at * _REGISTER_BYTES)), last) for at in range(vectors)]
        starts = [builder.add(output, builder.mul(output_stride, I64(number))) for number in range(sums)]
        targets = [[builder.add(start, offset) for offset in offsets] for start in starts]
        totals = [[cgutils.alloca_once(builder, FLOATS) for _ in offsets] for _ in starts]
        pairs = [pair for lists in zip(targets, totals, strict=True) for pair in zip(*lists, strict=True)]
        for target, total in pairs:
            builder.store(builder.select(keeps, emit_load(builder, FLOATS, target), constant(0.0, FLOATS)), total)
        with cgutils.for_range(builder, count) as loop:
            row = _row(builder, table, row_bytes, indices, loop.index)
            parts = [emit_load(builder, FLOATS, builder.add(row, offset)) for offset in offsets]
            for source, of_source in zip(sources, totals, strict=True):
                weight = emit_load(builder, F32, builder.add(source, builder.mul(loop.index, I64(4))))
                weight = emit_splat(builder, weight, LANES)
                for part, total in zip(parts, of_source, strict=True):
                    builder.store(emit_fma(builder, part, weight, builder.load(total)), total)
        for target, total in pairs:
            emit_store(builder, builder.load(total), target)


def _row(builder: Any, table: Any, row_bytes: Any, indices: Any, place: Any) -> Any:
    index = emit_load(builder, I64, builder.add(indices, builder.mul(place, I64(8))))
    return builder.add(table, builder.mul(index, row_bytes))


def _at_most(builder: Any, value: Any, limit: Any) -> Any:
    return builder.select(builder.icmp_signed("<", value, limit), value, limit)
