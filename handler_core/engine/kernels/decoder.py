"""Hands a model of a known family to the compiled pass."""

import inspect
import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from handler_core.engine.kernels import layers, simd
from handler_core.engine.kernels.attention import Heads, KernelBatch
from handler_core.engine.kernels.families import ACTIVATIONS, Family
from handler_core.engine.kernels.projections import UnsupportedLayerError, matrices_of, module_under
from handler_core.engine.kernels.runtime import running
from handler_core.engine.kernels.weights import padded
from handler_core.models.adapters import Adapter, Adapters

_ROPE_BLOCK = 1024
_SPARE_SCALES = 8  # weights are kept for each adapter, and for this many other scales


class _Weights:
    """All that the pass reads under one adapter at one scale."""

    def __init__(self, model: Any, family: Family, adapter: Adapter | None) -> None:
        blocks = model.model.layers
        groups = [[*map(block.get_submodule, paths)] for block in blocks for paths in family.groups]
        # The table holds only their addresses.
        self._matrices = [matrices_of(group, adapter) for group in [*groups, [model.lm_head]]]
        table = np.zeros((len(self._matrices), 3, len(self._matrices[0][0].fields)), np.int64)
        for row, matrices in zip(table, self._matrices, strict=True):
            row[: len(matrices)] = [matrix.fields for matrix in matrices]

        def stacked(norms: list[Any]) -> Any:
            weights = [norm and module_under(adapter, norm).weight.data.numpy() for norm in norms]
            unused = np.zeros(max((len(weight) for weight in weights if weight is not None), default=0))
            return np.array(
                [unused if weight is None else weight + family.norm_offset for weight in weights], np.float32
            )

        norms = [name and getattr(block, name) for block in blocks for name in family.norms]
        of_heads = ([getattr(block.self_attn, name, None) for block in blocks] for name in ("q_norm", "k_norm"))
        self.arrays = layers.Weights(table, stacked([*norms, model.model.norm]), *map(stacked, of_heads))
        self.logits_width = len(self._matrices[-1][0].scales)


class CompiledDecoder:
    def __init__(self, model: Any, adapters: Adapters, family: Family) -> None:
        self._body, self._adapters, config = model.model, adapters, model.config
        blocks = self._body.layers
        owners = {path.partition(".")[0] for paths in family.groups for path in paths}
        if any(hasattr(getattr(block, name), "modules_to_save") for block in blocks for name in owners):
            raise UnsupportedLayerError("an adapter replaces a whole block")
        self._weights_under = lru_cache(len(adapters.loaded) + _SPARE_SCALES)(partial(self._weights, model, family))
        for adapter in () if adapters.plain else adapters.loaded.values():
            self._weights_under(adapter)

        self._heads, self._layout = (
            _heads_of(model, family),
            _layout_of(model, family, self._weights_under(None).arrays),
        )
        windows = (config if family.has_window_for_all else block.self_attn for block in blocks)
        self.windows = np.array([getattr(owner, "sliding_window", None) or 0 for owner in windows], np.int64)
        self._embedding_scale = config.embedding_multiplier if family.has_multipliers else 1
        self._vocabulary_size = module_under(None, model.lm_head).out_features
        is_by_kind = "layer_type" in inspect.signature(self._body.rotary_emb.forward).parameters
        kinds = [(kind,) for kind in config.layer_types] if is_by_kind else [()] * len(blocks)
        self._rope_kinds = [*dict.fromkeys(kinds)]
        self._rope_of_layer = np.array([*map(self._rope_kinds.index, kinds)], np.int64)
        self._ropes = self._rope_block(0)

    @property
    def bytes_per_token(self) -> int:
        """Return the size of one token's KV."""
        return len(self.windows) * 2 * self._heads.keys * math.ceil(self._heads.size / simd.WIDTH) * simd.BYTES

    def __call__(self, batch: KernelBatch, adapter: Adapter | None) -> Tensor:
        weights, contexts = self._weights_under(adapter), batch.contexts
        if not self._adapters.plain:  # it may have trained the embeddings
            self._adapters.activate(adapter)
        embedded = self._body.embed_tokens(batch.tokens).numpy()
        hidden = np.zeros((len(embedded), padded(embedded.shape[1])), np.float32)
        hidden[:, : embedded.shape[1]] = embedded * np.float32(self._embedding_scale)
        if starts := range(self._ropes.shape[1], int(contexts.positions.max()) + 1, _ROPE_BLOCK):
            self._ropes = np.concatenate([self._ropes, *map(self._rope_block, starts)], 1)
        ropes = self._ropes.take(contexts.positions, 1)
        pool = batch.pool(None, len(self.windows), self._heads)
        logits = torch.empty(len(batch.logit_rows), weights.logits_width, dtype=torch.float32)
        model = (weights.arrays, self._layout, self._heads, self.windows, ropes, self._rope_of_layer)
        rows = batch.logit_rows.numpy()
        of_rows = contexts._replace(starts=contexts.starts[rows], positions=contexts.positions[rows])
        with running() as threads:
            layers.forward(hidden, *model, pool, contexts, rows, of_rows, logits.numpy(), threads)
        return logits[:, : self._vocabulary_size]

    def _weights(self, model: Any, family: Family, adapter: Adapter | None) -> _Weights:
        self._adapters.activate(adapter and replace(adapter, scale=1.0))  # peft's layers then hold their own scaling
        return _Weights(model, family, adapter)

    def _rope_block(self, start: int) -> Any:
        """[kinds, positions, cosines and sines]. In fixed blocks, since torch may round by a tensor's size."""
        like, positions = torch.empty(0, dtype=torch.float32), torch.arange(start, start + _ROPE_BLOCK)[None]
        by_kind = (self._body.rotary_emb(like, positions, *kind) for kind in self._rope_kinds)
        return np.stack([torch.cat([wave[0].chunk(2, -1)[0] for wave in waves], -1).numpy() for waves in by_kind])


def _heads_of(model: Any, family: Family) -> Heads:
    """Each of several linear layers is padded, and the parts of a single one are not."""
    attention, config = model.model.layers[0].self_attn, model.config
    size, queries, keys = attention.head_dim, config.num_attention_heads, config.num_key_value_heads
    width = padded if len(family.groups[0]) > 1 else int
    keys_at, softcap = width(queries * size), getattr(attention, "attn_logit_softcapping", None) or 0
    return Heads(queries, keys, size, keys_at, keys_at + width(keys * size), float(attention.scaling), float(softcap))


def _layout_of(model: Any, family: Family, weights: layers.Weights) -> layers.Layout:
    config = model.config
    gate_size = module_under(None, model.model.layers[0].get_submodule(family.groups[3][0])).in_features
    linear, cubic = ACTIVATIONS[getattr(config, family.activation_key)]
    return layers.Layout(
        epsilon=float(config.rms_norm_eps),
        has_norm_before=bool(family.norms[0]),
        has_norm_after=bool(family.norms[1]),
        query_norm_size=weights.query_norms.shape[1],
        key_norm_size=weights.key_norms.shape[1],
        gate_size=gate_size,
        up_at=padded(gate_size) if len(family.groups[2]) > 1 else gate_size,
        linear=linear,
        cubic=cubic,
        residual_scale=float(config.residual_multiplier if family.has_multipliers else 1),
        logit_scale=1 / config.logits_scaling if family.has_multipliers else 1.0,
        logit_cap=float(getattr(config, "final_logit_softcapping", None) or 0),
    )
