"""A group of linear layers as the compiled pass takes it: one matrix, and an adapter's low-rank pair."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from handler_core.engine.kernels.weights import Matrix, padded
from handler_core.engine.runners.linear import low_rank_updates
from handler_core.models.adapters import Adapter


class UnsupportedLayerError(Exception):
    pass


def module_under(adapter: Adapter | None, module: Any) -> Any:
    """The adapter's own copy of a module that it trained whole, or else the base's."""
    if not hasattr(module, "modules_to_save"):
        return module
    is_trained = adapter and adapter.peft_name in module.modules_to_save
    return module.modules_to_save[adapter.peft_name] if adapter and is_trained else module.original_module


def matrices_of(group: list[Any], adapter: Adapter | None) -> list[Matrix]:
    """The joined weights, then the two matrices of the adapter's update if it has one. They hold its scale."""
    layers = [module_under(adapter, layer) for layer in group]
    linears = [layer.base_layer if hasattr(layer, "lora_A") else layer for layer in layers]
    if odd := [
        linear for linear in linears if type(linear) is not nn.Linear or not getattr(linear.weight, "matrix", None)
    ]:
        raise UnsupportedLayerError(f"it has a {type(odd[0]).__name__} that is no plain packed layer")
    joined = Matrix.joined([linear.weight.matrix for linear in linears], [linear.bias for linear in linears])
    updates = low_rank_updates(layers, [padded(linear.out_features) for linear in linears])
    if not adapter or adapter.peft_name not in updates:
        return [joined]
    down, up = (Matrix.of(matrix.T, torch.float32) for matrix in updates[adapter.peft_name])
    gains, biases = (torch.cat(parts) for parts in zip(*(_extras(layer, adapter) for layer in layers), strict=True))
    return [
        replace(joined, scales=joined.scales * gains),
        down,
        replace(up, scales=gains * adapter.scale, biases=biases),
    ]


def _extras(layer: Any, adapter: Adapter) -> tuple[Tensor, Tensor]:
    """Return each output's DoRA gain, which restores its magnitude, and the bias of the update."""
    name, linear = adapter.peft_name, getattr(layer, "base_layer", layer)
    gains = torch.ones(linear.out_features, dtype=torch.float32)
    bias = torch.zeros_like(gains)
    if name in getattr(layer, "lora_A", ()):
        up, scale = layer.lora_B[name], layer.scaling[name] * adapter.scale
        if name in layer.lora_magnitude_vector:
            updated = linear.weight + scale * up.weight @ layer.lora_A[name].weight
            gains = layer.lora_magnitude_vector[name].weight / updated.norm(dim=1)
        elif name in getattr(layer, "lora_variant", ()):
            raise UnsupportedLayerError(f"its adapter is a {type(layer.lora_variant[name]).__name__}")
        if up.bias is not None:
            bias = up.bias * scale
    padding = (0, padded(len(gains)) - len(gains))
    return pad(gains.detach(), padding), pad(bias.detach(), padding)
