"""The metrics and tables that a scorer makes of all its scores. It names its own in `ScoreInfo.aggregate`."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from evals.scorers.json_records import LIST_ITEMS, MADE_UP, MISSING, NULL
from evals.scorers.types import Score

_MAX_ROWS = 40
COUNTS = ("wanted", "named", "both")
_MAX_LOSS = 80  # its exponential is still a number


@dataclass(frozen=True)
class Breakdown:
    title: str
    table: pd.DataFrame
    is_count: bool

    @property
    def cells(self) -> pd.DataFrame:
        style = "{:.0f}" if self.is_count else "{:.0%}"
        return self.table.map(lambda value: "n/a" if pd.isna(value) else style.format(value))


Counts = Counter[tuple[str, str]]  # by one of COUNTS and a class
Metric = Callable[[NDArray[np.float64]], NDArray[np.float64]]  # of sums whose last axes are COUNTS and the classes


@dataclass(frozen=True)
class Aggregate:
    metrics: Callable[[list[Score]], dict[str, float]] = lambda scores: {}  # of one set, which has scores
    breakdowns: Callable[[dict[str, list[Score]]], list[Breakdown]] = lambda by_set: []
    # The metrics that can decide between sets. They are made of counts, so that rows can be drawn again.
    deciding: dict[str, Metric] = field(default_factory=dict)
    counts: Callable[[Score], Counts] = lambda score: Counter()


def _ratio(above: NDArray[np.float64], below: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.divide(above, below, out=np.zeros(np.shape(above)), where=below > 0)


def _macro_f1(sums: NDArray[np.float64]) -> NDArray[np.float64]:
    """Average F1 over the classes that some row wants."""
    wanted, named, both = np.moveaxis(sums, -2, 0)
    return _ratio(_ratio(2 * both, wanted + named).sum(-1), (wanted > 0).sum(-1))


def _class_counts(score: Score) -> Counts:
    """Count the wanted, named and matching classes in a score's detail."""
    wanted, named = ([side] if isinstance(side, str) else side for side in score.detail or [[], []])
    sides = (wanted, named, [name for name in wanted if name in named])
    return Counter((kind, name) for kind, names in zip(COUNTS, sides, strict=True) for name in names)


def _item_counts(score: Score) -> Counts:
    counts = zip(COUNTS, (score.detail or {}).get(LIST_ITEMS, ()), strict=False)
    return Counter({(kind, ""): count for kind, count in counts if count})


def _confusions(scores: list[Score]) -> Counter[tuple[str, str]]:
    """Count how often each reference met each prediction."""
    return Counter(tuple(score.detail) for score in scores if score.detail)


def _majority(scores: list[Score]) -> dict[str, float]:
    """The score of always naming the most common class."""
    actual = Counter(score.detail[0] for score in scores if score.detail)
    return {"majority": max(actual.values()) / actual.total()} if actual else {}


def _confusion_matrices(by_set: dict[str, list[Score]]) -> list[Breakdown]:
    matrices = []
    for name, scores in by_set.items():
        if not (confusions := _confusions(scores)):
            continue
        counts = pd.Series(confusions).unstack(fill_value=0)
        if len(counts) <= _MAX_ROWS:
            other_replies = [column for column in counts.columns if column not in counts.index]
            table = counts.reindex(columns=[*counts.index, *other_replies], fill_value=0)
        else:  # too many for a matrix
            mistakes = Counter({" → ".join(pair): count for pair, count in confusions.items() if pair[0] != pair[1]})
            table = pd.DataFrame({"replies": dict(mistakes.most_common(_MAX_ROWS))})
        matrices.append(Breakdown(f"Confusion matrix of {name}: the reference, and what the reply names", table, True))
    return matrices


