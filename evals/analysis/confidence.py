"""What a set's confidence says about its answers, and which of them can go unchecked."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy
from numpy.typing import NDArray

from evals.analysis.regressions import slices_of
from evals.runs.stored import StoredRun
from evals.statistics.intervals import ALPHA, binomial_cdf, rank_test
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
    slices: dict[str, tuple[int, int]] = field(default_factory=dict)  # of each, the right and the automated answers
    best_accuracy: float | None = None  # that can be shown, where this one cannot


@dataclass(frozen=True)
class Ranking:
    """A set's answers, the most confident first. One that failed or has no confidence is last, and wrong."""

    confidences: NDArray[np.float64]
    is_right: NDArray[np.bool_]
    clusters: NDArray[Any]
    case_ids: Sequence[str] = ()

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
            [outputs[at].case_id for at in order],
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
        return binomial_cdf(-(-mistakes * trials // count), trials, 1 - accuracy)

    def covered(self, rank: int) -> int:
        """Count the answers that are at least as confident as the one at this rank, which starts at 1."""
        return int((self.confidences >= max(self.confidences[rank - 1], 0)).sum())

    @property
    def tells_nothing(self) -> bool:
        means = pd.Series(self.confidences).groupby([self.is_right, self.clusters]).mean()
        right, wrong = (means.get(is_right, []) for is_right in (True, False))
        return bool(len(right) and len(wrong) and rank_test(right, wrong) > ALPHA)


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


def automation(run: StoredRun, name: str, score: str, accuracy: float, by: str | None = None) -> Automation:
    if not 0 < accuracy < 1:
        raise RequestError("is a share between 0 and 1, such as 0.95", "accuracy")
    if not run.is_finished:
        raise RequestError("needs a finished run, since short replies finish first", "accuracy")
    ranking = Ranking.of(run, name, score)
    rows, promise = len(ranking.is_right), f"at least {100 * accuracy:g}% right, with {1 - ALPHA:.0%} confidence"
    clusters = len({*ranking.clusters})
    rests_on = f" That rests on {counted(rows, 'row')} in {counted(clusters, 'cluster')}." if clusters < rows else ""
    if count := certified_count(ranking, accuracy):
        threshold = _rounded(ranking, count)
        message = (
            f"Automate the answers of {name} with a confidence of {threshold} or more. They are {count / rows:.0%} "
            f"of the rows, and {promise}."
        )
        slices, on_slices = _by_slice(
            run, dict(zip(ranking.case_ids[:count], ranking.is_right, strict=False)), accuracy, by
        )
        return Automation(name, accuracy, threshold, count / rows, None, message + rests_on + on_slices, slices)
    more = _rows_needed(ranking, accuracy)
    advice = f"That needs about {counted(more, 'more row')}." if more else "Even its most confident ones fall short."
    lower = (percent / 100 for percent in range(math.ceil(100 * accuracy) - 1, 49, -1))
    if best := next(((each, count) for each in lower if (count := certified_count(ranking, each))), None):
        advice += (
            f" The best that can be shown is {best[0]:.0%}: from a confidence of {_rounded(ranking, best[1])} on, "
            f"which is {best[1] / rows:.0%} of the rows."
        )
    message = f"No answers of {name} are shown to be {promise}.{rests_on} {advice}"
    return Automation(name, accuracy, None, 0.0, more, message, best_accuracy=best[0] if best else None)


def _rounded(ranking: Ranking, count: int) -> float:
    """Return the threshold in three digits, or in as many more as keep just the same answers above it."""
    exact, below = float(ranking.confidences[count - 1]), max(ranking.confidences[count:], default=-1)
    floors = (math.floor(exact * 10**digits) / 10**digits for digits in range(3, 16))
    return next((floor for floor in floors if below < floor <= exact), exact)


def _by_slice(
    run: StoredRun, is_right: dict[str, bool], accuracy: float, by: str | None
) -> tuple[dict[str, tuple[int, int]], str]:
    """Count the automated answers in each slice that was asked for, and in any other that falls short."""

    def counts(ids: Iterable[str]) -> tuple[int, int]:
        automated = [is_right[id] for id in ids if id in is_right]
        return int(sum(automated)), len(automated)

    asked = {f"{by} = {label}": counts(part.cases) for label, part in run.slices(by).items()} if by else {}
    others = {label: counts(ids) for label, ids in slices_of(run).items()}
    short = {
        label: (right, total)
        for label, (right, total) in (others | asked).items()
        if binomial_cdf(right, total, accuracy) < ALPHA / (1 if label in asked else len(others))
    }

    def listed(slices: dict[str, tuple[int, int]]) -> str:
        return "; ".join(f"{label}, {right:,} of {total:,}" for label, (right, total) in [*slices.items()][:12])

    sentences = [f" Right among them: {listed(asked)}."] if asked else []
    sentences += [f" The promise does not hold for {listed(short)} right."] if short else []
    return short | asked, "".join(sentences)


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
    allowed = np.maximum.accumulate(scipy.stats.binom.ppf(level, trials, 1 - accuracy))
    yield from ranks[(np.diff(allowed, prepend=0) > 0) & (ranks >= start)].tolist()
    yield len(trials)


def _rows_needed(ranking: Ranking, accuracy: float) -> int | None:
    """Estimate how many more rows would show the accuracy, if the most confident answers stay as right."""
    rows, trials, needs = len(ranking.is_right), int(ranking.trials[-1]), []
    for share in _COVERAGES:
        error, size = (~ranking.is_right[: math.ceil(share * rows)]).mean(), float(trials)
        while error < 1 - accuracy and size < _MAX_ROWS:
            size *= 1.1
            if binomial_cdf(math.ceil(error * share * size), int(share * size), 1 - accuracy) <= ALPHA / 2:
                needs.append(math.ceil(size) - trials)
                break
    return min(needs, default=None)
