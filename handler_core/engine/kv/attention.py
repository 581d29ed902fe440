"""Attention for the tokens of many sequences in one pass, over KV that lies scattered in a pool."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from handler_core.engine.kv.block_pool import PAD_SLOT, RESERVED_SLOTS
from handler_core.engine.scheduler import Span

_MAX_GATHERED_TOKENS = 4096  # tokens of KV; more falls out of a CPU's cache between gathering and attending
# Without cuDNN's, which builds a plan for each new shape, and the shapes of our steps keep changing.
_CUDA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class KVCache:
    """Per layer, a [slots, heads, key size + value size] tensor. Made on first use, so in the process that computes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.layers: dict[Any, Tensor] = {}
        # What the model's attention was seen to ask for, which the probe reads.
        self.windows: set[int | None] = set()

    def write(self, layer: Any, slots: Tensor, entries: Tensor) -> Tensor:
        if layer not in self.layers:
            self.layers[layer] = entries.new_empty(RESERVED_SLOTS + self.capacity, *entries.shape[1:])
            self.layers[layer][:RESERVED_SLOTS] = 0
        # Not `index_copy_`, which some releases of torch lack on MPS.
        return self.layers[layer].index_put_((_on_device_of(slots, entries),), entries)


@dataclass
class AttentionGroup:
    """Sequences with equally many new tokens and contexts of similar length, which attend in one call."""

    positions: Tensor  # [sequences, new tokens]
    slots: Tensor  # [sequences, context]: padded with PAD_SLOT
    _masks: dict[Any, Tensor | None] = field(default_factory=dict)
    unpadded: bool = False

    @classmethod
    def of(cls, spans: list[Span], device: torch.device) -> "AttentionGroup":
        slots = np.full((len(spans), max(len(span.slots) for span in spans)), PAD_SLOT)
        for row, span in zip(slots, spans, strict=True):
            row[: len(span.slots)] = span.slots
        positions = torch.tensor([range(span.start, len(span.slots)) for span in spans], device=device)
        return cls(positions, torch.tensor(slots, device=device), unpadded=len(spans) == 1)

    def attend(self, query: Tensor, pool: Tensor, scale: float, window: int | None, softcap: float | None) -> Tensor:
        """Compute attention for queries of [tokens, heads, size], giving [tokens, heads * size]."""
        sequences, count = self.positions.shape
        _, heads, size = query.shape
        kv_heads = pool.shape[1]
        # Query heads that share a KV head become extra rows of it, so keys and values are never repeated.
        if count > 1:
            query = query.reshape(sequences, count, kv_heads, -1).transpose(1, 2)
        query = query.reshape(sequences, kv_heads, -1, size)
        key, value = _gather(pool, self.slots, size)
        mask = self._mask(window, heads // kv_heads, query)
        if softcap:
            scores = (query @ key.mT * (scale / softcap)).tanh() * softcap
            weights = (scores if mask is None else scores + mask).softmax(-1, dtype=torch.float32)
            output = weights.to(value.dtype) @ value
        else:
            output = _attention(query, key, value, mask, scale)
        if count > 1:
            output = output.reshape(sequences, kv_heads, count, -1).transpose(1, 2)
        return output.reshape(sequences * count, -1)

    def _mask(self, window: int | None, repeats: int, like: Tensor) -> Tensor | None:
        if self.unpadded and window is None and self.positions.shape[1] == 1:
            return None
        key = (window, repeats, like.device, like.dtype)
        if key not in self._masks:
            columns = torch.arange(self.slots.shape[1], device=self.slots.device)
            # Padding lies past each row's last position, so causality hides it too.
            age = self.positions[:, None, :, None] - columns
            hidden = age < 0 if window is None else (age < 0) | (age >= window)
            mask = torch.zeros(hidden.shape, dtype=like.dtype, device=hidden.device).masked_fill_(hidden, -math.inf)
            self._masks[key] = mask[:, :, :, None].expand(-1, -1, -1, repeats, -1).flatten(2, 3).to(like.device)
        return self._masks[key]


@dataclass
class Batch:
    """One forward pass: the tokens of all spans in a single row, and where each one's context lies."""

    kv_cache: KVCache
    tokens: Tensor
    positions: Tensor
    slot_mapping: Tensor
    logit_rows: Tensor
    groups: list[AttentionGroup]

    @classmethod
    def of(cls, spans: list[Span], kv_cache: KVCache, device: torch.device) -> "Batch":
        tokens: list[int] = []
        slot_mapping: list[int] = []
        rows: dict[int, range] = {}
        groups = []
        for _, alike in groupby(sorted(spans, key=_shape), key=_shape):
            members = sorted(alike, key=lambda span: len(span.slots))
            groups += _groups_of(members, device)
            for span in members:
                tokens += span.tokens
                slot_mapping += span.slot_mapping
                rows[id(span)] = range(len(tokens) - span.logit_rows, len(tokens))
        logit_rows = [row for span in spans for row in rows[id(span)]]
        positions = torch.cat([group.positions.flatten() for group in groups])
        on_device = [
            torch.tensor(values, dtype=torch.long, device=device) for values in (tokens, slot_mapping, logit_rows)
        ]
        return cls(kv_cache, on_device[0], positions, on_device[1], on_device[2], groups)

    def attend(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Store this pass's keys and values, then attend. They come as [tokens, heads, size]."""
        pool = self.kv_cache.write(layer, self.slot_mapping, torch.cat([key, value], -1))
        if len(self.groups) == 1:
            return self.groups[0].attend(query, pool, scale, window, softcap)
        parts = query.split([group.positions.numel() for group in self.groups])
        return torch.cat(
            [group.attend(part, pool, scale, window, softcap) for group, part in zip(self.groups, parts, strict=True)]
        )


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if query.is_mps:  # it has given wrong values for strided inputs
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    with sdpa_kernel(_CUDA_BACKENDS) if query.is_cuda else nullcontext():
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)


def _groups_of(spans: list[Span], device: torch.device) -> list[AttentionGroup]:
    whole = AttentionGroup.of(spans, device)
    if device.type != "cpu" or whole.slots.numel() <= _MAX_GATHERED_TOKENS:
        return [whole]
    size = math.ceil(len(spans) / math.ceil(whole.slots.numel() / _MAX_GATHERED_TOKENS))
    return [AttentionGroup.of(spans[start : start + size], device) for start in range(0, len(spans), size)]


def _shape(span: Span) -> tuple[int, int]:
    """Contexts within a factor of two share a group, so that one long sequence does not pad all the others."""
    return len(span.tokens), max(len(span.slots), 256).bit_length()


def _on_device_of(slots: Tensor, pool: Tensor) -> Tensor:
    return slots if pool.is_cpu and slots.is_cpu else slots.to(pool.device)


def _gather(pool: Tensor, slots: Tensor, key_size: int) -> tuple[Tensor, Tensor]:
    (sequences, length), (_, heads, size) = slots.shape, pool.shape
    entries = pool.index_select(0, _on_device_of(slots, pool).view(-1))
    by_head = entries.as_strided((sequences, heads, length, size), (length * heads * size, size, heads * size, 1))
    key, value = by_head.split_with_sizes([key_size, size - key_size], -1)
    return key, value
