"""Which set to ship, and how sure that is."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean

import pandas as pd

from evals.analysis.costs import cheaper_set
from evals.analysis.evidence import FAILURES, REGRESSION, UNREADABLE, WEAK_SCORER, doubts_about
from evals.analysis.findings import COLLAPSE, CUT_OFF, OVERFIT, UNASKED, Finding, finding, findings_of
from evals.analysis.results import Results
from evals.analysis.statistics import ALPHA
from evals.analysis.verdicts import Standings, sample_size
from evals.analysis.voting import Tally, tallies
from handler_core.errors import RequestError
from handler_core.params import BASE
from handler_core.wording import Hint, counted, list_names

_SURE = f"with {1 - ALPHA:.0%} confidence"
_NOTHING, _NONE = "Nothing to recommend", "Ship none"
_DOUBTS = {
    WEAK_SCORER: "the score may not measure what you want",
    REGRESSION: "it has lost a class, a slice or a check",
    FAILURES: "it failed on prompts that its score leaves out",
    UNREADABLE: "unclear replies could change that",
}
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
    may_ship: bool = True  # false where the sentence says to ship none

    @property
    def is_clean(self) -> bool:
        """Whether the leader is sure, and has passed all checks."""
        return self.is_sure and not any(found.set == self.leader and found.kind in _DOUBTS for found in self.findings)

    @property
    def set(self) -> str | None:
        return self.leader if self.is_sure else None


def recommend(results: Results, score: str | None = None) -> Recommendation:
    score = results.score_named(score)
    findings = findings_of(results, score)
    # A person's votes say more than the absence of faults, and more than a judge that they have checked.
    evidence = results.scores[results.of_rows(score)].evidence
    votes = [
        tally for tally in tallies(results) if evidence == "faults" or (evidence == "preference" and tally.corrected)
    ]
    leader, is_sure, sentence = _by_votes(votes, results) if votes else _by_score(results, score, findings)
    if not results.is_finished:
        sentence = "Nothing to recommend yet: the run is not finished, and the order of the sets may still change."
    may_ship = not sentence.startswith((_NOTHING, _NONE))
    return Recommendation(leader, is_sure and results.is_finished, sentence, findings, may_ship)


def set_to_ship(results: Results, score: str | None = None) -> Recommendation:
    """Return the recommendation, or raise where it is to ship none."""
    if not (recommendation := recommend(results, score)).may_ship:
        raise RequestError(recommendation.sentence, hint=Hint("Export one anyway", "set", (recommendation.leader,)))
    return recommendation


def findings_on(results: Results, name: str, score: str | None = None) -> list[Finding]:
    """Those on the whole run and on this set, which need not be the leader."""
    recommendation, score = recommend(results, score), results.score_named(score)
    findings = recommendation.findings
    if name != recommendation.leader:
        findings = findings_of(results, score) + doubts_about(results, score, name, [])
    return [found for found in findings if found.set in (name, None)]


def _by_score(results: Results, score: str, findings: list[Finding]) -> tuple[str, bool, str]:
    """Adds the doubts about the leader to the findings."""
    table, sequential = results.per_case(score).dropna(axis=1, how="all"), results.manifest.sequential
    evidence = results.scores[results.of_rows(score)].evidence
    standings = Standings(results, score)
    beats, dropped = standings.beats, standings.dropped
    shared = table.drop(columns=list(dropped), errors="ignore").dropna()
    if shared.empty:
        findings += doubts_about(results, score, results.set_names[0], [])
        return results.set_names[0], False, "Nothing to recommend: no prompt is scored in every set."
    ranked = _ranked(results, results.sign(score) * results.means(score, shared.index)[shared.columns])
    collapsed, overfitted, unasked = (
        {finding.set for finding in findings if finding.kind == kind} for kind in (COLLAPSE, OVERFIT, UNASKED)
    )
    if ranked[0] in unasked:
        findings += doubts_about(results, score, ranked[0], [])
        return ranked[0], False, "Nothing to recommend yet: the prompt never asks for a class."
    sound = [name for name in ranked if name not in collapsed and not beats(ranked[0], name)]
    gone = {name for name in ranked if results.set_named(name).is_gone}
    saved = [name for name in ranked if name not in (*collapsed, *gone)]
    if sound and gone and {*saved} - {BASE}:
        sound = [name for name in saved if not beats(saved[0], name)]
    if not sound:
        findings += doubts_about(results, score, ranked[0], [])
        return (
            ranked[0],
            False,
            f"Ship none of these yet: {ranked[0]} scores best by {score}, but it has not learned the task.",
        )
    leader = next((name for name in sound if name not in overfitted and not beats(sound[0], name)), sound[0])
    figure = f"{score} {results.means(score)[leader]:.3f}"
    others = [name for name in table if name != leader]
    beaten = [name for name in others if beats(leader, name)]
    findings += (doubts := doubts_about(results, score, leader, beaten))
    if not others:
        return (
            leader,
            True,
            f"{leader} is the only set{'' if len(results.set_names) == 1 else ' with a score'}: {figure}.",
        )
    cut_off = {name: cause for name in others if (cause := standings.cut_off(leader, name))}
    close = [name for name in others if name not in (*beaten, *dropped, *collapsed, *overfitted, *gone, *cut_off)]
    against = [*dict.fromkeys(_DOUBTS[found.kind] for found in doubts if found.set == leader)]
    if cut_off:
        limit = max(output.new_tokens for name in cut_off for output in results.by_set[name])
        remedy = Hint("Allow longer replies", "max_new_tokens", (max(2 * limit, 1024),))
        claim = f"{' '.join(cut_off.values())} That explains the lead of {leader}."
        findings.append(replace(finding(results, CUT_OFF, leader, claim, remedy), faulty_sets=(*cut_off,)))
        sentence = (
            f"No set is shown to be the best: {leader} scores highest ({figure}), but {' '.join(cut_off.values())}"
        )
        return leader, False, sentence
    if beaten:
        losers = list_names(beaten)
        if evidence == "overlap":
            parts = [f"{leader} leads in word overlap ({figure}), ahead of {losers}. Its meaning is not checked."]
        elif against:
            parts = [f"{leader} scores higher than {losers} ({figure}), but {', and '.join(against)}."]
        else:
            parts = [f"Ship {leader} ({figure}): it is better than {losers}, {_SURE}."]
        if (
            evidence_size := standings.sides[leader].against(standings.sides[beaten[0]])
        ).clusters < evidence_size.count:
            parts.append(f"That rests on {sample_size(evidence_size)}.")
        parts += filter(None, (standings.caveat(leader, name) for name in beaten))
        if close:
            parts.append(f"{list_names(close)} may be as good.")
    elif not against and all(
        results.texts[name].equals(results.texts[leader]) and table[name].equals(table[leader]) for name in others
    ):
        is_all_wrong = results.sign(score) > 0 and not table[leader].any()
        advice = "Ship none of these yet" if is_all_wrong else "Ship any"
        parts = [f"{advice}: all sets are the same, and wrote the very same outputs ({figure})."]
    else:
        first = results.set_names[0]
        has_loser = any(beats(first, name) or beats(name, first) for name in results.set_names[1:])
        claim = "No set is shown to be the best." if has_loser else "No set is shown to be better than another."
        parts = [f"{claim} If you must choose now, take {leader} ({figure})."]
    if evidence not in ("faults", "overlap") and not against:
        candidates = [name for name in others if name not in (*collapsed, *unasked)]
        parts += filter(None, [cheaper_set(results, score, standings.sides, leader, candidates)])
    if any(found.kind == FAILURES for found in doubts):
        parts.append(f"The sets are ranked on the {counted(len(shared), 'prompt')} on which none failed.")
    if leader != ranked[0]:
        fault = "has collapsed" if ranked[0] in collapsed else "is not saved" if ranked[0] in gone else "has overfitted"
        parts.append(f"{ranked[0]} scores as well or better, but {fault}.")
    elif leader in gone:
        parts.append("Its weights are not saved on this machine.")
    if sequential and sequential.ending in _ENDINGS:
        parts.append(_ENDINGS[sequential.ending].format(margin=sequential.margin))
    if evidence == "faults":
        parts.append("This counts only faults. For quality, add references, votes or a judge.")
    return leader, bool(beaten), " ".join(parts)


def _ranked(results: Results, means: pd.Series) -> list[str]:
    """The best first. The held-out loss breaks a tie."""
    losses = results.per_case(loss).mean().fillna(math.inf) if (loss := results.score_by("likelihood")) else {}
    return sorted(means.index, key=lambda name: (-round(means[name], 9), losses.get(name, 0)))


def _by_votes(votes: list[Tally], results: Results) -> tuple[str, bool, str]:
    rates: dict[str, list[float]] = defaultdict(list)
    for tally in votes:
        rates[tally.first].append(tally.rate.mean)
        rates[tally.second].append(1 - tally.rate.mean)
    leader = max(rates, key=lambda name: fmean(rates[name]))
    beaten = [tally.ranking[1] for tally in votes if tally.ranking[0] == leader and tally.p * len(votes) < ALPHA]
    by = "the judge, corrected by your votes" if any(tally.corrected for tally in votes) else "your blind votes"
    if beaten:
        parts = [f"Ship {leader}: by {by}, it is better than {list_names(beaten)}, {_SURE}."]
    elif math.isclose(fmean(rates[leader]), 0.5):
        parts = [f"The sets are level by {by}."]
    else:
        parts = [
            f"No set is shown to be better than another. If you must choose now, take {leader}, which leads by {by}."
        ]
    if beaten and (close := [name for name in rates if name not in (leader, *beaten)]):
        parts.append(f"{list_names(close)} may be as good.")
    if unvoted := [name for name in results.set_names if name not in rates]:
        parts.append(f"Too few votes cover {list_names(unvoted)}.")
    return leader, bool(beaten), " ".join(parts)
