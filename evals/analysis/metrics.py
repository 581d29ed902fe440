"""A metric of all rows together, such as macro-F1. It is no mean, so its intervals and tests draw the rows again."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from evals.analysis.statistics import ALPHA, Difference, Estimate
from evals.scorers.aggregates import COUNTS, Counts, Metric

_DRAWS = 2000
_DRAWS_AT_ONCE = 250  # bounds the memory


@dataclass(frozen=True)
class RowCounts:
    """One set's counts, from which its metric is made."""

    metric: Metric
    rows: dict[str, Counts]  # by case

    def value(self, ids: "pd.Index | None" = None) -> float:
        (counts,) = _arrays([self], [id for id in self.rows if ids is None or id in ids])
        return float(self.metric(counts.sum(0))) if len(counts) else math.nan

    def estimate(self) -> Estimate:
        """With the bootstrap's percentile interval."""
        (counts,) = _arrays([self], [*self.rows])
        if len(counts) < 2:
            return Estimate(self.value(), math.nan, math.nan, len(counts))
        drawn = np.concatenate([self.metric(np.tensordot(uses, counts, 1)) for uses in _resamples(len(counts))])
        low, high = np.quantile(drawn, [ALPHA / 2, 1 - ALPHA / 2]).tolist()
        return Estimate(self.value(), low, high, len(counts))

    def against(self, baseline: "RowCounts", alpha: float = ALPHA) -> Difference:
        """The interval is a paired bootstrap's. With few differing rows that is too sure, so p is by permutation."""
        ours, theirs = _arrays([self, baseline], [id for id in self.rows if id in baseline.rows])
        if (count := len(ours)) < 2:
            return Difference(math.nan, math.nan, math.nan, count, 1.0, math.nan)
        metric, our_sum, their_sum = self.metric, ours.sum(0), theirs.sum(0)
        observed = float(metric(our_sum) - metric(their_sum))
        drawn = np.concatenate(
            [metric(np.tensordot(uses, ours, 1)) - metric(np.tensordot(uses, theirs, 1)) for uses in _resamples(count)]
        )
        gaps = (ours - theirs)[(ours != theirs).any((1, 2))]
        moved = np.tensordot(np.random.default_rng(0).integers(0, 2, (_DRAWS, len(gaps))), gaps, 1)
        by_chance = metric(our_sum - moved) - metric(their_sum + moved)
        p = (1 + int((np.abs(by_chance) >= abs(observed) - 1e-12).sum())) / (1 + _DRAWS)
        low, high = np.quantile(drawn, [alpha / 2, 1 - alpha / 2]).tolist()
        return Difference(round(observed, 12), low, high, count, p, float(drawn.std()) * math.sqrt(count))

    def keyed(self, keys: dict[str, str]) -> "RowCounts":
        return RowCounts(self.metric, {keys[id]: counts for id, counts in self.rows.items() if id in keys})


def _arrays(sets: list[RowCounts], ids: list[str]) -> list[NDArray[np.float64]]:
    """Rows by COUNTS by classes."""
    names = sorted({name for counts in sets for id in ids for _, name in counts.rows[id]}) or [""]
    places = {name: at for at, name in enumerate(names)}
    arrays = [np.zeros((len(ids), len(COUNTS), len(names))) for _ in sets]
    for array, counts in zip(arrays, sets, strict=True):
        for row, id in enumerate(ids):
            for (kind, name), count in counts.rows[id].items():
                array[row, COUNTS.index(kind), places[name]] = count
    return arrays


def _resamples(count: int) -> Iterator[NDArray[np.float64]]:
    """How often each row is drawn."""
    generator = np.random.default_rng(0)
    for _ in range(_DRAWS // _DRAWS_AT_ONCE):
        draws = generator.integers(0, count, (_DRAWS_AT_ONCE, count))
        yield np.stack([np.bincount(drawn, minlength=count) for drawn in draws]).astype(float)
