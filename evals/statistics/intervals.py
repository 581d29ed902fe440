"""Intervals and paired tests. Each takes one value a prompt, and `clusters` that name the prompts which go together.

Errors are cluster-robust (Miller 2024, "Adding Error Bars to Evals"), with Bell and McCaffrey's correction for few
clusters. Where each prompt is a cluster of its own, they are the ordinary ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # which imports each part once it is used. `stats` would take a second, so this uses `special`.
from numpy.typing import ArrayLike, NDArray

ALPHA = 0.05
_POWER = 0.8


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float
    high: float
    count: int  # of prompts
    clusters: int


@dataclass(frozen=True)
class Difference(Estimate):
    p: float = 1.0
    deviation: float = math.nan  # the standard error, times the root of `count`
    effective_count: float = 0.0


class _Clustered:
    """Values, summed by cluster."""

    def __init__(self, values: NDArray[np.float64], clusters: ArrayLike | None) -> None:
        numbers = np.arange(len(values)) if clusters is None else np.unique(clusters, return_inverse=True)[1]
        self.sizes = np.bincount(numbers)
        self.means = np.bincount(numbers, values) / self.sizes
        self.mean = float(values.mean()) if len(values) else math.nan

    @property
    def variance_of_mean(self) -> float:
        shares = self.sizes / self.sizes.sum()
        return float((shares**2 * (self.means - self.mean) ** 2 / (1 - shares)).sum())


def effective_count(sizes: NDArray[np.int64]) -> float:
    """Return how many clusters of one size would weigh as much as clusters of these sizes (Kish)."""
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def estimate(scores: ArrayLike, clusters: ArrayLike | None = None, *, is_share: bool = True) -> Estimate:
    """Compute a mean and its interval: Wilson's for scores from 0 to 1, since Student's has no width at 0 of 20."""
    values = np.asarray(scores, dtype=float)
    grouped, count = _Clustered(values, clusters), len(values)
    mean, cluster_count = grouped.mean, len(grouped.sizes)
    if cluster_count < 2:
        return Estimate(mean, math.nan, math.nan, count, cluster_count)
    variance, effective = grouped.variance_of_mean, effective_count(grouped.sizes)
    z = t_quantile(effective)
    if not is_share or values.min() < 0 or values.max() > 1:
        return Estimate(mean, mean - z * math.sqrt(variance), mean + z * math.sqrt(variance), count, cluster_count)

    spread = mean * (1 - mean)
    trials = spread / max(variance, 1e-15)  # as many pass/fail trials as would give this variance
    if np.isin(grouped.means, (0, 1)).all():
        trials, z = effective, float(scipy.special.ndtri(1 - ALPHA / 2))
    elif np.isin(values, (0, 1)).all():
        trials = min(trials, count)
    shrink = 1 + z**2 / trials
    middle = (mean + z**2 / (2 * trials)) / shrink
    margin = z * math.sqrt(spread / trials + z**2 / (4 * trials**2)) / shrink
    return Estimate(mean, max(0.0, middle - margin), min(1.0, middle + margin), count, cluster_count)


def paired(
    candidate: ArrayLike,
    baseline: ArrayLike,
    clusters: ArrayLike | None = None,
    *,
    is_share: bool = False,
    alpha: float = ALPHA,
) -> Difference:
    """Run Student's paired test on the prompts that have both scores.

    The variance has that of one more typical difference. Without it, two wins and no loss would be certain.
    """
    both = np.array([candidate, baseline], dtype=float)
    is_scored = ~np.isnan(both).any(axis=0)
    both = both[:, is_scored]
    grouped = _Clustered((both[0] - both[1]).round(12), None if clusters is None else np.asarray(clusters)[is_scored])
    mean, count, cluster_count = round(grouped.mean, 12), both.shape[1], len(grouped.sizes)
    if cluster_count < 2:
        return Difference(mean, math.nan, math.nan, count, cluster_count)
    effective, changes = effective_count(grouped.sizes), np.abs(grouped.means[np.abs(grouped.means) > 1e-12])
    typical = float(np.median(changes)) if len(changes) else 1.0
    error = math.sqrt(grouped.variance_of_mean + typical**2 / (effective - 1) / effective)
    margin = t_quantile(effective, alpha) * error
    bound = 1 if is_share and both.min() >= 0 and both.max() <= 1 else math.inf
    low, high = max(-bound, mean - margin), min(bound, mean + margin)
    p = 2 * float(scipy.special.stdtr(max(1, effective - 1), -abs(mean) / error))
    return Difference(mean, low, high, count, cluster_count, p, error * math.sqrt(count), effective)


def worst_plausible(difference: Difference, sign: int, alpha: float = ALPHA) -> float:
    """Return the least that may have been gained. Even where no prompt lost, some unseen ones may lose by 1."""
    if difference.clusters < 2:
        return -math.inf
    unseen_loss = 1 - alpha ** (1 / difference.effective_count)
    return min(sign * difference.low, sign * difference.high, max(-1, sign * difference.mean - unseen_loss))


def prompts_needed_within(difference: Difference, sign: int, margin: float, alpha: float = ALPHA) -> int | None:
    """Estimate how many more prompts would show a loss to be within the margin. None where it seems not to be."""
    if not (room := min(margin + sign * difference.mean, 0.99)) > 0 or difference.clusters < 2:
        return None
    # The variance has that of one more difference, which shrinks faster than the rest.
    own, z = (
        max(0.0, difference.deviation**2 - difference.count / difference.effective_count**2),
        -scipy.special.ndtri(alpha / 2),
    )
    by_spread = z**2 * (own + math.sqrt(own**2 + 4 * room**2 / z**2)) / (2 * room**2)
    by_unseen = math.log(alpha) / math.log(1 - room) * difference.count / difference.effective_count
    more = max(math.ceil(max(by_spread, by_unseen)) - difference.count, 5)
    return math.ceil(more / (step := 10 ** max(0, len(str(more)) - 2))) * step


def sign_test(points: ArrayLike) -> float:
    """Return the p-value of wins (above a half) against losses (below it). Ties count for neither."""
    wins, losses = int((np.asarray(points) > 0.5).sum()), int((np.asarray(points) < 0.5).sum())
    return min(1.0, 2 * binomial_cdf(min(wins, losses), wins + losses, 0.5))


def binomial_cdf(successes: int, trials: int, chance: float) -> float:
    return float(scipy.special.bdtr(successes, trials, chance)) if successes < trials else 1.0


def rank_test(higher: ArrayLike, lower: ArrayLike) -> float:
    """Return the p-value of Mann and Whitney's one-sided test, by its normal approximation."""
    first, second = np.asarray(higher), np.sort(lower)
    wins = (second.searchsorted(first, "left") + second.searchsorted(first, "right")).sum() / 2
    pairs, count = len(first) * len(second), len(first) + len(second)
    ties = np.unique(np.append(first, second), return_counts=True)[1].astype(float)
    variance = pairs / 12 * (count + 1 - (ties**3 - ties).sum() / (count * (count - 1)))
    return float(scipy.special.ndtr((pairs / 2 + 0.5 - wins) / math.sqrt(variance))) if variance > 0 else 1.0


