"""An adapter's folder: its config and its weights."""

import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from handler_core.errors import LoadError
from handler_core.models.fingerprints import adapter_fingerprint
from handler_core.wording import Hint

_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class AdapterConfig:
    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config

    @property
    def why_unservable(self) -> str:
        config = self.config
        if config.get("task_type") not in (None, "CAUSAL_LM"):
            return f"it was trained for {config['task_type']}, and not to write text."
        if config.get("alora_invocation_tokens"):
            return "it is an activated LoRA, which applies to only a part of the prompt."
        return (
            "it adds virtual tokens to the prompt, which is not supported." if config.get("num_virtual_tokens") else ""
        )

    @property
    def why_unshareable(self) -> str:
        """What in its config keeps it from sharing a base with others."""
        config = self.config
        if config.get("peft_type") != "LORA":
            return f"it is {config.get('peft_type')}, and not LoRA"
        changes_base = str(config.get("init_lora_weights")).startswith(_CHANGES_BASE) or config.get("layer_replication")
        if changes_base or config.get("bias", "none") != "none":
            return "its init_lora_weights, bias or layer_replication changes the base model"
        return ""


class AdapterFiles(AdapterConfig):
    def __init__(self, folder: Path) -> None:
        super().__init__(read_config(folder))
        self.folder = folder
        self.digest = adapter_fingerprint(folder)

    def weights(self, key_mapping: dict[str, str] | None = None) -> dict[str, Any]:
        """`key_mapping` renames the keys of an older transformers."""
        import peft  # seconds of start-up that a model without adapters need not pay

        options = {"key_mapping": key_mapping} if key_mapping else {}
        try:
            saved = peft.load_peft_weights(str(self.folder), device="cpu", **options)
        except Exception as error:  # safetensors and pickle have their own kinds
            raise LoadError(f"The weights in {self.folder} cannot be read: {error}") from error
        return {key.replace("_orig_mod.", ""): value for key, value in saved.items()}

    @cached_property
    def _keys(self) -> list[str]:
        return list(self.weights())

    @property
    def is_plain(self) -> bool:
        return not self.why_unshareable and are_low_rank(self._keys)

    @property
    def is_multimodal(self) -> bool:
        """Whether it was trained on a class that holds the language model beside a vision model."""
        return any("language_model." in key for key in self._keys)


def base_model_of(folder: Path) -> tuple[str, str | None]:
    config = read_config(folder)
    if not config.get("base_model_name_or_path"):
        raise LoadError(f"{folder / 'adapter_config.json'} does not name its base.", hint=Hint("Give it", "base"))
    return config["base_model_name_or_path"], config.get("revision")


def read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "adapter_config.json").read_bytes()))
    except (ValueError, TypeError) as error:
        raise LoadError(f"{folder / 'adapter_config.json'} is not a JSON object: {error}") from error


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file()


def are_low_rank(keys: Iterable[str]) -> bool:
    return all(key.endswith((".lora_A.weight", ".lora_B.weight")) for key in keys)
