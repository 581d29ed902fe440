"""Scores a run's outputs again, without generating."""

import threading
import time
from contextlib import suppress
from dataclasses import replace

from evals.context import EvalContext
from evals.runs.stored import StoredRun
from evals.scorers import AUTO, Sample, Scoring
from evals.scorers.automatic import is_on_scorers
from evals.store.folder import FolderBusyError
from evals.types.cases import Case
from evals.types.outputs import scores_digest
from evals.types.records import Review
from evals.types.sets import sent_fields
from evals.types.spec import Spec
from handler_core.errors import HandlerError, RequestError

_WAIT_SECONDS = 10


def rescore(spec: Spec, context: EvalContext) -> None:
    """Score the stored outputs again, by the spec's scorers and judge. Without scorers, the run's own stay."""
    folder = context.folder
    with folder.locked():
        run = StoredRun(folder)
        manifest, sets = run.manifest, dict(zip(run.set_names, run.sets, strict=True))
        scoring = _scoring(run, spec, [*run.cases.values()])
        earlier_scores, in_use = scores_digest(run.outputs, run.deciding), {output.place for output in run.outputs}
        spare = [*folder.spare_outputs(), *(output for output in folder.outputs() if output.place not in in_use)]
        samples = [
            Sample(output, run.cases[output.case_id], sets[name]) for name in sets for output in run.by_set[name]
        ]
        if not all(sample.output.error or _can_score(sample, scoring) for sample in samples):
            raise RequestError("these scores need the model: give them to `run`, which repeats no work", "scorer")
        for sample in samples:
            sample.output.case_key = sample.output.case_key or sample.case.fingerprint

        outputs = scoring.at_once(samples, context)
        scoring.with_models(
            [Sample(output, run.cases[output.case_id], sets[output.set]) for output in outputs], context
        )
        manifest.state.phases.pop("scoring", None)
        manifest.state.phases.update({"scoring": True} if scoring.loads_model else {})
        manifest.scores = scoring.infos
        manifest.notes = scoring.notes + [note for note in manifest.notes if not is_on_scorers(note)]
        manifest.spec = run.spec.model_copy(
            update={"scorers": spec.scorers or run.scorer_specs, "run_tests": spec.run_tests, "judge": spec.judge}
        )
        if (sequential := manifest.sequential) and earlier_scores != scores_digest(outputs, scoring.deciding):
            sequential.dropped, sequential.ending = {}, sequential.ending and "rescored"
        folder.commit(manifest, [*run.cases.values()], outputs, spare)


def review(context: EvalContext, case_id: str, references: list[str] | None) -> None:
    """Store what a person found right, or with None take that back, and score by it.

    While the run goes, its writer holds the folder, and scores by the decision when it ends: see `catch_up`.
    """
    folder = context.folder
    with suppress(FolderBusyError), folder.locked():
        pass  # it brings the reviews of an earlier format up to date
    run = StoredRun(folder)
    if not (case := run.cases.get(case_id)):
        raise RequestError(f"This run has no case {case_id!r}.")
    if references is not None and not all(map(str.strip, references or [""])):
        raise RequestError("Type the answer first.")
    if references and case.options:
        references = [letter.upper() for letter in references]
        if not {*references} <= {*case.letters}:
            raise RequestError("Type the letter of the right option.")
    if "tests" in run.scores:
        raise RequestError("This run is scored by its tests, which a review does not run.")
    if (corrected := case.as_in_file.reviewed(references)) != case:
        _check_scorable(context, run, corrected)
    decision = Review(
        case_id=case_id,
        identity=case.identity(sent_fields(run.sets)),
        file_references=case.as_in_file.references,
        references=references,
    )
    folder.append(folder.reviews_file, decision)
    try:
        if corrected != case:
            _score_reviews(context)
    except HandlerError:
        before = case.references if case_id in run.reviewed else None
        folder.append(folder.reviews_file, decision.model_copy(update={"references": before}))
        raise


def catch_up(context: EvalContext, scored: list[Case]) -> None:
    """Score by the decisions that were made while a run went, which scored its cases as they were at its start."""
    folder, references = context.folder, {case.id: case.references for case in scored}
    if folder.reviews() and any(case.references != references.get(case.id) for case in folder.cases()):
        _score_reviews(replace(context, stop=threading.Event()))


def _score_reviews(context: EvalContext) -> None:
    """Score again, unless a run is going and will. Any other writer is soon done."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        manifest = context.folder.manifest()
        try:
            return rescore(Spec(judge=manifest.spec.judge), context)
        except FolderBusyError:
            if manifest.state.open_phases and not manifest.state.ending:
                return None
            if time.monotonic() > deadline:
                raise FolderBusyError("The run is being changed, so this was not counted. Try again.") from None
            time.sleep(0.1)


def _check_scorable(context: EvalContext, run: StoredRun, corrected: Case) -> None:
    """Refuse an answer by which the case's replies could no longer be scored."""
    scoring = _scoring(run, Spec(judge=run.spec.judge), [*(run.cases | {corrected.id: corrected}).values()])
    outputs = [output for output in run.by_case.get(corrected.id, ()) if not output.score_error]
    for output in scoring.at_once([Sample(each, corrected, run.set_named(each.set)) for each in outputs], context):
        if output.score_error and corrected.file_references is not None:
            raise RequestError(f"That answer was not taken, since no reply could be scored by it: {output.score_error}")


def _scoring(run: StoredRun, spec: Spec, cases: list[Case]) -> Scoring:
    is_new_choice = bool(spec.scorers) or spec.run_tests or bool(spec.judge) != bool(run.spec.judge)
    scorers = spec.scorers or run.scorer_specs
    has_loss = run.spec.compares_checkpoints and "loss" in run.scores  # as in the plan
    return Scoring.choose(
        [*(scorers or [AUTO]), "loss"] if has_loss else scorers,
        cases,
        classes=run.manifest.mapping.classes,
        run_tests=spec.run_tests,
        own_code=True,
        data=run.spec.data,
        judge=spec.judge_set,
        earlier=None if is_new_choice else run.manifest,
    )


def _can_score(sample: Sample, scoring: Scoring) -> bool:
    wanted = scoring.continuations(sample.case, sample.set)
    return all(text.key in sample.output.likelihoods for text in wanted) and (
        sample.output.has_reply or not scoring.needs_text
    )
