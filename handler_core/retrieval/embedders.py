"""Turns texts into vectors of length one, on the CPU: by a sentence model, or by their character n-grams."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from handler_core.errors import LoadError

NGRAMS = "ngrams"
_MAX_NGRAMS, _MANY_ROWS = 20_000, 1000
_MAX_CHARACTERS = 2000  # a sentence model reads no further either

# A model takes up to 400 MB, so all runs and visitors that use it at one time share it.
_shared_models: WeakValueDictionary[tuple[str, str], Any] = WeakValueDictionary()
_LOADING = threading.Lock()


class SentenceEmbedder:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision

    def encode(self, texts: Sequence[str]) -> Any:
        starts = [text[:_MAX_CHARACTERS] for text in texts]
        return self._model.encode(starts, normalize_embeddings=True, show_progress_bar=False).astype(np.float32)

    @cached_property
    def _model(self) -> Any:
        if not self.revision:  # a folder, whose weights may have changed since it was last loaded
            return self._load()
        key = self.name, self.revision
        with _LOADING:
            return _shared_models.get(key) or _shared_models.setdefault(key, self._load())

    def _load(self) -> Any:
        from sentence_transformers import SentenceTransformer  # it takes seconds to import

        try:
            model = SentenceTransformer(self.name, revision=self.revision, device="cpu")
        except (OSError, ValueError) as error:
            raise LoadError(f"Cannot load the embedding model {self.name}: {str(error)[:200]}") from None
        model.encode([""], show_progress_bar=False)  # the first call sets the tokenizer up, which threads cannot share
        return model


class NgramEmbedder:
    """TF-IDF of character n-grams, which needs no download and no word boundaries."""

    name, revision = NGRAMS, None

    def __init__(self, ngrams: list[str], idf: NDArray[np.float32]) -> None:
        self.ngrams, self.idf = ngrams, idf
        self._vectorizer = _vectorizer(vocabulary=ngrams)
        self._vectorizer.idf_ = idf

    @classmethod
    def fit(cls, texts: Sequence[str]) -> "NgramEmbedder":
        # N-grams that most of many rows have tell none apart, and would take nearly all the time of a search.
        most = 0.5 if len({*texts}) > _MANY_ROWS else 1.0
        fitted = _vectorizer(max_features=_MAX_NGRAMS, max_df=most).fit(text[:_MAX_CHARACTERS] for text in texts)
        return cls(fitted.get_feature_names_out().tolist(), fitted.idf_)

    def encode(self, texts: Sequence[str]) -> Any:
        return self._vectorizer.transform(text[:_MAX_CHARACTERS] for text in texts)


Embedder = SentenceEmbedder | NgramEmbedder


def dense(products: Any) -> Any:
    """Return products of vectors as a plain array. Those of n-grams are sparse."""
    return products if isinstance(products, np.ndarray) else products.toarray()


def _vectorizer(**options: Any) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer  # it takes a second to import

    return TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True, dtype=np.float32, **options)
