"""A model's matrices, laid out for the kernels and held once, in the type that the checkpoint stores them in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from handler_core.engine.kernels.integers import GROUP, GROUP_BYTES, WEIGHT_OFFSET
from handler_core.engine.kernels.matmul import matmul, tile_address
from handler_core.engine.kernels.panels import round_panels, transpose_panels
from handler_core.engine.kernels.runtime import running
from handler_core.engine.kernels.simd import BYTES
from handler_core.engine.kernels.tile import PANEL, Storage

_STORAGES = {
    torch.float32: Storage.FLOAT32,
    torch.float16: Storage.FLOAT16,
    torch.bfloat16: Storage.BFLOAT16,
    torch.int8: Storage.INT8,
}
_HADAMARD = torch.tensor(
    [[(-1) ** (row & column).bit_count() for column in range(GROUP)] for row in range(GROUP)],
    dtype=torch.float32,
    device="cpu",
)
_PANELS_PER_COPY = 4  # larger temporaries fragment the heap, by gigabytes under int8


def padded(width: int) -> int:
    return math.ceil(width / PANEL) * PANEL


@dataclass
class Matrix:
    # [panels, inputs, columns, 1]; for bfloat16, [panels, pairs, columns, 2]; for int8, [panels, groups, bytes]
    panels: Tensor
    scales: Tensor  # for each column, as the biases are
    biases: Tensor
    narrows_inputs: bool = False

    @classmethod
    def of(cls, weight: Tensor, dtype: torch.dtype, memory: Tensor | None = None) -> "Matrix":
        """`weight` is [outputs, inputs]."""
        outputs, inputs = padded(len(weight)), _padded_inputs(weight, dtype)
        together = 2 if dtype == torch.bfloat16 else 1
        memory = torch.empty(bytes_of(weight, dtype), dtype=torch.uint8) if memory is None else memory
        shape = (inputs // GROUP, GROUP_BYTES) if dtype == torch.int8 else (inputs // together, PANEL, together)
        matrix = cls(
            memory.view(dtype).view(-1, *shape),
            torch.ones(outputs, dtype=torch.float32),
            torch.zeros(outputs, dtype=torch.float32),
        )
        step = _PANELS_PER_COPY * PANEL
        scratch = torch.zeros(min(step, outputs), inputs, dtype=torch.float32 if dtype == torch.int8 else dtype)
        for part, target in zip(weight.detach().split(step), matrix.panels.split(_PANELS_PER_COPY), strict=True):
            rows = scratch[: padded(len(part))]
            rows[: len(part), : part.shape[1]], rows[len(part) :] = part, 0
            if dtype == torch.float16:  # whose panels have no words of four bytes
                target[..., 0].copy_(rows.view(len(target), PANEL, -1).mT)
                continue
            words = target.flatten(1).view(torch.uint32).unflatten(1, (-1, PANEL))
            fill = round_panels if dtype == torch.int8 else transpose_panels
            with running() as threads:
                fill(rows.view(torch.uint32).numpy(), words.numpy(), threads)
        return matrix

    @classmethod
    def joined(cls, matrices: Sequence["Matrix"], biases: Sequence[Tensor | None]) -> "Matrix":
        """One matrix of several, each with its padding. Those that follow each other in memory are not copied."""
        first, count = matrices[0], sum(len(matrix.panels) for matrix in matrices)
        if all(
            one.panels.data_ptr() + one.panels.nbytes == other.panels.data_ptr() for one, other in pairwise(matrices)
        ):
            panels = first.panels.as_strided((count, *first.panels.shape[1:]), first.panels.stride())
        else:
            panels = torch.cat([matrix.panels for matrix in matrices])
        filled = [
            matrix.biases if bias is None else functional.pad(bias, (0, len(matrix.biases) - len(bias)))
            for matrix, bias in zip(matrices, biases, strict=True)
        ]
        scales = torch.cat([matrix.scales for matrix in matrices])
        return cls(panels, scales, torch.cat(filled).detach(), first.narrows_inputs)

    @cached_property
    def fields(self) -> Any:
        """Return the matrix as the kernels take it. That holds addresses, so the matrix must outlive it."""
        storage = Storage.BFLOAT16_PRODUCTS if self.narrows_inputs else _STORAGES[self.panels.dtype]
        count, steps = self.panels.shape[:2]  # of a pair of inputs, or of a group
        steps //= 2 if storage in (Storage.FLOAT32, Storage.FLOAT16) else 1
        addresses = self.scales.data_ptr(), self.biases.data_ptr(), tile_address(storage)
        return np.array([self.panels.data_ptr(), storage, count, steps, *addresses], np.int64)

    def times(self, inputs: Tensor) -> Tensor:
        """Multiply [rows, inputs] by the matrix, giving [rows, padded outputs]."""
        if inputs.shape[1] % PANEL:
            inputs = functional.pad(inputs, (0, -inputs.shape[1] % PANEL))
        output = self.scales.new_empty(len(inputs), len(self.scales))
        with running() as threads:
            matmul(self.fields, inputs.detach().float().contiguous().numpy(), output.numpy(), threads)
        return output

    def rows(self, ids: Tensor) -> Tensor:
        panel, column = ids // PANEL, ids % PANEL
        if self.panels.dtype != torch.int8:
            return self.panels[panel, :, column].flatten(-2).float()
        values = self.panels[..., : GROUP * PANEL].unflatten(-1, (-1, PANEL, 4))
        scales = self.panels[..., GROUP * PANEL :].view(torch.float32)
        whole = (values[panel, :, :, column] ^ -WEIGHT_OFFSET).flatten(-2)
        return hadamard((whole * scales[panel, :, column][..., None]).flatten(-2))


@dataclass
class _Values:
    """The holder of a weight's values, which all tensors that stand for the weight share."""

    source: Tensor | Matrix
    is_lent: bool = False  # others may write to the source, so it stays a float32 tensor


