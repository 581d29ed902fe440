"""A logistic regression on embeddings, and the labels that it doubts."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from handler_core.retrieval.embedders import Embedder

_FOLDS = 5
_INVERSE_PENALTY = 30  # vectors of length one need a weak penalty
_LEAST_ACCURACY = 0.6  # of a classifier whose doubts mean something
_MAX_ODDS, _ODDS_PER_CLASS = 50, 5  # by which another class must be likelier than a row's own
_WITH_WITNESS = 5  # times lower odds do where a set agrees


class Trainer:
    """Each class's name is one more of its rows. That helps rare classes, and puts every class into every fold."""

    def __init__(self, embedder: Embedder, texts: Sequence[str], labels: Sequence[str]) -> None:
        self.classes = sorted({*labels})
        places = {name: at for at, name in enumerate(self.classes)}
        self._vectors = embedder.encode([*texts, *(name.replace("_", " ") for name in self.classes)])
        self._targets = np.array([places[name] for name in (*labels, *self.classes)])
        self._rows = len(texts)

    def weights(self) -> dict[str, NDArray[np.float32]]:
        """Return each class's vector and bias."""
        model = self._fitted(np.arange(len(self._targets)))
        vectors, bias = model.coef_, model.intercept_
        if len(self.classes) == 2:  # scikit-learn keeps only the second class's
            vectors, bias = np.vstack([np.zeros_like(vectors), vectors]), np.append(0, bias)
        return {"vectors": vectors.astype(np.float32), "bias": bias.astype(np.float32)}

    def accuracy(self) -> float:
        return self._accuracy_of(self._held_out_probabilities())

    def doubts(self) -> Iterator[tuple[int, str, float, bool]]:
        """Yield each row to which the other rows give another class: its place, that class, how likely, how sure."""
        probabilities = self._held_out_probabilities()
        if self._accuracy_of(probabilities) < _LEAST_ACCURACY:
            return
        sure_odds = min(_MAX_ODDS, _ODDS_PER_CLASS * len(self.classes))
        for at, row in enumerate(probabilities):
            if (odds := row.max() / max(row[self._targets[at]], 1e-12)) > sure_odds / _WITH_WITNESS:
                yield at, self.classes[row.argmax()], round(float(row.max()), 4), bool(odds > sure_odds)

    def _accuracy_of(self, probabilities: NDArray[np.float64]) -> float:
        return float(np.mean(probabilities.argmax(1) == self._targets[: self._rows]))

    def _held_out_probabilities(self) -> NDArray[np.float64]:
        folds = np.append(np.random.default_rng(0).permutation(self._rows) % _FOLDS, [-1] * len(self.classes))
        probabilities = np.empty((self._rows, len(self.classes)))
        for fold in range(min(_FOLDS, self._rows)):
            held_out = np.flatnonzero(folds == fold)
            model = self._fitted(np.flatnonzero(folds != fold))
            probabilities[held_out] = model.predict_proba(self._vectors[held_out])
        return probabilities

    def _fitted(self, places: NDArray[np.intp]) -> Any:
        from sklearn.linear_model import LogisticRegression  # it takes a second to import

        model = LogisticRegression(C=_INVERSE_PENALTY, class_weight="balanced", max_iter=300)
        with warnings.catch_warnings(action="ignore"):  # on slow convergence, or on few rows for each class
            return model.fit(self._vectors[places], self._targets[places])
