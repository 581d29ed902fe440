"""A model that its owner holds in memory, and may be training. We run a twin of it, so that it never notices."""

import copy
import hashlib
from collections import OrderedDict
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from safetensors import safe_open
from torch import nn

from handler_core.errors import LoadError
from handler_core.models.adapter_files import AdapterConfig
from handler_core.models.adapters import Adapter, Adapters
from handler_core.models.devices import keep_4bit_layout, uses_kernels
from handler_core.models.fingerprints import LIVE
from handler_core.models.loading import MODEL_ADAPTER, Loaded, load_tokenizer, weight_files
from handler_core.settings import Settings
from handler_core.wording import Hint

_FORWARDS = ("forward", "_original_forward")


class LiveModel:
    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        model = extract_model_from_parallel(model, keep_torch_compile=False)
        configs = getattr(model, "peft_config", {})
        self._model = model.get_base_model() if hasattr(model, "get_base_model") else model
        if not hasattr(self._model, "can_generate") or not self._model.can_generate():
            raise LoadError(f"A {type(model).__name__} is no causal language model of transformers or peft.")
        if any(
            weight.is_meta or hasattr(weight, "ds_id") or hasattr(weight, "placements") for weight in model.parameters()
        ):
            raise LoadError("This model's weights are sharded or offloaded. Save it, and evaluate the folder.")
        self.source: str = self._model.name_or_path
        self._adapter = _active_adapter(self._model, configs)
        if not (tokenizer or self.source):
            raise LoadError("This model does not name its tokenizer.", hint=Hint("Give it", "tokenizer"))
        tokenizer = tokenizer or load_tokenizer(self.source, None, Settings.read())
        self.tokenizer = copy.deepcopy(getattr(tokenizer, "tokenizer", tokenizer))  # a processor holds one

    @property
    def name(self) -> str:
        return f"{self.source or 'a model'} (in memory)"

    @property
    def has_plain_adapter(self) -> bool:
        """Whether it is its source again once its adapter is switched off."""
        return bool(self._adapter and self._adapter.is_plain)

    @cached_property
    def quantization(self) -> str | None:
        """`4bit` where it is quantized just as we would load it."""
        config = getattr(self._model.config, "quantization_config", None)
        is_nf4 = getattr(config, "load_in_4bit", False) and getattr(config, "bnb_4bit_quant_type", "") == "nf4"
        return "4bit" if is_nf4 and getattr(config, "bnb_4bit_use_double_quant", False) else None

    def is_as_loaded(self) -> bool:
        """Whether its own weights are those of its source, judged by the start of each."""
        weights = {path.replace(".base_layer", ""): weight for path, weight in self._model.named_parameters()}
        for file in weight_files(self.source, None) if self.source else ():
            with safe_open(file, "pt") as opened:
                for key in weights.keys() & opened.keys():
                    stored, held = opened.get_slice(key), weights[key].detach()
                    is_comparable = (
                        held.is_floating_point() and held.ndim and stored.get_shape()[1:] == [*held.shape[1:]]
                    )
                    if is_comparable and not torch.equal(stored[:1].to(held), held[:1]):
                        return False
        return bool(self.source)

    def digest(self) -> str:
        """Hash all that decides the model's logits. This reads every weight."""
        scalings = [module.scaling for module in self._model.modules() if hasattr(module, "lora_A")]
        digest = hashlib.sha256(repr((self._model.config.to_dict(), self._adapter, scalings)).encode())
        for tensor in self._model.state_dict().values():
            digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()[:16]

    def borrow(self, settings: Settings, version: str) -> tuple[Settings, Loaded]:
        """What a `Core` takes. `version` must differ whenever the weights do."""
        twin = _twin_of(self._model)
        changed: dict[str, Any] = {"device": str(twin.device), "quantization": self.quantization, "cuda_graphs": False}
        settings = settings.model_copy(update=changed | {"model": self.name})
        if not uses_kernels(settings, twin.config):  # torch's fused pass would copy the weights
            settings = settings.model_copy(update={"lean_layers": False})
            _use_one_dtype(twin)
        tokenizers: dict[str | None, Any] = {None: self.tokenizer}
        adapters = Adapters(twin, {})
        if self._adapter:
            adapter = Adapter(MODEL_ADAPTER, self._adapter.name, version)
            adapters.adopt(adapter, is_plain=self._adapter.is_plain, changes_base=self._adapter.changes_base)
            tokenizers[MODEL_ADAPTER] = self.tokenizer
        return settings, Loaded(twin, tokenizers, adapters, LIVE + version)


