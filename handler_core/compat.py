"""All that differs between releases of transformers, down to the 4.51 of the stock Inference Endpoints container."""

import inspect
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from handler_core.errors import LoadError

_VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
_V5 = _VERSION >= (5, 0)

PARSES_RESPONSES = bool(find_spec("transformers.utils.chat_parsing"))
FOR_ALL_FORMATS = "" if _VERSION >= (5, 25) else " More ways are known with transformers 5.25 or newer."

FOR_RENAMED_LAYERS = "" if _VERSION >= (5, 25) else " If its model's layers were renamed, update transformers and peft."
DTYPE_ARGUMENT = "dtype" if _V5 else "torch_dtype"
_ROPE_NAMES = {  # version 4's, with GPT-NeoX's own, to those in version 5's `rope_parameters`
    "rope_theta": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
    "rotary_pct": "partial_rotary_factor",
}
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


def recompute_buffers(model: Any, module: Any) -> None:
    """Buffers that the checkpoint lacks were computed at load, and rounded to the type that it was loaded in."""
    if hasattr(module, "scalar_embed_scale"):
        module.embed_scale.fill_(module.scalar_embed_scale)
    elif module._non_persistent_buffers_set and not any(True for _ in module.parameters()):
        if _V5:
            for name in module._non_persistent_buffers_set:
                vars(getattr(module, name)).pop("_is_hf_initialized", None)
            owners = [
                owner for owner in model.modules() if hasattr(owner, "_init_weights") and module in owner.modules()
            ]
            owners[-1]._init_weights(module)
        elif hasattr(module, "get_embedding"):
            module.weights.copy_(module.get_embedding(*module.weights.shape, module.padding_idx))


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


def load_config(name: str, options: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, **options)
    if not _V5:
        _read_as_version_5(config.get_text_config())
    return config


def config_argument(config: Any) -> dict[str, Any]:
    """Version 5 reads the config again by itself, which also picks a multimodal one's text part."""
    return {} if _V5 else {"config": config}


def load_tokenizer(name: str, options: dict[str, Any]) -> Any:
    stated = {} if _V5 else transformers.models.auto.tokenization_auto.get_tokenizer_config(name, **options)
    extra = stated.get("extra_special_tokens")
    if not (isinstance(extra, list) or "backend" in stated or stated.get("tokenizer_class") == "TokenizersBackend"):
        return transformers.AutoTokenizer.from_pretrained(name, **options)
    # Version 5 saved it. Its tokenizer.json is complete, and version 4's own classes would change parts of that.
    listed = {"extra_special_tokens": {}, "additional_special_tokens": extra} if isinstance(extra, list) else {}
    return transformers.PreTrainedTokenizerFast.from_pretrained(name, **options, **listed)


def _read_as_version_5(config: Any) -> None:
    """Version 4 keeps the keys of version 5 without reading them, and would run with its own defaults."""
    rope = dict(getattr(config, "rope_parameters", None) or {})
    if "full_attention" in rope:
        local = rope.get("sliding_attention") or rope["full_attention"]
        if local != rope["full_attention"] and not hasattr(config, "rope_local_base_freq"):
            raise LoadError("Its layers use different rotary embeddings, which needs transformers 5.")
        config.rope_local_base_freq, rope = local.get("rope_theta"), dict(rope["full_attention"])
    if rope:
        for old_name, name in _ROPE_NAMES.items():
            if name in rope:
                setattr(config, old_name, rope[name])
        scaling = {name: value for name, value in rope.items() if name not in _ROPE_NAMES}
        is_scaled = scaling.get("rope_type", "default") != "default"
        config.rope_scaling = scaling | {"type": scaling["rope_type"]} if is_scaled else None
    if "sliding_attention" in (kinds := getattr(config, "layer_types", None) or ()):
        _set_sliding_layers(config, [kind == "sliding_attention" for kind in kinds])


def _set_sliding_layers(config: Any, slides: list[bool]) -> None:
    """Version 4 has a rule for each model type instead of a list."""
    layers = range(len(slides))
    if hasattr(config, "max_window_layers"):
        config.max_window_layers = slides.index(True)
        ruled = [layer >= config.max_window_layers for layer in layers]
    elif config.model_type.startswith(("gemma", "cohere2")):
        every = 2 if config.model_type == "gemma2" else [*slides, False].index(False) + 1
        config.sliding_window_pattern = every
        ruled = [(layer + 1) % every > 0 for layer in layers]
    else:
        ruled = [True] * len(slides)
    if ruled != slides:
        raise LoadError("Its pattern of sliding-window layers needs transformers 5.")
