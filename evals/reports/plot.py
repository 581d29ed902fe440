"""Lays out a run's plots. As SVG they need no script and follow the page's theme, and they are as narrow as a phone."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from evals.analysis import Report
from evals.types.records import RunSet
from evals.types.sets import format_values

WIDTH, HEIGHT = 360, 220
LEFT, RIGHT, TOP, BOTTOM = 44, 352, 10, 178
_INSET = 22  # between the axes and the outer points
_DODGE = 5  # between the points of two series, so that their intervals do not hide each other
_CHARACTER_WIDTH = 7


class Value(NamedTuple):
    name: str
    x: float
    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    low: float
    high: float
    title: str


@dataclass(frozen=True)
class Plot:
    title: str
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: dict[str, list[Point]]
    joined: bool  # whether x is a quantity, so that a line between points means something


def plots(report: Report) -> list[Plot]:
    """Draw curves over the step for checkpoints; otherwise the score against the swept parameter, or by set."""
    summary, score = report.whole.summary, report.score
    loss = next((name for name, info in report.manifest.scores.items() if info.evidence == "likelihood"), None)
    sets = [eval_set for eval_set in report.manifest.sets if not math.isnan(summary.loc[eval_set.name, "low"])]
    title = f"{score}, with 95% intervals"
    if len(sets) < 2:
        return []
    if "step" in summary and summary["step"].count() > 1:
        steps = summary["step"].dropna().to_dict()
        curves = {
            title: {score: "mean"},
            "loss": {"held-out": loss or "", "training": "training_loss"},
            "score on the general set": {"": "general"},
            "drift from the base, in nats a token": {"": "drift"},
        }
        values = {
            name: {label: _values(summary, column, steps) for label, column in columns.items()}
            for name, columns in curves.items()
        }
        return [lay_out(name, "step", series) for name, series in values.items() if any(series.values())]
    swept, series = _swept_parameter(sets), dict[str, dict[str, float]]()
    for eval_set in sets if swept else ():
        series.setdefault(_other_values(eval_set, sets, swept), {})[eval_set.name] = eval_set.parameters[swept]
    if all(len(places) == 1 for places in series.values()):  # no two differ in that alone, so there is no curve
        places = {eval_set.name: float(at) for at, eval_set in enumerate(sets)}
        return [lay_out(title, "set", {"": _values(summary, "mean", places)})]
    return [lay_out(title, swept, {label: _values(summary, "mean", places) for label, places in series.items()})]


def _swept_parameter(sets: list[RunSet]) -> str:
    """The number that all sets state, with the most different values."""
    numbers = [
        {name: value for name, value in eval_set.parameters.items() if type(value) in (int, float)} for eval_set in sets
    ]
    counts = {
        name: len({stated[name] for stated in numbers})
        for name in numbers[0]
        if all(name in stated for stated in numbers)
    }
    return max(counts, key=counts.__getitem__) if max(counts.values(), default=0) > 1 else ""


def _values(summary: pd.DataFrame, column: str, places: dict[str, float]) -> list[Value]:
    columns = ["mean", "low", "high"] if column == "mean" else [column] * 3
    rows = summary.reindex(columns=columns).dropna()
    return sorted(
        (Value(name, x, *rows.loc[name]) for name, x in places.items() if name in rows.index),
        key=lambda value: value.x,
    )


def lay_out(title: str, x_title: str, series: dict[str, list[Value]]) -> Plot:
    series = {label: curve for label, curve in series.items() if curve}
    values = [value for curve in series.values() for value in curve]
    first, last = min(value.x for value in values), max(value.x for value in values)
    y_ticks = _round_ticks(min(value.low for value in values), max(value.high for value in values))

    def x_of(place: float) -> float:
        return _scaled(place, first, last, LEFT + _INSET, RIGHT - _INSET)

    def y_of(value: float) -> float:
        return _scaled(value, y_ticks[0], y_ticks[-1], BOTTOM, TOP)

    points = {}
    for at, (label, curve) in enumerate(series.items()):
        dodge = _DODGE * (at - (len(series) - 1) / 2) if any(value.low < value.high for value in curve) else 0
        points[label] = [
            Point(
                x_of(value.x) + dodge,
                y_of(value.mean),
                y_of(value.low),
                y_of(value.high),
                f"{value.name}: {value.mean:.3f}",
            )
            for value in curve
        ]
    room = max(5, (RIGHT - LEFT) // _CHARACTER_WIDTH // len(values) - 1)
    labels = {x_of(value.x): _shortened(value.name, room) if x_title == "set" else f"{value.x:g}" for value in values}
    return Plot(
        title, x_title, _that_fit(labels), [(y_of(tick), f"{tick:g}") for tick in y_ticks], points, x_title != "set"
    )


def _shortened(name: str, room: int) -> str:
    """Names often differ only at their end."""
    return name if len(name) <= room else f"{name[: room // 2]}…{name[-((room - 1) // 2) :]}"


def _that_fit(labels: dict[float, str]) -> list[tuple[float, str]]:
    kept, free_from = [], -math.inf
    for x, label in sorted(labels.items()):
        half = _CHARACTER_WIDTH * (len(label) + 1.5) / 2
        if x - half >= free_from:
            kept.append((x, label))
            free_from = x + half
    return kept


def _other_values(eval_set: RunSet, sets: list[RunSet], swept: str) -> str:
    differing = {
        name: value for name, value in eval_set.values.items() if any(other.values.get(name) != value for other in sets)
    }
    return format_values({name: value for name, value in differing.items() if name != swept})


def _round_ticks(low: float, high: float) -> list[float]:
    rough = max(high - low, 1e-3) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(round(low / step, 6))
    return [round(at * step, 9) for at in range(first, max(math.ceil(round(high / step, 6)), first + 1) + 1)]


def _scaled(value: float, low: float, high: float, start: float, end: float) -> float:
    return round(start + (value - low) / (high - low or 1) * (end - start), 1)
