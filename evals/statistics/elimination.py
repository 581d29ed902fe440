"""When a set is beaten, and when the rest are equal, for someone who looks at the scores again and again.

The looks are fixed beforehand, and every test is corrected for all of them (Bonferroni). So the best set is dropped
less than 5 times in 100, wherever the run stops.
"""

import math
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evals.statistics.intervals import ALPHA, paired, worst_plausible

_FIRST_LOOK = 16
_GROWTH = 1.4

Scores = dict[str, NDArray[np.float64]]  # for each set, one value a prompt or NaN; higher is better


def looks(prompts: int) -> list[int]:
    """List the numbers of prompts after which the scores are looked at."""
    count = max(0, math.ceil(math.log(prompts / _FIRST_LOOK, _GROWTH)))
    return sorted({min(prompts, round(_FIRST_LOOK * _GROWTH**at)) for at in range(count)} | {prompts})


def beaten(scores: Scores, set_count: int, max_looks: int, clusters: ArrayLike | None = None) -> dict[str, str]:
    """Map each beaten set to the best set that beats it. `set_count` is how many sets the run began with."""
    found = {name: "" for name, values in scores.items() if np.isnan(values).all()}  # every output failed
    ranked = sorted((name for name in scores if name not in found), key=lambda name: -np.nanmean(scores[name]))
    for one, other in combinations(ranked, 2):
        difference = paired(scores[one], scores[other], clusters)
        if difference.p / 2 < ALPHA / set_count / max_looks:
            winner, loser = (one, other) if difference.mean > 0 else (other, one)
            found.setdefault(loser, winner)
    return found if len(found) < len(scores) else {}


def are_equal(scores: Scores, margin: float, set_count: int, max_looks: int, clusters: ArrayLike | None = None) -> bool:
    """Whether every pair is shown to differ by no more than the margin."""
    alpha = 2 * ALPHA / set_count / max_looks
    differences = (paired(one, other, clusters, alpha=alpha) for one, other in combinations(scores.values(), 2))
    return all(worst_plausible(difference, sign, alpha) >= -margin for difference in differences for sign in (1, -1))
