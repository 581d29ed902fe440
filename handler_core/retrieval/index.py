"""An index of training rows, or a linear classifier that was fitted to them. Its file holds plain arrays."""

import hashlib
import zipfile
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from pydantic import BaseModel

from handler_core.errors import LoadError
from handler_core.retrieval.embedders import NGRAMS, Embedder, NgramEmbedder, SentenceEmbedder, dense

INDEX_FILE = "index.npz"  # beside a profile
_BLOCK = 256  # queries that are compared at one time, so that memory does not grow with their number


class Catalog(BaseModel):
    """The part of an index that is text."""

    embedder: str
    revision: str | None = None
    ngrams: list[str] = []
    frame: tuple[str, str] = ("", "")  # what all inputs start and end with, which is not embedded
    inputs: list[str] = []  # a classifier keeps none
    outputs: list[str]  # of each input, or else the classes
    picks: dict[str, list[int]] = {}  # for the queries of a run, so that reading the run loads no model


class Index:
    """Make one from its parts, or from a file, which is read when it is first used."""

    def __init__(self, source: Path | tuple[Catalog, dict[str, Any]], embedder: Embedder | None = None) -> None:
        self._source, self._known_embedder = source, embedder

    @property
    def catalog(self) -> Catalog:
        return self._parts[0]

    @property
    def is_classifier(self) -> bool:
        return not self.catalog.inputs

    def nearest(self, text: str, count: int) -> list[tuple[str, str]]:
        """Return the rows that are most like a text, as inputs and outputs, the nearest last."""
        places = self.catalog.picks.get(_key(text)) or next(self._ranked([text], count))
        return [(self.catalog.inputs[at], self.catalog.outputs[at]) for at in reversed(places[:count])]

    def remember(self, texts: Sequence[str], count: int) -> None:
        """Store the picks for these texts. A text that is one of the rows does not get itself."""
        for text, places in zip(texts, self._ranked(texts, count + 1), strict=True):
            self.catalog.picks[_key(text)] = [at for at in places if self.catalog.inputs[at] != text][:count]

    def prepared_for(self, texts: Sequence[str], count: int) -> "Index":
        """Return a copy that has embedded these texts together, which is faster than one at a time."""
        new = [text for text in dict.fromkeys(texts) if _key(text) not in self.catalog.picks]
        picks = self.catalog.picks | dict(zip(map(_key, new), self._ranked(new, count), strict=True))
        return Index((self.catalog.model_copy(update={"picks": picks}), self._parts[1]), self._embedder)

    def answers(self, texts: Sequence[str]) -> Iterator[tuple[str, float]]:
        """Yield each text's answer with its confidence: a class's probability, or the nearest row's similarity."""
        for scores in self._likeness(texts):
            best = int(scores.argmax())
            confidence = 1 / np.exp(scores - scores[best]).sum() if self.is_classifier else scores[best]
            yield self.catalog.outputs[best], round(float(np.clip(confidence, 0, 1)), 6)

    def save(self, file: IO[bytes], *, with_picks: bool = True) -> None:
        catalog = self.catalog.model_dump_json(exclude=None if with_picks else {"picks"}).encode()
        np.savez_compressed(file, catalog=np.frombuffer(catalog, np.uint8), **self._parts[1])

    def _ranked(self, texts: Sequence[str], count: int) -> Iterator[list[int]]:
        """Yield the places of each text's nearest rows, the nearest first. Of equal rows, the earlier comes first."""
        for likeness in self._likeness(texts):
            close = np.flatnonzero(likeness >= np.sort(likeness)[-min(count, len(likeness))])
            yield close[np.argsort(-likeness[close], kind="stable")][:count].tolist()

    def _likeness(self, texts: Sequence[str]) -> Iterator[Any]:
        """Yield, for each text, its similarity to each row or its logit of each class."""
        for start in range(0, len(texts), _BLOCK):
            vectors = self._embedder.encode(
                [unframed(text, self.catalog.frame) for text in texts[start : start + _BLOCK]]
            )
            yield from dense(vectors @ self._columns) + self._bias

    @property
    def _bias(self) -> Any:
        return self._parts[1].get("bias", 0)

    @cached_property
    def _columns(self) -> Any:
        if (vectors := self._parts[1].get("vectors")) is None:  # n-grams are quick to count again
            return self._embedder.encode([unframed(text, self.catalog.frame) for text in self.catalog.inputs]).T.tocsr()
        return vectors.T

    @cached_property
    def _embedder(self) -> Embedder:
        catalog, arrays = self._parts
        if self._known_embedder:
            return self._known_embedder
        if catalog.embedder == NGRAMS:
            return NgramEmbedder(catalog.ngrams, arrays["idf"])
        return SentenceEmbedder(catalog.embedder, catalog.revision)

    @cached_property
    def _parts(self) -> tuple[Catalog, dict[str, Any]]:
        if not isinstance(self._source, Path):
            return self._source
        try:
            with np.load(self._source, allow_pickle=False) as file:
                arrays = dict(file)
            return Catalog.model_validate_json(arrays.pop("catalog").tobytes()), arrays
        except (OSError, ValueError, KeyError, zipfile.BadZipFile):
            raise LoadError(f"{self._source.name}, which holds the training rows, is missing or damaged.") from None


def unframed(text: str, frame: tuple[str, str]) -> str:
    return text.removeprefix(frame[0]).removesuffix(frame[1]).strip() or text


def _key(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:24]
