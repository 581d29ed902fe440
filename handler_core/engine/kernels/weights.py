"""A model's matrices, laid out for the kernels and held once, in the type that the checkpoint stores them in."""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from handler_core.engine.kernels.matmul import matmul
from handler_core.engine.kernels.runtime import running
from handler_core.engine.kernels.tile import HAS_BFLOAT16, PANEL, Storage

_STORAGES = {
    torch.float32: Storage.FLOAT32,
    torch.float16: Storage.FLOAT16,
    torch.bfloat16: Storage.BFLOAT16,
    torch.int8: Storage.INT8,
}
_PANELS_PER_COPY = 4  # larger temporaries fragment the heap, by gigabytes under int8


def padded(width: int) -> int:
    return -(-width // PANEL) * PANEL


@dataclass
class Matrix:
    panels: Tensor  # [panels, inputs, columns, 1]; for bfloat16, [panels, pairs of inputs, columns, 2]
    scales: Tensor  # for each column, as the biases are
    biases: Tensor
    narrows_inputs: bool = False

    @classmethod
    def of(cls, weight: Tensor, dtype: torch.dtype, memory: Tensor | None = None) -> "Matrix":
        """`weight` is [outputs, inputs]. int8 has one scale for each output."""
        outputs, inputs = padded(len(weight)), weight.shape[1] + weight.shape[1] % 2
        together = 2 if dtype == torch.bfloat16 else 1
        memory = torch.empty(bytes_of(weight, dtype), dtype=torch.uint8) if memory is None else memory
        matrix = cls(
            memory.view(dtype).view(-1, inputs // together, PANEL, together), torch.ones(outputs), torch.zeros(outputs)
        )
        step = _PANELS_PER_COPY * PANEL
        for start in range(0, outputs, step):
            part = weight[start : start + step]
            if part.shape != (padded(len(part)), inputs):
                part = functional.pad(part, (0, inputs - part.shape[1], 0, padded(len(part)) - len(part)))
            if dtype == torch.int8:
                matrix.scales[start : start + step] = scales = part.abs().amax(1).float().clamp(min=1e-30) / 127
                part = (part / scales[:, None]).round_()
            part, target = part.to(dtype).contiguous(), matrix.panels[start // PANEL :][: len(part) // PANEL]
            whole = torch.int32 if together == 2 else dtype  # a pair is copied as one
            target.view(whole)[..., 0].copy_(part.view(whole).view(len(target), PANEL, -1).mT)
        return matrix

    @classmethod
    def joined(cls, matrices: Sequence["Matrix"], biases: Sequence[Tensor | None]) -> "Matrix":
        """One matrix of several that follow each other in memory. Each keeps its padding."""
        first, count = matrices[0], sum(len(each.panels) for each in matrices)
        panels = first.panels.as_strided((count, *first.panels.shape[1:]), first.panels.stride())
        if panels[count - 1].data_ptr() != matrices[-1].panels[-1].data_ptr():
            raise ValueError("the matrices do not follow each other")
        filled = [
            each.biases if bias is None else functional.pad(bias, (0, len(each.biases) - len(bias)))
            for each, bias in zip(matrices, biases, strict=True)
        ]
        return cls(
            panels, torch.cat([each.scales for each in matrices]), torch.cat(filled).detach(), first.narrows_inputs
        )

    @cached_property
    def fields(self) -> Any:
        """As the kernels take it. It holds addresses, so the matrix must outlive it."""
        storage = Storage.BFLOAT16_PRODUCTS if self.narrows_inputs else _STORAGES[self.panels.dtype]
        count, inputs, _, together = self.panels.shape
        addresses = self.scales.data_ptr(), self.biases.data_ptr()
        return np.array([self.panels.data_ptr(), storage, count, inputs * together // 2, *addresses], np.int64)

    def times(self, inputs: Tensor) -> Tensor:
        """From [rows, inputs] to [rows, padded outputs]."""
        if inputs.shape[1] % PANEL:
            inputs = functional.pad(inputs, (0, -inputs.shape[1] % PANEL))
        output = torch.empty(len(inputs), len(self.scales))
        with running():
            matmul(self.fields, inputs.detach().float().contiguous().numpy(), output.numpy(), 1.0, 0)
        return output

    def rows(self, ids: Tensor) -> Tensor:
        rows = self.panels[ids // PANEL, :, ids % PANEL].flatten(-2).float()
        return rows * self.scales[ids][..., None] if self.panels.dtype == torch.int8 else rows


class PackedWeight(Tensor):
    """Stands in for a float32 weight. Linear layers and embeddings run on its matrix; any other use unpacks it."""

    matrix: Matrix
    is_transposed: bool  # as GPT-2's are: [inputs, outputs]

    def __new__(cls, matrix: Matrix, shape: torch.Size, is_transposed: bool) -> "PackedWeight":
        weight: PackedWeight = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)
        weight.matrix, weight.is_transposed = matrix, is_transposed
        return weight

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            match args:
                case (inputs, PackedWeight(is_transposed=False) as weight, *bias) if (
                    function is functional.linear and not kwargs
                ):
                    return weight._linear(inputs, *bias)
                case (bias, inputs, PackedWeight(is_transposed=True) as weight) if (
                    function is torch.addmm and not kwargs
                ):
                    return weight._linear(inputs, bias)
                case (ids, PackedWeight() as weight, *_) if function is functional.embedding:
                    return weight.matrix.rows(ids)[..., : weight.shape[1]]
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(PackedWeight, PackedWeight.unpacked, (args, kwargs or {}))
        return function(*args, **kwargs)

    def unpacked(self) -> Tensor:
        outputs, inputs = reversed(self.shape) if self.is_transposed else self.shape
        weight = self.matrix.rows(torch.arange(outputs))[:, :inputs]
        return (weight.T if self.is_transposed else weight).contiguous()

    def _linear(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        width = self.shape[1] if self.is_transposed else self.shape[0]
        output = self.matrix.times(inputs.reshape(-1, inputs.shape[-1]))[:, :width].contiguous()
        return (output if bias is None else output.add_(bias)).view(*inputs.shape[:-1], width)


def bytes_of(weight: Tensor, dtype: torch.dtype) -> int:
    return padded(len(weight)) * (weight.shape[1] + weight.shape[1] % 2) * dtype.itemsize


@torch.no_grad()
def pack_model(model: Any, *, bfloat16_products: bool, int8: bool) -> str:
    """Makes it a float32 model on packed weights. Returns what is wrong, if the kernel fails its check."""
    users: dict[Tensor, list[nn.Module]] = {}  # tied weights have several
    for path, module in model.named_modules():
        is_matrix = isinstance(module, nn.Linear | nn.Embedding) or type(module).__name__ == "Conv1D"
        if is_matrix and "lora_" not in path and type(module.weight.data) is Tensor:
            users.setdefault(module.weight, []).append(module)
    stored = _narrowest_exact_type(list(users))
    if stored is None:
        return ""
    exact = {model.get_output_embeddings(), *(module for module in model.modules() if isinstance(module, nn.Embedding))}
    jobs = [(modules, torch.int8 if int8 and not exact & {*modules} else stored) for modules in users.values()]
    sizes = [bytes_of(_by_output(modules[0]), dtype) for modules, dtype in jobs]
    users.clear()
    if not (fault := _check(next(dtype for _, dtype in jobs if dtype == torch.int8 or not int8), bfloat16_products)):
        # NumPy asks for huge pages, which makes reading the weights faster.
        memory = torch.from_numpy(np.empty(sum(sizes) + PANEL, np.uint8))
        files = _mapped_files()
        for (modules, dtype), own in zip(
            jobs, memory[-memory.data_ptr() % PANEL :][: sum(sizes)].split(sizes), strict=True
        ):
            weight: Any = modules[0].weight
            matrix = Matrix.of(_by_output(modules[0]), dtype, own)
            matrix.narrows_inputs = bfloat16_products and HAS_BFLOAT16 and dtype == torch.bfloat16
            packed = PackedWeight(matrix, weight.shape, type(modules[0]).__name__ == "Conv1D")
            for module in modules:
                module._parameters["weight"] = packed  # type: ignore[assignment]
            _release_pages(weight, files)
    _widen_the_rest(model)
    return fault


def _by_output(module: Any) -> Tensor:
    weight: Tensor = module.weight.data
    return weight.T if type(module).__name__ == "Conv1D" else weight


def _narrowest_exact_type(weights: list[Tensor]) -> torch.dtype | None:
    """Weights that were widened at load go back to what they were. None where all are packed already."""
    for dtype in (torch.bfloat16, torch.float16, torch.float32) if weights else ():
        if all(each.dtype == dtype or torch.equal(each.to(dtype).to(each.dtype), each) for each in weights):
            return dtype
    return torch.float32 if weights else None


def _check(dtype: torch.dtype, bfloat16_products: bool) -> str:
    """Small whole numbers have exact products in every type."""
    generator = torch.Generator().manual_seed(0)
    weight, inputs = (torch.randint(-9, 10, (rows, 70), generator=generator).float() for rows in (2 * PANEL, 13))
    weight[:, 0] = 127
    matrix = Matrix.of(weight, dtype)
    matrix.narrows_inputs = bfloat16_products and HAS_BFLOAT16 and dtype == torch.bfloat16
    is_right = all(torch.equal(matrix.times(inputs[:rows]), inputs[:rows] @ weight.T) for rows in range(1, 14))
    return "" if is_right else "their matrix product is wrong on this CPU"


def _widen_the_rest(model: Any) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and not isinstance(tensor, PackedWeight):
            tensor.data = tensor.data.to(torch.float32, copy=True)  # a copy, so that the weights file is let go
    for module in model.modules():
        if hasattr(module, "scalar_embed_scale"):  # Gemma rounded it to the type that it was loaded in
            module.get_buffer("embed_scale").fill_(module.scalar_embed_scale)


def _mapped_files() -> list[range]:
    if sys.platform != "linux":
        return []
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines if line.split()[4] != "0"]


def _release_pages(weight: Tensor, files: list[range]) -> None:
    """Until the last weight is packed, the file's pages that were read would count as our memory too."""
    start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (weight.data_ptr() + weight.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if end > start and any(start in each and end - 1 in each for each in files):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
