"""The inner loop of a matrix product: a few rows of inputs times one panel of weights, summed in registers.

A panel holds 64 output columns, input by input. bfloat16 weights lie in pairs of two inputs, as the CPU's own
instruction takes them; shifting or masking such a pair widens either half to float32.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from handler_core.cpu import FEATURES
from handler_core.engine.kernels.simd import (
    F32,
    I32,
    I64,
    constant,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
)

PANEL = 64
MAX_ROWS = 6
MAX_PANELS = 4
HAS_BFLOAT16 = "avx512bf16" in FEATURES
# Floats in a register, and the registers that may hold sums. The others hold weights and one input.
LANES, SUMS = (16, 24) if "avx512f" in FEATURES else (8, 12) if "avx2" in FEATURES else (4, 24)
FLOATS, INTEGERS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
ONE_PASS_ROWS = SUMS * LANES // PANEL  # more rows go over a panel several times, for some of its columns each
CACHE_LINE = 64

binding.initialize_native_asmparser()  # also for cached code, when it is linked into a new kernel


class Storage(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    BFLOAT16_PRODUCTS = 3  # the inputs are bfloat16 too
    INT8 = 4  # see integers.py


WEIGHT_BYTES = (4, 2, 2, 2)  # by storage, up to int8


def emit_tiles(storage: Storage, builder: Any, rows: Any, *arguments: Any) -> None:
    """Emit the code for each number of rows. `_emit_tile` names the other arguments."""
    for count in each_row_count(builder, rows):
        _emit_tile(builder, storage, count, *arguments)


def each_row_count(builder: Any, rows: Any) -> Iterator[int]:
    """What the caller emits for a count runs where `rows` has that value."""
    end = builder.append_basic_block()
    switch = builder.switch(rows, end)
    for count in range(1, MAX_ROWS + 1):
        switch.add_case(count, block := builder.append_basic_block())
        builder.position_at_end(block)
        yield count
        builder.branch(end)
    builder.position_at_end(end)


def row_starts(builder: Any, inputs: Any, stride: Any, rows: int) -> list[Any]:
    """Each passes through empty assembly. If LLVM saw how they are related, it would add them up anew at every step."""
    unchanged = ir.InlineAsm(ir.FunctionType(I64, [I64]), "", "=r,0")
    return [builder.call(unchanged, [builder.add(inputs, builder.mul(stride, I64(row)))]) for row in range(rows)]


def vectors_for(rows: int, registers: int) -> int:
    """How many vectors of a panel's width to sum at a time, for each of these rows."""
    return max(count for count in (1, 2, 4, 8, 16) if count * rows <= registers and count * LANES <= PANEL)


def _emit_tile(
    builder: Any,
    storage: Storage,
    rows: int,
    weights: Any,
    pairs: Any,
    inputs: Any,
    input_stride: Any,
    ahead: Any,
    ahead_step: Any,
    *loop_arguments: Any,
) -> None:
    """Meanwhile it prefetches from `ahead`, `ahead_step` bytes for each pair of inputs."""
    vectors = vectors_for(rows, SUMS)
    pair_bytes = 2 * PANEL * WEIGHT_BYTES[storage]
    has_products = storage == Storage.BFLOAT16_PRODUCTS
    starts = row_starts(builder, inputs, input_stride, rows)
    with tile_loop(builder, rows, vectors, pairs, pair_bytes, *loop_arguments) as step:
        parts = PANEL // (vectors * LANES)
        prefetch_part(builder, builder.add(ahead, step.panel), ahead_step, step.count, parts, pair_bytes)
        pair = builder.add(builder.add(weights, step.panel), builder.mul(step.index, I64(pair_bytes)))
        offset = builder.mul(step.index, I64(4 if has_products else 8))
        for half, columns in enumerate(_weights_of_pair(builder, storage, pair, step.column, vectors)):
            for start, totals in zip(starts, step.sums, strict=True):
                value = emit_load(builder, I32 if has_products else F32, builder.add(start, offset), 4 * half)
                value = emit_splat(builder, value, LANES)
                for weight, total in zip(columns, totals, strict=True):
                    add_product = _bfloat16_dot if has_products else emit_fma
                    builder.store(add_product(builder, weight, value, builder.load(total)), total)


@dataclass(frozen=True)
class Step:
    """Some of a panel's inputs, for some of its columns."""

    panel: Any  # in bytes, from the first
    index: Any
    column: Any  # the first
    count: Any  # of the steps so far, in all passes
    sums: list[list[Any]]  # by row and vector


