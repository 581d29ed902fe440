"""python -m benchmarks.random_models SHAPE DIR: random weights in the shape of a real model, made without a network."""

import json
from pathlib import Path
from typing import Any

import torch
import typer
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.workloads import WORKLOADS
from handler_core.models.devices import choose_device

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_LFM2 = {"layer_types": ["full_attention" if at in (2, 5, 8, 10, 12, 14) else "conv" for at in range(16)]}
_QWEN3_5 = {"num_key_value_heads": 2, "head_dim": 256, "linear_num_value_heads": 16, "tie_word_embeddings": True}
_GRANITE_H = {
    "layer_types": ["attention" if at in (10, 13, 17, 27) else "mamba" for at in range(32)],
    "num_key_value_heads": 4,
    "num_local_experts": 0,
    "shared_intermediate_size": 2048,
    "mamba_n_heads": 48,
    "mamba_d_state": 128,
    "position_embedding_type": "nope",
    "tie_word_embeddings": True,
}
# The model type, its `_SIZES`, and the rest of its config.
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    # With larger weights, a wrong mask or position changes its output.
    "small": ("llama", (2048, 64, 128, 2, 16), {"initializer_range": 0.2}),
    "lfm2-350m": ("lfm2", (65536, 1024, 6656, 16, 16), _LFM2),
    "qwen3.5-0.8b": ("qwen3_5_text", (248320, 1024, 3584, 24, 8), _QWEN3_5),
    "granite-4.0-h-350m": ("granitemoehybrid", (100352, 768, 2048, 32, 12), _GRANITE_H),
    "llama-3.2-1b": ("llama", (128256, 2048, 8192, 16, 32), {"tie_word_embeddings": True}),
    "qwen3-8b": ("qwen3", (151936, 4096, 12288, 36, 32), {"head_dim": 128}),
}
_TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}<end>{% endfor %}assistant:"


def save_model(shape: str, folder: Path, lora: Path | None = None) -> None:
    """The LoRA is of rank 16, on every linear layer."""
    kind, sizes, others = SHAPES[shape]
    shared = {"num_key_value_heads": 8, "max_position_embeddings": 8192, "bos_token_id": 0, "eos_token_id": 0}
    config = AutoConfig.for_model(kind, **dict(zip(_SIZES, sizes, strict=True)), **shared | others)
    torch.manual_seed(0)
    with torch.device(choose_device("auto")):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([json.dumps(WORKLOADS)], 2000, 1, show_progress=False, special_tokens=["<end>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<end>", chat_template=_TEMPLATE)
    tokenizer.save_pretrained(folder)
    if lora:
        from peft import LoraConfig, get_peft_model

        adapted = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
        adapted.save_pretrained(lora, save_embedding_layers=False)


if __name__ == "__main__":
    typer.run(save_model)
