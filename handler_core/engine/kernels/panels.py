"""Lays a matrix's rows out as panels, in words of four bytes: a float32, a pair of bfloat16, or four of int8."""

from typing import Any

import numpy as np

from handler_core.engine.kernels.inner import inner, threaded
from handler_core.engine.kernels.integers import GROUP, ROW_GROUP_BYTES, WEIGHT_OFFSET, round_row
from handler_core.engine.kernels.runtime import kernel
from handler_core.engine.kernels.simd import WIDTH, address_of
from handler_core.engine.kernels.tables import transpose_rows
from handler_core.engine.kernels.tile import PANEL

_FOURS, _GROUP_WORDS = GROUP // 4, ROW_GROUP_BYTES // 4
_OFFSETS = np.uint32(WEIGHT_OFFSET * 0x01010101)
_IN_ORDER = np.arange(PANEL)


@kernel
def transpose_panels(rows: Any, panels: Any, threads: int) -> None:
    """Fill the panels from the rows. Both are of uint32: [outputs, whole vectors] and [panels, words, columns]."""
    _transpose_share(threads, threads, rows, panels)


@kernel
def round_panels(rows: Any, panels: Any, threads: int) -> None:
    """Fill the panels likewise, with rows of float32 that are rounded to int8."""
    _round_share(threads, threads, rows, panels)


@threaded
def _transpose_share(thread: int, threads: int, rows: Any, panels: Any) -> None:
    for index in range(thread, len(panels), threads):
        _transpose(rows[index * PANEL :], panels[index])


@threaded
def _round_share(thread: int, threads: int, rows: Any, panels: Any) -> None:
    for index in range(thread, len(panels), threads):
        _round_panel(rows[index * PANEL :], panels[index])


@inner
def _round_panel(rows: Any, panel: Any) -> None:
    groups = rows.shape[1] // GROUP
    rounded = np.zeros((PANEL, (groups * _GROUP_WORDS // WIDTH + 1) * WIDTH), np.uint32)
    for row in range(PANEL):
        round_row(address_of(rows[row]), groups, address_of(rounded[row]))
    by_word = np.empty((rounded.shape[1], PANEL), np.uint32)
    _transpose(rounded, by_word)
    for group in range(groups):
        source, target = by_word[group * _GROUP_WORDS :], panel[group * (_FOURS + 1) :]
        for four in range(_FOURS):
            for column in range(PANEL):
                target[four, column] = source[four, column] ^ _OFFSETS
        steps, scales = source[_FOURS].view(np.float32), target[_FOURS].view(np.float32)
        for column in range(PANEL):
            scales[column] = steps[column] / GROUP  # the transform of both sides multiplies a product by this


@inner
def _transpose(rows: Any, panel: Any) -> None:
    transpose_rows(address_of(rows), rows.strides[0], address_of(_IN_ORDER), PANEL, address_of(panel))
