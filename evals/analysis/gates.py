"""The checks by which a run passes or fails in CI."""

from dataclasses import dataclass
from typing import Literal

from evals.analysis.evidence import doubts_about, regression_between
from evals.analysis.findings import COLLAPSE, UNASKED, findings_of
from evals.analysis.results import Results
from evals.analysis.statistics import worst_plausible
from evals.analysis.verdicts import Verdict, sample_size

FailOn = Literal["worse", "not-better", "never"]


@dataclass(frozen=True)
class Check:
    set: str
    name: str
    passed: bool
    message: str


def verdict_check(verdict: Verdict, fail_on: FailOn) -> Check:
    failing = {"worse": ("worse",), "not-better": ("worse", "unclear", "same"), "never": ()}[fail_on]
    message = f"{verdict.sentence} {verdict.figures}".strip()
    passed = verdict.outcome not in failing and not ((verdict.new_failures or verdict.cut_off) and failing)
    return Check(verdict.set, f"against {verdict.baseline}", passed, message)


def margin_check(verdict: Verdict, margin: float) -> Check:
    """Passes only when the set is shown to be no more than `margin` worse. "Cannot tell" fails."""
    worst = max(0.0, -worst_plausible(verdict.difference, verdict.sign))
    shown = "is shown" if worst <= margin else "is not shown"
    bound = f"may be up to {worst:.3f} worse" if worst else "is no worse"
    message = (
        f"{verdict.candidate} {shown} to be within {margin:g} of {verdict.baseline}: "
        f"on {sample_size(verdict.difference)}, it {bound}."
    )
    return Check(verdict.set, f"within {margin:g} of {verdict.baseline}", worst <= margin, message)


def min_score_check(results: Results, name: str, score: str, least: float) -> Check:
    mean = results.means(score)[name]
    passed = bool(results.sign(score) * (mean - least) >= -1e-9)
    message = f"{name} {'reaches' if passed else 'misses'} {least:g}: its {score} is {mean:.3f}."
    return Check(name, f"{score} reaches {least:g}", passed, message)


def completeness_check(results: Results, name: str) -> Check:
    """A score of only the outputs that worked proves nothing about the others."""
    planned = results.planned(name)
    done = sum(output.set == name and not (output.error or output.score_error) for output in results.outputs)
    left = "" if results.is_finished else f" The run is not finished. {results.what_is_left}"
    return Check(
        name, "complete", done == planned and not left, f"{name} has {done:,} of its {planned:,} outputs scored.{left}"
    )


def finding_checks(
    results: Results, score: str, name: str, verdict: Verdict | None, old: Results | None = None, margin: float = 0
) -> list[Check]:
    """Return a failed check for each finding that would stop a "Ship" of this set. Nothing changed passes."""
    if verdict and verdict.is_same:
        return []
    baseline = verdict.baseline_set if verdict and not old else name
    beaten = [baseline] if verdict and verdict.outcome == "better" and not old else []
    findings = [found for found in findings_of(results, score) if found.kind in (COLLAPSE, UNASKED)]
    findings += doubts_about(results, score, name, beaten, baseline, margin)
    findings += regression_between(old, results, score, verdict.baseline_set, name, margin) if old and verdict else ()
    return [Check(name, found.kind, False, f"{found.kind}: {found.message}") for found in findings if found.set == name]
