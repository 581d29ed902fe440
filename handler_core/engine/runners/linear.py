"""Linear layers that share an input, joined into one."""

from typing import Any

import torch
from torch import Tensor, nn

from handler_core.models.adapters import Adapter


class FusedLinear:
    """Takes over the weights of some linear layers. The model keeps working, on the same memory."""

    def __init__(self, *layers: Any) -> None:
        linears: list[nn.Linear] = [getattr(layer, "base_layer", layer) for layer in layers]
        widths = [linear.out_features for linear in linears]
        self._updates = low_rank_updates(list(layers), widths)
        self._weight = linears[0].weight.data
        if len(linears) > 1:
            self._weight = torch.cat([linear.weight.data for linear in linears])
            for linear, weight in zip(linears, self._weight.split(widths), strict=True):
                linear.weight = nn.Parameter(weight, requires_grad=False)
        biases = [
            self._weight.new_zeros(linear.out_features) if linear.bias is None else linear.bias.data
            for linear in linears
        ]
        self._bias = torch.cat(biases) if any(linear.bias is not None for linear in linears) else None

    def __call__(self, inputs: Tensor, adapter: Adapter | None = None) -> Tensor:
        output = nn.functional.linear(inputs, self._weight, self._bias)
        if adapter and adapter.peft_name in self._updates:
            down, up = self._updates[adapter.peft_name]
            adapted = torch.addmm(output.to(up.dtype), inputs.to(up.dtype) @ down, up, alpha=adapter.scale)
            return adapted.to(output.dtype)
        return output


def low_rank_updates(layers: list[Any], widths: list[int]) -> dict[str, tuple[Tensor, Tensor]]:
    """Per adapter, peft's matrices for these layers as one pair, with its scaling folded in, padded to the widths."""
    updates = {}
    for name in {name for layer in layers for name in getattr(layer, "lora_A", ())}:
        adapted = [layer if name in getattr(layer, "lora_A", ()) else None for layer in layers]
        down = torch.cat([layer.lora_A[name].weight.data for layer in adapted if layer])
        ups = [
            layer.lora_B[name].weight.data * layer.scaling[name] if layer else down.new_empty(0, 0) for layer in adapted
        ]
        blocks = [
            nn.functional.pad(up, (0, 0, 0, width - len(up))) if up.numel() else up.new_empty(width, 0)
            for up, width in zip(ups, widths, strict=True)
        ]
        updates[name] = (down.T, torch.block_diag(*blocks).T)
    return updates
