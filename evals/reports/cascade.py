"""A cascade's prediction and its curve, in words, as a plot and as a table."""

from evals.analysis import Report
from evals.analysis.cascade import Cascade, Curve
from evals.reports.plot import Plot, Value, lay_out
from evals.statistics.intervals import Estimate
from handler_core.wording import list_names


def prediction_text(cascade: Cascade) -> str:
    found, about = cascade.prediction, f" in the field {cascade.field}" if cascade.field else ""
    stays = (
        f"The run's {found.share.count:,} rows predict that {_with_interval(found.share)} of the rows stay with "
        f"{cascade.set}: those with a confidence of {found.threshold} or more. "
        f"At least {100 * cascade.promise:g}% of them are right{about}, with 95% confidence."
    )
    if short := [f"{label} ({right:,} of {total:,} right)" for label, (right, total) in cascade.short_slices.items()]:
        stays += f" That does not hold for {list_names(short)}."
    if not found.accuracy:
        return f"{stays} The others are marked for review."
    verdict = "." if found.accuracy.mean > cascade.alone else ", so this fallback does not help."
    return (
        f"{stays} With {cascade.fallback} for the others, {_with_interval(found.accuracy)} of all rows are right. "
        f"Alone, {cascade.set} has {cascade.alone:.1%}{verdict}"
    )


def curve_lines(report: Report) -> list[str]:
    """Word a report's curve in one sentence, and its cascade in another."""
    if not (curve := report.curve):
        return []
    # With every other point, the sentence fits two lines.
    shown = [point for at, point in enumerate(curve.points) if at % 2 == 0 or point is curve.points[-1]]
    points = ", ".join(f"{point.accuracy.mean:.0%} if {point.share.mean:.0%} stay" for point in shown if point.accuracy)
    line = f"With {curve.fallback} as the fallback of {curve.set}, the accuracy is {points}."
    return [line, *([prediction_text(report.cascade)] if report.cascade else [])]


def curve_plot(curve: Curve) -> Plot:
    values = [
        Value(f"{point.share.mean:.0%} stay", round(100 * point.share.mean), found.mean, found.low, found.high)
        for point in curve.points
        if (found := point.accuracy)
    ]
    return lay_out("Accuracy of all rows, with 95% intervals", "% of the rows that stay", {"": values})


def curve_rows(curve: Curve) -> list[tuple[str, str, str]]:
    """Return each point's threshold, share and accuracy."""
    return [
        (
            "none" if point.threshold is None else f"{point.threshold:.3f}",
            f"{point.share.mean:.0%}",
            _with_interval(found),
        )
        for point in curve.points
        if (found := point.accuracy)
    ]


def _with_interval(share: Estimate) -> str:
    return f"{share.mean:.1%} ({share.low:.1%} to {share.high:.1%})"
