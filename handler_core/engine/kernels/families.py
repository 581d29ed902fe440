"""The decoders that the compiled pass runs, each described by how it differs from Llama's."""

import math
from dataclasses import dataclass
from typing import Any

_GELU = 2 * math.sqrt(2 / math.pi)
# An activation is x * sigmoid(a * x + b * x^3).
ACTIVATIONS = {"silu": (1.0, 0.0), "gelu_pytorch_tanh": (_GELU, 0.044715 * _GELU)}


@dataclass(frozen=True)
class Family:
    # The linear layers that share an input: the attention's, its output, the gate and the up, and the down.
    groups: tuple[tuple[str, ...], ...] = (
        ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        ("self_attn.o_proj",),
        ("mlp.gate_proj", "mlp.up_proj"),
        ("mlp.down_proj",),
    )
    # Before and after the attention, and before and after the MLP.
    norms: tuple[str | None, ...] = ("input_layernorm", None, "post_attention_layernorm", None)
    norm_offset: float = 0.0  # is added to every norm's weight
    activation_key: str = "hidden_act"
    # These are in the config.
    has_window_for_all: bool = False
    has_multipliers: bool = False


_LLAMA = Family()
_GEMMA = Family(
    norms=("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
    norm_offset=1.0,
    activation_key="hidden_activation",
)
# By class, not by the names of the parts: others have the same parts and use them differently.
_FAMILIES = {
    "LlamaDecoderLayer": _LLAMA,
    "Qwen2DecoderLayer": _LLAMA,
    "Qwen3DecoderLayer": _LLAMA,
    "MistralDecoderLayer": Family(has_window_for_all=True),
    "GraniteDecoderLayer": Family(has_multipliers=True),
    "GraniteMoeHybridDecoderLayer": Family(
        groups=(*_LLAMA.groups[:2], ("shared_mlp.input_linear",), ("shared_mlp.output_linear",)), has_multipliers=True
    ),
    "Gemma2DecoderLayer": _GEMMA,
    "Gemma3DecoderLayer": _GEMMA,
    "Phi3DecoderLayer": Family(
        groups=(("self_attn.qkv_proj",), _LLAMA.groups[1], ("mlp.gate_up_proj",), _LLAMA.groups[3]),
        has_window_for_all=True,
    ),
    "Olmo2DecoderLayer": Family(norms=(None, "post_attention_layernorm", None, "post_feedforward_layernorm")),
}


def family_of(model: Any) -> Family | None:
    body = getattr(model, "model", None)
    layers = getattr(body, "layers", ())
    kinds = {type(layer) for layer in layers}
    if len(kinds) != 1 or not (kind := kinds.pop()).__module__.startswith("transformers.models"):
        return None
    family = _FAMILIES.get(kind.__name__)
    is_plain = all(getattr(layer, "self_attn", None) and not getattr(layer, "has_experts", False) for layer in layers)
    has_rope = getattr(body, "rotary_emb", None) is not None
    return (
        family
        if family and is_plain and has_rope and getattr(model.config, family.activation_key) in ACTIVATIONS
        else None
    )
