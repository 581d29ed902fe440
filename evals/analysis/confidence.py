"""What a set's confidence says about its answers, and which of them can go unchecked."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from evals.runs.stored import StoredRun
from evals.statistics.intervals import ALPHA
from handler_core.errors import RequestError
from handler_core.wording import counted, list_names

_COVERAGES = (0.25, 0.5, 0.75, 1.0)
_IN_PARTS = ("fields", "several_classes")
_MIN_ROWS = 8
_MAX_ROWS = 1_000_000  # that advice may ask for


@dataclass(frozen=True)
class Automation:
    """The confidence threshold above which a set's answers need no review."""

    set: str
    accuracy: float
    threshold: float | None  # None where none is shown to keep the accuracy
    coverage: float
    more_rows: int | None
    message: str


@dataclass(frozen=True)
class Ranking:
    """A set's answers, the most confident first. One that failed or has no confidence is last, and wrong."""

    confidences: NDArray[np.float64]
    is_right: NDArray[np.bool_]
    clusters: NDArray[Any]

    @classmethod
    def of(cls, run: StoredRun, name: str, score: str) -> "Ranking":
        """An answer with several fields or classes is right only if all of them are."""
        score = run.of_rows(score)
        info = run.scores[score]
        outputs = [
            output
            for output in run.by_set[name]
            if not output.repeat
            and (output.error or score in output.scores)
            and output.case_id not in run.manifest.train_overlap
        ]
        is_binary = {output.scores.get(score, 0) for output in outputs} <= {0, 1}
        if info.evidence == "faults" or info.sign < 0 or not (is_binary or info.aggregate in _IN_PARTS):
            raise RequestError(f"needs a score that says right or wrong, and {score} does not", "accuracy")
        if not outputs and run.manifest.train_overlap:
            raise RequestError("needs rows that no model was trained on and no search saw", "accuracy")
        if all(output.confidence is None for output in outputs):
            raise RequestError(
                f"needs a confidence, and the outputs of {name} have none. A server gives it only with logprobs. "
                "Earlier releases did not store it: run such a set into a new folder.",
                "accuracy",
            )
        confidences = np.array(
            [
                -1 if output.confidence is None or output.finish_reason == "length" else output.confidence
                for output in outputs
            ],
            float,
        )
        order = np.argsort(-confidences, kind="stable")
        is_right = np.array([output.scores.get(score) == 1 for output in outputs])
        return cls(
            confidences[order],
            is_right[order],
            run.clusters[[output.case_id for output in outputs]].to_numpy()[order],
        )

    @cached_property
    def trials(self) -> NDArray[np.int64]:
        """Return the effective number of clusters among the answers up to each rank."""
        earlier_in_cluster = pd.Series(self.clusters).groupby(self.clusters).cumcount().to_numpy()
        return np.arange(1, len(self.clusters) + 1) ** 2 // np.cumsum(2 * earlier_in_cluster + 1)

    def p_value(self, count: int, accuracy: float) -> float:
        """Test whether the `count` most confident answers are less accurate than this."""
        if not count:
            return 1.0
        trials, mistakes = int(self.trials[count - 1]), int((~self.is_right[:count]).sum())
        return float(stats.binom.cdf(-(-mistakes * trials // count), trials, 1 - accuracy))

    def covered(self, rank: int) -> int:
        """Count the answers that are at least as confident as the one at this rank, which starts at 1."""
        return int((self.confidences >= max(self.confidences[rank - 1], 0)).sum())

    @property
    def tells_nothing(self) -> bool:
        means = pd.Series(self.confidences).groupby([self.is_right, self.clusters]).mean()
        right, wrong = (means.get(is_right, []) for is_right in (True, False))
        return bool(
            len(right) and len(wrong) and stats.mannwhitneyu(right, wrong, alternative="greater").pvalue > ALPHA
        )


def _rankings(run: StoredRun, score: str) -> dict[str, Ranking]:
    rankings = {}
    for name in run.set_names:
        with suppress(RequestError):
            rankings[name] = Ranking.of(run, name, score)
    return {name: ranking for name, ranking in rankings.items() if len(ranking.is_right) >= _MIN_ROWS}


def accuracy_by_coverage(run: StoredRun, score: str) -> pd.DataFrame:
    """Return each set's accuracy on its most confident answers, with one column for each share of the rows."""
    rows = {
        name: [ranking.is_right[: math.ceil(share * len(ranking.is_right))].mean() for share in _COVERAGES]
        for name, ranking in _rankings(run, score).items()
    }
    return pd.DataFrame(rows.values(), index=[*rows], columns=[f"{share:.0%}" for share in _COVERAGES])


def confidence_notes(run: StoredRun, score: str) -> list[str]:
    names = [name for name, ranking in _rankings(run, score).items() if ranking.tells_nothing]
    return [f"Confidence is not shown to tell right from wrong answers of {list_names(names)}."] if names else []


def automation(run: StoredRun, name: str, score: str, accuracy: float) -> Automation:
    if not 0 < accuracy < 1:
        raise RequestError("is a share between 0 and 1, such as 0.95", "accuracy")
    if not run.is_finished:
        raise RequestError("needs a finished run, since short replies finish first", "accuracy")
    ranking = Ranking.of(run, name, score)
    rows, promise = len(ranking.is_right), f"at least {100 * accuracy:g}% right, with {1 - ALPHA:.0%} confidence"
    clusters = len({*ranking.clusters})
    rests_on = f" That rests on {counted(rows, 'row')} in {counted(clusters, 'cluster')}." if clusters < rows else ""
    if count := certified_count(ranking, accuracy):
        threshold = float(ranking.confidences[count - 1])
        message = (
            f"Automate the answers of {name} with a confidence of {threshold} or more. They are {count / rows:.0%} "
            f"of the rows, and {promise}."
        )
        message += rests_on
        return Automation(name, accuracy, threshold, count / rows, None, message)
    more = _rows_needed(ranking, accuracy)
    advice = f"That needs about {counted(more, 'more row')}." if more else "Even its most confident ones fall short."
    return Automation(
        name, accuracy, None, 0.0, more, f"No answers of {name} are shown to be {promise}.{rests_on} {advice}"
    )


def certified_count(ranking: Ranking, accuracy: float) -> int:
    """Count the most confident answers that keep the accuracy, by fixed-sequence testing (Learn then Test).

    A sequence ends at its first failed test, so one early mistake would end it for good. With many rows, a second
    starts further down, and each gets half of the level. No start and no step depends on which answers are right.
    """
    rows, best = len(ranking.is_right), 0
    starts = [0, rows // 4] if ranking.trials[-1] // 4 > math.log(ALPHA / 2) / math.log(accuracy) else [0]
    level = ALPHA / len(starts)
    for start in starts:
        for rank in _steps(start, ranking.trials, accuracy, level):
            count = ranking.covered(rank)
            if ranking.p_value(count, accuracy) > level:
                break
            best = max(best, count)
    return best


def _steps(start: int, trials: NDArray[np.int64], accuracy: float, level: float) -> Iterator[int]:
    """The ranks at which a test allows one more mistake, and the last."""
    ranks = np.arange(1, len(trials) + 1)
    allowed = np.maximum.accumulate(stats.binom.ppf(level, trials, 1 - accuracy))
    yield from ranks[(np.diff(allowed, prepend=0) > 0) & (ranks >= start)].tolist()
    yield len(trials)


def _rows_needed(ranking: Ranking, accuracy: float) -> int | None:
    """Estimate how many more rows would show the accuracy, if the most confident answers stay as right."""
    rows, trials, needs = len(ranking.is_right), int(ranking.trials[-1]), []
    for share in _COVERAGES:
        error, size = (~ranking.is_right[: math.ceil(share * rows)]).mean(), float(trials)
        while error < 1 - accuracy and size < _MAX_ROWS:
            size *= 1.1
            if stats.binom.cdf(math.ceil(error * share * size), int(share * size), 1 - accuracy) <= ALPHA / 2:
                needs.append(math.ceil(size) - trials)
                break
    return min(needs, default=None)
