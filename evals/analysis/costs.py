"""Whether a cheaper set is good enough."""

from statistics import fmean, median

from evals.analysis.elimination import DEFAULT_MARGIN
from evals.analysis.results import Results
from evals.analysis.statistics import ALPHA, worst_plausible
from evals.analysis.verdicts import Side

_CHEAPER, _DEARER = 0.8, 1.2  # times the leader's cost


def cheaper_set(results: Results, score: str, sides: dict[str, Side], leader: str, others: list[str]) -> str:
    """A sentence on the cheapest of the others that is shown to be within the margin of the leader, if any is."""
    margin = DEFAULT_MARGIN if (stated := results.manifest.spec.get("margin")) is None else stated
    leaders = _costs(results, leader)
    shares = {
        name: {kind: cost / leaders[kind] for kind, cost in _costs(results, name).items() if cost and leaders[kind]}
        for name in others
    }
    cheaper = [
        name
        for name, found in shares.items()
        if found and min(found.values()) <= _CHEAPER and max(found.values()) <= _DEARER
    ]
    for name in sorted(cheaper, key=lambda name: min(shares[name].values())):
        alpha = ALPHA / len(cheaper) / results.max_looks
        difference = sides[name].against(sides[leader], alpha=alpha)
        has_failed = (sides[name].failures > sides[leader].failures).any()
        if not has_failed and worst_plausible(difference, results.sign(score), alpha) >= -margin:
            savings = " and ".join(
                f"{share:.0%} of its {kind}" for kind, share in shares[name].items() if share <= _CHEAPER
            )
            return f"{name} is good enough: it is shown to be within {margin:g} of {leader}, at {savings}."
    return ""


def _costs(results: Results, name: str) -> dict[str, float]:
    """0 where one is not known."""
    eval_set = results.set_named(name)
    return {
        "memory": eval_set.info.weight_bytes if eval_set.info else 0,
        "tokens": fmean([output.prompt_tokens + output.new_tokens for output in results.by_set[name]] or [0]),
        "time": median(eval_set.seconds_alone or [0]),
    }
