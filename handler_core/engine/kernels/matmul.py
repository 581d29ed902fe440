"""The product of rows of float32 with a packed matrix."""

from typing import Any

import numpy as np
from numba import prange

from handler_core.engine.kernels import simd
from handler_core.engine.kernels.runtime import FEATURES, kernel
from handler_core.engine.kernels.tile import MAX_ROWS, PANEL, WEIGHT_BYTES, Storage, multiply_tile

_WITH_PRODUCTS = int(Storage.BFLOAT16_PRODUCTS)
_PREFETCH_BYTES = 4096 if "avx512f" in FEATURES else 1024  # as measured on one CPU of each kind


@kernel(parallel=True)
def matmul(matrix: Any, inputs: Any, output: Any, accumulates: int) -> None:
    """`matrix` is a `Matrix.fields`. The rows of both arrays are padded to whole panels, the inputs with zeros."""
    weights, storage, panels, pairs, scales, biases = matrix[0], matrix[1], matrix[2], matrix[3], matrix[4], matrix[5]
    rows, source, stride = len(inputs), np.int64(inputs.ctypes.data), inputs.strides[0]
    narrowed = np.empty(inputs.size if storage == _WITH_PRODUCTS else 0, np.uint16)
    for at in range(0, len(narrowed), simd.WIDTH):
        simd.store_bfloat16(simd.load(source + 4 * at), np.int64(narrowed.ctypes.data) + 2 * at)
    pair_bytes = 2 * PANEL * WEIGHT_BYTES[storage]
    tiles = -(-rows // MAX_ROWS)
    # By tile and not by panel, so that the threads get equal shares of a narrow matrix.
    for job in prange(panels * tiles):
        index, tile = np.int64(job) // tiles, np.int64(job) % tiles
        start = np.int64(narrowed.ctypes.data) if storage == _WITH_PRODUCTS else source
        step = stride // 2 if storage == _WITH_PRODUCTS else stride
        panel, column = weights + index * pairs * pair_bytes, index * PANEL * 4
        first, end = tile * rows // tiles, (tile + 1) * rows // tiles
        # One tile reads ahead of itself. Several each fetch a share of the next panel while they compute.
        ahead = panel + (_PREFETCH_BYTES if tiles == 1 else pairs * pair_bytes * (tiles + tile) // tiles)
        target = np.int64(output.ctypes.data) + first * output.strides[0] + column
        multiply_tile(
            storage,
            end - first,
            panel,
            pairs,
            start + first * step,
            step,
            target,
            output.strides[0],
            scales + column,
            biases + column,
            ahead,
            pair_bytes // tiles,
            accumulates,
        )
