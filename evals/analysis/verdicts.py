"""Which set is better, in a sentence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import pandas as pd

from evals.runs.room import loops
from evals.runs.stored import StoredRun
from evals.runs.tasks import has_stated_limit
from evals.statistics.bootstrap import RowCounts
from evals.statistics.intervals import ALPHA, Difference, Estimate, holm, paired, prompts_needed, worst_plausible
from evals.types.notes import Note
from evals.types.outputs import Output
from evals.types.sets import sent_fields
from handler_core.errors import RequestError
from handler_core.wording import Hint, counted, list_names

_FEW_CLUSTERS = 6  # more prompts in these would show nothing
_SMALL_DIFFERENCE = 0.02  # what to size a study for, when none was seen
CUT_OFFS = {
    "thinking": "while it was still thinking",
    "unstated": "by a token limit that nobody stated",
    "stated": "by the max_new_tokens that it was given",
}
_UNFAIR = ("thinking", "unstated")
LEVEL = 0.8 * ALPHA  # Student's test only approximates pass or fail, so some of the 5% is held back


@dataclass(frozen=True)
class Verdict:
    candidate: str
    baseline: str
    score: str
    difference: Difference
    p: float  # after Holm's correction
    comparisons: int
    set: str = ""  # the candidate's name in its own run
    sign: int = 1  # -1 where a lower score is better
    is_same: bool = False  # both wrote the very same outputs
    is_shown: bool = False  # the difference is more than chance
    new_failures: int = 0  # prompts on which the candidate failed, and the baseline did not
    old_failures: int = 0  # the other way round
    baseline_set: str = ""  # the baseline's name in its own run

    cut_off: str = ""  # why the token limit leaves the difference open
    caveat: str = ""  # the stated limit that the difference rests on

    @property
    def outcome(self) -> Literal["better", "worse", "unclear", "same"]:
        if self.is_same:
            return "same"
        return "unclear" if not self.is_shown else "better" if self.sign * self.difference.mean > 0 else "worse"

    @property
    def sentence(self) -> str:
        failures = {self.candidate: self.new_failures, self.baseline: self.old_failures}
        left_out = [
            f"{counted(count, 'prompt')} on which only {name} failed" for name, count in failures.items() if count
        ]
        parts = [self._claim, self.caveat, f"That leaves out {' and '.join(left_out)}." if left_out else ""]
        return " ".join(filter(None, parts))

    @property
    def _claim(self) -> str:
        pair, difference = f"{self.candidate} against {self.baseline}", self.difference
        if self.is_same:
            return f"{self.candidate} is the same as {self.baseline}: they wrote the very same outputs."
        if self.outcome != "unclear":
            return f"{self.candidate} is {self.outcome} than {self.baseline}."
        if self.cut_off:
            return f"{pair}: cannot tell yet: {self.cut_off}"
        if difference.count < 2:
            return f"{pair}: cannot tell yet: fewer than two prompts are scored in both."
        if difference.clusters < min(_FEW_CLUSTERS, difference.count):
            return (
                f"{pair}: cannot tell yet: the prompts make only {counted(difference.clusters, 'cluster')}, since they "
                "share their text. If that is only an instruction, set the option cluster to none."
            )
        more = prompts_needed(difference, abs(difference.mean) or _SMALL_DIFFERENCE, self.comparisons)
        size = "this difference" if difference.mean else f"a difference of {_SMALL_DIFFERENCE}"
        return f"{pair}: cannot tell yet: about {more:,} more prompts would show {size}, if it is real."

    @property
    def figures(self) -> str:
        difference = self.difference
        if difference.clusters < 2:
            return ""
        p = "p < 0.001" if self.p < 0.001 else f"p = {self.p:.3f}"
        if self.comparisons > 1:
            p += " after Holm's correction"
        if self.p < ALPHA and not (self.is_shown or self.cut_off):
            p += ", which is too close to call"
        return (
            f"{self.score} {difference.mean:+.3f} (95%: {difference.low:+.3f} to {difference.high:+.3f}) "
            f"on {sample_size(difference)}; {p}"
        )

    def for_margin(self) -> "Verdict":
        """Widen the interval by the losses that unseen prompts may have, which "no worse" must allow for."""
        if (difference := self.difference).clusters < 2:
            return self
        worst = self.sign * worst_plausible(difference, self.sign)
        return replace(
            self, difference=replace(difference, low=min(difference.low, worst), high=max(difference.high, worst))
        )


def sample_size(estimate: Estimate) -> str:
    in_clusters = f" in {counted(estimate.clusters, 'cluster')}" if estimate.clusters < estimate.count else ""
    return counted(estimate.count, "prompt") + in_clusters


@dataclass(frozen=True)
class Side:
    """The results of one set, keyed so that its rows pair with those of another."""

    label: str
    name: str  # in its own run
    scores: pd.Series
    texts: pd.Series
    failures: pd.Series
    counts: RowCounts | None  # where a metric of all rows decides
    clusters: pd.Series
    cut_offs: pd.DataFrame  # for each of CUT_OFFS, the share of a row's replies that the limit ended so

    def against(self, baseline: "Side", *, is_share: bool = False, alpha: float = ALPHA) -> Difference:
        if self.counts and baseline.counts:
            return self.counts.against(baseline.counts, alpha)
        return paired(
            self.scores, baseline.scores.reindex(self.scores.index), self.clusters, is_share=is_share, alpha=alpha
        )

    def limit_explains(self, winner: "Side", kinds: Sequence[str], level: float) -> str:
        """Name this side's cut-off replies of these kinds, if the win is gone once they do as well as the winner's."""
        cut_off = self.cut_offs[[*kinds]].sum(axis=1)
        theirs = winner.scores.reindex(self.scores.index)
        if not (lost := (theirs - self.scores).clip(lower=0) * (cut_off > 0)).any():
            return ""
        difference = paired(theirs, self.scores + lost.clip(upper=cut_off * max(1, lost.max())), self.clusters)
        if difference.mean > 0 and difference.p < level:
            return ""
        ways = [
            f"on {counted(count, 'prompt')} {CUT_OFFS[kind]}"
            for kind in kinds
            if (count := (self.cut_offs[kind] > 0).sum())
        ]
        return f"{self.label} was cut off {', and '.join(ways)}."


def sides_of(run: StoredRun, score: str, keys: dict[str, str] | None = None, prefix: str = "") -> dict[str, Side]:
    """Return each set's side. Rows are known by their ids, or else by these keys."""
    unseen, seen = run.unseen, run.manifest.train_overlap
    keys = {id: id for id in unseen} if keys is None else {id: key for id, key in keys.items() if id not in seen}
    scores, failures = (table.groupby(keys).mean() for table in (run.per_case(score), run.failures(score)))
    texts, clusters = run.texts.groupby(keys).first(), run.clusters.groupby(keys).first()
    counts = {name: run.counts(score, name).keyed(keys) for name in run.set_names if score in run.metrics}
    kinds = {
        output.place: _cut_off_kind(run, output, score) for output in run.outputs if output.finish_reason == "length"
    }
    cut_offs = {
        kind: run.share(lambda output, kind=kind: kinds.get(output.place) == kind).groupby(keys).mean()  # type: ignore[misc]
        for kind in {*kinds.values()} & CUT_OFFS.keys()
    }
    return {
        name: Side(
            prefix + name,
            name,
            scores[name],
            texts[name],
            failures[name],
            counts.get(name),
            clusters.reindex(scores.index),
            pd.DataFrame({kind: table[name] for kind, table in cut_offs.items()}, scores.index).reindex(
                columns=[*CUT_OFFS]
            ),
        )
        for name in run.set_names
    }


