"""Decides what a stored run says, and gives that as one Report. It needs no model."""

from dataclasses import dataclass

import pandas as pd

from evals.analysis.basis import basis_of
from evals.analysis.cascade import Cascade, Curve, cascade_of, curve_of
from evals.analysis.confidence import Automation, accuracy_by_coverage, automation, confidence_notes
from evals.analysis.evidence import doubts_about
from evals.analysis.floor import against_floor, doubted_references
from evals.analysis.gates import Check, checks_of
from evals.analysis.good_enough import against_baseline
from evals.analysis.mistakes import Group, Suspect, answer_of, groups_of, mistakes_of, suspect_references
from evals.analysis.patterns import patterns_of
from evals.analysis.recommendation import Recommendation, recommend
from evals.analysis.sentences import sentence_of
from evals.analysis.summary import breakdowns_of, summary_of
from evals.analysis.verdicts import Verdict, within
from evals.analysis.voting import next_pair, preference_pairs, tallies, vote_notes
from evals.runs.stored import StoredRun
from evals.scorers.aggregates import Breakdown
from evals.types.notes import Kind, Note
from evals.types.records import TUNED, Manifest, RunState
from evals.types.sets import NO_LLM

# Beside the report: what a review, a vote and a threshold ask for, one step at a time.
__all__ = [
    "Report",
    "analyze",
    "answer_of",
    "automation",
    "best_model",
    "decide",
    "headline",
    "mistakes_of",
    "next_pair",
    "preference_pairs",
    "tallies",
]


@dataclass(frozen=True)
class Comparison:
    """The sets on all rows, or on one slice."""

    summary: pd.DataFrame  # one row a set
    verdicts: list[Verdict]
    checks: list[Check]  # where they were asked for


@dataclass(frozen=True)
class Example:
    case_id: str
    prompt: str
    reference: str
    reply: str
    reason: str
    is_failure: bool


@dataclass(frozen=True)
class Report:
    name: str
    manifest: Manifest
    state: RunState
    score: str
    baseline: str
    recommendation: Recommendation
    sentence: str
    notes: list[Note]
    whole: Comparison
    by: str | None
    slices: dict[str, Comparison]
    breakdowns: list[Breakdown]
    coverage: Breakdown
    suspects: list[Suspect]  # among the run's cases, which a review can correct
    other_suspects: list[Suspect]  # in the training data, or among the rows that a tuning searched on
    set: str  # which the next two are about: the leader, unless another was named
    failures: list[Group]
    examples: list[Example]  # typical failures, or else right replies
    automation: Automation | None
    curve: Curve | None  # of two sets in a cascade
    cascade: Cascade | None  # where a fallback was named, and a threshold keeps the accuracy
    tuned_prompt: str  # on one row, where a search found it
    tuned_parts: list[dict[str, object]]

    @property
    def findings(self) -> list[Note]:
        return [note for note in self.notes if note.is_finding]

    def comparisons(self, title_of_whole: str) -> dict[str, Comparison]:
        return {title_of_whole: self.whole} | {f"{self.by}: {label}": part for label, part in self.slices.items()}

    def notes_of(self, *kinds: Kind) -> list[Note]:
        return [note for note in self.notes if note.kind in kinds]


