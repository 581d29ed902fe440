"""The scoring stage: it gives outputs their scores and their faults."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from evals.context import EvalContext
from evals.scorers import automatic
from evals.scorers.aggregates import AGGREGATES
from evals.scorers.faults import CLEAN, CleanScorer, faults_of
from evals.scorers.json_records import FIELDS, RECORD
from evals.scorers.judge import JUDGE, PAIRWISE, JudgeScorer
from evals.scorers.labels import class_key
from evals.scorers.registry import BUILT_IN, READERS, TESTS, field_scorers, load, runs_code
from evals.scorers.rereading import RereadingScorer
from evals.scorers.structure import json_or_none
from evals.scorers.types import Sample, Score, Scorer, TurnScorer
from evals.types.cases import Case, digest
from evals.types.notes import Note
from evals.types.outputs import Output
from evals.types.records import Manifest, RunSet, ScoreInfo
from evals.types.sets import EvalSet
from evals.types.tasks import Continuation
from handler_core.errors import RequestError

__all__ = ["AUTO", "BUILT_IN", "JUDGE", "PAIRWISE", "Sample", "Scoring", "class_key", "json_or_none", "runs_code"]

AUTO = "auto"
_VERSION = 5  # raise it when a built-in scorer changes, so that stored outputs are scored again


@dataclass(frozen=True)
class Scoring:
    scorers: dict[str, Scorer]  # by the name of their score; the first decides
    version: str
    notes: list[Note]
    automatic: Sequence[str] = ()  # the scorers that were chosen from the data

    @classmethod
    def choose(
        cls,
        specs: Sequence[str | Callable[..., Any]],
        cases: list[Case],
        *,
        surveyed: Sequence[Case] = (),
        classes: Sequence[str] = (),
        run_tests: bool = False,
        own_code: bool = False,
        data: object = None,
        judge: EvalSet | None = None,
        earlier: Manifest | None = None,
    ) -> Self:
        """The web may pass neither `run_tests` nor `own_code`: both run code.

        `surveyed` and `classes` are the whole file's, where `cases` are only a part of it.
        What the `earlier` run chose from the data is not chosen anew.
        """
        notes: list[Note] = []
        chosen: list[str] = []
        if not specs or AUTO in specs:
            if earlier and (chosen := [name for name, info in earlier.scores.items() if info.is_automatic]):
                notes += [note for note in earlier.notes if note.kind == "scoring"]
            else:
                chosen, note = automatic.choose(
                    [*surveyed] or cases, classes, run_tests=run_tests, has_judge=bool(judge)
                )
                notes.append(note)
            specs = [name for spec in specs or [AUTO] for name in (chosen if spec == AUTO else [spec])]
        elif run_tests and TESTS not in specs:
            specs = [*specs, TESTS]

        scorers: dict[str, Scorer] = {}
        folder = (Path(data).parent if isinstance(data, str) else Path()) if own_code else None
        for spec in dict.fromkeys(specs):
            scorer = load(
                spec, [*surveyed] or cases, classes, run_tests=run_tests, own_code=own_code, judge=judge, folder=folder
            )
            if judge and spec in READERS and isinstance(scorer, TurnScorer):
                info = scorer.info.model_copy(update={"loads_model": True})
                scorer = RereadingScorer(scorer.name, info, scorer, judge, classes, version=scorer.version)
            longer_name = spec if isinstance(spec, str) and spec not in scorers else f"{scorer.name} {len(scorers) + 1}"
            scorers[longer_name if scorer.name in scorers else scorer.name] = scorer
        if scorers.keys() & {RECORD, FIELDS}:
            scorers |= {
                scorer.name: scorer for scorer in field_scorers([*surveyed] or cases) if scorer.name not in scorers
            }
        if judge and not any(scorer.info.evidence == "preference" for scorer in scorers.values()):
            rubric = next((scorer.rubric for scorer in scorers.values() if isinstance(scorer, JudgeScorer)), "")
            scorers[_free_name(PAIRWISE, scorers)] = load(f"{PAIRWISE}:{rubric}", cases, judge=judge)
        notes += automatic.unapplied_checks(cases, specs, has_judge=bool(judge))
        version = digest(_VERSION, [(name, scorer.version) for name, scorer in scorers.items()])
        if cls(scorers, version, notes).needs_text and CLEAN not in specs:
            scorers[_free_name(CLEAN, scorers)] = CleanScorer()
        return cls(scorers, version, notes, chosen)

    @property
    def infos(self) -> dict[str, ScoreInfo]:
        return {
            name: scorer.info.model_copy(update={"is_automatic": name in self.automatic})
            for name, scorer in self.scorers.items()
        }

    @property
    def names(self) -> list[str]:
        """Return all that can decide: each score, and the metrics that are made of one."""
        aggregates = (AGGREGATES[info.aggregate] for info in self.infos.values() if info.aggregate)
        return [*self.scorers, *(name for aggregate in aggregates for name in aggregate.deciding)]

    @property
    def deciding(self) -> str:
        return next(iter(self.scorers))

    @property
    def needs_text(self) -> bool:
        return any(scorer.continuations is None for scorer in self.scorers.values())

    @property
    def loads_model(self) -> bool:
        return any(scorer.info.loads_model for scorer in self.scorers.values())

    def for_search(self) -> Self:
        """A search reads only the deciding score, so it spares the other scorers that load a model."""
        kept = {
            name: scorer
            for name, scorer in self.scorers.items()
            if name == self.deciding or not scorer.info.loads_model
        }
        return replace(self, scorers=kept)

    def continuations(self, case: Case, eval_set: RunSet) -> tuple[Continuation, ...]:
        if self._lacks_likelihoods(eval_set):
            return ()
        return tuple(text for scorer in self.scorers.values() for text in scorer.continuations_of(case, eval_set))

    def at_once(self, samples: Sequence[Sample], context: EvalContext) -> list[Output]:
        """The outputs with the scores that need no model. Those that have them already are not scored again."""
        outputs = [sample.output for sample in samples]
        due: dict[int, Sample] = {}
        for at, sample in enumerate(samples):
            corrected = [] if sample.case.file_references is None else sample.case.references
            output, key = sample.output, digest(self.version, sample.output.case_key, *corrected)
            # A model's scores depend on more than the key covers, so they are dropped, and come back from its cache.
            if not output.error and (output.score_key != key or output.score_error or self.loads_model):
                faults = faults_of(output.turns[-1], output.finish_reason) if self.needs_text else []
                unscored: dict[str, Any] = {"scores": {}, "reasons": {}, "details": {}, "unclear": []}
                outputs[at] = output.model_copy(
                    update=unscored | {"faults": faults, "score_key": key, "score_error": None}
                )
                due[at] = replace(sample, output=outputs[at])
        self._add_scores([*due.values()], context, loads_model=False)
        return outputs

    def with_models(self, samples: Sequence[Sample], context: EvalContext) -> None:
        """Add the scores that need a model to outputs that have the others. The baseline's samples come first."""
        self._add_scores(samples, context, loads_model=True)

    def _lacks_likelihoods(self, eval_set: RunSet) -> bool:
        """Logged replies, servers and the floor have none, so they go without such a score, unless it decides."""
        return bool(eval_set.server or not eval_set.uses_model) and not self.scorers[self.deciding].continuations

    def _add_scores(self, samples: Sequence[Sample], context: EvalContext, *, loads_model: bool) -> None:
        for name, scorer in self.scorers.items():
            due = [sample for sample in samples if not (scorer.continuations and self._lacks_likelihoods(sample.set))]
            if scorer.info.loads_model != loads_model or not due:
                continue
            for sample, outcome in zip(due, scorer.score_all(due, context), strict=True):
                output = sample.output
                if isinstance(outcome, RequestError):
                    output.score_error = f"{name}: {outcome}"
                elif isinstance(outcome, Score):
                    output.scores[name] = outcome.value
                    if outcome.reason:
                        output.reasons[name] = outcome.reason
                    if outcome.is_unclear:
                        output.unclear.append(name)
                    if outcome.detail is not None:
                        output.details[name] = outcome.detail


def _free_name(name: str, scorers: dict[str, Scorer]) -> str:
    """A user's scorer keeps its name."""
    return f"{name} (built in)" if name in scorers else name
