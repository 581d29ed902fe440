"""The product of rows of float32 with a packed matrix."""

from functools import cache, partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from handler_core.cpu import FEATURES
from handler_core.engine.kernels import simd
from handler_core.engine.kernels.inner import inner, threaded
from handler_core.engine.kernels.integers import GROUP_BYTES, ROW_GROUP_BYTES, emit_integer_tiles, round_row
from handler_core.engine.kernels.runtime import kernel
from handler_core.engine.kernels.sharing import counters, next_job
from handler_core.engine.kernels.tile import (
    LANES,
    MAX_PANELS,
    MAX_ROWS,
    ONE_PASS_ROWS,
    PANEL,
    WEIGHT_BYTES,
    Storage,
    emit_tiles,
)

_WITH_PRODUCTS, _INT8 = int(Storage.BFLOAT16_PRODUCTS), int(Storage.INT8)
_PREFETCH_BYTES = 4096 if "avx512f" in FEATURES else 1024  # as measured on one CPU of each kind
_STREAMED_ROWS = 2 if LANES == 8 else 0  # measured only with AVX2
_TURN_BYTES = 512  # for each row
_BLOCK_BYTES = 8192  # of a panel, which stay in the first cache through several passes
_TILE_ARGUMENTS = [types.int64] * 14
_tiles: list[Any] = []  # keeps their code alive


@cache
def tile_address(storage: Storage) -> int:
    """Return the address of the inner loop for this storage. It is compiled apart, so only for a model that has it."""
    emit = emit_integer_tiles if storage == Storage.INT8 else partial(emit_tiles, storage)
    multiply = simd.instruction(types.void, *_TILE_ARGUMENTS)(lambda *arguments: emit(*arguments))
    load = simd.instruction(types.UniTuple(types.int64, len(_TILE_ARGUMENTS)), types.int64)(
        lambda builder, address: simd.emit_load(builder, ir.ArrayType(simd.I64, len(_TILE_ARGUMENTS)), address)
    )

    def tile(arguments: int) -> None:
        multiply(*load(arguments))

    tile.__qualname__ = f"tile_{storage.name.lower()}"  # which names its file in the cache
    _tiles.append(dispatcher := kernel(tile, is_called_by_address=True))
    compiled = dispatcher.get_compile_result(types.void(types.int64))
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_cfunc_wrapper_name))


@simd.instruction(types.void, types.int64, *_TILE_ARGUMENTS)
def _call_tile(builder: Any, address: Any, *arguments: Any) -> None:
    stored = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, arguments))
    kind = ir.FunctionType(ir.VoidType(), [simd.I64])
    builder.call(builder.inttoptr(address, kind.as_pointer()), [builder.ptrtoint(stored, simd.I64)])


@inner
def multiply(matrix: Any, inputs: Any, output: Any, accumulates: int, threads: int) -> None:
    """`matrix` is a `Matrix.fields`. The rows of both arrays are padded to whole panels, the inputs with zeros."""
    storage, steps, rows, source = matrix[1], matrix[3], len(inputs), inputs
    if storage >= _WITH_PRODUCTS:
        words = steps * ROW_GROUP_BYTES // 4 if storage == _INT8 else inputs.shape[1] // 2
        source = np.empty((rows, words), np.float32)  # of the inputs' type, so that one kernel takes both
        sharing = threads_for(rows, threads)
        _narrow_share(sharing, sharing, storage, inputs, source)
    _multiply_share(threads, matrix, source, output, accumulates, counters(threads))


@kernel
def matmul(matrix: Any, inputs: Any, output: Any, threads: int) -> None:
    multiply(matrix, inputs, output, 0, threads)


@inner
def threads_for(rows: int, threads: int) -> int:
    """Return how many threads share light work on each row. A few rows do not pay for waking them."""
    return threads if rows > MAX_ROWS else 1


@threaded
def _multiply_share(thread: int, matrix: Any, inputs: Any, output: Any, accumulates: int, taken: Any) -> None:
    """A job is a tile and not a panel, so that the threads get equal shares of a narrow matrix."""
    weights, storage, panels, steps, scales, biases = matrix[0], matrix[1], matrix[2], matrix[3], matrix[4], matrix[5]
    step_bytes = GROUP_BYTES if storage == _INT8 else 2 * PANEL * WEIGHT_BYTES[storage]
    rows, tiles = len(inputs), (len(inputs) + MAX_ROWS - 1) // MAX_ROWS
    together, block, distance = _reading_order(rows, storage, steps, step_bytes)
    groups = min(panels, ((panels - 1) // (together * len(taken)) + 1) * len(taken))  # equally many for each thread
    while True:
        job = next_job(thread, taken, groups * tiles)
        if job < 0:
            break
        group, tile = divmod(job, tiles)
        index = group * panels // groups
        count = (group + 1) * panels // groups - index
        panel, column = weights + index * steps * step_bytes, index * PANEL * 4
        first, end = tile * rows // tiles, (tile + 1) * rows // tiles
        # Several tiles each fetch a share of the next panel while they compute.
        ahead = panel + (distance if tiles == 1 else steps * step_bytes * (tiles + tile) // tiles)
        source = simd.address_of(inputs) + first * inputs.strides[0]
        target = simd.address_of(output) + first * output.strides[0] + column
        sides = (matrix[6], end - first, panel, steps, source, inputs.strides[0], ahead, step_bytes // tiles)
        rest = (count, block, target, scales + column, biases + column, output.strides[0], accumulates)
        _call_tile(*(sides + rest))


@inner
def _reading_order(rows: int, storage: int, steps: int, step_bytes: int) -> tuple[int, int, int]:
    """Return how many panels a tile reads in turns, the steps of a turn, and how far a lone tile fetches ahead."""
    if rows <= _STREAMED_ROWS and storage != _INT8:  # a core reads several places of the memory faster than one
        return MAX_PANELS, _TURN_BYTES * rows // step_bytes, _TURN_BYTES * rows
    if ONE_PASS_ROWS < rows <= MAX_ROWS:  # it waits for the memory, so it reads in order, even in several passes
        return 1, _BLOCK_BYTES // step_bytes, _BLOCK_BYTES
    return 1, steps, _PREFETCH_BYTES


@threaded
def _narrow_share(thread: int, threads: int, storage: int, inputs: Any, narrowed: Any) -> None:
    """Turn rows of inputs into the type of the products."""
    row_bytes = narrowed.strides[0]
    for row in range(len(inputs) * thread // threads, len(inputs) * (thread + 1) // threads):
        source, target = simd.address_of(inputs) + row * inputs.strides[0], simd.address_of(narrowed) + row * row_bytes
        if storage == _INT8:
            round_row(source, row_bytes // ROW_GROUP_BYTES, target)
        else:
            for at in range(0, row_bytes, 2 * simd.WIDTH):
                simd.store_bfloat16(simd.load(source + 2 * at), target + at)
