"""The metrics and tables that a scorer makes of all its scores. It names its own in `ScoreInfo.aggregate`."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import pandas as pd

from evals.scorers.types import Score

_MAX_ROWS = 40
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


@dataclass(frozen=True)
class Aggregate:
    metrics: Callable[[list[Score]], dict[str, float]] = lambda scores: {}  # of one set, which has scores
    breakdowns: Callable[[dict[str, list[Score]]], list[Breakdown]] = lambda by_set: []


def _confusions(scores: list[Score]) -> Counter[tuple[str, str]]:
    """How often each reference met each prediction."""
    return Counter(tuple(score.detail) for score in scores if score.detail)


def _class_metrics(scores: list[Score]) -> dict[str, float]:
    """Macro-F1 over the references' classes, and the score of always naming the most common one."""
    confusions, actual, predicted = _confusions(scores), Counter[str](), Counter[str]()
    if not confusions:
        return {}
    for (reference, prediction), count in confusions.items():
        actual[reference] += count
        predicted[prediction] += count
    f1 = [2 * confusions[name, name] / (actual[name] + predicted[name]) for name in actual]
    return {"macro_f1": fmean(f1), "majority": max(actual.values()) / actual.total()}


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


def _class_counts(scores: list[Score]) -> pd.DataFrame:
    """For rows of several classes: how often each class was wanted, named, and both."""
    details = [score.detail for score in scores if score.detail]
    counts = {
        "wanted": Counter(name for wanted, _ in details for name in wanted),
        "named": Counter(name for _, named in details for name in named),
        "both": Counter(name for wanted, named in details for name in wanted if name in named),
    }
    return pd.DataFrame({column: pd.Series(found, dtype=float) for column, found in counts.items()}).fillna(0)


def _several_class_metrics(scores: list[Score]) -> dict[str, float]:
    counts = _class_counts(scores).query("wanted > 0")
    return {"macro_f1": float((2 * counts["both"] / (counts["wanted"] + counts["named"])).mean())}


def _class_tables(by_set: dict[str, list[Score]]) -> list[Breakdown]:
    tables = []
    for name, scores in by_set.items():
        wanted, named, both = (_class_counts(scores)[column] for column in ("wanted", "named", "both"))
        table = pd.DataFrame({"precision": both / named, "recall": both / wanted, "F1": 2 * both / (wanted + named)})
        tables.append(Breakdown(f"Each class under {name}, worst first", table.sort_values("F1")[:_MAX_ROWS], False))
    return [breakdown for breakdown in tables if len(breakdown.table)]


def _field_table(by_set: dict[str, list[Score]]) -> list[Breakdown]:
    shares = {
        name: pd.DataFrame([score.detail for score in scores if score.detail], dtype=float).mean()
        for name, scores in by_set.items()
    }
    if not len(table := pd.DataFrame(shares)):
        return []
    worst = table.mean(axis=1).sort_values(kind="stable").index[:_MAX_ROWS]
    return [Breakdown("The share of replies with each field right, worst first", table.loc[worst], False)]


def _perplexity(losses: list[Score]) -> dict[str, float]:
    return {"perplexity": math.exp(min(fmean(loss.value for loss in losses), _MAX_LOSS))}


AGGREGATES = {
    "classes": Aggregate(_class_metrics, _confusion_matrices),
    "several_classes": Aggregate(_several_class_metrics, _class_tables),
    "fields": Aggregate(breakdowns=_field_table),
    "perplexity": Aggregate(_perplexity),
}
