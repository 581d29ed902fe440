"""From a name or a folder to a model with its tokenizer and adapters. No weight that nobody trained is ever served."""

import copy
import json
import logging
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from handler_core import compat
from handler_core.errors import LoadError
from handler_core.extras import require
from handler_core.models.adapter_files import AdapterFiles, base_model_of
from handler_core.models.adapters import Adapters
from handler_core.models.devices import keep_4bit_layout, placement_of
from handler_core.models.sources import (
    TOKENIZER_FILES,
    adapter_folder,
    explained,
    fetch,
    find_adapter,
    hub_options,
    version_of,
    weights_source,
)
from handler_core.settings import Settings
from handler_core.wording import Hint

logger = logging.getLogger(__name__)

MODEL_ADAPTER = "default"  # the name of the adapter that was given as the model
_OTHER_TASK = re.compile(r"For\w*(Classification|QuestionAnswering|MaskedLM|MultipleChoice|Score|Reward)|RewardModel")
_NOT_TEXT = re.compile("vision|visual|image|video|audio|multi_modal")
_WRAPPER_PREFIXES = {r"_orig_mod\.": "", r"^module\.": ""}  # of torch.compile and of DistributedDataParallel


@dataclass
class Loaded:
    model: Any
    tokenizers: dict[str | None, Any]  # by adapter, since a fine-tune may bring its own chat template
    adapters: Adapters
    revision: str
    base: str = ""  # the full model under an adapter that was given as the model
    files: str = ""  # names the files that it came from, and their version


def load(settings: Settings, *, dequantized: bool = False) -> Loaded:
    """`dequantized` gives plain weights with the values that the quantized ones have."""
    if threads := settings.threads or os.environ.get("CPU_CORES"):
        torch.set_num_threads(max(1, int(float(threads))))
    name, revision = settings.model, settings.revision
    folders = {adapter: adapter_folder(source) for adapter, source in settings.adapters.items()}
    default = None
    if folder := find_adapter(name, revision):
        if MODEL_ADAPTER in folders:
            raise LoadError(f"The model is an adapter and takes the name '{MODEL_ADAPTER}'; rename the other one.")
        folders, default = {MODEL_ADAPTER: folder, **folders}, MODEL_ADAPTER
        name, revision = (settings.base, settings.base_revision) if settings.base else base_model_of(folder)
        logger.info("%s is an adapter: applying it once to the weights of %s", settings.model, name)
    elif settings.base:
        raise LoadError(f"{name} is a full model. Only an adapter takes a base.")
    files = {adapter: AdapterFiles(folder) for adapter, folder in folders.items()}

    try:
        if default and find_adapter(name, revision):
            raise LoadError(f"{name} is an adapter too.")
        with explained(name):
            model = _load_model(name, revision, settings, list(files.values()))
            if dequantized and quantization_of(model.config):
                model = model.dequantize()
            tokenizers: dict[str | None, Any] = {None: load_tokenizer(name, revision, settings)}
            version = version_of(name, revision)
    except LoadError as error:
        if not default:
            raise
        cause = f"{settings.model} is an adapter, and its base cannot be used. {error.cause}"
        raise LoadError(cause, hint=Hint("Name the full model that it was trained on", "base")) from error
    for adapter, folder in folders.items():
        tokenizers[adapter] = _adapter_tokenizer(folder, tokenizers[None], settings)
    new_tokens = [adapter for adapter in folders if _changes_tokens(tokenizers[adapter], tokenizers[None])]
    adapters = Adapters(model, files, default, new_tokens)
    _check_embeddings(settings.model, model, tokenizers[default])
    return Loaded(model, tokenizers, adapters, version, name if default else "", f"{name}@{version}")


def _load_model(name: str, revision: str | None, settings: Settings, adapters: list[AdapterFiles]) -> Any:
    """A model that also sees images is loaded whole where it has no class for text alone, or an adapter needs it."""
    options = hub_options(name, revision) | {"trust_remote_code": settings.trust_remote_code}
    config = compat.load_config(name, options)
    _check_config(name, config)
    kind, multimodal = AutoModelForImageTextToText, any(adapter.is_multimodal for adapter in adapters)
    if type(config) not in kind._model_mapping or (
        type(config) in AutoModelForCausalLM._model_mapping and not multimodal
    ):
        kind = AutoModelForCausalLM
    # Any other adapter's weights would be rounded to the base's type.
    stored = stored_dtype(name, revision) if all(adapter.is_plain for adapter in adapters) else torch.float32
    options |= placement_of(settings, config, stored, _weight_count(name, revision))
    options |= {"output_loading_info": True} | compat.config_argument(config)
    source = weights_source(name, revision)
    model, report = kind.from_pretrained(source, **options)
    if any(re.search(prefix, key) for prefix in _WRAPPER_PREFIXES for key in report["unexpected_keys"]):
        del model
        model, report = kind.from_pretrained(source, **options, key_mapping=_WRAPPER_PREFIXES)
    if any("lora_" in key for key in report["unexpected_keys"]):
        raise LoadError(f"{name} holds LoRA weights that were not merged. Save it after peft's merge_and_unload().")
    if missing := sorted(key for key in report["missing_keys"] if not _NOT_TEXT.search(key)):
        found = f" It has {min(report['unexpected_keys'])} instead." if report["unexpected_keys"] else ""
        raise LoadError(
            f"{name} lacks {len(missing)} weights of {type(model).__name__}, "
            f"such as {missing[0]}, which would be random.{found}"
        )
    if model.dtype == torch.float32:
        keep_4bit_layout(model)
    return model.eval()


