"""A metric of all rows together, such as macro-F1. It is no mean, so its intervals and tests draw the rows again."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy
from numpy.typing import NDArray

from evals.scorers.aggregates import COUNTS, Counts, Metric
from evals.statistics.intervals import ALPHA, Difference, Estimate, effective_count, t_quantile

_DRAWS = 2000
_DRAWS_AT_ONCE = 250  # bounds the memory


@dataclass(frozen=True)
class RowCounts:
    """A set's counts by row, from which an aggregate metric is made."""

    metric: Metric
    rows: dict[str, Counts]  # by case
    clusters: pd.Series  # by case

    def value(self, ids: "pd.Index | None" = None) -> float:
        _, counts = self._by_cluster([self], [id for id in self.rows if ids is None or id in ids])
        return float(self.metric(counts.sum(0))) if len(counts) else math.nan

    def estimate(self) -> Estimate:
        """Compute the metric and its percentile bootstrap interval."""
        sizes, counts = self._by_cluster([self], [*self.rows])
        if len(counts) < 2:
            return Estimate(self.value(), math.nan, math.nan, len(self.rows), len(counts))
        drawn = np.concatenate([self.metric(np.tensordot(uses, counts, 1)) for uses in _resamples(len(counts))])
        return Estimate(self.value(), *_interval(drawn, sizes, ALPHA), len(self.rows), len(counts))

    def against(self, baseline: "RowCounts", alpha: float = ALPHA) -> Difference:
        """Compare by a paired bootstrap. With few differing rows that is too sure, so p is by permutation."""
        ids = [id for id in self.rows if id in baseline.rows]
        sizes, ours, theirs = self._by_cluster([self, baseline], ids)
        if (count := len(sizes)) < 2:
            return Difference(math.nan, math.nan, math.nan, len(ids), count)
        metric, our_sum, their_sum = self.metric, ours.sum(0), theirs.sum(0)
        observed = round(float(metric(our_sum) - metric(their_sum)), 12)
        drawn = np.concatenate(
            [metric(np.tensordot(uses, ours, 1)) - metric(np.tensordot(uses, theirs, 1)) for uses in _resamples(count)]
        )
        gaps = (ours - theirs)[(ours != theirs).any((1, 2))]
        moved = np.tensordot(np.random.default_rng(0).integers(0, 2, (_DRAWS, len(gaps))), gaps, 1)
        by_chance = metric(our_sum - moved) - metric(their_sum + moved)
        p = (1 + int((np.abs(by_chance) >= abs(observed) - 1e-11).sum())) / (1 + _DRAWS)
        low, high = _interval(drawn, sizes, alpha)
        deviation = float(drawn.std()) * math.sqrt(len(ids))
        return Difference(observed, low, high, len(ids), count, p, deviation, effective_count(sizes))

    def keyed(self, keys: dict[str, str]) -> "RowCounts":
        rows = {keys[id]: counts for id, counts in self.rows.items() if id in keys}
        return RowCounts(self.metric, rows, self.clusters.groupby(keys).first())

    def _by_cluster(self, sets: list["RowCounts"], ids: list[str]) -> list[NDArray[Any]]:
        """Return the clusters' sizes, and for each set an array of clusters by COUNTS by classes."""
        names = sorted({name for counts in sets for id in ids for _, name in counts.rows[id]}) or [""]
        places = {name: at for at, name in enumerate(names)}
        numbers, clusters = pd.factorize(self.clusters[ids])
        arrays = [np.zeros((len(clusters), len(COUNTS), len(names))) for _ in sets]
        for array, counts in zip(arrays, sets, strict=True):
            for number, id in zip(numbers, ids, strict=True):
                for (kind, name), count in counts.rows[id].items():
                    array[number, COUNTS.index(kind), places[name]] += count
        return [np.bincount(numbers), *arrays]


def _interval(drawn: NDArray[np.float64], sizes: NDArray[np.int64], alpha: float) -> tuple[float, float]:
    """Return Hesterberg's expanded percentile interval. The plain one is too narrow for few clusters."""
    count = effective_count(sizes)
    tail = scipy.special.ndtr(-t_quantile(count, alpha) * math.sqrt(count / (count - 1)))
    return float(np.quantile(drawn, tail)), float(np.quantile(drawn, 1 - tail))


def _resamples(count: int) -> Iterator[NDArray[np.float64]]:
    """Yield how often each cluster is drawn."""
    generator = np.random.default_rng(0)
    for _ in range(_DRAWS // _DRAWS_AT_ONCE):
        draws = generator.integers(0, count, (_DRAWS_AT_ONCE, count))
        yield np.stack([np.bincount(drawn, minlength=count) for drawn in draws]).astype(float)