def _cut_off_kind(run: StoredRun, output: Output, score: str) -> str:
    """A reply that loops would end under no limit, and a likelihood does not depend on the reply."""
    if run.sign(score) < 0 or loops(output):
        return ""
    if output.turns[-1].is_unfinished:
        return "thinking"
    return "stated" if has_stated_limit(run.cases[output.case_id], run.set_named(output.set)) else "unstated"


class Standings:
    """The pairs of sets in which one is shown to beat the other.

    The verdicts and the recommendation both ask here, so they agree.
    """

    def __init__(self, run: StoredRun, score: str) -> None:
        self.sides, self._sign = sides_of(run, score), run.sign(score)
        self._first, sequential = run.set_names[0], run.manifest.sequential
        self._against_first = {verdict.set: verdict for verdict in _against(run, score, self.sides, self._first)}
        self._tests = max(1, math.comb(run.per_case(score).count().astype(bool).sum(), 2)) * run.max_looks
        self.dropped = sequential.dropped if sequential and score == run.deciding else {}

    def beats(self, one: str, other: str) -> bool:
        """Tell whether one set is shown to beat another.

        Comparisons with the first set were planned. Other pairs are picked after looking, so all pairs count.
        """
        is_last_left = one not in self.dropped and len(self.dropped) == len(self.sides) - 1
        if one == other:
            return False
        difference = self.sides[one].against(self.sides[other])
        if not self._sign * difference.mean > 0 or self.cut_off(one, other):
            return False
        if self.dropped.get(other) == one or is_last_left:
            return True
        if self._first in (one, other):
            return self._against_first[other if one == self._first else one].is_shown
        return difference.p * self._tests < LEVEL

    def cut_off(self, one: str, other: str) -> str:
        """Say how the token limit explains that `one` scores significantly higher, if it does."""
        winner, loser = self.sides[one], self.sides[other]
        cause = loser.limit_explains(winner, _UNFAIR, LEVEL)
        return cause if cause and (difference := winner.against(loser)).mean > 0 and difference.p < LEVEL else ""

    def caveat(self, one: str, other: str) -> str:
        return _caveat(self.sides[one], self.sides[other])


def _caveat(winner: Side, loser: Side) -> str:
    cause = loser.limit_explains(winner, [*CUT_OFFS], LEVEL)
    return cause and f"That rests on the token limit: {cause}"