def weight_files(name: str, revision: str | None) -> list[Path]:
    """Empty for a model in another format than safetensors."""
    index = fetch(name, revision, "model.safetensors.index.json")
    files = set(json.loads(index.read_bytes())["weight_map"].values()) if index else ["model.safetensors"]
    return [path for file in files if (path := fetch(name, revision, file))]


def _stored_weights(name: str, revision: str | None) -> Iterator[Any]:
    """Yield a view of each weight in the files, which tells its type and shape without reading it."""
    for path in weight_files(name, revision):
        with safe_open(path, "pt") as opened:
            yield from map(opened.get_slice, opened.keys())


def _weight_count(name: str, revision: str | None) -> int:
    return sum(math.prod(weight.get_shape()) for weight in _stored_weights(name, revision))


def stored_dtype(name: str, revision: str | None) -> torch.dtype:
    """Read the weights' dtype from the files, since a config's can be wrong. Mixed types give float32."""
    types = {weight.get_dtype() for weight in _stored_weights(name, revision)}
    floats = {name_of_type for name_of_type in types if "F" in name_of_type}
    return torch.bfloat16 if floats == {"BF16"} else torch.float16 if floats == {"F16"} else torch.float32


def _check_config(name: str, config: Any) -> None:
    architecture = (config.architectures or [config.model_type])[0]
    if getattr(config, "is_encoder_decoder", False):
        raise LoadError(f"{name} is an encoder-decoder model ({architecture}). Only causal language models can be run.")
    if _OTHER_TASK.search(architecture):
        raise LoadError(
            f"{name} is a {architecture}, which was not trained to write text. Only causal language models can be run."
        )
    if quantization_of(config) == "bitsandbytes":
        require("bitsandbytes", "4bit", f"{name} is quantized. Loading it")


def quantization_of(config: Any) -> str:
    """The method that a checkpoint was saved with, if any."""
    stated = getattr(config, "quantization_config", None) or {}
    method = (stated if isinstance(stated, dict) else stated.to_dict()).get(
        "quant_method", "bitsandbytes" if stated else ""
    )
    return str(getattr(method, "value", method))


def load_tokenizer(name: str, revision: str | None, settings: Settings) -> Any:
    # Without these files, transformers makes an empty tokenizer or fails in half a sentence.
    if not settings.trust_remote_code and not any(fetch(name, revision, file) for file in TOKENIZER_FILES):
        raise LoadError(f"{name} has no tokenizer. Save it there with tokenizer.save_pretrained().")
    return compat.load_tokenizer(name, hub_options(name, revision) | {"trust_remote_code": settings.trust_remote_code})


def _adapter_tokenizer(folder: Path, base: Any, settings: Settings) -> Any:
    with explained(str(folder)):
        if any((folder / file).exists() for file in TOKENIZER_FILES):
            return load_tokenizer(str(folder), None, settings)
        config, jinja = folder / "tokenizer_config.json", folder / "chat_template.jinja"
        template = json.loads(config.read_bytes()).get("chat_template") if config.exists() else None
        template = jinja.read_text(encoding="utf-8") if jinja.exists() else template
    if not template:
        return base
    tokenizer = copy.deepcopy(base)
    tokenizer.chat_template = template
    return tokenizer


def _changes_tokens(tokenizer: Any, base: Any) -> bool:
    return tokenizer is not base and any(
        token != _only_pad(tokenizer) for token, _ in tokenizer.get_vocab().items() ^ base.get_vocab().items()
    )


def _only_pad(tokenizer: Any) -> str | None:
    """The pad token, if that is all it is. Then it never reaches the model."""
    return None if tokenizer.pad_token in (tokenizer.eos_token, tokenizer.bos_token) else tokenizer.pad_token


def _check_embeddings(name: str, model: Any, tokenizer: Any) -> None:
    size = model.get_input_embeddings().weight.shape[0]
    beyond = tokenizer.convert_ids_to_tokens(list(range(size, len(tokenizer))))
    if lacking := [
        token for token in beyond if token not in (None, _only_pad(tokenizer)) and not _NOT_TEXT.search(token)
    ]:
        raise LoadError(
            f"{name} has more tokens ({len(tokenizer):,}) than embeddings ({size:,}), such as {lacking[0]!r}. Save the "
            "tokenizer that it was trained with, or the embeddings that were trained after resize_token_embeddings()."
        )
