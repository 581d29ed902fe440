"""Scores a run's outputs again, without generating."""

from evals.runs.context import EvalContext
from evals.runs.judging import Judge
from evals.scorers import Scoring
from evals.types.records import scores_digest
from evals.types.spec import Spec
from handler_core.errors import RequestError


def rescore(spec: Spec, context: EvalContext) -> None:
    """Of the spec, only the scorers and the judge count."""
    folder = context.folder
    with folder.locked():
        manifest, cases = folder.manifest(), folder.cases()
        scoring = Scoring.choose(
            spec.scorers, cases, run_tests=spec.run_tests, own_code=True, has_judge=bool(spec.judge)
        )
        by_id, sets = {case.id: case for case in cases}, {each.name: each for each in manifest.sets}
        keys = {case.id: case.key for case in cases}
        earlier, outputs, spare = folder.outputs(), [], folder.spare_outputs()
        for output in earlier:
            if output.set in sets and output.belongs_to(keys.get(output.case_id)):
                output = output.model_copy(update={"case_key": keys[output.case_id]})
                case, eval_set = by_id[output.case_id], sets[output.set]
                if not (output.error or scoring.can_score(output, scoring.continuations(case, eval_set))):
                    raise RequestError(
                        "these scores need the model: give them to `run`, which repeats no work", "scorer"
                    )
                outputs.append(scoring.apply(output, case, eval_set))
            else:
                spare.append(output)
        if spec.judge_set:
            outputs = Judge(context, spec.judge_set, cases).scored(outputs, manifest.sets, scoring.judged)
        changed = {
            "scorers": scoring.names,
            "lower_is_better": scoring.lower_is_better,
            "judge": spec.judge or "",
            "judged": [*scoring.judged],
            "notes": scoring.notes + [note for note in manifest.notes if not note.startswith("Scored by")],
            "spec": manifest.spec | spec.model_dump(include={"scorers", "run_tests", "judge"}),
        }
        sequential = manifest.sequential
        if sequential and scores_digest(earlier, manifest.scorers[0]) != scores_digest(outputs, scoring.names[0]):
            ending = sequential.ending and "rescored"
            manifest.sequential = sequential.model_copy(update={"dropped": {}, "ending": ending})
        folder.commit(manifest.model_copy(update=changed), cases, outputs, spare)
