"""LoRA adapters on one base model. peft injects and runs them; we check them and choose the one that is on."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from handler_core.errors import LoadError, RequestError
from handler_core.fingerprints import adapter_fingerprint
from handler_core.params import BASE

_MERGE = "Merge it with peft's merge_and_unload() and serve the merged model."


@dataclass(frozen=True)
class Adapter:
    """An adapter at a scale: all that decides which weights a sequence sees, and so the root of its cached prefixes."""

    name: str
    peft_name: str  # peft's name for it; the owner's name may hold characters that a module's name cannot
    digest: str
    scale: float = 1.0


def base_model_of(folder: Path) -> tuple[str, str | None]:
    config = _read_config(folder)
    if not config.get("base_model_name_or_path"):
        raise LoadError(f"{folder / 'adapter_config.json'} does not name its base: set base_model_name_or_path.")
    return config["base_model_name_or_path"], config.get("revision")


class Adapters:
    def __init__(self, model: Any, folders: dict[str, Path], default: str | None = None) -> None:
        self.default = default
        self.loaded: dict[str, Adapter] = {}
        self.plain = True  # whether every adapter is no more than low-rank terms added to linear layers
        self._peft: Any = None
        for name, folder in folders.items():
            if name == BASE:
                raise LoadError(f"'{BASE}' stands for the bare model; give the adapter another name.")
            adapter = Adapter(name, f"adapter{len(self.loaded)}", adapter_fingerprint(folder))
            try:
                self._attach(model, adapter.peft_name, folder)
            except (ValueError, RuntimeError, TypeError) as error:
                raise LoadError(f"Adapter '{name}' cannot be loaded: {error}") from error
            self.loaded[name] = adapter
        self._switchable = [module for module in model.modules() if hasattr(module, "_disable_adapters")]
        self._scalable = [module for module in self._switchable if hasattr(module, "lora_A")]
        self._scaling = [dict(layer.scaling) for layer in self._scalable]
        self._active: Adapter | None = None
        self._switch(None)

    def choose(self, name: str | None, scale: float = 1.0) -> Adapter | None:
        name = name or self.default or BASE
        if name == BASE:
            return None
        if name not in self.loaded:
            raise RequestError(f"not a loaded adapter; choose from {', '.join([BASE, *self.loaded])}", "adapter")
        adapter = self.loaded[name]
        return Adapter(adapter.name, adapter.peft_name, adapter.digest, scale)

    def activate(self, adapter: Adapter | None) -> None:
        """Only the thread that steps the engine may call this."""
        if adapter != self._active:
            self._switch(adapter)

    def _switch(self, adapter: Adapter | None) -> None:
        # peft's set_adapter also rewrites requires_grad on every weight: too slow to do between two passes.
        for module in self._switchable:
            module._disable_adapters = adapter is None
            if adapter:
                module._active_adapter = [adapter.peft_name]
        for layer, scaling in zip(self._scalable, self._scaling, strict=True):
            if adapter and adapter.peft_name in scaling:
                layer.scaling[adapter.peft_name] = scaling[adapter.peft_name] * adapter.scale
        self._active = adapter

    def _attach(self, model: Any, peft_name: str, folder: Path) -> None:
        import peft  # seconds of start-up that a model without adapters need not pay

        _refuse_unshareable(_read_config(folder))
        config: Any = peft.PeftConfig.from_pretrained(str(folder))
        config.inference_mode = True
        weights = peft.load_peft_weights(str(folder), device="cpu")
        if self._peft is None:
            self._peft = peft.PeftModel(model, config, adapter_name=peft_name)
        else:
            self._peft.add_adapter(peft_name, config)
        expected = peft.get_peft_model_state_dict(self._peft, adapter_name=peft_name, save_embedding_layers=False)
        self._check(weights, expected)
        peft.set_peft_model_state_dict(self._peft, {key: weights[key] for key in expected}, adapter_name=peft_name)
        self._peft.eval().requires_grad_(False)
        self.plain &= all(key.endswith((".lora_A.weight", ".lora_B.weight")) for key in expected)

    def _check(self, weights: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> None:
        """peft only warns of keys that match nothing, and writes saved base layers over the shared ones."""
        base = {_unwrapped(key): value for key, value in self._peft.state_dict().items()}
        unmatched = sorted(key for key in weights.keys() - expected.keys() if _unwrapped(key) not in base)
        if wrong := unmatched or sorted(expected.keys() - weights.keys()):
            kind = "match no layer of the model" if unmatched else "are missing from its file"
            raise ValueError(f"{len(wrong)} keys {kind}, such as {', '.join(wrong[:3])}")
        for key, saved in weights.items():
            current = expected[key] if key in expected else base[_unwrapped(key)]
            if saved.shape != current.shape:
                raise ValueError(
                    f"{key} has shape {tuple(saved.shape)} where the base has {tuple(current.shape)}. "
                    f"It was made for another base or with added tokens. {_MERGE}"
                )
            if key not in expected and not torch.equal(saved.to(current), current):
                raise ValueError(f"it would overwrite the base model's {key}. {_MERGE}")


def _unwrapped(key: str) -> str:
    return key.replace(".base_layer.", ".").replace(".original_module.", ".")


def _refuse_unshareable(config: dict[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise ValueError(f"it is {config.get('peft_type')}, and only LoRA is served. {_MERGE}")
    if config.get("alora_invocation_tokens"):
        raise ValueError("it is an activated LoRA, which applies to only a part of the prompt.")
    rewrites_base = str(config.get("init_lora_weights")).startswith(("pissa", "olora", "corda", "loftq", "lora_ga"))
    if rewrites_base or config.get("bias", "none") != "none" or config.get("layer_replication"):
        raise ValueError(f"its init_lora_weights, bias or layer_replication changes the base model. {_MERGE}")


def _read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "adapter_config.json").read_bytes()))
    except (ValueError, TypeError) as error:
        raise LoadError(f"{folder / 'adapter_config.json'} is not a JSON object: {error}") from error
