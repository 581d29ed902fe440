"""Whether a cheaper set is good enough."""

from statistics import fmean, median
from typing import NamedTuple

from evals.analysis.verdicts import Side
from evals.runs.stored import StoredRun
from evals.statistics.intervals import ALPHA, worst_plausible

_CHEAPER, _DEARER = 0.8, 1.2  # times the leader's cost


class Saving(NamedTuple):
    set: str
    margin: float
    shares: dict[str, float]  # of the leader's memory, tokens or time


def cheaper_set(
    run: StoredRun, score: str, sides: dict[str, Side], leader: str, others: list[str], margin: float
) -> Saving | None:
    """Find the cheapest of the others that is shown to be within the margin of the leader."""
    leaders = _costs(run, leader)
    shares = {
        name: {kind: cost / leaders[kind] for kind, cost in _costs(run, name).items() if cost and leaders[kind]}
        for name in others
    }
    cheaper = [
        name
        for name, found in shares.items()
        if found and min(found.values()) <= _CHEAPER and max(found.values()) <= _DEARER
    ]
    for name in sorted(cheaper, key=lambda name: min(shares[name].values())):
        alpha = ALPHA / len(cheaper) / run.max_looks
        difference = sides[name].against(sides[leader], alpha=alpha)
        has_failed = (sides[name].failures > sides[leader].failures).any()
        if not has_failed and worst_plausible(difference, run.sign(score), alpha) >= -margin:
            return Saving(name, margin, {kind: share for kind, share in shares[name].items() if share <= _CHEAPER})
    return None


def _costs(run: StoredRun, name: str) -> dict[str, float]:
    """Return a set's size, tokens and time. An unknown cost is 0."""
    eval_set = run.set_named(name)
    return {
        "memory": eval_set.info.weight_bytes if eval_set.info else 0,
        "tokens": fmean([output.prompt_tokens + output.new_tokens for output in run.by_set[name]] or [0]),
        "time": median(eval_set.seconds_alone or [0]),
    }
