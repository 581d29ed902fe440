"""Chooses the runner and its fast paths at load. Each must pass the probe."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import torch

from handler_core import compat
from handler_core.engine.kv.attention import Batch
from handler_core.engine.runners.batched import BatchedRunner, Forward, HfForward
from handler_core.engine.runners.cuda_graphs import CudaCapture, DecodeGraphs
from handler_core.engine.runners.fused_llama import FusedLlama, is_llama_style
from handler_core.engine.runners.lockstep import CHUNK_TOKENS, LockstepRunner
from handler_core.engine.runners.prefix_states import PrefixStates
from handler_core.engine.runners.probe import CAPACITY, Probe
from handler_core.engine.runners.solo import SoloRunner
from handler_core.errors import LoadError
from handler_core.models.adapters import Adapters
from handler_core.models.devices import has_experts, uses_kernels
from handler_core.settings import Settings, on_zero_gpu
from handler_core.wording import Hint

logger = logging.getLogger(__name__)

_MAX_POOL_TOKENS = 2**18
_POOL_MB = 2048  # for 16-bit KV; wider KV gets as many tokens
_IDLE_POOL_MB = 768
_SCAN_TOKENS = 32
_COMPILED = ["kernels", "lean_layers"]
_MATCHES = "it matches the model's own forward pass"


@dataclass
class RunnerChoice:
    runner: BatchedRunner | LockstepRunner | SoloRunner
    reason: str
    dtype: torch.dtype  # of the products
    fast_paths: list[str] = field(default_factory=list)
    cached_tokens: int | None = None  # past this many, the pool grows only for sequences that need it


@torch.no_grad()
def choose_runner(model: Any, adapters: Adapters, settings: Settings, weights: str = "") -> RunnerChoice:
    """`weights` tells the model's files from all others. With it, the probe's verdict is remembered."""
    if not (uses_kernels(settings, model.config) and model.device.type == "cpu"):
        return _probed(model, adapters, settings, is_packed=False)
    from handler_core.engine.runners.verdicts import Verdict

    verdict = Verdict(weights, adapters, settings)
    is_packed = _pack(model, adapters, settings, is_trusted=verdict.has_passed)
    if is_packed and verdict.has_passed:
        return _compiled(model, _decoder(model, adapters), settings)
    choice = _probed(model, adapters, settings, is_packed=is_packed)
    if choice.fast_paths == _COMPILED:
        verdict.record_pass()
    return choice


def _compiled(model: Any, decoder: Any, settings: Settings) -> RunnerChoice:
    from handler_core.engine.kernels.attention import KernelBatch

    tokens, cached_tokens = _pool_tokens(model, Counter({model.device: decoder.bytes_per_token}), settings)
    runner = BatchedRunner(model, decoder, tokens, KernelBatch)
    return RunnerChoice(runner, _MATCHES, _product_dtype(model, settings, is_packed=True), [*_COMPILED], cached_tokens)


def _probed(model: Any, adapters: Adapters, settings: Settings, *, is_packed: bool) -> RunnerChoice:
    dtype = _product_dtype(model, settings, is_packed=is_packed)
    fast_paths = ["kernels"] if is_packed else []
    if dtype == torch.float16 and Probe(model, adapters, dtype).overflows:
        raise LoadError(
            "This model overflows in float16.", hint=Hint("Choose another type", "dtype", ("bfloat16", "float32"))
        )
    reason = "the owner asked for it" if settings.runner == "solo" else _depends_on_length(model)
    if reason:
        return RunnerChoice(SoloRunner(model, adapters), reason, dtype, fast_paths)
    # A last bit can round an input of an integer product the other way.
    rounding = torch.bfloat16 if is_packed and settings.quantization == "int8" else dtype
    probe, forward = Probe(model, adapters, rounding), HfForward(model, adapters)
    batch_type: Any = Batch
    if is_packed:
        from handler_core.engine.kernels.attention import KernelBatch

        batch_type = KernelBatch
        # First, since the other way would compile the attention a second time.
        decoder = _decoder(model, adapters) if settings.lean_layers and not _excluded_by_config(model) else None
        if decoder and not _hidden_window(model, decoder.windows) and _is_right(model, decoder, probe, batch_type):
            return _compiled(model, decoder, settings)
    trial = BatchedRunner(model, forward, CAPACITY, batch_type)
    if reason := _excluded_by_config(model) or probe.mismatch(trial) or _hidden_window(model, trial.kv_cache.windows):
        lockstep = _lockstep(model, adapters, probe, settings)
        return RunnerChoice(lockstep or SoloRunner(model, adapters), reason, dtype, fast_paths)

    # On ZeroGPU the weights move to another device after this.
    may_fuse = settings.lean_layers and adapters.plain and not is_packed and not on_zero_gpu()
    fused = _fused(model, probe) if may_fuse else None
    if fused:
        fast_paths.append("lean_layers")
    per_device: Counter[torch.device] = Counter()
    for entries in trial.kv_cache.layers.values():
        per_device[entries.device] += entries[0].nbytes
    tokens, cached_tokens = _pool_tokens(model, per_device, settings)
    runner = BatchedRunner(model, fused or forward, tokens, batch_type)
    if settings.cuda_graphs and model.device.type == "cuda":
        fast_paths += _add_graphs(runner, model, probe, settings)
    return RunnerChoice(runner, _MATCHES, dtype, fast_paths, cached_tokens)


def _product_dtype(model: Any, settings: Settings, *, is_packed: bool) -> torch.dtype:
    dtype: torch.dtype = model.dtype
    return torch.bfloat16 if is_packed and settings.dtype == "bfloat16" else dtype


def _pack(model: Any, adapters: Adapters, settings: Settings, *, is_trusted: bool) -> bool:
    """The reference is taken before packing, which could itself change what the model computes."""
    from handler_core.engine.kernels import packing

    is_bfloat16, is_int8 = settings.dtype == "bfloat16", settings.quantization == "int8"
    packing.widen(model)
    before = None if is_trusted or is_int8 else Probe(model, adapters, torch.bfloat16 if is_bfloat16 else torch.float32)
    fault = packing.pack(model, bfloat16_products=is_bfloat16, int8=is_int8)
    if not fault and before and not before.agrees_with(Probe(model, adapters, torch.float32)):
        fault = "the packed model differs from the model's own pass"
    if fault:
        logger.warning("Going on without the kernels: %s", fault)
        packing.unpack(model)
    return not fault


def _decoder(model: Any, adapters: Adapters) -> Any:
    """Return the compiled pass of a packed model, or None if it has none."""
    from handler_core.engine.kernels.decoder import CompiledDecoder
    from handler_core.engine.kernels.families import family_of
    from handler_core.engine.kernels.projections import UnsupportedLayerError

    family = family_of(model)
    try:
        return family and CompiledDecoder(model, adapters, family)
    except UnsupportedLayerError as error:
        logger.warning("Going on without lean_layers, so a reply's last bits may depend on its batch: %s", error)
        return None


def _fused(model: Any, probe: Probe) -> Forward | None:
    """Return torch's fused pass. It needs plain tensors, since a quantized one may not be joined to another."""
    kinds = {type(parameter.data) for parameter in model.parameters()}
    if not is_llama_style(model) or kinds != {type(torch.empty(0, device=model.device))}:
        return None
    fused = FusedLlama(model)
    return fused if _is_right(model, fused, probe, Batch) else None