def within(
    run: StoredRun, score: str | None = None, baseline: str | None = None, only: str | None = None
) -> list[Verdict]:
    """Compare each set with the baseline, which is the first set unless one is named."""
    score, baseline = run.score_named(score), run.set_named(baseline).name
    if only:
        sides = sides_of(run, score)
        return _against(run, score, {name: sides[name] for name in (baseline, run.set_named(only).name)}, baseline)
    standings = Standings(run, score)
    return [
        replace(verdict, is_shown=standings.beats(verdict.set, baseline) or standings.beats(baseline, verdict.set))
        for verdict in _against(run, score, standings.sides, baseline)
    ]


def _against(run: StoredRun, score: str, sides: dict[str, Side], baseline: str) -> list[Verdict]:
    pairs = [(side, sides[baseline]) for name, side in sides.items() if name != baseline]
    return _verdicts(pairs, score, run.sign(score), run.max_looks)


def between(
    old: StoredRun, new: StoredRun, score: str | None = None, baseline: str | None = None, only: str | None = None
) -> list[Verdict]:
    """The new run's sets against the old run's of the same name, or against one baseline. Rows pair by content."""
    score = new.score_named(old.score_named(score))
    rules = [{spec for spec in run.scorer_specs if spec.startswith(f"{score}:")} for run in (old, new)]
    if all(rules) and rules[0] != rules[1]:
        one, other = map(list_names, rules)
        raise RequestError(f"{old.name} was scored by {one}, and {new.name} by {other}. Rescore one of them.")
    labels = (old.name, new.name) if old.name != new.name else ("old", "new")
    before, after = (
        sides_of(run, score, keys, f"{label}/")
        for run, keys, label in zip((old, new), pairing(old, new), labels, strict=True)
    )
    names = [new.set_named(only).name] if only else new.set_names
    pairs = {name: name for name in names if name in old.set_names and not baseline}
    pairs = pairs or dict.fromkeys(names, old.set_named(baseline).name)
    compared = [(after[name], before[base]) for name, base in pairs.items()]
    return _verdicts(compared, score, new.sign(score), max(old.max_looks, new.max_looks))


def left_out(old: StoredRun, new: StoredRun, verdicts: list[Verdict], names: list[str]) -> list[Note]:
    """Notes on the prompts, and on those of the named sets, that `between` did not cover."""
    notes = []
    if (count := min(verdict.difference.count for verdict in verdicts)) < len({*pairing(old, new)[1].values()}):
        notes.append(
            Note(
                f"Only {count:,} of the {len(new.cases):,} prompts of {new.name} pair with a scored one of {old.name}."
            )
        )
    if alone := [name for name in names if name not in {verdict.set for verdict in verdicts}]:
        text = f"Not compared, since {old.name} has no set of that name: {list_names(alone)}."
        notes.append(Note(text, Hint("Compare them all against one", "baseline")))
    return notes


def pairing(old: StoredRun, new: StoredRun) -> list[dict[str, str]]:
    """Return, for each run, each case's id to a key that its partner has too: its input.

    One file may hold as its input what the other run made by a template. Then the prompts pair as they were sent.
    """
    cases = [next(iter(run.cases.values())) for run in (old, new)]
    fields = [
        name for name in sent_fields([*old.sets, *new.sets]) if all(case.column(name) is not None for case in cases)
    ]
    for identity in (lambda run, case: case.identity(fields), lambda run, case: run.as_sent(case.id).identity()):
        keys = [{id: identity(run, case) for id, case in run.cases.items()} for run in (old, new)]
        if {*keys[0].values()} & {*keys[1].values()}:
            return keys
    raise RequestError("The two runs have no prompt in common.")


def _in_both(values: pd.Series, others: pd.Series) -> Any:
    return pd.concat([values, others], axis=1).dropna().to_numpy().T


def _verdicts(pairs: list[tuple[Side, Side]], score: str, sign: int, max_looks: int) -> list[Verdict]:
    differences = [side.against(baseline, is_share=sign > 0, alpha=ALPHA / max_looks) for side, baseline in pairs]
    adjusted = holm([min(1.0, difference.p * max_looks) for difference in differences])
    verdicts = []
    for (side, baseline), difference, p in zip(pairs, differences, adjusted, strict=True):
        failed, baseline_failed = _in_both(side.failures, baseline.failures)
        new_failures, old_failures = int((failed > baseline_failed).sum()), int((failed < baseline_failed).sum())
        shared = _in_both(side.scores, baseline.scores), _in_both(side.texts, baseline.texts)
        is_same = all(len(one) and (one == other).all() for one, other in shared) and not (new_failures or old_failures)
        winner, loser = (side, baseline) if difference.mean > 0 else (baseline, side)
        cut_off = loser.limit_explains(winner, _UNFAIR, LEVEL) if p < LEVEL else ""
        verdicts.append(
            Verdict(
                side.label,
                baseline.label,
                score,
                difference,
                p,
                comparisons=len(pairs),
                set=side.name,
                sign=sign,
                is_same=bool(is_same),
                is_shown=p < LEVEL and not cut_off,
                cut_off=cut_off,
                caveat=_caveat(winner, loser) if p < LEVEL and not cut_off else "",
                new_failures=new_failures,
                old_failures=old_failures,
                baseline_set=baseline.name,
            )
        )
    return verdicts
