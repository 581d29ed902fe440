"""Copies, joins and measures the caches that transformers' models return."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PretrainedConfig

_BY_POSITION = ("keys", "values")  # [rows, heads, positions, size]
_BY_ROW = ("conv_states", "recurrent_states")


def join(caches: list[Any], name: str = "") -> Any:
    """Return a new cache with the rows of all these, as if the shorter ones had been padded on the left.

    The longest must come first, since its counts are kept. A tensor of an unknown meaning raises a TypeError.
    """
    first = caches[0]
    if isinstance(first, Tensor):
        return _join_tensors(caches, name)
    if isinstance(first, dict):
        return {key: join([cache[key] for cache in caches], name) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(join([*parts], name) for parts in zip(*caches, strict=True))
    if not _has_parts(first):
        return first
    joined = copy.copy(first)
    vars(joined).update({key: join([vars(cache)[key] for cache in caches], key) for key in vars(first)})
    return joined


def bytes_of(cache: Any) -> int:
    if isinstance(cache, Tensor):
        return cache.numel() * cache.element_size()
    if isinstance(cache, dict):
        return bytes_of([*cache.values()])
    if isinstance(cache, list | tuple):
        return sum(map(bytes_of, cache))
    return bytes_of(vars(cache)) if _has_parts(cache) else 0


def _has_parts(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, PretrainedConfig)


def _join_tensors(tensors: list[Tensor], name: str) -> Tensor:
    first = tensors[0]
    if not first.ndim or not first.numel():
        return first.clone()
    if name in _BY_POSITION:
        return torch.cat([pad(tensor, (0, 0, first.shape[-2] - tensor.shape[-2], 0)) for tensor in tensors])
    if name in _BY_ROW:
        return torch.cat(tensors)
    raise TypeError(f"the model's cache holds `{name}`")