def corrected_rate(votes: ArrayLike, judged: ArrayLike, all_judged: ArrayLike) -> Difference:
    """Estimate the votes on all prompts by prediction-powered inference, and test them against a half.

    `judged` are the judge's points where there are votes. They get the weight that the votes show them to deserve, and
    the variance has one more disagreement, so that a few agreements are not certain.
    """
    voted, its, every = (np.asarray(points, dtype=float) for points in (votes, judged, all_judged))
    count = len(voted)
    weight = float(np.clip(np.cov(voted, its)[0, 1] / its.var(ddof=1), 0, 1)) if its.var() else 0.0
    residuals = voted - weight * its
    mean = float(np.clip(weight * every.mean() + residuals.mean(), 0, 1))
    deviation = math.sqrt((count * residuals.var() + 1) / (count - 2))
    error = math.sqrt(deviation**2 / count + weight**2 * every.var() / len(every))
    margin = t_quantile(count - 1) * error
    p = 2 * float(scipy.special.stdtr(count - 2, -abs(mean - 0.5) / error))
    return Difference(mean, max(0.0, mean - margin), min(1.0, mean + margin), count, count, p, deviation, count)


def holm(p_values: Sequence[float]) -> list[float]:
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, at in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[at] = highest = max(highest, min(1.0, p_values[at] * (len(p_values) - rank)))
    return adjusted


def prompts_needed(difference: Difference, size: float, comparisons: int) -> int:
    """Estimate roughly how many more prompts would show a true difference of `size` four times in five."""
    z = float(scipy.special.ndtri(1 - ALPHA / 2 / comparisons) + scipy.special.ndtri(_POWER))
    more = max(math.ceil((z * difference.deviation / size) ** 2) - difference.count, 5)
    return round(more, 2 - len(str(more)))


def pass_at(k: int, tries: int, passes: int) -> float:
    """The chance that k of the tries, drawn at random, hold a pass."""
    return 1 - math.comb(tries - passes, k) / math.comb(tries, k) if tries >= k else math.nan


def t_quantile(count: float, alpha: float = ALPHA) -> float:
    return float(scipy.special.stdtrit(max(1, count - 1), 1 - alpha / 2))