def analyze(
    run: StoredRun,
    score: str | None = None,
    baseline: str | None = None,
    by: str | None = None,
    *,
    chosen: str | None = None,
    accuracy: float | None = None,
    fallback: str | None = None,
    margin: float | None = None,
    title: str | None = None,
    with_checks: bool = False,
) -> Report:
    score, baseline, by = run.score_named(score), run.set_named(baseline).name, by or run.spec.by
    chosen = chosen and run.set_named(chosen).name
    slices, recommendation = run.slices(by) if by else {}, decide(run, score, baseline, margin)
    curve = curve_of(run, score, chosen or (recommendation.leader if fallback else None), fallback)
    chosen = run.set_named(chosen or recommendation.leader).name
    automated = None if accuracy is None else automation(run, chosen, score, accuracy, by)
    has_cascade = fallback and automated and automated.threshold is not None
    suspects, suspect_notes = _suspects(run, score)
    own, others, groups = list[Suspect](), list[Suspect](), groups_of(run, chosen, score)
    for found in suspects:
        (own if found.case_id in run.cases and not found.is_training_row else others).append(found)
    texts: dict[Kind, list[str]] = {
        "conclusion": [*_tuning_conclusion(run), *([automated.message] if automated else [])],
        "votes": vote_notes(run),
        "confidence": confidence_notes(run, score),
        "suspects": suspect_notes,
    }
    notes = [*recommendation.findings, *(Note(text, kind=kind) for kind, lines in texts.items() for text in lines)]
    notes += patterns_of(run, score, chosen)
    notes += doubts_about(run, score, chosen, []) if chosen != recommendation.leader else []
    notes += [note for note in run.manifest.notes if note.kind != "scoring" or score == run.deciding] + basis_of(run)

    def compared(part: StoredRun) -> Comparison:
        verdicts = within(part, score, baseline)
        verdicts = verdicts if recommendation.margin is None else [verdict.for_margin() for verdict in verdicts]
        checks = checks_of(part, score, verdicts, with_findings=part is run) if with_checks else []
        return Comparison(summary_of(part, score), verdicts, checks)

    has_prompt = run.tuning and run.manifest.search == "recipe"
    return Report(
        name=title or run.name,
        examples=_examples(run, chosen, score, groups, {found.case_id for found in own}),
        manifest=run.manifest,
        state=run.state,
        score=score,
        baseline=baseline,
        recommendation=recommendation,
        sentence=sentence_of(recommendation),
        notes=[*{(note.kind, note.set, note.text): note for note in notes}.values()],
        whole=compared(run),
        by=by,
        slices={label: compared(part) for label, part in slices.items()},
        breakdowns=breakdowns_of(run),
        coverage=Breakdown("Accuracy among the most confident answers", accuracy_by_coverage(run, score), False),
        suspects=own,
        other_suspects=others,
        set=chosen,
        failures=groups,
        automation=automated,
        curve=curve,
        cascade=cascade_of(run, chosen, fallback, score, accuracy) if has_cascade and accuracy else None,
        tuned_prompt=run.as_sent(next(iter(run.cases)), TUNED).transcript if has_prompt else "",
        tuned_parts=run.tuning.parts if run.tuning else [],
    )


def decide(
    run: StoredRun, score: str | None = None, baseline: str | None = None, margin: float | None = None
) -> Recommendation:
    """Recommend a set. With a margin, the question is whether one can replace the baseline."""
    compared = run if baseline == NO_LLM else run.without_floor()
    decided = recommend(compared, score)
    if margin is None and not run.spec.until_sure:  # there, the run's margin says when to stop
        margin = run.spec.margin
    if margin is not None:
        decided = against_baseline(compared, decided, run.set_named(baseline).name, margin)
    return against_floor(run, decided)


def best_model(run: StoredRun, score: str | None = None) -> str:
    """Name the recommended set, or where that is the floor the best of the others."""
    decided = decide(run, score)
    return decided.floor.model if decided.floor else decided.leader


def _suspects(run: StoredRun, score: str) -> tuple[list[Suspect], list[str]]:
    floor, of_rows = run.floor, run.of_rows(score)
    if floor and floor.index and floor.index.is_classifier and run.scores[of_rows].evidence == "class":
        return doubted_references(run, floor, of_rows)
    return suspect_references(run.without_floor(), score)


def _examples(run: StoredRun, name: str, score: str, groups: list[Group], suspects: set[str]) -> list[Example]:
    """Pick a failure from each of the two largest groups. Suspects come last, and right replies fill up."""
    failures = {output.case_id: output for output in mistakes_of(run, name, score)}
    firsts = (min(group.case_ids, key=suspects.__contains__) for group in groups)
    ids = dict.fromkeys(sorted([*firsts, *failures], key=suspects.__contains__))
    outputs = [*(failures[id] for id in ids), *(output for output in run.by_set[name][:9] if output.case_id not in ids)]
    return [
        Example(
            output.case_id,
            run.headline(output.case_id),
            " | ".join(run.cases[output.case_id].references),
            output.turns[-1].answer_with_calls,
            output.error or output.reasons.get(run.of_rows(score), ""),
            output.case_id in failures,
        )
        for output in outputs[:2]
    ]


def headline(run: StoredRun) -> str:
    """Return the one sentence that a list of runs shows."""
    decided = decide(run)
    return next(iter([] if decided.outcome == "floor" else _tuning_conclusion(run)), "") or sentence_of(decided)


def _tuning_conclusion(run: StoredRun) -> list[str]:
    if not run.tuning:
        return []
    (verdict,) = within(run, run.deciding, only=TUNED)
    if verdict.outcome != "better":
        return [
            f"Nothing beat the baseline on prompts that the search never saw. Its best try was {run.tuning.winner}."
        ]
    what = "a better prompt" if run.manifest.search == "recipe" else "better parameters"
    return [f"Found {what}, confirmed on prompts that the search never saw: {run.tuning.winner}."]
