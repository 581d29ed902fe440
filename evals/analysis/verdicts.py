"""Which set is better, in a sentence."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import pandas as pd

from evals.analysis.metrics import RowCounts
from evals.analysis.results import Results
from evals.analysis.statistics import ALPHA, Difference, holm, paired, prompts_needed
from evals.types.cases import Case
from evals.types.notes import Note
from handler_core.errors import RequestError
from handler_core.wording import Hint, counted, list_names

_SMALL_DIFFERENCE = 0.02  # what to size a study for, when none was seen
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
        return self._claim + (f" That leaves out {' and '.join(left_out)}." if left_out else "")

    @property
    def _claim(self) -> str:
        pair, difference = f"{self.candidate} against {self.baseline}", self.difference
        if self.is_same:
            return f"{self.candidate} is the same as {self.baseline}: they wrote the very same outputs."
        if self.outcome != "unclear":
            return f"{self.candidate} is {self.outcome} than {self.baseline}."
        if difference.count < 2:
            return f"{pair}: cannot tell yet: fewer than two prompts are scored in both."
        more = prompts_needed(difference, abs(difference.mean) or _SMALL_DIFFERENCE, self.comparisons)
        size = "this difference" if difference.mean else f"a difference of {_SMALL_DIFFERENCE}"
        return f"{pair}: cannot tell yet: about {more:,} more prompts would show {size}, if it is real."

    @property
    def figures(self) -> str:
        difference = self.difference
        if difference.count < 2:
            return ""
        p = "p < 0.001" if self.p < 0.001 else f"p = {self.p:.3f}"
        if self.comparisons > 1:
            p += " after Holm's correction"
        if self.p < ALPHA and not self.is_shown:
            p += ", which is too close to call"
        return (
            f"{self.score} {difference.mean:+.3f} (95%: {difference.low:+.3f} to {difference.high:+.3f}) "
            f"on {counted(difference.count, 'prompt')}; {p}"
        )


@dataclass(frozen=True)
class Side:
    """One set's results, by a key that pairs its rows with another's."""

    label: str
    name: str  # in its own run
    scores: pd.Series
    texts: pd.Series
    failures: pd.Series
    counts: RowCounts | None  # where a metric of all rows decides

    def against(self, baseline: "Side", *, is_share: bool = False, alpha: float = ALPHA) -> Difference:
        if self.counts and baseline.counts:
            return self.counts.against(baseline.counts, alpha)
        return paired(*_in_both(self.scores, baseline.scores), is_share=is_share, alpha=alpha)


def sides_of(results: Results, score: str, keys: dict[str, str] | None = None, prefix: str = "") -> dict[str, Side]:
    """By set. Rows are known by their ids, or else by these keys."""
    scores, texts, failures = results.per_case(score), results.texts, results.failures(score)
    counts = {name: results.counts(score, name) for name in results.set_names if score in results.metrics}
    if keys is not None:
        scores, texts, failures = (
            scores.groupby(keys).mean(),
            texts.groupby(keys).first(),
            failures.groupby(keys).mean(),
        )
        counts = {name: rows.keyed(keys) for name, rows in counts.items()}
    return {
        name: Side(prefix + name, name, scores[name], texts[name], failures[name], counts.get(name))
        for name in results.set_names
    }


class Standings:
    """Which set of a run is shown to beat which. The verdicts and the recommendation both ask here, so they agree."""

    def __init__(self, results: Results, score: str) -> None:
        self.sides, self._sign = sides_of(results, score), results.sign(score)
        self._first, sequential = results.set_names[0], results.manifest.sequential
        self._against_first = {verdict.set: verdict for verdict in _against(results, score, self.sides, self._first)}
        self._tests = max(1, math.comb(results.per_case(score).count().astype(bool).sum(), 2)) * results.max_looks
        self.dropped = sequential.dropped if sequential and score == results.score_named(None) else {}

    def beats(self, one: str, other: str) -> bool:
        """Sets are tested against the first as planned. Other pairs are picked after looking, so all pairs count."""
        is_last_left = one not in self.dropped and len(self.dropped) == len(self.sides) - 1
        if one == other:
            return False
        difference = self.sides[one].against(self.sides[other])
        if not self._sign * difference.mean > 0:
            return False
        if self.dropped.get(other) == one or is_last_left:
            return True
        if self._first in (one, other):
            return self._against_first[other if one == self._first else one].is_shown
        return difference.p * self._tests < LEVEL


def within(
    results: Results, score: str | None = None, baseline: str | None = None, only: str | None = None
) -> list[Verdict]:
    """Each set against the baseline, which is the first unless it is named. A lone pair needs no correction."""
    score, baseline = results.score_named(score), results.set_named(baseline).name
    if only:
        sides = sides_of(results, score)
        return _against(
            results, score, {name: sides[name] for name in (baseline, results.set_named(only).name)}, baseline
        )
    standings = Standings(results, score)
    return [
        replace(verdict, is_shown=standings.beats(verdict.set, baseline) or standings.beats(baseline, verdict.set))
        for verdict in _against(results, score, standings.sides, baseline)
    ]


def _against(results: Results, score: str, sides: dict[str, Side], baseline: str) -> list[Verdict]:
    pairs = [(side, sides[baseline]) for name, side in sides.items() if name != baseline]
    return _verdicts(pairs, score, results.sign(score), results.max_looks)


def between(
    old: Results, new: Results, score: str | None = None, baseline: str | None = None, only: str | None = None
) -> list[Verdict]:
    """The new run's sets against the old run's of the same name, or against one baseline. Rows pair by content."""
    score = new.score_named(old.score_named(score))
    rules = [
        {scorer for scorer in run.manifest.spec.get("scorers", ()) if scorer.startswith(f"{score}:")}
        for run in (old, new)
    ]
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


def left_out(old: Results, new: Results, verdicts: list[Verdict], names: list[str]) -> list[Note]:
    """Notes on the prompts, and on those of the named sets, that `between` did not cover."""
    notes = []
    if (count := min(verdict.difference.count for verdict in verdicts)) < len(new.cases):
        notes.append(
            Note(
                f"Only {count:,} of the {len(new.cases):,} prompts of {new.name} pair with a scored one of {old.name}."
            )
        )
    if alone := [name for name in names if name not in {verdict.set for verdict in verdicts}]:
        text = f"Not compared, since {old.name} has no set of that name: {list_names(alone)}."
        notes.append(Note(text, Hint("Compare them all against one", "baseline")))
    return notes


def pairing(old: Results, new: Results) -> list[dict[str, str]]:
    """For each run, every case's id to a key that its partner has too: of the kind that pairs the most."""
    kinds: list[Callable[[Results, Case], str | None]] = [
        lambda run, case: case.row_digest,
        lambda run, case: case.content_digest,  # another file format, or other columns
        lambda run, case: run.as_sent(case.id).content_digest,  # format 1 kept only the prompt as it was sent
    ]
    best: list[dict[str, str]] = []
    most = 0
    for kind in kinds:
        keys = [{id: key for id, case in run.cases.items() if (key := kind(run, case))} for run in (old, new)]
        if (shared := len({*keys[0].values()} & {*keys[1].values()})) > most:
            best, most = keys, shared
        if most == min(len(old.cases), len(new.cases)):
            break
    if not most:
        raise RequestError("The two runs have no prompt in common.")
    return best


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
                is_shown=p < LEVEL,
                new_failures=new_failures,
                old_failures=old_failures,
                baseline_set=baseline.name,
            )
        )
    return verdicts
