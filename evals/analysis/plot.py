"""Lays out the plot of a score against the swept parameter. As SVG it needs no script, and follows the page's theme."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from evals.runs.records import RunSet
from evals.sets import format_values

WIDTH, HEIGHT = 640, 260
LEFT, RIGHT, TOP, BOTTOM = 56, 624, 12, 214
_INSET = 48  # between the axes and the outer points
_DODGE = 7  # between the points of two series, so that their intervals do not hide each other


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    low: float
    high: float
    title: str


@dataclass(frozen=True)
class Plot:
    x_title: str
    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: dict[str, list[Point]]
    joined: bool  # whether x is a quantity, so that a line between points means something


def swept_parameter(sets: list[RunSet]) -> str | None:
    """The number that all sets state, with the most different values."""
    numbers = [{name: value for name, value in each.parameters.items() if type(value) in (int, float)} for each in sets]
    counts = {
        name: len({each[name] for each in numbers}) for name in numbers[0] if all(name in each for each in numbers)
    }
    return max(counts, key=counts.__getitem__) if max(counts.values(), default=0) > 1 else None


def lay_out(summary: pd.DataFrame, sets: list[RunSet], score: str) -> Plot | None:
    sets = [each for each in sets if not math.isnan(summary.loc[each.name, "low"])]
    if len(sets) < 2:
        return None
    swept = swept_parameter(sets)
    places: list[Any] = [each.parameters[swept] for each in sets] if swept else list(range(len(sets)))
    y_ticks = _round_ticks(summary["low"].min(), summary["high"].max())

    def x_of(place: float) -> float:
        return _scaled(place, min(places), max(places), LEFT + _INSET, RIGHT - _INSET)

    def y_of(value: float) -> float:
        return _scaled(value, y_ticks[0], y_ticks[-1], BOTTOM, TOP)

    labels = [_other_values(each, sets, swept) if swept else "" for each in sets]
    series: dict[str, list[Point]] = {label: [] for label in labels}
    for place, label, each in sorted(zip(places, labels, sets, strict=True), key=lambda row: row[0]):
        row = summary.loc[each.name]
        dodge = _DODGE * (list(series).index(label) - (len(series) - 1) / 2)
        title = f"{each.name}: {row['mean']:.3f} ({row['low']:.3f} to {row['high']:.3f})"
        series[label].append(Point(x_of(place) + dodge, y_of(row["mean"]), y_of(row["low"]), y_of(row["high"]), title))
    room = max(4, 80 // len(sets))
    names = {place: f"{place:g}" if swept else each.name[:room] for place, each in zip(places, sets, strict=True)}
    x_ticks = [(x_of(place), name) for place, name in names.items()]
    return Plot(swept or "set", score, x_ticks, [(y_of(tick), f"{tick:g}") for tick in y_ticks], series, bool(swept))


def _other_values(own: RunSet, sets: list[RunSet], swept: str) -> str:
    differing = {
        name: value for name, value in own.values.items() if any(each.values.get(name) != value for each in sets)
    }
    return format_values({name: value for name, value in differing.items() if name != swept})


def _round_ticks(low: float, high: float) -> list[float]:
    rough = max(high - low, 1e-3) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(round(low / step, 6))
    return [round(at * step, 9) for at in range(first, max(math.ceil(round(high / step, 6)), first + 1) + 1)]


def _scaled(value: float, low: float, high: float, start: float, end: float) -> float:
    return round(start + (value - low) / (high - low) * (end - start), 1)
