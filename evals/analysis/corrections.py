"""Scores an older run's replies by a newer run's references, so that a corrected label counts on both sides."""

from collections import defaultdict

from evals.analysis.verdicts import pairing
from evals.runs.stored import StoredRun
from evals.scorers import Sample
from evals.scorers.types import Score
from evals.types.cases import Case
from evals.types.notes import Note
from handler_core.wording import counted


def by_references_of(new: StoredRun, old: StoredRun) -> tuple[StoredRun, list[Note]]:
    """Return a copy of the old run that also has the new run's plain scores. Nothing is stored."""
    old_keys, new_keys = pairing(old, new)
    partners: dict[str, list[Case]] = defaultdict(list)
    for id, key in new_keys.items():
        partners[key].append(new.cases[id])
    corrected = {
        id: old.cases[id].model_copy(update={"references": alike[0].references, "labels": alike[0].labels})
        for id, key in old_keys.items()
        if (alike := partners.get(key)) and all(case.references != old.cases[id].references for case in alike)
    }
    scorers = {score: new.plain_scorer(score, may_be_slow=True) for score in new.scores}
    added = {score: new.scores[score] for score, scorer in scorers.items() if scorer and score not in old.scores}
    if not (corrected or added):
        return old, []

    copy = old.only([*old.cases])
    copy.cases, copy.scores = old.cases | corrected, old.scores | added
    copy.outputs = [output.model_copy(deep=True) for output in copy.outputs]
    for output in (output for output in copy.outputs if output.has_reply and not output.error):
        sample = Sample(output, copy.cases[output.case_id], old.set_named(output.set))
        outdated = [score for score, info in copy.scores.items() if info.evidence != "faults"]
        for score in outdated if output.case_id in corrected else added:
            scorer = scorers.get(score)
            output.scores.pop(score, None)  # one that cannot be made again here leaves its row out
            if scorer and isinstance(found := scorer.scores_of([sample])[0], Score):
                output.scores[score], output.details[score] = found.value, found.detail
    count = counted(len(corrected), "row has", "rows have")
    return copy, [Note(f"{count} another reference in {new.name}, by which both runs are scored.")] if corrected else []
