"""Whether a set can replace the baseline: it is better, within a margin, or worse."""

from dataclasses import replace

from evals.analysis.costs import cheaper_set
from evals.analysis.evidence import doubts_about
from evals.analysis.recommendation import DOUBTS, Outcome, Recommendation
from evals.analysis.regressions import shortfalls
from evals.analysis.verdicts import Standings
from evals.runs.stored import StoredRun
from evals.statistics.intervals import ALPHA, prompts_needed_within, worst_plausible


def against_baseline(run: StoredRun, decided: Recommendation, baseline: str, margin: float) -> Recommendation:
    """Decide for the best of the other sets. The bound is corrected for how many it was picked from."""
    score, sign = decided.score, run.sign(decided.score)
    means = (sign * run.means(score)).dropna()
    others = means.drop([baseline, *(name for name in means.index if run.set_named(name).is_gone)], errors="ignore")
    if not decided.may_ship or baseline not in means or others.empty or decided.evidence in ("votes", "checked_judge"):
        return decided
    name, standings = decided.leader if decided.leader in others else others.idxmax(), Standings(run, score)
    alpha = ALPHA / len(others) / run.max_looks
    difference = standings.sides[name].against(standings.sides[baseline], is_share=sign > 0, alpha=alpha)
    outcome: Outcome = "open"
    if standings.beats(name, baseline):
        outcome = "better"
    elif worst_plausible(difference, sign, alpha) >= -margin and not standings.cut_off(name, baseline):
        outcome = "good_enough"
    elif standings.beats(baseline, name) and sign * difference.mean < -margin:
        outcome = "worse"
    findings = [note for note in decided.findings if note.kind not in DOUBTS]
    findings += doubts_about(run, score, name, [baseline] if outcome == "better" else [], baseline, margin)
    if any(note.kind == "collapse" and note.set == name for note in findings) and outcome == "good_enough":
        outcome = "unlearned"
    cut_off = standings.cut_off(baseline, name) or standings.cut_off(name, baseline)
    limit = standings.caveat(name, baseline) if outcome == "better" else cut_off
    return replace(
        Recommendation(outcome, name, findings, score, sign * means[name], decided.evidence),
        beaten=[baseline] if outcome == "better" else [],
        sample=difference,
        limits=[limit] if limit else [],
        baseline=(baseline, sign * means[baseline]),
        margin=margin,
        saving=cheaper_set(run, score, standings.sides, baseline, [name], margin) if outcome == "good_enough" else None,
        exceptions=[] if outcome == "worse" else shortfalls(run, score, name, baseline, margin),
        more_prompts=prompts_needed_within(difference, sign, margin, alpha) if outcome == "open" else None,
    )
