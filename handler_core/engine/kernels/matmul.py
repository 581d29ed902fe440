"""The product of rows of float32 with a packed matrix."""

from typing import Any

import numpy as np
from numba import prange

from handler_core.engine.kernels import simd
from handler_core.engine.kernels.integers import GROUP_BYTES, ROW_GROUP_BYTES, multiply_integer_tile, round_row
from handler_core.engine.kernels.runtime import FEATURES, kernel
from handler_core.engine.kernels.tile import MAX_ROWS, PANEL, WEIGHT_BYTES, Storage, multiply_tile

_WITH_PRODUCTS, _INT8 = int(Storage.BFLOAT16_PRODUCTS), int(Storage.INT8)
_PREFETCH_BYTES = 4096 if "avx512f" in FEATURES else 1024  # as measured on one CPU of each kind


@kernel(parallel=True)
def matmul(matrix: Any, inputs: Any, output: Any, accumulates: int) -> None:
    """`matrix` is a `Matrix.fields`. The rows of both arrays are padded to whole panels, the inputs with zeros."""
    weights, storage, panels, steps, scales, biases = matrix[0], matrix[1], matrix[2], matrix[3], matrix[4], matrix[5]
    rows, source, stride = len(inputs), np.int64(inputs.ctypes.data), inputs.strides[0]
    step_bytes = GROUP_BYTES if storage == _INT8 else 2 * PANEL * WEIGHT_BYTES[storage]
    row_bytes = steps * ROW_GROUP_BYTES if storage == _INT8 else stride // 2 if storage == _WITH_PRODUCTS else stride
    narrowed = np.empty(rows * row_bytes if storage >= _WITH_PRODUCTS else 0, np.uint8)
    start = np.int64(narrowed.ctypes.data)
    if storage >= _WITH_PRODUCTS and rows > MAX_ROWS:
        for row in prange(rows):
            _narrow(storage, source + np.int64(row) * stride, start + np.int64(row) * row_bytes, row_bytes)
    elif storage >= _WITH_PRODUCTS:
        for lone in range(rows):
            _narrow(storage, source + lone * stride, start + lone * row_bytes, row_bytes)
    tiles = -(-rows // MAX_ROWS)
    # By tile and not by panel, so that the threads get equal shares of a narrow matrix.
    for job in prange(panels * tiles):
        index, tile = np.int64(job) // tiles, np.int64(job) % tiles
        panel, column = weights + index * steps * step_bytes, index * PANEL * 4
        first, end = tile * rows // tiles, (tile + 1) * rows // tiles
        # One tile reads ahead of itself. Several each fetch a share of the next panel while they compute.
        ahead = panel + (_PREFETCH_BYTES if tiles == 1 else steps * step_bytes * (tiles + tile) // tiles)
        target = np.int64(output.ctypes.data) + first * output.strides[0] + column
        # Named again here, or Numba would free the array once its address is taken.
        inputs_at = np.int64(narrowed.ctypes.data) if storage >= _WITH_PRODUCTS else source
        sides = (end - first, panel, steps, inputs_at + first * row_bytes, row_bytes, target, output.strides[0])
        rest = (scales + column, biases + column, ahead, step_bytes // tiles, accumulates)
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
