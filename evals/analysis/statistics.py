"""Intervals and paired tests. Each takes one value a prompt, since repeats of a prompt are not independent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

ALPHA = 0.05
_POWER = 0.8


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float
    high: float
    count: int


@dataclass(frozen=True)
class Difference(Estimate):
    p: float
    deviation: float


def estimate(scores: ArrayLike, *, is_share: bool = True) -> Estimate:
    """Scores from 0 to 1 get Wilson's interval, since Student's has no width at 0 of 20 and is too narrow near it."""
    values = np.asarray(scores, dtype=float)
    count = len(values)
    mean = float(values.mean()) if count else math.nan
    if count < 2:
        return Estimate(mean, math.nan, math.nan, count)
    variance = float(values.var(ddof=1))
    if not is_share or values.min() < 0 or values.max() > 1:
        margin = _quantile(count) * math.sqrt(variance / count)
        return Estimate(mean, mean - margin, mean + margin, count)
    # As many pass/fail trials as would give this variance.
    spread = mean * (1 - mean)
    pass_or_fail = np.isin(values, (0, 1)).all()
    trials = count if pass_or_fail else count * spread / max(variance, 1e-12)
    z = float(special.ndtri(1 - ALPHA / 2)) if pass_or_fail else _quantile(count)
    shrink = 1 + z**2 / trials
    middle = (mean + z**2 / (2 * trials)) / shrink
    margin = z * math.sqrt(spread / trials + z**2 / (4 * trials**2)) / shrink
    return Estimate(mean, max(0.0, middle - margin), min(1.0, middle + margin), count)


def paired(candidate: ArrayLike, baseline: ArrayLike, *, is_share: bool = False, alpha: float = ALPHA) -> Difference:
    """Student's paired test, with the variance of one more typical difference.

    Without it, two wins and no loss would have no variance, and so be certain.
    """
    differences = np.asarray(candidate, dtype=float) - np.asarray(baseline, dtype=float)
    differences[np.abs(differences) < 1e-12] = 0
    count = len(differences)
    mean = round(float(differences.mean()), 12) if count else math.nan
    if count < 2:
        return Difference(mean, math.nan, math.nan, count, 1.0, math.nan)
    typical = float(np.median(np.abs(differences[differences != 0]))) if differences.any() else 1.0
    deviation = math.sqrt(float(differences.var(ddof=1)) + typical**2 / (count - 1))
    error = deviation / math.sqrt(count)
    margin = _quantile(count, alpha) * error
    both = np.concatenate([candidate, baseline])
    bound = 1 if is_share and both.min() >= 0 and both.max() <= 1 else math.inf
    p = 2 * float(special.stdtr(count - 1, -abs(mean) / error))
    return Difference(mean, max(-bound, mean - margin), min(bound, mean + margin), count, p, deviation)


def worst_plausible(difference: Difference, sign: int, alpha: float = ALPHA) -> float:
    """The least that may have been gained. Even where no prompt lost, some unseen ones may lose by 1."""
    return min(
        sign * difference.low, sign * difference.high, sign * difference.mean - (1 - alpha ** (1 / difference.count))
    )


def sign_test(points: ArrayLike) -> float:
    """The p-value of wins (1) against losses (0). Ties count for neither."""
    wins, losses = (int(np.count_nonzero(np.asarray(points) == outcome)) for outcome in (1, 0))
    return min(1.0, 2 * float(special.bdtr(min(wins, losses), wins + losses, 0.5))) if wins + losses else 1.0


def corrected_rate(votes: ArrayLike, judged: ArrayLike, all_judged: ArrayLike) -> Difference:
    """What the votes would be on all prompts, by prediction-powered inference. `p` is against a rate of a half.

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
    margin = _quantile(count - 1) * error
    p = 2 * float(special.stdtr(count - 2, -abs(mean - 0.5) / error))
    return Difference(mean, max(0.0, mean - margin), min(1.0, mean + margin), count, p, deviation)


def holm(p_values: Sequence[float]) -> list[float]:
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, at in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[at] = highest = max(highest, min(1.0, p_values[at] * (len(p_values) - rank)))
    return adjusted


def prompts_needed(difference: Difference, size: float, comparisons: int) -> int:
    """How many more would show a true difference of `size` four times in five. Rounded, as it is rough."""
    z = float(special.ndtri(1 - ALPHA / 2 / comparisons) + special.ndtri(_POWER))
    more = max(math.ceil((z * difference.deviation / size) ** 2) - difference.count, 5)
    return round(more, 2 - len(str(more)))


def pass_at(k: int, tries: int, passes: int) -> float:
    """The chance that k of the tries, drawn at random, hold a pass."""
    return 1 - math.comb(tries - passes, k) / math.comb(tries, k) if tries >= k else math.nan


def _quantile(count: int, alpha: float = ALPHA) -> float:
    return float(special.stdtrit(count - 1, 1 - alpha / 2))