def _is_right(model: Any, fused: Forward, probe: Probe, batch_type: Any) -> bool:
    if mismatch := probe.mismatch(BatchedRunner(model, fused, CAPACITY, batch_type)):
        logger.warning("Going on without lean_layers: %s", mismatch)
    return not mismatch


def _lockstep(model: Any, adapters: Adapters, probe: Probe, settings: Settings) -> LockstepRunner | None:
    """The best that passes. The probe's prompts are short, so it cuts them into smaller chunks."""
    _shorten_scans(model)
    paddings = (False,) if _depends_on_position(model) else (True, False)
    for pads, masks_decode, takes_chunks in product(paddings, (True, False), (True, False)):
        runner = partial(LockstepRunner, model, adapters, pads=pads, masks_decode=masks_decode)
        if not probe.passes(runner(chunk_tokens=3 if takes_chunks else None)):
            continue
        if not takes_chunks:
            return runner()
        size = _state_bytes(model, settings)
        resumes = settings.prefix_cache and probe.resumes(runner(chunk_tokens=3, states=PrefixStates(size, 2)))
        return runner(chunk_tokens=CHUNK_TOKENS, states=PrefixStates(size) if resumes else None)
    return None


def _shorten_scans(model: Any) -> None:
    """Give Mamba-2 layers small blocks on a CPU. They pad each pass to whole blocks, at a cost of a block's square."""
    for module in model.modules() if model.device.type == "cpu" else ():
        if hasattr(module, "A_log") and getattr(module, "chunk_size", 0) > _SCAN_TOKENS:
            module.chunk_size = _SCAN_TOKENS


