"""Scores a run's outputs again, without generating."""

from evals.context import EvalContext
from evals.scorers import Sample, Scoring
from evals.store.migration import inferred_state
from evals.types.outputs import scores_digest
from evals.types.spec import Spec
from handler_core.errors import RequestError


def rescore(spec: Spec, context: EvalContext) -> None:
    """Of the spec, only the scorers and the judge count."""
    folder = context.folder
    with folder.locked():
        manifest, cases = folder.manifest(), folder.cases()
        scoring = Scoring.choose(
            spec.scorers,
            cases,
            classes=manifest.mapping.classes,
            run_tests=spec.run_tests,
            own_code=True,
            judge=spec.judge_set,
        )
        by_id, sets = {case.id: case for case in cases}, {eval_set.name: eval_set for eval_set in manifest.sets}
        keys = {case.id: case.key for case in cases}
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
        state.phases |= {"scoring": True} if scoring.loads_model else {}
        manifest.state, manifest.scores, manifest.judge = state, scoring.infos, spec.judge or ""
        manifest.notes = scoring.notes + [
            note for note in manifest.notes if note.kind not in ("scoring", "unapplied_checks")
        ]
        manifest.spec |= spec.model_dump(include={"scorers", "run_tests", "judge"})
        if (sequential := manifest.sequential) and earlier_scores != scores_digest(outputs, scoring.deciding):
            sequential.dropped, sequential.ending = {}, sequential.ending and "rescored"
        folder.commit(manifest, cases, outputs, spare)


def _can_score(sample: Sample, scoring: Scoring) -> bool:
    has_likelihoods = all(
        text.key in sample.output.likelihoods for text in scoring.continuations(sample.case, sample.set)
    )
    return has_likelihoods and (sample.output.has_reply or not scoring.needs_text)
