"""Chooses the runner and its fast paths at load, by comparing each with the model's own forward pass.

No flag of transformers tells whether a model can run on our attention function, and those that cannot are silently
wrong. So we try.
"""

import logging
from array import array
from dataclasses import dataclass, field
from typing import Any

import torch

from handler_core import compat
from handler_core.adapters import Adapter, Adapters
from handler_core.engine.kv.attention import KVCache
from handler_core.engine.kv.block_pool import RESERVED_SLOTS
from handler_core.engine.runners.batched import BatchedRunner, Forward, HfForward, UnsupportedAttentionError
from handler_core.engine.runners.cuda_graphs import CudaCapture, DecodeGraphs
from handler_core.engine.runners.fused_llama import FusedLlama, is_llama_style
from handler_core.engine.runners.linear import FusedLinear, can_pack, linear_sites
from handler_core.engine.runners.solo import SoloRunner
from handler_core.engine.runners.tolerance import agrees
from handler_core.engine.scheduler import Span
from handler_core.settings import Settings, on_zero_gpu

logger = logging.getLogger(__name__)

_LENGTH = 12
# Where two sequences are cut into passes: packed prompts, a prompt's second chunk beside a decode, two decodes.
_CUTS = ((0, 5, 11, 12), (0, 10, 11, 12))
_MAX_POOL_TOKENS = 2**18


@dataclass
class RunnerChoice:
    runner: BatchedRunner | SoloRunner
    reason: str
    fast_paths: list[str] = field(default_factory=list)


@torch.no_grad()
def choose_runner(model: Any, adapters: Adapters, settings: Settings) -> RunnerChoice:
    reason = "the owner asked for it" if settings.runner == "solo" else _excluded_by_config(model)
    if reason:
        return RunnerChoice(SoloRunner(model, adapters), reason)
    probe = _Probe(model, adapters)
    forward: Forward = HfForward(model, adapters)
    trial = BatchedRunner(model, forward, 2 * _LENGTH)
    if reason := probe.mismatch(trial) or _hidden_window(model, trial.kv_cache):
        return RunnerChoice(SoloRunner(model, adapters), reason)

    fast_paths: list[str] = []
    if adapters.plain and not on_zero_gpu():  # there the weights move to another device after this
        forward, fast_paths = _choose_fast_paths(model, forward, probe, settings)
    on_cpu = model.device.type == "cpu" and not on_zero_gpu()
    shared = settings.shared_attention and on_cpu and trial.kv_cache.can_share_prefix
    runner = BatchedRunner(model, forward, _pool_tokens(model, trial.kv_cache, settings), shared_attention=shared)
    if settings.cuda_graphs and {parameter.device.type for parameter in model.parameters()} == {"cuda"}:
        fast_paths += _add_graphs(runner, model, probe)
    if shared:
        fast_paths.append("shared_attention")
    return RunnerChoice(runner, "it matches the model's own forward pass", fast_paths)


class _Probe:
    def __init__(self, model: Any, adapters: Adapters) -> None:
        self._dtype = model.dtype
        size = model.get_input_embeddings().weight.shape[0]
        # Low ids are common tokens, on which a trained model is far from chaotic.
        self._ids = torch.randint(min(size, 1000), (2, _LENGTH), generator=torch.Generator().manual_seed(0))
        self._expected: dict[Adapter | None, torch.Tensor] = {}
        for adapter in (*adapters.loaded.values(), None):
            adapters.activate(adapter)
            logits = model(input_ids=self._ids.to(model.device), use_cache=False).logits
            self._expected[adapter] = torch.stack(
                [logits[row, cuts[step] - 1] for step in (1, 2, 3) for row, cuts in enumerate(_CUTS)]
            )

    def mismatch(self, runner: BatchedRunner) -> str:
        for adapter, expected in self._expected.items():
            try:
                logits = torch.cat([runner.run(self._spans(step), adapter) for step in (1, 2, 3)])
            except UnsupportedAttentionError as error:
                return str(error)
            except Exception as error:
                return f"a batched pass raised {type(error).__name__}"
            if not runner.kv_cache.layers:
                return "the model does not use transformers' attention interface"
            if not agrees(logits, expected, self._dtype):
                return "a batched pass differs from the model's own"
        return ""

    def _spans(self, step: int) -> list[Span]:
        spans = []
        for row, cuts in enumerate(_CUTS):
            start, end = cuts[step - 1], cuts[step]
            slots = array("q", range(RESERVED_SLOTS + row, RESERVED_SLOTS + row + 2 * end, 2))
            spans.append(Span(self._ids[row, start:end].tolist(), slots, list(slots[start:]), logit_rows=1))
        return spans