def _class_tables(by_set: dict[str, list[Score]]) -> list[Breakdown]:
    tables = []
    for name, scores in by_set.items():
        if not (counts := Counter(key for score in scores for key in _class_counts(score))):
            continue
        by_kind = pd.Series(counts).unstack(fill_value=0).reindex(COUNTS, fill_value=0)
        wanted, named, both = (by_kind.loc[kind] for kind in COUNTS)
        table = pd.DataFrame({"precision": both / named, "recall": both / wanted, "F1": 2 * both / (wanted + named)})
        tables.append(Breakdown(f"Each class under {name}, worst first", table.sort_values("F1")[:_MAX_ROWS], False))
    return tables


def _field_table(by_set: dict[str, list[Score]]) -> list[Breakdown]:
    shares = {
        name: pd.DataFrame([score.detail for score in scores if score.detail])
        .drop(columns=[LIST_ITEMS, MADE_UP], errors="ignore")
        .astype(float)
        .mean()
        for name, scores in by_set.items()
    }
    if not len(table := pd.DataFrame(shares)):
        return []
    worst = table.mean(axis=1).sort_values(kind="stable").index[:_MAX_ROWS]
    tables = [Breakdown("The share of replies with each field right, worst first", table.loc[worst], False)]
    uses = {name: Counter(path for score in scores for path in _made_up(score)) for name, scores in by_set.items()}
    if any(uses.values()):
        made_up = pd.DataFrame({name: dict(paths.most_common(_MAX_ROWS)) for name, paths in uses.items()})
        tables.append(Breakdown("Replies with a field that their reference lacks", made_up.fillna(0), True))
    return tables


def _made_up(score: Score) -> list[str]:
    return list((score.detail or {}).get(MADE_UP, ()))


def _made_up_share(scores: list[Score]) -> dict[str, float]:
    is_counted = any(MADE_UP in (score.detail or ()) for score in scores)
    return {"made_up_fields": fmean(bool(_made_up(score)) for score in scores)} if is_counted else {}


def _nulls(scores: list[Score]) -> dict[str, float]:
    pairs = _confusions(scores).items()
    return {
        "nulls_missed": sum(
            count for (wanted, given), count in pairs if wanted == NULL and given not in (NULL, MISSING)
        ),
        "nulls_made_up": sum(count for (wanted, given), count in pairs if wanted != NULL and given == NULL),
    }


def _numbers(scores: list[Score]) -> pd.DataFrame:
    """Return the wanted and the given number, of the rows that have both."""
    pairs = pd.DataFrame([score.detail for score in scores if score.detail], columns=["wanted", "given"])
    return pairs.apply(pd.to_numeric, errors="coerce").astype(float).replace([-math.inf, math.inf], math.nan).dropna()


def _error(scores: list[Score]) -> dict[str, float]:
    pairs = _numbers(scores)
    return {"mean_absolute_error": (pairs["wanted"] - pairs["given"]).abs().mean()}


def _error_and_correlation(scores: list[Score]) -> dict[str, float]:
    pairs = _numbers(scores)
    return _error(scores) | {"spearman": pairs.corr("spearman").iloc[0, 1]}


def _perplexity(losses: list[Score]) -> dict[str, float]:
    return {"perplexity": math.exp(min(fmean(loss.value for loss in losses), _MAX_LOSS))}


_OF_LISTS: dict[str, Metric] = {
    "list_precision": lambda sums: _ratio(sums[..., 2, 0], sums[..., 1, 0]),
    "list_recall": lambda sums: _ratio(sums[..., 2, 0], sums[..., 0, 0]),
    "list_f1": _macro_f1,
}
AGGREGATES = {
    "classes": Aggregate(_majority, _confusion_matrices, {"macro_f1": _macro_f1}, _class_counts),
    "several_classes": Aggregate(breakdowns=_class_tables, deciding={"macro_f1": _macro_f1}, counts=_class_counts),
    "fields": Aggregate(_made_up_share, _field_table, _OF_LISTS, _item_counts),
    "field": Aggregate(_nulls),
    "field_classes": Aggregate(_nulls, lambda by_set: _confusion_matrices(by_set) + _class_tables(by_set)),
    "field_numbers": Aggregate(lambda scores: _error(scores) | _nulls(scores)),
    "ratings": Aggregate(_error_and_correlation),
    "perplexity": Aggregate(_perplexity),
}