class PackedWeight(Tensor):
    """Stands in for a float32 weight, which is held as it was loaded, and later as a matrix.

    Linear layers and embeddings run on the matrix, and other uses read a copy. A use that could write to the weight
    turns it back into an ordinary tensor for good, so that no write is lost.
    """

    held: _Values
    is_transposed: bool  # as GPT-2's are: [inputs, outputs]

    def __new__(cls, held: _Values, shape: torch.Size, is_transposed: bool) -> "PackedWeight":
        weight: PackedWeight = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)
        weight.held, weight.is_transposed = held, is_transposed
        return weight

    @classmethod
    def of(cls, weight: Tensor, *, is_transposed: bool) -> "PackedWeight":
        return cls(_Values(weight.data), weight.shape, is_transposed)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            match args:
                case (inputs, PackedWeight(is_transposed=False) as weight, *bias) if function is functional.linear:
                    return weight._linear(inputs, *bias, **kwargs or {})
                case (bias, inputs, PackedWeight(is_transposed=True) as weight) if (
                    function is torch.addmm and not kwargs
                ):
                    return weight._linear(inputs, bias)
                case (ids, PackedWeight() as weight, *_) if function is functional.embedding:
                    source = weight.held.source
                    return (
                        source.rows(ids)[..., : weight.shape[1]] if isinstance(source, Matrix) else source[ids].float()
                    )
                case (PackedWeight() as weight, values) if function == Tensor.data.__set__:  # type: ignore[attr-defined]
                    return weight.lent().copy_(values)
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.detach.default:
            return cls(args[0].held, args[0].shape, args[0].is_transposed)
        may_write = any(argument.alias_info for argument in function._schema.arguments)
        args, kwargs = tree_map_only(cls, cls.lent if may_write else cls.unpacked, (args, kwargs or {}))
        return function(*args, **kwargs)

    @property
    def matrix(self) -> Matrix | None:
        return self.held.source if isinstance(self.held.source, Matrix) else None

    def unpacked(self) -> Tensor:
        if not isinstance(source := self.held.source, Matrix):
            return source.float()
        outputs, inputs = reversed(self.shape) if self.is_transposed else self.shape
        weight = source.rows(torch.arange(outputs))[:, :inputs]
        return (weight.T if self.is_transposed else weight).contiguous()

    def lent(self) -> Tensor:
        with torch.inference_mode(False):  # or it could not be written to outside that mode
            self.held.source = source = self.unpacked()
        self.held.is_lent = True
        return source

    def _linear(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        source, width = self.held.source, self.shape[1] if self.is_transposed else self.shape[0]
        if isinstance(source, Matrix):
            output = source.times(inputs.reshape(-1, inputs.shape[-1]))[:, :width].contiguous()
        else:  # in parts, since fresh memory for a whole matrix takes longer than its product
            parts = (source.T if self.is_transposed else source).split(_PANELS_PER_COPY * PANEL)
            output = torch.cat([functional.linear(inputs, part.float()) for part in parts], -1)
        return (output if bias is None else output.add_(bias)).view(*inputs.shape[:-1], width)


def bytes_of(weight: Tensor, dtype: torch.dtype) -> int:
    count = padded(len(weight)) * _padded_inputs(weight, dtype)
    return count // (GROUP * PANEL) * GROUP_BYTES if dtype == torch.int8 else count * dtype.itemsize


def _padded_inputs(weight: Tensor, dtype: torch.dtype) -> int:
    return weight.shape[1] + -weight.shape[1] % (GROUP if dtype == torch.int8 else BYTES // dtype.itemsize)


def hadamard(values: Tensor) -> Tensor:
    """Transform each group of the last axis. Done twice, it multiplies them by the group's size."""
    return (values.reshape(-1, GROUP) @ _HADAMARD).view(values.shape)
