"""The tables that belong to particular scorers: a confusion matrix for `label`, and each field for `json_fields`."""

from collections import Counter
from dataclasses import dataclass

import pandas as pd

from evals.types.records import Output

_MAX_ROWS = 40


@dataclass(frozen=True)
class Breakdown:
    title: str
    table: pd.DataFrame
    is_count: bool

    @property
    def cells(self) -> pd.DataFrame:
        style = "{:.0f}" if self.is_count else "{:.0%}"
        return self.table.map(lambda value: "n/a" if pd.isna(value) else style.format(value))


def label_pairs(outputs: list[Output]) -> Counter[tuple[str, str]]:
    """How often each reference met each prediction."""
    return Counter(tuple(each.details["label"]) for each in outputs if "label" in each.details)


def label_measures(outputs: list[Output]) -> dict[str, float]:
    """Macro-F1 over the references' classes, and the score of always naming the most common one."""
    pairs, actual, predicted = label_pairs(outputs), Counter[str](), Counter[str]()
    for (reference, prediction), count in pairs.items():
        actual[reference] += count
        predicted[prediction] += count
    if not pairs:
        return {}
    f1 = [2 * pairs[name, name] / (actual[name] + predicted[name]) for name in actual]
    return {"macro_f1": sum(f1) / len(f1), "majority": max(actual.values()) / actual.total()}


def breakdowns(by_set: dict[str, list[Output]]) -> list[Breakdown]:
    found = []
    for name, outputs in by_set.items():
        if pairs := label_pairs(outputs):
            counts = pd.Series(pairs).unstack(fill_value=0)
            columns = [*counts.index, *(each for each in counts.columns if each not in counts.index)]
            if len(counts) <= _MAX_ROWS:
                table = counts.reindex(columns=columns, fill_value=0)
            else:  # too many for a matrix
                mistakes = Counter({pair: count for pair, count in pairs.items() if pair[0] != pair[1]})
                table = pd.DataFrame(
                    {"replies": {" → ".join(pair): count for pair, count in mistakes.most_common(_MAX_ROWS)}}
                )
            found.append(Breakdown(f"Confusion matrix of {name}: the reference, and what the reply names", table, True))
    fields = {
        name: pd.DataFrame(
            [each.details["json_fields"] for each in outputs if "json_fields" in each.details], dtype=float
        ).mean()
        for name, outputs in by_set.items()
    }
    if len(table := pd.DataFrame(fields)):
        worst = table.mean(axis=1).sort_values(kind="stable").index[:_MAX_ROWS]
        found.append(Breakdown("The share of replies with each field right, worst first", table.loc[worst], False))
    return found
