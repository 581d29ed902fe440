"""LoRA adapters on one base model. peft injects and runs them; we check them and choose the one that is on."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from handler_core import compat
from handler_core.errors import LoadError, RequestError
from handler_core.models.adapter_files import AdapterFiles, are_low_rank
from handler_core.params import BASE


@dataclass(frozen=True)
class Adapter:
    """An adapter at a scale: all that decides which weights a sequence sees, and so the root of its cached prefixes."""

    name: str
    peft_name: str  # peft's name for it; the owner's name may hold characters that a module's name cannot
    digest: str
    scale: float = 1.0


class Adapters:
    """An adapter that changes its base model can be served only alone, as the model."""

    def __init__(
        self, model: Any, files: dict[str, AdapterFiles], default: str | None = None, new_tokens: Collection[str] = ()
    ) -> None:
        """`new_tokens` names those whose tokenizer has other tokens than the base's."""
        self.default = default
        self.loaded: dict[str, Adapter] = {}
        self.plain = True  # whether every adapter is no more than low-rank terms added to linear layers
        self.base_is_changed = False
        self._peft: Any = None
        self._is_alone = list(files) == [default]
        for name, adapter_files in files.items():
            if name == BASE:
                raise LoadError(f"'{BASE}' stands for the bare model; give the adapter another name.")
            adapter = Adapter(name, f"adapter{len(self.loaded)}", adapter_files.digest)
            try:
                if name in new_tokens:
                    self._change_base("it has added tokens")
                self._attach(model, adapter.peft_name, adapter_files)
            except (ValueError, RuntimeError, TypeError, KeyError) as error:
                cause = " ".join(str(error).split())[:500]
                raise LoadError(f"Adapter '{name}' cannot be loaded: {cause}{compat.FOR_RENAMED_LAYERS}") from error
            self.loaded[name] = adapter
        self._switchable = [module for module in model.modules() if hasattr(module, "_disable_adapters")]
        self._scalable = [module for module in self._switchable if "lora_A" in module._modules]
        self._scaling = [dict(layer.scaling) for layer in self._scalable]
        self._active: Adapter | None = None
        self._switch(None)

    def adopt(self, adapter: Adapter, *, is_plain: bool, changes_base: bool) -> None:
        """Make one that the model holds already the default."""
        self.loaded[adapter.name], self.default = adapter, adapter.name
        self.plain, self.base_is_changed = is_plain, changes_base

    def choose(self, name: str | None, scale: float = 1.0) -> Adapter | None:
        name = name or self.default or BASE
        if name == BASE and self.base_is_changed:
            raise RequestError("this adapter has changed its base, so load the base as a model of its own", "adapter")
        if name == BASE:
            return None
        if name not in self.loaded:
            raise RequestError(f"not a loaded adapter; choose from {', '.join([BASE, *self.loaded])}", "adapter")
        if scale != 1 and not self._scalable:
            raise RequestError("applies only to LoRA", "adapter_scale")
        return replace(self.loaded[name], scale=scale)

    def activate(self, adapter: Adapter | None) -> None:
        """Switch to an adapter. Only the thread that steps the engine may call this."""
        if adapter != self._active:
            self._switch(adapter)

    def merge(self, adapter: Adapter) -> None:
        """Add it to the model's own weights, and take all adapters out."""
        self.activate(adapter)
        model = self._peft.get_base_model()
        embeddings, head = (
            _plain_layer(layer) for layer in (model.get_input_embeddings(), model.get_output_embeddings())
        )
        if is_tied := embeddings.weight is head.weight:  # or the update of one would be added to both
            head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
            model.config.tie_word_embeddings = False  # or peft warns that we have untied them
        self._peft.merge_and_unload(adapter_names=[adapter.peft_name])
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        if is_tied:
            stays_tied = torch.equal(embeddings.weight, head.weight)
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = stays_tied
            head.weight = embeddings.weight if stays_tied else head.weight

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

    def _change_base(self, how: str) -> None:
        if not self._is_alone:
            raise ValueError(f"{how}, so it cannot share its base. Give it as the model, without other adapters.")
        self.base_is_changed = True

    def _attach(self, model: Any, peft_name: str, files: AdapterFiles) -> None:
        import peft

        if files.why_unservable:
            raise ValueError(files.why_unservable)
        if files.why_unshareable:
            self._change_base(files.why_unshareable)
        config: Any = peft.PeftConfig.from_pretrained(str(files.folder))
        config.inference_mode = True
        weights = files.weights(getattr(model, "_checkpoint_conversion_mapping", None))
        self._fit_embeddings(model, weights)
        if self._peft is None:
            self._peft = peft.PeftModel(model, config, adapter_name=peft_name)
        else:
            self._peft.add_adapter(peft_name, config)
        expected = peft.get_peft_model_state_dict(self._peft, adapter_name=peft_name, save_embedding_layers=False)
        report = peft.set_peft_model_state_dict(
            self._peft, self._own_weights(weights, expected), adapter_name=peft_name
        )
        # peft only warns of these, and would run with a part of the adapter.
        # Trained tokens of tied embeddings have two names, and are loaded under the first.
        distinct = dict(self._peft.named_parameters())
        missing = [key for key in report.missing_keys if peft_name in key.split(".") and key in distinct]
        unexpected = sorted(key for key in report.unexpected_keys if "trainable_tokens" not in key)
        if wrong := unexpected or missing:
            kind = "match no layer of the model" if unexpected else "are missing from its file"
            raise ValueError(f"{len(wrong)} keys {kind}, such as {', '.join(wrong[:3])}. Is its base the right model?")
        self._peft.eval().requires_grad_(False)
        self.plain &= are_low_rank(expected)

    def _fit_embeddings(self, model: Any, weights: dict[str, torch.Tensor]) -> None:
        """Resize them as the training did, which is right only where the file holds all their rows."""
        layers = {model.get_input_embeddings(), model.get_output_embeddings()}
        paths = [path for path, module in model.named_modules() if module in layers]
        saved = {_unwrapped(key): value for key, value in weights.items()}
        tables = [saved.get(f"base_model.model.{path}.weight") for path in paths]
        size = model.get_input_embeddings().weight.shape[0]
        if not (other := {len(table) for table in tables if table is not None} - {size}):
            return
        self._change_base("it has added tokens")
        is_tied = len({id(layer.weight) for layer in layers}) == 1
        if max(other) > size and not is_tied and any(table is None for table in tables):
            raise ValueError(
                "it has added tokens, but not all their embeddings. Save it with save_embedding_layers=True."
            )
        model.resize_token_embeddings(max(other), mean_resizing=False)
        if is_tied:  # peft may have saved the shared table under only one of its names
            model.get_input_embeddings().weight.data.copy_(next(table for table in tables if table is not None))

    def _own_weights(
        self, weights: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Leave out the base's layers, which peft often saves too, and which would overwrite the shared ones."""
        base = {_unwrapped(key): value for key, value in self._peft.state_dict().items()}
        kept = {}
        for key, saved in weights.items():
            if ".modules_to_save." in key and key.replace(".modules_to_save.", ".") in weights:
                continue  # peft saves a trained embedding layer twice, and loads it by its plain name
            if key not in expected and "lora_" not in key:
                current = base.get(_unwrapped(key))
                if current is not None and current.shape == saved.shape and torch.equal(saved.to(current), current):
                    continue
                self._change_base(f"it would overwrite the base model's {key}")
            kept[key] = saved
        return kept


def _plain_layer(layer: Any) -> Any:
    """Return the model's own layer, which peft may have wrapped."""
    layer = getattr(layer, "original_module", layer)
    return getattr(layer, "base_layer", layer)


def _unwrapped(key: str) -> str:
    return re.sub(r"\.(?:base_layer|original_module|token_adapter)(?=\.)", "", key)
