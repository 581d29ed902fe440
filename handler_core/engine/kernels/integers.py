"""Products of 8-bit weights with inputs that are rounded to 8 bits too.

Both have a scale for each group of 64 inputs. Before it is rounded, a group goes through Hadamard's transform, which
spreads an outlier over all its places and leaves the product as it is. A row is rounded by itself, and the sums within
a group are exact. So a result depends neither on the other rows nor on the instructions that are used.

A group of a panel holds 16 fours of inputs, each for all its columns, and then a scale for each column.
A group of a row holds its inputs, their scale, and what makes up for `WEIGHT_OFFSET`.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from handler_core.cpu import FEATURES
from handler_core.engine.kernels import simd
from handler_core.engine.kernels.inner import inner
from handler_core.engine.kernels.simd import F32, I32, I64, constant, emit_fma, emit_load, emit_splat, emit_store
from handler_core.engine.kernels.tile import (
    CACHE_LINE,
    FLOATS,
    INTEGERS,
    LANES,
    MAX_ROWS,
    PANEL,
    SUMS,
    each_row_count,
    prefetch_part,
    row_starts,
    tile_loop,
    vectors_for,
)

GROUP = 64
GROUP_BYTES, ROW_GROUP_BYTES = GROUP * PANEL + 4 * PANEL, GROUP + 8
_HAS_VNNI = "avx512vnni" in FEATURES
WEIGHT_OFFSET = 128 if _HAS_VNNI else 0  # its instruction takes one side unsigned
_BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)


@inner
def round_row(source: int, groups: int, target: int) -> None:
    for group in range(groups):
        start, place = source + 4 * GROUP * group, target + ROW_GROUP_BYTES * group
        a, b = _butterfly(_hadamard(simd.load(start)), _hadamard(simd.load(start + simd.BYTES)))
        c, d = _butterfly(_hadamard(simd.load(start + 2 * simd.BYTES)), _hadamard(simd.load(start + 3 * simd.BYTES)))
        (a, c), (b, d) = _butterfly(a, c), _butterfly(b, d)
        largest = total = simd.splat(0.0)
        for values in (a, b, c, d):  # a NaN is in all places by now, and goes on into the scale
            largest = simd.maximum(largest, simd.maximum(values, simd.subtract(simd.splat(0.0), values)))
        scale = np.float32(simd.max_of(largest) / np.float32(127) + np.float32(1e-30))
        for number, values in enumerate((a, b, c, d)):
            total = simd.add(total, _store_bytes(simd.divide(values, simd.splat(scale)), place + number * simd.WIDTH))
        _store_scale(scale, -WEIGHT_OFFSET * simd.sum_of(total), place + GROUP)


@inner
def _butterfly(one: Any, other: Any) -> Any:
    return simd.add(one, other), simd.subtract(one, other)


@simd.instruction(simd.vector, simd.vector)
def _hadamard(builder: Any, values: Any) -> Any:
    for half in (1, 2, 4, 8):
        partners = simd.emit_shuffle(builder, values, values, [lane ^ half for lane in range(simd.WIDTH)])
        signs = ir.Constant(values.type, [-1.0 if lane & half else 1.0 for lane in range(simd.WIDTH)])
        values = emit_fma(builder, values, signs, partners)
    return values


@simd.instruction(simd.vector, simd.vector, types.int64)
def _store_bytes(builder: Any, values: Any, address: Any) -> Any:
    """Gives the whole numbers that it has stored."""
    rounder = constant(1.5 * 2**23)  # adding it leaves the nearest whole number in the lowest bits
    shifted = builder.fadd(values, rounder)
    bits = builder.bitcast(shifted, ir.VectorType(I32, simd.WIDTH))
    emit_store(builder, builder.trunc(bits, ir.VectorType(ir.IntType(8), simd.WIDTH)), address)
    return builder.fsub(shifted, rounder)


@simd.instruction(types.void, types.float32, types.int32, types.int64)
def _store_scale(builder: Any, scale: Any, correction: Any, address: Any) -> None:
    emit_store(builder, scale, address)
    emit_store(builder, correction, address, 4)


def emit_integer_tiles(builder: Any, rows: Any, *arguments: Any) -> None:
    """Emit what `emit_tiles` does, by groups instead of pairs."""
    for count in each_row_count(builder, rows):
        _emit_tile(builder, count, *arguments)


def _emit_tile(
    builder: Any, rows: int, weights: Any, groups: Any, inputs: Any, input_stride: Any, *arguments: Any
) -> None:
    ahead, ahead_step, *loop_arguments = arguments
    registers = SUMS if _HAS_VNNI or LANES == 4 else SUMS * 2 // 3  # AVX2's product needs some for itself
    vectors = vectors_for(rows, registers)
    passes = PANEL // (vectors * LANES)
    # A full tile is mostly one of many that share the fetching, so one cache line a step is enough.
    fetched = GROUP_BYTES if rows < MAX_ROWS else CACHE_LINE * GROUP // 4

    def at(start: Any, index: Any, step: Any) -> Any:
        return builder.add(start, builder.mul(index, I64(step) if isinstance(step, int) else step))

    firsts = row_starts(builder, inputs, input_stride, rows)
    with tile_loop(builder, rows, vectors, groups, GROUP_BYTES, *loop_arguments) as group:
        block = at(at(builder.add(weights, group.panel), group.index, GROUP_BYTES), group.column, 4)
        starts = [at(first, group.index, ROW_GROUP_BYTES) for first in firsts]
        corrections = [emit_splat(builder, emit_load(builder, I32, start, GROUP + 4), LANES) for start in starts]
        dots = [[cgutils.alloca_once_value(builder, value) for _ in range(vectors)] for value in corrections]
        with cgutils.for_range(builder, I64(GROUP // 4)) as four:
            step = at(four.index, group.count, GROUP // 4)
            prefetch_part(builder, builder.add(ahead, group.panel), ahead_step, step, passes * GROUP // 4, fetched)
            place = at(block, four.index, 4 * PANEL)
            columns = [emit_load(builder, INTEGERS, place, 4 * LANES * number) for number in range(vectors)]
            for start, totals in zip(starts, dots, strict=True):
                value = emit_splat(builder, emit_load(builder, I32, at(start, four.index, 4)), LANES)
                for weight, total in zip(columns, totals, strict=True):
                    builder.store(_dot(builder, weight, value, builder.load(total)), total)
        for start, row_dots, row_sums in zip(starts, dots, group.sums, strict=True):
            row_scale = emit_splat(builder, emit_load(builder, F32, start, GROUP), LANES)
            for number, (dot, total) in enumerate(zip(row_dots, row_sums, strict=True)):
                scale = builder.fmul(row_scale, emit_load(builder, FLOATS, block, GROUP * PANEL + 4 * LANES * number))
                builder.store(
                    emit_fma(builder, builder.sitofp(builder.load(dot), FLOATS), scale, builder.load(total)), total
                )


def _dot(builder: Any, weights: Any, inputs: Any, total: Any) -> Any:
    """Adds the products of each lane's four bytes to it."""

    def call(name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments)

    if _HAS_VNNI:  # in assembly, since the types of LLVM's intrinsic differ between its versions
        kind = ir.FunctionType(INTEGERS, [INTEGERS] * 3)
        return builder.call(ir.InlineAsm(kind, "vpdpbusd $3, $2, $0", "=v,0,v,v"), [total, weights, inputs])
    left, right = builder.bitcast(weights, _BYTES), builder.bitcast(inputs, _BYTES)
    if "dotprod" in FEATURES:
        return call("aarch64.neon.sdot.v4i32.v16i8", INTEGERS, total, left, right)
    if LANES == 8:  # with the sign moved to one side, two products cannot overflow 16 bits
        shorts = ir.VectorType(ir.IntType(16), 2 * LANES)
        signed = (call("x86.avx2.psign.b", _BYTES, side, left) for side in (left, right))
        pairs = call("x86.avx2.pmadd.ub.sw", shorts, *signed)
        return builder.add(total, call("x86.avx2.pmadd.wd", INTEGERS, pairs, constant(1, shorts)))
    for shift in (0, 8, 16, 24):
        one, other = (
            builder.ashr(builder.shl(side, constant(shift, INTEGERS)), constant(24, INTEGERS))
            for side in (weights, inputs)
        )
        total = builder.add(total, builder.mul(one, other))
    return total
