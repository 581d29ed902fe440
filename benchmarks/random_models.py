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
_HYBRID_LAYERS = ["full_attention" if at in (2, 5, 8, 10, 12, 14) else "conv" for at in range(16)]
# The model type, its `_SIZES`, and the rest of its config.
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    # With larger weights, a wrong mask or position changes its output.
    "small": ("llama", (2048, 64, 128, 2, 16), {"initializer_range": 0.2}),
    "lfm2-350m": ("lfm2", (65536, 1024, 6656, 16, 16), {"layer_types": _HYBRID_LAYERS}),
    "llama-3.2-1b": ("llama", (128256, 2048, 8192, 16, 32), {"tie_word_embeddings": True}),
    "qwen3-8b": ("qwen3", (151936, 4096, 12288, 36, 32), {"head_dim": 128}),
}
_TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}<end>{% endfor %}assistant:"


def save_model(shape: str, folder: Path, lora: Path | None = None) -> None:
    """The LoRA is of rank 16, on every linear layer."""
    kind, sizes, others = SHAPES[shape]
    shared = {"num_key_value_heads": 8, "max_position_embeddings": 8192, "bos_token_id": 0, "eos_token_id": 0}
    config = AutoConfig.for_model(kind, **dict(zip(_SIZES, sizes, strict=True)), **shared, **others)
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
