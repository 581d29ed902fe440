"""A classifier of pairs of texts into entailment, contradiction and neither."""

from functools import cached_property
from pathlib import Path
from typing import Any

from handler_core.errors import LoadError
from handler_core.models.fingerprints import model_fingerprint

Pair = tuple[str, str]  # a premise and a claim
_MAX_TOKENS = 512


class EntailmentModel:
    """A classifier of entailment, whose weights load only once a pair has no stored verdict."""

    def __init__(self, name: str) -> None:
        from transformers import AutoConfig, AutoTokenizer  # these take seconds

        self._name = name
        try:
            config, self._tokenizer = AutoConfig.from_pretrained(name), AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            raise LoadError(f"Cannot load the entailment model {name}: {str(error)[:200]}") from None
        self._labels = {str(label).lower(): index for index, label in config.id2label.items()}
        if "entailment" not in self._labels:
            raise LoadError(f"{name} is no entailment model: none of its labels is `entailment`.")
        self.identity = model_fingerprint(Path(name)) if Path(name).is_dir() else name
        self._length = min(self._tokenizer.model_max_length, _MAX_TOKENS)
        self._pieces: dict[tuple[str, float], list[str]] = {}

    def pieces(self, text: str, share: float) -> list[str]:
        """Parts of the text that overlap by a third, each within this share of the model's length."""
        if (text, share) not in self._pieces:
            encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            offsets, size = encoded["offset_mapping"], int(share * self._length)
            starts = range(0, max(1, len(offsets) - size // 3), size - size // 3)
            parts = [offsets[start : start + size] for start in starts]
            self._pieces[text, share] = [text[part[0][0] : part[-1][1]] for part in parts if part] or [text]
        return self._pieces[text, share]

    def probabilities(self, pairs: list[Pair]) -> list[tuple[float, float]]:
        """Return each pair's probabilities of entailment and of contradiction."""
        import torch

        premises, claims = map(list, zip(*pairs, strict=True))
        with torch.inference_mode():
            rows = self._model(**self._tokenizer(premises, claims, padding=True, return_tensors="pt")).logits.softmax(
                -1
            )
        entailment, contradiction = self._labels["entailment"], self._labels.get("contradiction")
        return [(row[entailment], 0.0 if contradiction is None else row[contradiction]) for row in rows.tolist()]

    @cached_property
    def _model(self) -> Any:
        from transformers import AutoModelForSequenceClassification

        return AutoModelForSequenceClassification.from_pretrained(self._name, dtype="float32").eval()
