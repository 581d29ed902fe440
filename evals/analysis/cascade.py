"""What a run's rows predict of a cascade: one set answers where it is sure, and a fallback or a person elsewhere."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evals.analysis.confidence import Ranking, automation
from evals.runs.stored import StoredRun
from evals.statistics.intervals import Estimate, estimate
from handler_core.errors import RequestError
from handler_core.wording import Hint

_STEPS = 10  # of the curve
_MIN_ROWS = 8
_FAR = 0.05  # between two intervals of the share of unsure rows


@dataclass(frozen=True)
class Prediction:
    """The outcome of one threshold on the run's rows."""

    threshold: float | None  # None leaves no row with the first set
    share: Estimate  # of the rows that stay with the first set
    accuracy: Estimate | None  # of all rows, where a fallback answers the others


@dataclass(frozen=True)
class Cascade:
    """The threshold that keeps an accuracy, and what follows from it."""

    set: str
    fallback: str | None
    promise: float  # the least accuracy of the rows that stay
    prediction: Prediction
    alone: float  # the first set's accuracy on all of the same rows
    field: str  # of a record, if the promise is about that alone
    short_slices: dict[str, tuple[int, int]]  # those for which it does not hold: their right rows, and all that stay


@dataclass(frozen=True)
class Curve:
    """The accuracy of two sets together, as ever more rows stay with the first."""

    set: str
    fallback: str
    points: list[Prediction]


@dataclass(frozen=True)
class Outcomes:
    """The first set's confidence on each row, and whether each of the two sets is right there."""

    confidences: NDArray[np.float64]  # below 0 where the first set gave no answer that could stay
    first_is_right: NDArray[np.bool_]
    fallback_is_right: NDArray[np.bool_] | None
    clusters: NDArray[Any]

    @classmethod
    def of(cls, run: StoredRun, name: str, fallback: str | None, score: str) -> "Outcomes":
        ranking, score = Ranking.of(run, name, score), run.of_rows(score)
        unclear = {output.case_id for output in run.by_set[name] if not output.repeat and score in output.unclear}
        confidences = np.where([id in unclear for id in ranking.case_ids], -1, ranking.confidences)
        if not fallback:
            return cls(confidences, ranking.is_right, None, ranking.clusters)
        is_right = {
            output.case_id: output.scores.get(score) == 1
            for output in run.by_set[fallback]
            if not output.repeat and (output.error or score in output.scores)
        }
        shared = np.array([id in is_right for id in ranking.case_ids])
        if len({*ranking.clusters[shared]}) < _MIN_ROWS:
            raise RequestError(f"needs {_MIN_ROWS} rows on which both {name} and {fallback} were scored", "fallback")
        others = np.array([is_right[id] for id in ranking.case_ids if id in is_right])
        return cls(confidences[shared], ranking.is_right[shared], others, ranking.clusters[shared])

    def at(self, threshold: float | None) -> Prediction:
        stays = self.confidences >= (math.inf if threshold is None else threshold)
        if self.fallback_is_right is None:
            return Prediction(threshold, estimate(stays, self.clusters), None)
        is_right = np.where(stays, self.first_is_right, self.fallback_is_right)
        return Prediction(threshold, estimate(stays, self.clusters), estimate(is_right, self.clusters))


def cascade_of(run: StoredRun, name: str, fallback: str | None, score: str, accuracy: float) -> Cascade:
    """Find the threshold from which a set keeps the accuracy, and predict the outcome. Raise where there is none."""
    _check_pair(run, name, fallback)
    found = automation(run, name, score, accuracy)
    if found.threshold is None:
        raise RequestError(found.message)
    outcomes = Outcomes.of(run, name, fallback, score)
    alone, field = float(outcomes.first_is_right.mean()), run.field_scores.get(run.of_rows(score), "")
    return Cascade(name, fallback, accuracy, outcomes.at(found.threshold), alone, field, found.slices)


def curve_of(run: StoredRun, score: str, name: str | None, fallback: str | None) -> Curve | None:
    """Return the curve of two sets, if the run has two that make one.

    Unless they are named, the fallback is the best set, and the first is the floor or the next best set.
    """
    if name and fallback:
        _check_pair(run, name, fallback)
        return _curve(run, name, fallback, score)
    name = name or (run.floor.name if run.floor else None)  # it costs the least
    if run.spec.compares_checkpoints and not name:  # they cost the same, so nobody would chain two
        return None
    ranked = [*run.means(score).dropna().sort_values(ascending=False, kind="stable").index]
    for second in ranked[:2]:
        for first in (each for each in ([name] if name else ranked) if each != second):
            with suppress(RequestError):
                return _curve(run, first, second, score)
    return None


def are_unlike(tested: Estimate, staying: int, rows: int) -> bool:
    """Tell whether far fewer of the new rows stay with the first set than of the tested ones."""
    return estimate(np.arange(rows) < staying).high + _FAR < tested.low


def _check_pair(run: StoredRun, name: str, fallback: str | None) -> None:
    if fallback and run.set_named(fallback).name == name:
        others = tuple(other for other in run.set_names if other != name)[:4]
        hint = Hint("Name the set that answers first", "set", others) if others else None
        raise RequestError(f"{name} cannot be its own fallback.", hint=hint)


def _curve(run: StoredRun, name: str, fallback: str, score: str) -> Curve:
    outcomes = Outcomes.of(run, name, fallback, score)
    ranked = outcomes.confidences[outcomes.confidences >= 0]
    ranks = (math.ceil(step * len(ranked) / _STEPS) for step in range(1, _STEPS + 1) if len(ranked))
    thresholds = [None, *dict.fromkeys(float(ranked[rank - 1]) for rank in ranks)]
    return Curve(name, fallback, [*map(outcomes.at, thresholds)])
