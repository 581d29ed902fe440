"""A cascade's prediction and its curve, in words and as a table."""

import pandas as pd

from evals.analysis.cascade import Cascade, Curve
from evals.statistics.intervals import Estimate


def prediction_text(cascade: Cascade) -> str:
    found = cascade.prediction
    stays = (
        f"The run's {found.share.count:,} rows predict that {_with_interval(found.share)} of the rows stay with "
        f"{cascade.set}: those with a confidence of {found.threshold} or more. "
        f"At least {100 * cascade.promise:g}% of them are right, with 95% confidence."
    )
    if not found.accuracy:
        return f"{stays} The others are marked for review."
    return f"{stays} With {cascade.fallback} for the others, {_with_interval(found.accuracy)} of all rows are right."


def curve_title(curve: Curve) -> str:
    return f"Accuracy when {curve.set} keeps its most confident rows, and {curve.fallback} answers the others"


def curve_table(curve: Curve) -> pd.DataFrame:
    """Return one row for each point, named by the share of the rows that stay."""
    rows = {
        f"{point.share.mean:.0%} stay": [
            "" if point.threshold is None else f"{point.threshold:.4g}",
            _with_interval(point.accuracy),
        ]
        for point in curve.points
        if point.accuracy
    }
    return pd.DataFrame(rows.values(), index=[*rows], columns=["from a confidence of", "all rows right (95% interval)"])


def _with_interval(share: Estimate) -> str:
    return f"{share.mean:.1%} ({share.low:.1%} to {share.high:.1%})"
