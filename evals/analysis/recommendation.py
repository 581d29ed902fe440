"""Decides which set to ship, and how sure that is. `sentences.py` words the decision."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal

from evals.analysis.costs import Saving, cheaper_set
from evals.analysis.evidence import doubts_about
from evals.analysis.findings import finding, findings_of, longer_replies
from evals.analysis.verdicts import Standings
from evals.analysis.voting import Tally, tallies
from evals.runs.stored import StoredRun
from evals.statistics.intervals import ALPHA, Estimate
from evals.types.notes import Note
from evals.types.records import Evidence, Sequential
from handler_core.params import BASE
from handler_core.wording import list_names

SHIP_NONE = ("unfinished", "unscored", "unasked", "unlearned", "all_wrong", "worse", "few_votes")
_VOTES_TO_LEAD = 10  # on a pair of sets, unless fewer show a winner already
DOUBTS = ("weak_scorer", "regression", "failures", "unreadable")
_SYMPTOMS = ("weak_scorer", "same_score", "cut_off")  # of a prompt that asks for nothing
Outcome = Literal[
    "unfinished", "unscored", "unasked", "unlearned", "all_wrong",
    "only_set", "better", "same", "level", "cut_off", "no_best", "none_better",
    "good_enough", "worse", "open", "floor", "few_votes",
]  # fmt: skip


@dataclass(frozen=True)
class FloorStanding:
    """The best language model against the set `no_llm`."""

    model: str
    model_mean: float
    floor_mean: float
    is_ahead: bool
    is_shown: bool  # the difference is more than chance
    is_useful: bool  # the floor has learned something
    is_classifier: bool

    @property
    def is_rival(self) -> bool:
        return self.is_useful and not (self.is_ahead and self.is_shown)


@dataclass(frozen=True)
class Recommendation:
    outcome: Outcome
    leader: str  # what an export ships by default
    findings: list[Note]
    score: str = ""
    mean: float = math.nan
    evidence: Evidence | Literal["votes", "checked_judge"] = "unknown"
    beaten: list[str] = field(default_factory=list)
    close: list[str] = field(default_factory=list)  # that may be as good
    unscored: list[str] = field(default_factory=list)
    sample: Estimate | None = None  # that the win rests on
    limits: list[str] = field(default_factory=list)  # how the token limit bears on the lead
    saving: Saving | None = None
    shared_prompts: int = 0  # that all sets have a score on
    passed_over: tuple[str, Literal["collapse", "gone", "overfit"]] | None = None  # a set that scores as well, and why
    is_gone: bool = False  # the leader's weights are
    sequential: Sequential | None = None
    # Where the question is whether the leader can replace the baseline:
    baseline: tuple[str, float] = ("", math.nan)  # its name and its score
    margin: float | None = None
    exceptions: list[str] = field(default_factory=list)  # the slices and fields on which it is further behind
    more_prompts: int | None = None  # that would settle it

    floor: FloorStanding | None = None

    @property
    def is_sure(self) -> bool:
        if self.floor and self.floor.is_rival and self.margin is None:
            return self.outcome == "floor" and self.floor.is_shown
        return self.outcome in ("better", "only_set", "good_enough")

    @property
    def may_ship(self) -> bool:
        return self.outcome not in SHIP_NONE

    @property
    def doubts(self) -> list[str]:
        """The kinds of findings that stand against the leader."""
        return [*{note.kind: None for note in self.findings if note.set == self.leader and note.kind in DOUBTS}]


def recommend(run: StoredRun, score: str | None = None) -> Recommendation:
    score = run.score_named(score)
    findings, evidence = findings_of(run, score), run.scores[run.of_rows(score)].evidence
    # A person's votes say more than the absence of faults, and more than a judge that they have checked.
    votes = [
        tally for tally in tallies(run) if evidence == "faults" or (evidence == "preference" and tally.checks_judge)
    ]
    decided = _by_votes(run, votes, findings) if votes else replace(_by_score(run, score, findings), evidence=evidence)
    return replace(decided, score=score, outcome=decided.outcome if run.is_finished else "unfinished")


def _by_score(run: StoredRun, score: str, findings: list[Note]) -> Recommendation:
    def none(outcome: Outcome, name: str) -> Recommendation:
        return Recommendation(outcome, name, findings + doubts_about(run, score, name, []))

    table, standings = run.per_case(score).dropna(axis=1, how="all"), Standings(run, score)
    beats = standings.beats
    if (shared := table.drop(columns=list(standings.dropped), errors="ignore").dropna()).empty:
        return none("unscored", run.set_names[0])
    means = run.sign(score) * run.means(score, shared.index)
    losses = run.per_case(loss).mean().fillna(math.inf) if (loss := run.score_by("likelihood")) else {}
    ranked = sorted(shared.columns, key=lambda name: (-round(means[name], 9), losses.get(name, 0)))
    best, gone = ranked[0], {name for name in ranked if run.set_named(name).is_gone}
    collapsed, overfitted, unasked = (
        {note.set for note in findings if note.kind == kind} for kind in ("collapse", "overfit", "no_instruction")
    )
    if best in unasked:
        found = none("unasked", best)
        causes = sorted(found.findings, key=lambda note: note.kind != "no_instruction")
        return replace(found, findings=[note for note in causes if note.kind not in _SYMPTOMS])
    sound = [name for name in ranked if name not in collapsed and not beats(best, name)]
    saved = [name for name in ranked if name not in (*collapsed, *gone)]
    if sound and gone and {*saved} - {BASE}:
        sound = [name for name in saved if not beats(saved[0], name)]
    if best in collapsed:  # then one that scores nothing, or was never told the task, has learned no more
        sound = [name for name in sound if name not in unasked and means[name]]
    if not sound:
        return none("unlearned", best)

    leader = next((name for name in sound if name not in overfitted and not beats(sound[0], name)), sound[0])
    others = [name for name in table if name != leader]
    beaten = [name for name in others if beats(leader, name)]
    decided = Recommendation(
        "better" if beaten else "only_set",
        leader,
        findings + doubts_about(run, score, leader, beaten),
        mean=run.means(score)[leader],
        unscored=[name for name in run.set_names if name not in table],
    )
    if not others:
        return decided
    if cut_off := {name: cause for name in others if (cause := standings.cut_off(leader, name))}:
        claim = f"{' '.join(cut_off.values())} That explains the lead of {leader}."
        note = replace(finding("cut_off", leader, claim, longer_replies(run, cut_off)), hinted_sets=(*cut_off,))
        return replace(decided, outcome="cut_off", findings=[*decided.findings, note], limits=[*cut_off.values()])

    outcome: Outcome = "better"
    are_same = all(run.texts[name].equals(run.texts[leader]) and table[name].equals(table[leader]) for name in others)
    if not beaten and are_same and not decided.doubts:
        outcome = "all_wrong" if run.sign(score) > 0 and not table[leader].any() else "same"
    elif not beaten:
        first, *later = run.set_names
        outcome = "no_best" if any(beats(first, name) or beats(name, first) for name in later) else "none_better"
    may_save = run.scores[run.of_rows(score)].evidence not in ("faults", "overlap") and not decided.doubts
    caveats = {name: caveat for name in beaten if (caveat := standings.caveat(leader, name))}
    alike = [f"The same holds for {list_names([*caveats][1:])}."] if len(caveats) > 1 else []
    rivals = [name for name in others if name not in (*collapsed, *unasked)]
    return replace(
        decided,
        outcome=outcome,
        beaten=beaten,
        close=[name for name in others if name not in (*beaten, *standings.dropped, *collapsed, *overfitted, *gone)],
        sample=standings.sides[leader].against(standings.sides[beaten[0]]) if beaten else None,
        limits=[*caveats.values()][:1] + alike,
        saving=cheaper_set(run, score, standings.sides, leader, rivals, run.spec.equal_within) if may_save else None,
        shared_prompts=len(shared),
        passed_over=None
        if leader == best
        else (best, "collapse" if best in collapsed else "gone" if best in gone else "overfit"),
        is_gone=leader in gone,
        sequential=run.manifest.sequential,
    )


def _by_votes(run: StoredRun, votes: list[Tally], findings: list[Note]) -> Recommendation:
    """Rank the sets by the pairs that they are shown to win, and then by their win rates."""
    shown = [tally for tally in votes if tally.p * len(votes) < ALPHA]
    enough = [tally for tally in votes if tally in shown or len(tally.points) >= _VOTES_TO_LEAD]
    rates: dict[str, list[float]] = defaultdict(list)
    for tally in enough or [max(votes, key=lambda tally: len(tally.points))]:
        rates[tally.first].append(tally.rate.mean)
        rates[tally.second].append(1 - tally.rate.mean)
    wins, losses = (Counter(tally.ranking[side] for tally in shown) for side in (0, 1))
    leader = max(rates, key=lambda name: (-losses[name], wins[name], fmean(rates[name])))
    if not enough:
        return Recommendation("few_votes", leader, findings, evidence="votes")
    beaten = [tally.ranking[1] for tally in shown if tally.ranking[0] == leader]
    is_corrected = any(tally.corrected for tally in enough if leader in tally.ranking)
    return Recommendation(
        "better" if beaten else "level" if math.isclose(fmean(rates[leader]), 0.5) else "none_better",
        leader,
        findings,
        evidence="checked_judge" if is_corrected else "votes",
        beaten=beaten,
        close=[name for name in rates if name not in (leader, *beaten)],
        unscored=[name for name in run.set_names if name not in rates],
    )
