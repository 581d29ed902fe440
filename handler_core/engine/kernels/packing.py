"""Turns a loaded model into a float32 model whose matrices are packed, without ever holding them twice."""

import ctypes
import math
import mmap
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from handler_core import compat
from handler_core.engine.kernels.integers import GROUP
from handler_core.engine.kernels.outliers import sensitive_weights
from handler_core.engine.kernels.tile import HAS_BFLOAT16, PANEL
from handler_core.engine.kernels.weights import Matrix, PackedWeight, bytes_of, hadamard


def widen(model: Any) -> None:
    """Make it compute in float32. Its matrices stay as they were loaded, and are widened at each use."""
    stand_ins: dict[Tensor, PackedWeight] = {}  # tied weights share one
    for path, module in model.named_modules():
        is_transposed = type(module).__name__ == "Conv1D"
        is_matrix = is_transposed or isinstance(module, nn.Linear | nn.Embedding)
        if is_matrix and "lora_" not in path and type(module.weight.data) is Tensor:
            stand_in = stand_ins.setdefault(module.weight, PackedWeight.of(module.weight, is_transposed=is_transposed))
            module._parameters["weight"] = stand_in
    for module in model.modules():
        is_rounded = any(buffer.dtype in (torch.bfloat16, torch.float16) for buffer in module.buffers(recurse=False))
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if tensor.is_floating_point() and not isinstance(tensor, PackedWeight):
                tensor.data = tensor.data.to(torch.float32, copy=True)  # a copy, so that the weights file is let go
        if is_rounded:
            compat.recompute_buffers(model, module)


def pack(model: Any, *, bfloat16_products: bool, int8: bool) -> str:
    """Pack the matrices of a widened model. Returns what is wrong, if the kernel fails its check."""
    exact = {*map(id, sensitive_weights(model) if int8 else ())}
    weights = [weight for weight in _weights_of(model) if not (weight.matrix or weight.held.is_lent)]
    stored = _narrowest_exact_type([_by_output(weight) for weight in weights])
    if stored is None:
        return ""
    if fault := _check(stored, bfloat16_products) or (_check(torch.int8, bfloat16_products) if int8 else ""):
        return fault
    tables = [
        model.get_output_embeddings(),
        *(module for module in model.modules() if isinstance(module, nn.Embedding)),
    ]
    exact |= {id(weight) for table in tables if table is not None for weight in table.parameters()}
    dtypes = [torch.int8 if int8 and id(weight) not in exact else stored for weight in weights]
    sizes = [bytes_of(_by_output(weight), dtype) for weight, dtype in zip(weights, dtypes, strict=True)]
    # NumPy asks for huge pages, which makes reading the weights faster.
    memory = torch.from_numpy(np.empty(sum(sizes) + PANEL, np.uint8))
    aligned = memory[-memory.data_ptr() % PANEL :][: sum(sizes)]
    files = [] if getattr(model, "is_borrowed", False) else _mapped_files()  # its owner's training is in those pages
    for weight, dtype, place in zip(weights, dtypes, aligned.split(sizes), strict=True):
        loaded = _by_output(weight)
        weight.held.source = matrix = Matrix.of(loaded, dtype, place)
        matrix.narrows_inputs = bfloat16_products and HAS_BFLOAT16 and dtype == torch.bfloat16
        _release_pages(loaded, files)
    return ""


def unpack(model: Any) -> None:
    """Leave an ordinary float32 model."""
    for module in model.modules():
        if isinstance(weight := module._parameters.get("weight"), PackedWeight):
            module.weight = nn.Parameter(weight.lent(), requires_grad=False)


def _weights_of(model: Any) -> list[PackedWeight]:
    return [weight for weight in model.parameters() if isinstance(weight, PackedWeight)]


def _by_output(weight: PackedWeight) -> Tensor:
    loaded = weight.held.source
    assert isinstance(loaded, Tensor)
    return loaded.T if weight.is_transposed else loaded


def _narrowest_exact_type(weights: list[Tensor]) -> torch.dtype | None:
    """Weights that were widened at load go back to what they were. None where all are packed already."""
    for dtype in (torch.bfloat16, torch.float16, torch.float32) if weights else ():
        if all(weight.dtype == dtype or torch.equal(weight.to(dtype).to(weight.dtype), weight) for weight in weights):
            return dtype
    return torch.float32 if weights else None


def _check(dtype: torch.dtype, bfloat16_products: bool) -> str:
    """Small whole numbers have exact products in every type."""
    generator = torch.Generator().manual_seed(0)
    weight, inputs = (torch.randint(-9, 10, (rows, 70), generator=generator).float() for rows in (2 * PANEL, 13))
    if dtype == torch.int8:  # which sees them after its transform
        weight[:, 0] = inputs[:, 0] = 127
        weight, inputs = hadamard(weight[:, :GROUP]), hadamard(inputs[:, :GROUP]) / GROUP
    matrix = Matrix.of(weight, dtype)
    matrix.narrows_inputs = bfloat16_products and HAS_BFLOAT16 and dtype == torch.bfloat16
    is_right = all(torch.equal(matrix.times(inputs[:rows]), inputs[:rows] @ weight.T) for rows in range(1, 14))
    return "" if is_right else "their matrix product is wrong on this CPU"


def _mapped_files() -> list[range]:
    if sys.platform != "linux":
        return []
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines if line.split()[4] != "0"]


def _release_pages(weight: Tensor, files: list[range]) -> None:
    """Drop a packed weight's file pages, which would count as our memory until the last is packed."""
    start = math.ceil(weight.data_ptr() / mmap.PAGESIZE) * mmap.PAGESIZE
    end = (weight.data_ptr() + weight.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if end > start and any(start in file and end - 1 in file for file in files):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
