"""Linear layers, fused where they share an input and laid out for oneDNN once instead of on every call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from handler_core.adapters import Adapter

_TUNED_FOR_ROWS = 64
_PLAIN_COPIES_BYTES = 224 * 2**20
_SMALL_BYTES = 8 * 2**20

Site = tuple[nn.Module, str]  # a linear layer, as its parent and its name there


def can_pack(model: Any) -> bool:
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return bool(
        model.dtype == torch.float32 or (model.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )


def linear_sites(model: nn.Module) -> list[Site]:
    """The ordinary linear layers that are left. An adapter's own small matrices gain nothing."""
    return [
        (parent, name)
        for path, parent in model.named_modules()
        for name, child in parent.named_children()
        if is_plain_linear(child) and "lora_" not in path
    ]


def is_plain_linear(module: Any) -> bool:
    return type(module) is nn.Linear and type(module.weight.data) is Tensor and module.weight.is_floating_point()


class FusedLinear:
    """Takes over the weights of some linear layers. The model keeps working, on the same memory."""

    def __init__(self, sites: list[Site], *, pack: bool) -> None:
        outer = [getattr(parent, name) for parent, name in sites]
        self._sites = [
            (layer, "base_layer") if hasattr(layer, "base_layer") else site
            for layer, site in zip(outer, sites, strict=True)
        ]
        self._linears: list[nn.Linear] = [getattr(parent, name) for parent, name in self._sites]
        self._widths = [linear.out_features for linear in self._linears]
        self._updates = _low_rank_updates(outer, self._widths)
        self._packed = pack
        self._plain: Tensor | None = None
        weights = [linear.weight.data for linear in self._linears]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TUNED_FOR_ROWS) if pack else weight
        self.bytes = weight.nbytes
        biases = [
            weight.new_zeros(each.out_features) if each.bias is None else each.bias.data for each in self._linears
        ]
        self._bias = torch.cat(biases) if any(linear.bias is not None for linear in self._linears) else None
        if pack:
            self._assign_weights([weight.new_empty(0)] * len(weights))
            for at, (parent, name) in enumerate(self._sites):
                start = sum(self._widths[:at])
                setattr(parent, name, _PackedSlice(self, slice(start, start + self._widths[at]), weight.new_empty(0)))
        else:
            self._assign_weights(weight.split(self._widths))

    def __call__(self, inputs: Tensor, adapter: Adapter | None = None) -> Tensor:
        if self._plain is not None and inputs.shape[0] == 1 and inputs.ndim == 2:
            output = inputs.mm(self._plain) if self._bias is None else inputs.mm(self._plain).add_(self._bias)
        elif self._packed:
            output = torch.ops.mkldnn._linear_pointwise.default(inputs, self._weight, self._bias, "none", [], "")
        else:
            output = nn.functional.linear(inputs, self._weight, self._bias)
        if adapter and adapter.peft_name in self._updates:
            down, up = self._updates[adapter.peft_name]
            adapted = torch.addmm(output.to(up.dtype), inputs.to(up.dtype) @ down, up, alpha=adapter.scale)
            return adapted.to(output.dtype)
        return output

    def keep_plain_copy(self) -> bool:
        if self._weight.dtype == torch.bfloat16:  # only there is torch's own kernel the faster one
            self._plain = self._weight.to_dense().T
        return self._plain is not None

    def restore(self) -> None:
        if self._packed:
            self._assign_weights(self._weight.to_dense().split(self._widths))
            for (parent, name), linear in zip(self._sites, self._linears, strict=True):
                setattr(parent, name, linear)

    def _assign_weights(self, weights: Any) -> None:
        # New parameters, since the output layer's own may be the embedding too.
        for linear, weight in zip(self._linears, weights, strict=True):
            linear.weight = nn.Parameter(weight, requires_grad=False)


def keep_plain_copies(projections: list[FusedLinear]) -> bool:
    """For one row and a small matrix, calling oneDNN takes as long as the arithmetic, and torch's own kernel wins.

    That kernel cannot read packed weights, so the smallest matrices, up to a fixed total, are held twice.
    """
    room, kept = _PLAIN_COPIES_BYTES, False
    for projection in sorted(projections, key=lambda each: each.bytes):
        if projection.bytes <= min(room, _SMALL_BYTES):
            room -= projection.bytes
            kept |= projection.keep_plain_copy()
    return kept


@contextmanager
def single_row() -> Iterator[None]:
    """Keeps torch from handing the plain copies to oneDNN. Packed weights go there regardless."""
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(enabled)


class _PackedSlice(nn.Module):
    """Stands in for a linear layer whose weights were packed."""

    def __init__(self, projection: FusedLinear, columns: slice, weight: Tensor) -> None:
        super().__init__()
        self.projection = projection
        self.columns = columns
        self.weight = weight  # empty; models look at its dtype

    def forward(self, inputs: Tensor) -> Tensor:
        return self.projection(inputs)[..., self.columns].contiguous()


def _low_rank_updates(layers: list[Any], widths: list[int]) -> dict[str, tuple[Tensor, Tensor]]:
    """Per adapter, peft's matrices for these layers joined into one pair, with its scaling folded in."""
    updates = {}
    for peft_name in {peft_name for layer in layers for peft_name in getattr(layer, "lora_A", ())}:
        adapted = [layer if peft_name in getattr(layer, "lora_A", ()) else None for layer in layers]
        down = torch.cat([layer.lora_A[peft_name].weight.data for layer in adapted if layer])
        ups = [
            layer.lora_B[peft_name].weight.data * layer.scaling[peft_name] if layer else down.new_empty(width, 0)
            for layer, width in zip(adapted, widths, strict=True)
        ]
        updates[peft_name] = (down.T, torch.block_diag(*ups).T)
    return updates