@dataclass(frozen=True)
class _LiveAdapter:
    name: str
    is_plain: bool
    changes_base: bool


def _active_adapter(model: Any, configs: dict[str, Any]) -> _LiveAdapter | None:
    described = {name: AdapterConfig(config.to_dict()) for name, config in configs.items()}
    if reason := next((config.why_unservable for config in described.values() if config.why_unservable), None):
        raise LoadError(f"This model's adapter cannot be run: {reason}")
    layers = [module for module in model.modules() if hasattr(module, "merged_adapters")]
    if any(layer.merged_adapters for layer in layers):
        raise LoadError("This model's adapter is merged. Call its unmerge_adapter() or merge_and_unload() first.")
    active = {name for layer in layers if not layer.disable_adapters for name in layer.active_adapters}
    if len(active) > 1:
        raise LoadError("This model has several active adapters. Choose one with its set_adapter().")
    if not active:
        return None
    name = active.pop()
    changes_base = bool(described[name].why_unshareable)
    weights = [path.split(".") for path, _ in model.named_parameters() if name in path.split(".")]
    is_low_rank = all(path[-3:] in (["lora_A", name, "weight"], ["lora_B", name, "weight"]) for path in weights)
    return _LiveAdapter(name, is_low_rank and not changes_base, changes_base)


def _twin_of(model: Any) -> Any:
    """Copy a model's modules, config and buffers around the same weights, without a trainer's hooks."""
    replaced: dict[int, Any] = {}
    for weight in model.parameters():
        is_plain = type(weight) is nn.Parameter
        replaced[id(weight)] = nn.Parameter(weight.detach(), requires_grad=False) if is_plain else copy.copy(weight)
    for module in model.modules():
        if quant_state := getattr(module, "quant_state", None):
            replaced[id(quant_state)] = quant_state
        replaced |= {id(hooks): OrderedDict() for name, hooks in vars(module).items() if _are_hooks(name, hooks)}
    # A model on several GPUs moves its tensors in the `forward` of its parts.
    wrapped = [path for path, module in model.named_modules() if not (path and hasattr(module, "_hf_hook"))]
    for attributes in (vars(model.get_submodule(path)) for path in wrapped):
        replaced |= {id(attributes[name]): None for name in _FORWARDS if name in attributes}
    twin = copy.deepcopy(model, replaced)
    for path, name in product(wrapped, _FORWARDS):
        vars(twin.get_submodule(path)).pop(name, None)
    keep_4bit_layout(twin)
    twin.is_borrowed = True
    return twin.eval()


def _use_one_dtype(twin: Any) -> None:
    """Narrow the layers that a script has upcast, as the autocast of its training does."""
    kept = ["lora_", *(twin._keep_in_fp32_modules or ()), *(getattr(twin, "_keep_in_fp32_modules_strict", None) or ())]
    weights = [
        weight
        for path, weight in twin.named_parameters()
        if type(weight) is nn.Parameter and weight.is_floating_point() and not any(part in path for part in kept)
    ]
    narrowest = min((weight.dtype for weight in weights), key=lambda dtype: dtype.itemsize, default=None)
    for weight in weights:
        weight.data = weight.data.to(narrowest)


def _are_hooks(name: str, value: Any) -> bool:
    return "_hooks" in name and isinstance(value, dict)
