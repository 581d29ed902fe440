"""The product of rows of float32 with a packed matrix."""

import math
from typing import Any

import numpy as np
from numba import prange

from handler_core.cpu import FEATURES
from handler_core.engine.kernels import simd
from handler_core.engine.kernels.integers import GROUP_BYTES, ROW_GROUP_BYTES, multiply_integer_tile, round_row
from handler_core.engine.kernels.runtime import kernel
from handler_core.engine.kernels.sharing import counters, jobs_of
from handler_core.engine.kernels.tile import MAX_ROWS, ONE_PASS_ROWS, PANEL, WEIGHT_BYTES, Storage, multiply_tile

_WITH_PRODUCTS, _INT8 = int(Storage.BFLOAT16_PRODUCTS), int(Storage.INT8)
_PREFETCH_BYTES = 4096 if "avx512f" in FEATURES else 1024  # as measured on one CPU of each kind
_BLOCK_BYTES = 8192  # of a panel, which stay in the first cache through several passes


@kernel(parallel=True)
def matmul(matrix: Any, inputs: Any, output: Any, accumulates: int, threads: int) -> None:
    """`matrix` is a `Matrix.fields`. The rows of both arrays are padded to whole panels, the inputs with zeros."""
    storage, steps, rows, source = matrix[1], matrix[3], len(inputs), inputs.view(np.uint8)
    if storage >= _WITH_PRODUCTS:
        row_bytes = steps * ROW_GROUP_BYTES if storage == _INT8 else inputs.strides[0] // 2
        source = np.empty((rows, row_bytes), np.uint8)
        if rows > MAX_ROWS:
            for row in prange(rows):
                _narrow(storage, simd.address_of(inputs[row]), simd.address_of(source[row]), row_bytes)
        else:
            for lone in range(rows):
                _narrow(storage, simd.address_of(inputs[lone]), simd.address_of(source[lone]), row_bytes)
    taken = counters(threads)
    for thread in prange(threads):
        _multiply_share(matrix, source, output, accumulates, taken, np.int64(thread))


@kernel(is_inner=True)
def _multiply_share(matrix: Any, inputs: Any, output: Any, accumulates: int, taken: Any, thread: int) -> None:
    """A job is a tile and not a panel, so that the threads get equal shares of a narrow matrix."""
    weights, storage, panels, steps, scales, biases = matrix[0], matrix[1], matrix[2], matrix[3], matrix[4], matrix[5]
    step_bytes = GROUP_BYTES if storage == _INT8 else 2 * PANEL * WEIGHT_BYTES[storage]
    rows, tiles = len(inputs), math.ceil(len(inputs) / MAX_ROWS)
    # A lone tile waits for the memory. So it reads it in order, even in several passes, and fetches ahead of itself.
    is_blocked = tiles == 1 and rows > ONE_PASS_ROWS
    block, distance = (_BLOCK_BYTES // step_bytes, _BLOCK_BYTES) if is_blocked else (steps, _PREFETCH_BYTES)
    for job in jobs_of(thread, taken, panels * tiles):
        index, tile = divmod(job, tiles)
        panel, column = weights + index * steps * step_bytes, index * PANEL * 4
        first, end = tile * rows // tiles, (tile + 1) * rows // tiles
        # Several tiles each fetch a share of the next panel while they compute.
        ahead = panel + (distance if tiles == 1 else steps * step_bytes * (tiles + tile) // tiles)
        source = simd.address_of(inputs) + first * inputs.strides[0]
        target = simd.address_of(output) + first * output.strides[0] + column
        sides = (end - first, panel, steps, source, inputs.strides[0], ahead, step_bytes // tiles)
        rest = (block, target, output.strides[0], scales + column, biases + column, accumulates)
        if storage == _INT8:
            multiply_integer_tile(*(sides + rest))
        else:
            multiply_tile(storage, *(sides + rest))


@kernel(is_inner=True)
def _narrow(storage: int, source: int, target: int, row_bytes: int) -> None:
    """One row of inputs, into the type of the products."""
    if storage == _INT8:
        round_row(source, row_bytes // ROW_GROUP_BYTES, target)
    else:
        for at in range(0, row_bytes, 2 * simd.WIDTH):
            simd.store_bfloat16(simd.load(source + 2 * at), target + at)