def _state_bytes(model: Any, settings: Settings) -> int:
    """Return how much memory the states of prefixes may take. On GPUs, running rows need most of what is free."""
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda and not on_zero_gpu()}
    default = min([_IDLE_POOL_MB * 2**20, *(torch.cuda.mem_get_info(device)[0] // 5 for device in gpus)])
    return int(settings.kv_cache_mb * 2**20) if settings.kv_cache_mb else default


# What the next three find shows only in texts far longer than the probe's.


def _depends_on_length(model: Any) -> str:
    changing = compat.rope_types(model.config.get_text_config()) & {"dynamic", "longrope"}
    return f"its {changing.pop()} RoPE changes with the length of the text" if changing else ""


def _depends_on_position(model: Any) -> str:
    config = model.config.get_text_config()
    if getattr(config, "attention_chunk_size", None) or getattr(config, "attn_temperature_tuning", None):
        return "its attention is chunked or scaled by position"
    return "its attention is sparse" if getattr(config, "index_topk", None) else ""


def _hidden_window(model: Any, windows: Iterable[int | None]) -> str:
    """Some models apply their sliding window only through the mask, which our attention does not get."""
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None) if getattr(config, "use_sliding_window", True) else None
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return "its attention is not told of its sliding window" if window and slides and not any(windows) else ""


def _excluded_by_config(model: Any) -> str:
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    other = kinds - {"full_attention", "sliding_attention", "attention"}
    return _depends_on_position(model) or (f"it has {min(other)} layers" if other else "")


def _add_graphs(runner: BatchedRunner, model: Any, probe: Probe, settings: Settings) -> list[str]:
    # Experts run through `_grouped_mm`, which cannot be captured before Hopper.
    is_uncapturable = has_experts(model.config) and torch.cuda.get_device_capability(model.device) < (9, 0)
    if is_uncapturable or len({parameter.device for parameter in model.parameters()}) > 1:
        return []
    runner.graphs = DecodeGraphs(runner.forward, runner.kv_cache, model.device, CudaCapture(model.device))
    if not runner.graphs.warm_up(settings.batch_size):
        runner.graphs = None
    elif mismatch := probe.mismatch(runner):
        logger.warning("Going on without CUDA graphs: %s", mismatch)
        runner.graphs = None
    return ["cuda_graphs"] if runner.graphs else []


def _pool_tokens(model: Any, per_device: Counter[torch.device], settings: Settings) -> tuple[int, int | None]:
    """The pool's capacity, and how much of it cached prefixes alone may take up. `per_device` has a token's bytes."""
    per_megabyte, cached = 2**20 / per_device.total(), None
    if settings.kv_cache_mb:
        tokens = settings.kv_cache_mb * per_megabyte
    elif gpus := {device: size for device, size in per_device.items() if device.type == "cuda"}:
        torch.cuda.empty_cache()
        tokens = min(0.6 * torch.cuda.mem_get_info(device)[0] / size for device, size in gpus.items())
    else:
        tokens, cached = _POOL_MB * model.dtype.itemsize / 2 * per_megabyte, int(_IDLE_POOL_MB * per_megabyte)
    return max(CAPACITY, min(int(tokens), _MAX_POOL_TOKENS)), cached