@contextmanager
def tile_loop(
    builder: Any, rows: int, vectors: int, steps: Any, step_bytes: int, panels: Any, block: Any, *result: Any
) -> Iterator[Step]:
    """Run what the caller emits for each step of each pass, and then write the sums as `result` says.

    All passes over all `panels` go over one `block` of steps before the next. A sum's order is the same for any size.
    """
    passes, per_row = PANEL // (vectors * LANES), PANEL // LANES
    kept = cgutils.alloca_once(builder, FLOATS, MAX_PANELS * rows * per_row)

    def sums_of(panel: Any) -> Any:
        return builder.gep(kept, [builder.mul(panel, I64(rows * per_row))])

    with cgutils.for_range(builder, panels) as panel:
        for number in range(rows * per_row):
            builder.store(constant(0.0, FLOATS), builder.gep(sums_of(panel.index), [I64(number)]))
    with (
        cgutils.for_range_slice(builder, I64(0), steps, block) as (first, _),
        cgutils.for_range(builder, panels) as panel,
        cgutils.for_range_slice(builder, I64(0), I64(PANEL), I64(vectors * LANES)) as (column, passed),
    ):
        left = builder.sub(steps, first)
        size = builder.select(builder.icmp_signed("<", left, block), left, block)
        start = builder.gep(sums_of(panel.index), [builder.mul(passed, I64(vectors))])
        places = [[builder.gep(start, [I64(row * per_row + at)]) for at in range(vectors)] for row in range(rows)]
        sums = [[cgutils.alloca_once_value(builder, builder.load(place)) for place in row] for row in places]
        before = builder.add(builder.mul(first, I64(passes)), builder.mul(passed, size))
        offset = builder.mul(panel.index, builder.mul(steps, I64(step_bytes)))
        with cgutils.for_range(builder, size) as loop:
            yield Step(offset, builder.add(first, loop.index), column, builder.add(before, loop.index), sums)
        for total, place in zip(chain(*sums), chain(*places), strict=True):
            builder.store(builder.load(total), place)
    *by_column, stride, accumulates = result
    with cgutils.for_range(builder, panels) as panel:
        starts = [builder.add(start, builder.mul(panel.index, I64(4 * PANEL))) for start in by_column]
        _emit_result(builder, sums_of(panel.index), rows, stride, accumulates, *starts)


def _emit_result(
    builder: Any, sums: Any, rows: int, stride: Any, accumulates: Any, output: Any, scales: Any, biases: Any
) -> None:
    """output = sums * scales + biases, added to what is there if it `accumulates`."""
    with cgutils.for_range_slice(builder, I64(0), I64(4 * PANEL), I64(4 * LANES)) as (at, number):
        scale = emit_load(builder, FLOATS, builder.add(scales, at))
        bias = emit_load(builder, FLOATS, builder.add(biases, at))
        for row in range(rows):
            total = builder.load(builder.gep(sums, [builder.add(number, I64(row * PANEL // LANES))]))
            target = builder.add(builder.add(output, builder.mul(stride, I64(row))), at)
            result = emit_fma(builder, total, scale, bias)
            added = builder.fadd(result, emit_load(builder, FLOATS, target))
            emit_store(builder, builder.select(builder.trunc(accumulates, ir.IntType(1)), added, result), target)


def _weights_of_pair(builder: Any, storage: Storage, pair: Any, column: Any, vectors: int) -> Iterator[list[Any]]:
    """Load the weights of two inputs: for each as float32, or once for both as bfloat16."""

    def loaded(element: Any, size: int, skip: int = 0) -> list[Any]:
        start = builder.add(pair, builder.mul(column, I64(size)))
        kind = ir.VectorType(element, LANES)
        return [emit_load(builder, kind, start, (skip + number * LANES) * size) for number in range(vectors)]

    if storage == Storage.BFLOAT16_PRODUCTS:
        yield loaded(I32, 4)
    elif storage == Storage.BFLOAT16:
        both = loaded(I32, 4)
        yield [builder.bitcast(builder.shl(words, constant(16, INTEGERS)), FLOATS) for words in both]
        yield [builder.bitcast(builder.and_(words, constant(-65536, INTEGERS)), FLOATS) for words in both]
    else:
        for skip in (0, PANEL):
            if storage == Storage.FLOAT16:
                yield [builder.fpext(halves, FLOATS) for halves in loaded(ir.HalfType(), 2, skip)]
            else:
                yield loaded(F32, 4, skip)


def _bfloat16_dot(builder: Any, weights: Any, inputs: Any, total: Any) -> Any:
    """Emit the bfloat16 dot product as assembly, since llvmlite cannot spell the type of LLVM's intrinsic."""
    kind = ir.FunctionType(FLOATS, [FLOATS, INTEGERS, INTEGERS])
    return builder.call(ir.InlineAsm(kind, "vdpbf16ps $3, $2, $0", "=v,0,v,v"), [total, weights, inputs])


def prefetch_part(builder: Any, start: Any, stride: Any, step: Any, parts: int, most: int) -> None:
    """Each step fetches one of the `parts` of a stride, which has at `most` so many bytes.

    The steps count on through all passes over a panel, so that the memory is as busy in the last as in the first.
    """
    place = builder.add(start, builder.udiv(builder.mul(step, stride), I64(parts)))
    for line in range(0, most // parts, CACHE_LINE):
        prefetch(builder, builder.add(place, I64(line)))


def prefetch(builder: Any, address: Any) -> None:
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
    read, into_second_level, data = I32(0), I32(2), I32(1)
    builder.call(
        cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"),
        [pointer, read, into_second_level, data],
    )