def _excluded_by_config(model: Any) -> str:
    """What only shows in texts far longer than the probe's."""
    config = model.config.get_text_config()
    if changing := compat.rope_types(config) & {"dynamic", "longrope"}:
        return f"its {changing.pop()} RoPE changes with the length of the text"
    if getattr(config, "attention_chunk_size", None) or getattr(config, "attn_temperature_tuning", None):
        return "its attention is chunked or scaled by position"
    if getattr(config, "index_topk", None):
        return "its attention is sparse"
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention", "attention"}:
        return f"it has {min(other)} layers"
    return ""


def _hidden_window(model: Any, kv_cache: KVCache) -> str:
    """Some models apply their sliding window only through the mask, which our attention does not get."""
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return "its attention is not told of its sliding window" if window and slides and not any(kv_cache.windows) else ""


def _choose_fast_paths(model: Any, own: Forward, probe: _Probe, settings: Settings) -> tuple[Forward, list[str]]:
    pack = settings.packed_weights and can_pack(model)
    wants_fused = settings.lean_layers and is_llama_style(model)
    fused = FusedLlama(model, pack=pack, plain_copies=settings.plain_copies) if wants_fused else None
    linears = list(fused.projections) if fused else []
    if pack:
        linears += [FusedLinear([site], pack=True) for site in linear_sites(model)]
        _release_weights_file(model)
    options: list[tuple[Forward, list[str]]] = []
    if fused:
        used = {"lean_layers": True, "packed_weights": pack, "plain_copies": fused.has_plain_copies}
        options.append((fused, [name for name, is_used in used.items() if is_used]))
    if pack:
        options.append((own, ["packed_weights"]))
    for forward, names in options:
        if not (mismatch := probe.mismatch(BatchedRunner(model, forward, 2 * _LENGTH))):
            return forward, names
        logger.warning("Going on without %s: %s", names[0], mismatch)
    for linear in linears:
        linear.restore()
    return own, []


def _release_weights_file(model: Any) -> None:
    """While one tensor still points into the weights file, all of it stays in memory beside the packed copy."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()


def _add_graphs(runner: BatchedRunner, model: Any, probe: _Probe) -> list[str]:
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return []
    runner.graphs = DecodeGraphs(runner.forward, runner.kv_cache, model.device, CudaCapture())
    if mismatch := probe.mismatch(runner):
        logger.warning("Going on without CUDA graphs: %s", mismatch)
    if mismatch or not runner.graphs.working:
        runner.graphs = None
    return ["cuda_graphs"] if runner.graphs else []


def _pool_tokens(model: Any, kv_cache: KVCache, settings: Settings) -> int:
    per_device: dict[torch.device, int] = {}
    for entries in kv_cache.layers.values():
        per_device[entries.device] = per_device.get(entries.device, 0) + entries[0].nbytes
    if settings.kv_cache_mb is None and model.device.type == "cuda":
        torch.cuda.empty_cache()
        tokens = min(
            0.6 * torch.cuda.mem_get_info(device)[0] / size
            for device, size in per_device.items()
            if device.type == "cuda"
        )
    else:
        tokens = (settings.kv_cache_mb or 2048) * 2**20 / sum(per_device.values())
    return max(2 * _LENGTH, min(int(tokens), _MAX_POOL_TOKENS))
