"""The evaluated weights as one plain model."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch

from evals.export.card import edit_json
from evals.export.contents import ExportSpec
from evals.export.weights import settings_of
from evals.types.notes import Note
from handler_core.encoder import PromptEncoder
from handler_core.models.loading import load, stored_dtype
from handler_core.models.sources import fetch
from handler_core.models.vocabulary import Vocabulary


def save_merged(spec: ExportSpec, folder: Path) -> tuple[PromptEncoder, list[Note]]:
    """Merge the adapter into its base and save it in the base's type. Return the evaluated set's encoder."""
    settings, notes = settings_of(spec), []
    base = settings.base or settings.model, settings.base_revision or settings.revision
    dtype = stored_dtype(*base)
    if settings.quantization != "4bit":
        changed = {"quantization": None, "device": "cpu", "dtype": "bfloat16" if dtype == torch.bfloat16 else "auto"}
        settings = settings.model_copy(update=changed)
    loaded = load(settings, dequantized=True)
    if adapter := loaded.adapters.choose(None, spec.parameters.get("adapter_scale", 1.0)):
        loaded.adapters.merge(adapter)
        notes.append(Note(f"Merging the adapter rounds the weights to {str(dtype).removeprefix('torch.')}."))
    if spec.model.quantization == "int8":
        notes.append(Note("It was evaluated in int8, and is exported unquantized. A server quantizes in its own way."))
    elif spec.model.quantization:
        notes.append(Note(f"The weights hold the values that they had in {spec.model.quantization}, at full size."))
    tokenizer = loaded.tokenizers[loaded.adapters.default]
    loaded.model.generation_config = type(loaded.model.generation_config)()  # ours is written afterwards
    loaded.model.to(dtype).save_pretrained(folder, max_shard_size="1GB")
    edit_json(folder / "config.json", partial(_with_layer_names, fetch(*base, "config.json")))
    tokenizer.save_pretrained(folder)
    if sentencepiece := fetch(*base, "tokenizer.model"):  # GGUF converters read this one
        shutil.copyfile(sentencepiece, folder / "tokenizer.model")
    return PromptEncoder(Vocabulary(tokenizer, loaded.model), settings), notes


def _with_layer_names(original: Path | None, config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 renames the kinds of layers, and llama.cpp's converter takes a name that it lacks for Mamba."""
    names = json.loads(original.read_bytes()).get("layer_types") if original else None
    return config | {"layer_types": names} if names and len(names) == len(config.get("layer_types") or ()) else config
