"""What is known of a model without having it at hand. A run folder keeps it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ModelInfo:
    """All about a model that can change what it writes."""

    model: str
    revision: str = ""  # for an adapter, its base's
    base: str = ""  # the full model, where `model` is an adapter
    dtype: str = ""
    quantization: str = ""  # `int8` or `4bit` where we did it at load, or else the checkpoint's own method
    integer_products: bool = False  # under `int8`, the inputs of its products are rounded too
    exact_outliers: bool = False  # beside those products, the blocks that write huge values are not rounded
    template: str = ""  # a digest; empty without a chat template
    context: int = 0
    weight_bytes: int = 0  # in memory
    adapters: dict[str, str] = field(default_factory=dict)  # name to digest
    adapter_templates: dict[str, bool] = field(default_factory=dict)  # whether each has a chat template
    turn_formats: dict[str, dict[str, str]] = field(default_factory=dict)  # by adapter: `TurnFormat.departures`
    default_adapter: str | None = None
    defaults: dict[str, Any] = field(default_factory=dict)  # what a bare request gets, as a layer for `resolve`
    token_ids: dict[str, Any] = field(default_factory=dict)  # BOS, EOS and padding, as a generation config names them
    model_type: str = ""
    libraries: list[str] = field(default_factory=list)  # that it needs beside ours
    warnings: list[str] = field(default_factory=list)

    @property
    def precision(self) -> str:
        weights = f"{self.dtype}+{self.quantization}" if self.quantization else self.dtype
        return weights + " products" * self.integer_products + ", exact outliers" * self.exact_outliers
