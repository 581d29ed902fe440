"""Which set to ship, and how sure that is."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

import pandas as pd

from evals.analysis.findings import COLLAPSE, OVERFIT, Finding, findings_of
from evals.analysis.results import Results
from evals.analysis.statistics import ALPHA, paired
from evals.analysis.voting import Tally, tallies
from evals.scorers import CLEAN
from evals.scorers.judge import PAIRWISE
from handler_core.wording import list_names

_SURE = f"with {1 - ALPHA:.0%} confidence"
_LEVEL = 0.8 * ALPHA  # Student's test only approximates pass or fail, so some of the 5% is held back
_ENDINGS = {
    "equal": "The sets that were left are equal within {margin:g}.",
    "prompts": "The prompts ran out before more could be told.",
    "budget": "The budget ran out before more could be told.",
    "rescored": "The run stopped by another score. To decide by this one, run it again until it is sure.",
}


@dataclass(frozen=True)
class Recommendation:
    leader: str  # what an export ships by default
    is_sure: bool  # whether the leader is shown to be better than another set, or is the only one
    sentence: str
    findings: list[Finding]

    @property
    def set(self) -> str | None:
        return self.leader if self.is_sure else None


def recommend(results: Results, score: str | None = None) -> Recommendation:
    score = results.score_named(score)
    findings = findings_of(results, score)
    # A person's votes say more than the absence of faults, and more than a judge that they have checked.
    votes = [each for each in tallies(results) if score == CLEAN or (score == PAIRWISE and each.corrected)]
    leader, is_sure, sentence = _by_votes(votes, results) if votes else _by_score(results, score, findings)
    if not results.is_finished:
        sentence = "Nothing to recommend yet: the run is not finished, and the order of the sets may still change."
    return Recommendation(leader, is_sure and results.is_finished, sentence, findings)


def _by_score(results: Results, score: str, findings: list[Finding]) -> tuple[str, bool, str]:
    """The leader was picked after looking, so its tests are corrected for every pair, and for every look."""
    scores, sequential = results.per_case(score).dropna(axis=1, how="all"), results.manifest.sequential
    table = results.sign(score) * scores
    dropped = sequential.dropped if sequential and score == results.score_named(None) else {}
    shared = table.drop(columns=list(dropped), errors="ignore").dropna()
    if shared.empty:
        return results.set_names[0], False, "Nothing to recommend: no prompt is scored in every set."
    tests = max(1, len(table.columns) * (len(table.columns) - 1) // 2) * results.looks

    def beats(one: str, other: str) -> bool:
        both = table[[one, other]].dropna()
        difference = paired(both[one], both[other])
        return difference.mean > 0 and difference.p * tests < _LEVEL

    ranked = _ranked(results, shared)
    collapsed, overfitted = ({each.set for each in findings if each.kind == kind} for kind in (COLLAPSE, OVERFIT))
    sound = [name for name in ranked if name not in collapsed and not beats(ranked[0], name)]
    if not sound:
        return (
            ranked[0],
            False,
            f"Ship none of these yet: {ranked[0]} has the best {score}, but it has not learned the task.",
        )
    leader = next((name for name in sound if name not in overfitted and not beats(sound[0], name)), sound[0])
    figure = f"{score} {scores[leader].mean():.3f}"
    if not (others := [name for name in table if name != leader]):
        return leader, True, f"{leader} is the only set: {figure}."

    is_last_left = len(ranked) == 1 and bool(dropped)
    beaten = [name for name in others if is_last_left or beats(leader, name)]
    close = [name for name in others if name not in (*beaten, *dropped, *collapsed, *overfitted)]
    if beaten:
        parts = [f"Ship {leader} ({figure}): it is better than {list_names(beaten)}, {_SURE}."]
        if close:
            parts.append(f"{list_names(close)} may be as good.")
    elif all(
        results.texts[name].equals(results.texts[leader]) and table[name].equals(table[leader]) for name in others
    ):
        parts = [f"Ship any: all sets are the same, and wrote the very same outputs ({figure})."]
    else:
        parts = [f"No set is shown to be better than another. If you must choose now, take {leader} ({figure})."]
    if leader != ranked[0]:
        parts.append(
            f"{ranked[0]} scores as well or better, but has {'collapsed' if ranked[0] in collapsed else 'overfitted'}."
        )
    if sequential and sequential.ending in _ENDINGS:
        parts.append(_ENDINGS[sequential.ending].format(margin=sequential.margin))
    if score == CLEAN:
        parts.append("This counts only faults. For quality, add references, votes or a judge.")
    return leader, bool(beaten), " ".join(parts)


def _ranked(results: Results, table: pd.DataFrame) -> list[str]:
    """The best first. The held-out loss breaks a tie."""
    losses = results.per_case("loss").mean().fillna(0) if "loss" in results.manifest.lower_is_better else {}
    return sorted(table, key=lambda name: (-round(table[name].mean(), 9), losses.get(name, 0)))


def _by_votes(votes: list[Tally], results: Results) -> tuple[str, bool, str]:
    rates: dict[str, list[float]] = defaultdict(list)
    for each in votes:
        rates[each.first].append(each.rate.mean)
        rates[each.second].append(1 - each.rate.mean)
    leader = max(rates, key=lambda name: fmean(rates[name]))
    beaten = [
        loser
        for each in votes
        for winner, loser in [(each.first, each.second) if each.rate.mean > 0.5 else (each.second, each.first)]
        if winner == leader and each.p * len(votes) < ALPHA
    ]
    by = "the judge, corrected by your votes" if any(each.corrected for each in votes) else "your blind votes"
    if beaten:
        parts = [f"Ship {leader}: by {by}, it is better than {list_names(beaten)}, {_SURE}."]
    else:
        parts = [
            f"No set is shown to be better than another. If you must choose now, take {leader}, which leads by {by}."
        ]
    if beaten and (close := [name for name in rates if name not in (leader, *beaten)]):
        parts.append(f"{list_names(close)} may be as good.")
    if unvoted := [name for name in results.set_names if name not in rates]:
        parts.append(f"Too few votes cover {list_names(unvoted)}.")
    return leader, bool(beaten), " ".join(parts)
