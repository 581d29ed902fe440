"""All that differs between transformers 5 and the 4.51 of the stock Inference Endpoints container."""

import inspect
from typing import Any

import torch
import transformers

_V5 = int(transformers.__version__.split(".")[0]) >= 5

DTYPE_ARGUMENT = "dtype" if _V5 else "torch_dtype"
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


def register_attention(name: str, function: Any) -> None:
    transformers.AttentionInterface.register(name, function)


def attention_mask_argument(device: torch.device) -> dict[str, Any]:
    """Version 4 builds a causal mask for an attention function that it does not know, unless it is handed one."""
    return {} if _V5 else {"attention_mask": torch.zeros(1, 1, 1, 1, device=device)}


def forward_arguments(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def cache_of(output: Any) -> dict[str, Any]:
    """The model's cache, under the name by which its next forward call takes it back."""
    return next(({name: output[name]} for name in _CACHE_NAMES if name in output), {})


def rope_types(config: Any) -> set[str]:
    """The kinds of rotary embedding in use. Version 5 may give one per layer type."""
    rope = getattr(config, "rope_parameters" if _V5 else "rope_scaling", None) or {}
    entries = [entry for entry in rope.values() if isinstance(entry, dict)] or [rope]
    return {entry.get("rope_type") or entry.get("type") or "default" for entry in entries}
