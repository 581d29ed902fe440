"""What a set's failures have in common."""

from collections import Counter
from collections.abc import Iterator

import scipy  # which imports its statistics only once they are used

from evals.analysis.regressions import slices_of
from evals.runs.stored import StoredRun
from evals.scorers.types import quoted
from evals.statistics.intervals import ALPHA
from evals.types.notes import Note

_LEAST = 3  # failures
_MOST, _NEARLY_ALL = 0.6, 0.8


def patterns_of(run: StoredRun, score: str, name: str) -> Iterator[Note]:
    for claim in (*_shared_answers(run, name), *_shared_slice(run, run.of_rows(score), name)):
        yield Note(f"{name}: {claim}.", kind="pattern", set=name)


def _shared_answers(run: StoredRun, name: str) -> Iterator[str]:
    for score, field in run.field_scores.items():
        given = Counter(output.details[score][1] for output in run.by_set[name] if output.scores.get(score) == 0)
        for answer, count in given.most_common(1):
            if count >= max(_LEAST, _NEARLY_ALL * given.total()) and not answer.startswith("("):
                shown = answer[:60] if answer == answer.strip() else quoted(answer)  # white space may be the error
                yield f"{_share(count, given.total())} errors of `{field}` answered {shown}"


def _shared_slice(run: StoredRun, score: str, name: str) -> Iterator[str]:
    """Name the slice that has most of the failures, where chance would seldom give it so many."""
    scored = {output.case_id for output in run.by_set[name] if score in output.scores}
    wrong = {output.case_id for output in run.by_set[name] if run.is_failure(output, score)} & scored
    slices = {label: scored.intersection(ids) for label, ids in slices_of(run).items()}
    chances = {
        label: float(scipy.stats.hypergeom.sf(len(ids & wrong) - 1, len(scored), len(ids), len(wrong)))
        for label, ids in slices.items()
        if len(ids & wrong) >= max(_LEAST, _MOST * len(wrong))
    }
    for label in sorted(chances, key=chances.__getitem__)[:1]:
        if chances[label] * len(slices) < ALPHA:
            noun = "records" if run.field_scores else "replies"
            share = _share(len(slices[label] & wrong), len(wrong))
            yield f"{share} wrong {noun} have {label}, which {len(slices[label]):,} of the {len(scored):,} rows have"


def _share(count: int, total: int) -> str:
    return f"all {total:,}" if count == total else f"{count:,} of {total:,}"
