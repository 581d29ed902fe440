"""Scores a run's outputs again, without generating."""

from functools import partial

from evals.context import EvalContext
from evals.scorers import AUTO, Sample, Scoring, runs_code
from evals.store.folder import RunFolder
from evals.store.migration import inferred_state
from evals.types.outputs import scores_digest
from evals.types.records import Review
from evals.types.spec import Spec
from handler_core.errors import HandlerError, RequestError


def rescore(spec: Spec, context: EvalContext) -> None:
    """Score the stored outputs again, by the spec's scorers and judge. Without scorers, the run's own stay."""
    folder = context.folder
    with folder.locked():
        manifest, cases = folder.manifest(), folder.cases()
        is_new_choice = bool(spec.scorers) or spec.run_tests or bool(spec.judge) != bool(manifest.judge)
        spec = spec.model_copy(update={"scorers": spec.scorers or stored_scorers(folder)})
        # As in the plan, where checkpoints get the loss beside the scorers that were named.
        has_loss = manifest.compares_checkpoints and "loss" in manifest.scores
        scoring = Scoring.choose(
            [*(spec.scorers or [AUTO]), "loss"] if has_loss else spec.scorers,
            cases,
            classes=manifest.mapping.classes,
            run_tests=spec.run_tests,
            own_code=True,
            judge=spec.judge_set,
            earlier=None if is_new_choice else manifest,
        )
        keys, reviews = {case.id: case.key for case in cases}, folder.reviews()
        by_id = {case.id: case.reviewed(reviews.get(keys[case.id])) for case in cases}
        sets = {eval_set.name: eval_set for eval_set in manifest.sets}
        earlier, spare, samples = folder.outputs(), folder.spare_outputs(), []
        for output in earlier:
            if output.set in sets and output.belongs_to(keys.get(output.case_id)):
                output.case_key = keys[output.case_id]
                samples.append(Sample(output, by_id[output.case_id], sets[output.set]))
            else:
                spare.append(output)
        if not all(sample.output.error or _can_score(sample, scoring) for sample in samples):
            raise RequestError("these scores need the model: give them to `run`, which repeats no work", "scorer")
        state = manifest.state or inferred_state(manifest, earlier)
        earlier_scores = scores_digest(earlier, next(iter(manifest.scores)))

        samples.sort(key=lambda sample: sample.set is not manifest.sets[0])
        outputs = scoring.at_once(samples, context)
        scoring.with_models([Sample(output, by_id[output.case_id], sets[output.set]) for output in outputs], context)

        state.phases.pop("scoring", None)
        if scoring.loads_model:
            state.phases["scoring"] = True
        manifest.state, manifest.scores, manifest.judge = state, scoring.infos, spec.judge or ""
        manifest.notes = scoring.notes + [
            note for note in manifest.notes if note.kind not in ("scoring", "unapplied_checks")
        ]
        manifest.spec |= spec.model_dump(include={"scorers", "run_tests", "judge"})
        if (sequential := manifest.sequential) and earlier_scores != scores_digest(outputs, scoring.deciding):
            sequential.dropped, sequential.ending = {}, sequential.ending and "rescored"
        folder.commit(manifest, cases, outputs, spare)


def review(context: EvalContext, case_id: str, references: list[str] | None) -> None:
    """Store what a person found right, or with None take that back, and score by it."""
    folder = context.folder
    with folder.locked():
        if not (case := next((case for case in folder.cases() if case.id == case_id), None)):
            raise RequestError(f"This run has no case {case_id!r}.")
        if references is not None and not all(map(str.strip, references or [""])):
            raise RequestError("Type the answer first.")
        if references and case.options:
            references = [letter.upper() for letter in references]
            if not {*references} <= {*case.letters}:
                raise RequestError("Type the letter of the right option.")
        if "tests" in folder.manifest().scores:
            raise RequestError("This run is scored by its tests, which a review does not run.")
        before = folder.reviews().get(case.key)
        folder.append(folder.reviews_file, Review(case_id=case_id, case_key=case.key, references=references))
    if case.reviewed(references) == case.reviewed(before):
        return
    spec = Spec(data=[], judge=folder.manifest().judge or None)
    undo = partial(folder.append, folder.reviews_file, Review(case_id=case_id, case_key=case.key, references=before))
    earlier_errors = _score_errors(folder, case_id)
    try:
        rescore(spec, context)
    except HandlerError:
        undo()
        raise
    if references and not earlier_errors and (errors := _score_errors(folder, case_id)):
        undo()
        rescore(spec, context)
        raise RequestError(f"That answer was not taken, since no reply could be scored by it: {errors[0]}")


def _score_errors(folder: RunFolder, case_id: str) -> list[str]:
    return [output.score_error for output in folder.outputs() if output.case_id == case_id and output.score_error]


def stored_scorers(folder: RunFolder) -> list[str]:
    """A folder may come from anyone, so it never makes us run code: such a scorer is left incomplete."""
    scorers = folder.manifest().spec.get("scorers", []) if folder.exists else []
    return [f"{scorer}:" if runs_code(scorer) else scorer for scorer in scorers]


def _can_score(sample: Sample, scoring: Scoring) -> bool:
    has_likelihoods = all(
        text.key in sample.output.likelihoods for text in scoring.continuations(sample.case, sample.set)
    )
    return has_likelihoods and (sample.output.has_reply or not scoring.needs_text)
