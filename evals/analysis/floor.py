"""Whether the best language model earns its place against the floor, and the labels that the floor doubts."""

from dataclasses import replace
from pathlib import Path

from evals.analysis.evidence import doubts_about
from evals.analysis.findings import findings_of
from evals.analysis.mistakes import GOOD_SCORE, Suspect, answer_of
from evals.analysis.recommendation import FloorStanding, Recommendation
from evals.analysis.verdicts import LEVEL, sides_of
from evals.runs.stored import StoredRun
from evals.types.records import DoubtedLabel, RunSet
from handler_core.wording import counted, list_names


def against_floor(run: StoredRun, decided: Recommendation) -> Recommendation:
    """Add where the best model stands against the floor, and recommend the floor where no model scores higher."""
    floor, score = run.floor, decided.score
    if not floor or not run.is_finished or decided.evidence in ("votes", "checked_judge"):
        return decided
    sign, means = run.sign(score), run.means(score, run.unseen).dropna()  # on the rows that the test below counts
    models = (sign * means).drop(floor.name, errors="ignore")
    if floor.name not in means or models.empty:
        return decided
    model, sides = decided.leader if decided.leader in models else models.idxmax(), sides_of(run, score)
    difference = sides[model].against(sides[floor.name])
    lead, is_shown = sign * difference.mean, difference.p * len(models) < LEVEL  # the model was picked from several
    own = [note for note in findings_of(run, score) if note.set == floor.name]
    is_useful = means[floor.name] > 0 and not any(note.kind == "collapse" for note in own)
    standing = FloorStanding(
        model,
        means[model],
        means[floor.name],
        lead > 0,
        is_shown,
        is_useful,
        bool(floor.index and floor.index.is_classifier),
    )
    if lead > 0 or not is_useful or not difference.count or decided.margin is not None:
        return replace(decided, floor=standing)
    findings = [note for note in decided.findings if note.set != floor.name]
    findings += [note for note in doubts_about(run, score, floor.name, [], floor.name) if note.set == floor.name]
    return Recommendation("floor", floor.name, findings, score, means[floor.name], decided.evidence, floor=standing)


def doubted_references(run: StoredRun, floor: RunSet, score: str) -> tuple[list[Suspect], list[str]]:
    """List the labels that the floor doubts. A good set clears one by giving it, and confirms a weaker doubt."""
    means = run.means(score)
    good = [name for name in run.set_names if name != floor.name and means[name] >= GOOD_SCORE]

    def suspect(label: DoubtedLabel) -> Suspect | None:
        answered = () if label.is_training_row else run.by_case.get(label.case_id, ())
        outputs = [output for output in answered if output.set in good]
        agreeing = [output.set for output in outputs if answer_of(run, output, score) == label.answer]
        is_cleared = 2 * sum(output.scores.get(score) == 1 for output in outputs) > len(outputs)
        is_confirmed = bool(outputs) and len(agreeing) == len(outputs)
        if (label.is_sure and not is_cleared) or (is_confirmed and max(means[good]) >= means[floor.name]):
            sets = [floor.name, *agreeing]
            return Suspect(label.case_id, label.reference, label.answer, label.probability, sets, label.is_training_row)
        return None

    open_labels = (label for label in floor.doubted if label.is_training_row or label.case_id not in run.reviewed)
    listed, notes = [*filter(None, map(suspect, open_labels))], []
    for source, is_training in (
        (run.manifest.source, False),
        (Path(run.spec.train or "").name or "the training data", True),
    ):
        if rows := [found for found in listed if found.is_training_row == is_training]:
            notes.append(
                f"{counted(len(rows), 'label')} in {source} may be wrong, since similar rows have another class. "
                f"Cases: {list_names(found.case_id for found in rows)}."
            )
    return listed, notes
