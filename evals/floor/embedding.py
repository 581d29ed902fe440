"""Chooses the embedder for a file's training rows."""

import random
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from rapidfuzz import fuzz

from evals.floor.classifier import Trainer
from evals.scorers.languages import language_of
from evals.types.notes import Note
from handler_core.errors import HandlerError
from handler_core.retrieval.embedders import NGRAMS, Embedder, NgramEmbedder, SentenceEmbedder, dense
from handler_core.wording import Hint

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_COMPARED = 1000  # rows on which embedders are compared
_PASSAGES, _MOSTLY = 20, 0.8


class CachedEmbedder(SentenceEmbedder):
    """Embeds each text once, since a search and the floor ask for the same ones."""

    def __init__(self, name: str) -> None:
        from handler_core.models.sources import check_exists, version_of  # it imports torch, which takes seconds

        check_exists(name, None)  # this fails within seconds where there is no network
        is_folder = Path(name).is_dir()
        super().__init__(
            str(Path(name).resolve()) if is_folder else name, None if is_folder else version_of(name, None)
        )
        self._vectors: dict[str, Any] = {}

    def encode(self, texts: Sequence[str]) -> Any:
        if new := [text for text in dict.fromkeys(texts) if text not in self._vectors]:
            self._vectors.update(zip(new, super().encode(new), strict=True))
        return np.stack([self._vectors[text] for text in texts])


def choose_embedder(
    stated: str | None, texts: list[str], outputs: list[str], *, are_classes: bool
) -> tuple[Embedder, list[Note]]:
    """English takes MiniLM. For other languages, the rows decide between a multilingual model and n-grams."""
    if stated:
        return NgramEmbedder.fit(texts) if stated == NGRAMS else CachedEmbedder(stated), []
    name = ENGLISH if _is_english(texts) else MULTILINGUAL
    try:
        (model := CachedEmbedder(name)).encode(texts[:1])
    except HandlerError:
        claim = f"{name} cannot be loaded, so rows are compared by character n-grams, which know no synonyms."
        return NgramEmbedder.fit(texts), [Note(claim, Hint("Name a sentence model's folder", "embedder"))]
    if name == ENGLISH:
        return model, []
    places = random.Random(0).sample(range(len(texts)), min(_COMPARED, len(texts)))
    compared, answers = [texts[at] for at in places], [outputs[at] for at in places]
    embedders: list[Embedder] = [model, NgramEmbedder.fit(texts)]
    scores = [_held_out_score(embedder, compared, answers, are_classes) for embedder in embedders]
    best = embedders[int(np.argmax(scores))]
    figures = f"{name} scores {scores[0]:.2f} and character n-grams {scores[1]:.2f}"
    return best, [Note(f"Rows are compared by {best.name}: cross-validated on the training rows, {figures}.")]


def _is_english(texts: list[str]) -> bool:
    """A short text says little of its language, so several are read together."""
    passages = (" ".join(text[:200] for text in texts[at::_PASSAGES][:3]) for at in range(min(_PASSAGES, len(texts))))
    languages = Counter(map(language_of, passages))
    return languages["en"] >= _MOSTLY * languages.total()


def _held_out_score(embedder: Embedder, texts: list[str], outputs: list[str], are_classes: bool) -> float:
    """Return the classifier's accuracy, or how alike a row's answer is to that of its nearest other row."""
    if are_classes and len({*outputs}) > 1:
        return Trainer(embedder, texts, outputs).accuracy()
    vectors = embedder.encode(texts)
    likeness = dense(vectors @ vectors.T)
    np.fill_diagonal(likeness, -1)
    nearest = likeness.argmax(1)
    return fmean(fuzz.ratio(output[:500], outputs[at][:500]) / 100 for output, at in zip(outputs, nearest, strict=True))
