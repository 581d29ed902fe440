"""Which set is better, in a sentence."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from evals.analysis.results import Results
from evals.analysis.statistics import ALPHA, Difference, holm, paired, prompts_needed
from evals.cases import Case
from handler_core.errors import RequestError

_SMALL_DIFFERENCE = 0.02  # what to size a study for, when none was seen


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

    @property
    def outcome(self) -> Literal["better", "worse", "unclear"]:
        return "unclear" if self.p >= ALPHA else "better" if self.sign * self.difference.mean > 0 else "worse"

    @property
    def sentence(self) -> str:
        pair, difference = f"{self.candidate} against {self.baseline}", self.difference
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
        return (
            f"{self.score} {difference.mean:+.3f} (95%: {difference.low:+.3f} to {difference.high:+.3f}) "
            f"on {difference.count:,} prompts; {p}"
        )


def within(
    results: Results, score: str | None = None, baseline: str | None = None, only: str | None = None
) -> list[Verdict]:
    """Each set against the baseline, which is the first unless it is named."""
    score, baseline = results.score_named(score), results.set_named(baseline).name
    table = results.per_case(score)
    others = [results.set_named(only).name] if only else results.set_names
    return _judge(
        [(name, baseline, table[name], table[baseline]) for name in others if name != baseline],
        score,
        results.sign(score),
    )


def between(
    old: Results, new: Results, score: str | None = None, baseline: str | None = None, only: str | None = None
) -> list[Verdict]:
    """The new run's sets against the old run's of the same name, or against one baseline. Rows pair by content."""
    score = new.score_named(old.score_named(score))
    before, after = (
        run.per_case(score).groupby(keys).mean() for run, keys in zip((old, new), _pairing(old, new), strict=True)
    )
    names = [new.set_named(only).name] if only else new.set_names
    pairs = {name: name for name in names if name in old.set_names and not baseline}
    pairs = pairs or dict.fromkeys(names, old.set_named(baseline).name)
    labels = (old.name, new.name) if old.name != new.name else ("old", "new")
    return _judge(
        [(f"{labels[1]}/{name}", f"{labels[0]}/{base}", after[name], before[base]) for name, base in pairs.items()],
        score,
        new.sign(score),
    )


def _pairing(old: Results, new: Results) -> list[dict[str, str]]:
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


def _judge(pairs: list[tuple[str, str, pd.Series, pd.Series]], score: str, sign: int) -> list[Verdict]:
    both = [pd.concat([candidate, baseline], axis=1).dropna().to_numpy() for _, _, candidate, baseline in pairs]
    differences = [paired(values[:, 0], values[:, 1]) for values in both]
    adjusted = holm([each.p for each in differences])
    return [
        Verdict(candidate, baseline, score, difference, p, len(pairs), str(values.name), sign)
        for (candidate, baseline, values, _), difference, p in zip(pairs, differences, adjusted, strict=True)
    ]
