"""Which sets of a run answer new rows."""

from dataclasses import dataclass

from evals.analysis import decide
from evals.analysis.cascade import Cascade, cascade_of
from evals.analysis.sentences import sentence_of
from evals.reports.cascade import prediction_text
from evals.runs.stored import StoredRun
from evals.types.notes import Note
from evals.types.records import RunSet
from handler_core.errors import RequestError
from handler_core.wording import Hint


@dataclass(frozen=True)
class Choice:
    run: StoredRun
    first: RunSet
    fallback: RunSet | None
    score: str
    cascade: Cascade | None
    notes: list[Note]  # to be said before the work starts

    @property
    def sets(self) -> list[RunSet]:
        return [*filter(None, [self.first, self.fallback])]

    @property
    def threshold(self) -> float | None:
        return self.cascade.prediction.threshold if self.cascade else None


def choose(
    run: StoredRun,
    name: str | None = None,
    accuracy: float | None = None,
    fallback: str | None = None,
    score: str | None = None,
) -> Choice:
    """Choose the named set, or else the recommended one, and predict what its cascade will do."""
    if fallback and accuracy is None:
        hint = Hint("Say how accurate the other answers must be", "accuracy", (0.95,))
        raise RequestError("gets the rows that the first set is unsure of.", "fallback", hint)
    score = run.score_named(score)
    decided = decide(run, score)
    if not (name or decided.may_ship):
        raise RequestError(sentence_of(decided), hint=Hint("Apply one anyway", "set", (decided.leader,)))
    first, second = run.set_named(name or decided.leader), run.set_named(fallback) if fallback else None
    sets = [*filter(None, [first, second])]
    for eval_set in sets:
        if not eval_set.info:
            raise RequestError(f"The set {eval_set.name} has not been evaluated yet.")
    cascade = None if accuracy is None else cascade_of(run, first.name, fallback, score, accuracy)
    notes = [] if name else [Note(sentence_of(decided))]
    notes += [note for note in decided.findings if note.set in (None, first.name, fallback or None)]
    notes += [Note(prediction_text(cascade), kind="conclusion")] if cascade else []
    return Choice(run, first, second, score, cascade, notes)
