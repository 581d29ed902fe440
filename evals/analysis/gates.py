"""The checks by which a run passes or fails in CI."""

from dataclasses import dataclass
from typing import Literal

from evals.analysis.corrections import by_references_of
from evals.analysis.evidence import doubts_about, regression_between
from evals.analysis.findings import findings_of
from evals.analysis.verdicts import Verdict, between, left_out, sample_size, within
from evals.runs.stored import StoredRun
from evals.statistics.intervals import worst_plausible
from evals.types.notes import Note
from evals.types.sets import NO_LLM
from handler_core.errors import RequestError

FailOn = Literal["worse", "not-better", "never"]
_MOST = 0.9  # of an old run's outputs must be scored. Its few failures may be what the new run mends.


@dataclass(frozen=True)
class Check:
    set: str
    name: str
    passed: bool
    note: Note


@dataclass(frozen=True)
class Gate:
    verdicts: list[Verdict]
    notes: list[Note]  # on what was not compared
    checks: list[Check]  # beside the verdicts: those that were asked for, and those that failed
    passed: bool


@dataclass(frozen=True)
class Rules:
    """The checks that `compare` was asked to make."""

    baseline: str | None = None
    only: str | None = None
    fail_on: FailOn = "worse"
    min_score: float | None = None
    margin: float | None = None


def gate(old: StoredRun | None, new: StoredRun, score: str | None, rules: Rules) -> Gate:
    """Judge the new run's sets against the old run, or else against its own baseline."""
    score, only, margin = score or (old or new).score_named(None), rules.only, rules.margin
    if NO_LLM not in (only, rules.baseline):  # nobody ships the floor unasked, so it fails no gate
        old, new = old and old.without_floor(), new.without_floor()
    old, corrections = by_references_of(new, old) if old else (None, [])
    verdicts = between(old, new, score, rules.baseline, only) if old else within(new, score, rules.baseline, only)
    verdicts = verdicts if margin is None else [verdict.for_margin() for verdict in verdicts]
    by_set = {verdict.set: verdict for verdict in verdicts}
    judged = ([only] if only else new.set_names) if old else [*by_set] or [new.set_named(only).name]
    needs_pairs = rules.min_score is None or margin is not None or rules.fail_on == "not-better"
    if needs_pairs and (not verdicts or any(verdict.difference.count < 2 for verdict in verdicts)):
        raise RequestError("Nothing to compare: it takes two sets or two runs, with prompts that are scored in both.")

    asked = [_margin(verdict, margin) for verdict in verdicts if margin is not None]
    asked += [_min_score(new, name, score, rules.min_score) for name in judged if rules.min_score is not None]
    baselines = dict.fromkeys(verdict.baseline_set for verdict in verdicts)
    others = [_completeness(new, name) for name in (*judged, *(() if old else baselines))]
    others += [_completeness(old, name, _MOST) for name in baselines or old.set_names[:1]] if old else []
    others += [check for name in judged for check in _findings(old, new, score, name, by_set.get(name), margin or 0)]
    deciding = asked + (others if asked or rules.fail_on != "never" else [])
    if margin is None or rules.fail_on != "worse":
        deciding += [_verdict(verdict, rules.fail_on) for verdict in verdicts]
    shown, notes = (
        asked + [check for check in others if not check.passed],
        corrections + left_out(old, new, verdicts, judged) if old else [],
    )
    return Gate(verdicts, notes, shown, all(check.passed for check in deciding))


def checks_of(run: StoredRun, score: str, verdicts: list[Verdict], *, with_findings: bool) -> list[Check]:
    """Return the checks of `compare` without a flag, also those that pass."""
    run = run.without_floor()
    verdicts = [verdict for verdict in verdicts if verdict.set in run.set_names]
    checks = [_completeness(run, name) for name in run.set_names] + [_verdict(verdict, "worse") for verdict in verdicts]
    doubted = (verdict for verdict in verdicts if with_findings and verdict.outcome != "worse")
    return checks + [check for verdict in doubted for check in _findings(None, run, score, verdict.set, verdict, 0)]


def _verdict(verdict: Verdict, fail_on: FailOn) -> Check:
    failing = {"worse": ("worse",), "not-better": ("worse", "unclear", "same"), "never": ()}[fail_on]
    passed = verdict.outcome not in failing and not ((verdict.new_failures or verdict.cut_off) and failing)
    return Check(
        verdict.set, f"against {verdict.baseline}", passed, Note(f"{verdict.sentence} {verdict.figures}".strip())
    )


def _margin(verdict: Verdict, margin: float) -> Check:
    """Pass only when the set is shown to be no more than `margin` worse. "Cannot tell" fails."""
    worst = max(0.0, -worst_plausible(verdict.difference, verdict.sign))
    name, bound = (
        f"within {margin:g} of {verdict.baseline}",
        f"may be up to {worst:.3f} worse" if worst else "is no worse",
    )
    shown = "is shown" if worst <= margin else "is not shown"
    text = f"{verdict.candidate} {shown} to be {name}: on {sample_size(verdict.difference)}, it {bound}."
    return Check(verdict.set, name, worst <= margin, Note(text))


def _min_score(run: StoredRun, name: str, score: str, least: float) -> Check:
    mean = run.means(score)[name]
    passed = bool(run.sign(score) * (mean - least) >= -1e-9)
    text = f"{name} {'reaches' if passed else 'misses'} {least:g}: its {score} is {mean:.3f}."
    return Check(name, f"{score} reaches {least:g}", passed, Note(text))


def _completeness(run: StoredRun, name: str, least_share: float = 1) -> Check:
    """A score of only the outputs that worked proves nothing about the others."""
    planned, done = run.planned(name), sum(not (output.error or output.score_error) for output in run.by_set[name])
    left = "" if run.is_finished else f" {run.name} is not finished. {run.what_is_left}"
    text = f"{name} has {done:,} of its {planned:,} outputs scored.{left}"
    return Check(name, "complete", done >= least_share * planned and not left, Note(text))


def _findings(
    old: StoredRun | None, run: StoredRun, score: str, name: str, verdict: Verdict | None, margin: float
) -> list[Check]:
    """Return a failed check for each finding that would stop a "Ship" of this set, unless nothing has changed."""
    if verdict and verdict.is_same:
        return []
    baseline = verdict.baseline_set if verdict and not old else name
    beaten = [baseline] if verdict and verdict.outcome == "better" and not old else []
    findings = [note for note in findings_of(run, score) if note.kind in ("collapse", "no_instruction")]
    findings += doubts_about(run, score, name, beaten, baseline, margin)
    findings += regression_between(old, run, score, verdict.baseline_set, name, margin) if old and verdict else ()
    return [Check(name, note.kind, False, note) for note in findings if note.set == name]
