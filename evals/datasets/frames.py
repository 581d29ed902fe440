"""Data that is handed over in Python."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd


def path_or_rows(data: Any) -> Any:
    if isinstance(data, pd.DataFrame):
        table = data.convert_dtypes().astype(object)  # so that a gap does not turn 4 into 4.0
        return table.where(table.notna(), float("nan")).to_dict("records")
    return list(data) if isinstance(data, Iterable) and not isinstance(data, str | Mapping) else data
