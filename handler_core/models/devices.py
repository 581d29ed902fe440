"""Where a model runs, and in which precision."""

import logging
import os
from functools import cache
from typing import Any

import torch

from handler_core import compat
from handler_core.extras import require
from handler_core.settings import Settings, on_zero_gpu
from handler_core.wording import counted

logger = logging.getLogger(__name__)

_WEIGHTS_SHARE = 0.75  # of a GPU's free memory
_QUANTIZED_BYTES: dict[str | None, float] = {"int8": 1.2, "4bit": 0.8}  # a weight, with the tables left in 16 bits


def choose_device(requested: str) -> str:
    if requested != "auto":
        return requested
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def choose_dtype(requested: str, device: str) -> torch.dtype:
    if device == "cpu" and requested == "float16":
        logger.warning("float16 is over ten times slower than bfloat16 on a CPU; choosing a faster type")
    elif requested != "auto":
        dtype: torch.dtype = getattr(torch, requested)
        return dtype
    if device == "cpu":
        return torch.bfloat16 if _cpu_has_bfloat16() else torch.float32
    return torch.bfloat16 if _has_bfloat16(device) else torch.float16


def _has_bfloat16(device: str) -> bool:
    """Some models, such as Gemma 3, overflow in float16."""
    if device.startswith("mps"):
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return device.startswith("cuda") and (on_zero_gpu() or torch.cuda.get_device_capability(device)[0] >= 8)


def _cpu_has_bfloat16() -> bool:
    # oneDNN's own answer is also yes where it only emulates the type, which is slower than float32.
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def uses_kernels(settings: Settings, config: Any) -> bool:
    """Experts are no linear layers, so the kernels would hold them in 32 bits. That takes asking for."""
    return (
        settings.kernels
        and choose_device(settings.device) == "cpu"
        and not on_zero_gpu()
        and settings.quantization != "4bit"
        and not getattr(config, "quantization_config", None)
        and not (has_experts(config) and settings.dtype != "float32")
        and _can_run_kernels(os.getpid())
    )


def has_experts(config: Any) -> bool:
    text = config.get_text_config()
    return any(getattr(text, name, None) for name in ("num_local_experts", "num_experts", "n_routed_experts"))


@cache
def _can_run_kernels(pid: int) -> bool:
    """Asked once in each process."""
    try:
        from handler_core.cpu import IS_SUPPORTED, is_forked
    except ImportError as error:
        logger.warning("Going on without the kernels, which need Numba: %s", error)
        return False
    if is_forked():
        logger.warning("Going on without the kernels, which cannot run in a process that was forked after their start.")
    return IS_SUPPORTED and not is_forked()


def placement_of(settings: Settings, config: Any, stored: torch.dtype, weight_count: int) -> dict[str, Any]:
    """Return the options that place a model. `stored` is the type that holds its weights exactly."""
    if uses_kernels(settings, config):
        return {compat.DTYPE_ARGUMENT: torch.bfloat16 if settings.dtype == "bfloat16" else stored}
    device = choose_device(settings.device)
    placement: dict[str, Any] = {compat.DTYPE_ARGUMENT: choose_dtype(settings.dtype, device)}
    if device != "cpu" and not on_zero_gpu():  # ZeroGPU's pretend device takes the model only after loading
        size = weight_count * _QUANTIZED_BYTES.get(settings.quantization, placement[compat.DTYPE_ARGUMENT].itemsize)
        placement["device_map"] = _spread_of(size) if (settings.device, device) == ("auto", "cuda") else device
    if settings.quantization == "4bit":
        require("bitsandbytes", "4bit", "Loading in 4 bits")
        from transformers import BitsAndBytesConfig

        # As QLoRA trains.
        dtype = placement[compat.DTYPE_ARGUMENT]
        options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
        placement = (
            {"device_map": device}
            | placement
            | {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **options)}
        )
    if settings.quantization == "int8":
        require("torchao", "int8", "Loading in 8 bits on a GPU")
        from torchao.quantization import Int8WeightOnlyConfig
        from transformers import TorchAoConfig

        placement["quantization_config"] = TorchAoConfig(Int8WeightOnlyConfig())
    return placement


def _spread_of(weight_bytes: float) -> str:
    """Choose how a model goes onto the GPUs. One is fastest, but a full one leaves no room for its layers' KV."""
    is_crowded = torch.cuda.device_count() > 1 and weight_bytes > _WEIGHTS_SHARE * torch.cuda.mem_get_info(0)[0]
    return "balanced" if is_crowded else "sequential"


def offload_warnings(model: Any) -> list[str]:
    """Return a warning if accelerate has left parts of the model off the GPUs, which it does silently."""
    places = [str(place) for place in getattr(model, "hf_device_map", {}).values()]
    count = sum(place in ("cpu", "disk") for place in places)
    if count in (0, len(places)):
        return []
    return [
        f"The GPU has no room for {counted(count, 'part')} of this model. Each token fetches that much from the CPU's "
        "memory or the disk, which is many times slower. Make the model smaller with --quantization 4bit."
    ]


def bytes_held(weight: Any) -> int:
    """A packed or quantized weight claims another size than it takes."""
    if held := getattr(weight, "held", None):
        return int(getattr(held.source, "panels", held.source).nbytes)
    return int(getattr(weight, "qdata", weight).nbytes)


def keep_4bit_layout(model: Any) -> None:
    """Stop bitsandbytes from repacking its weights on some CPUs, after which it would multiply in bfloat16."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
