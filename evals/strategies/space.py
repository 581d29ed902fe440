"""The values that a tuning may try."""

import json
import math
from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from evals.types.sets import EvalSet, parse_grid
from handler_core.errors import RequestError
from handler_core.params import Params

DEFAULT_SPACE = ("temperature=0:1.2", "top_p=0.5:1", "min_p=0:0.2", "repetition_penalty=1:1.3")
_MIN_STEPS = 5  # a range is rounded to two decimals, or to as many as give it this many values


def distributions(axes: Mapping[str, list[Any]]) -> dict[str, BaseDistribution]:
    """Turn axes into Optuna's distributions: one value `low:high` is a range, and several are a choice."""
    space: dict[str, BaseDistribution] = {}
    for name, values in (axes or parse_grid(DEFAULT_SPACE)).items():
        annotation = Params.model_fields[name].annotation if name in Params.model_fields else None
        is_number = annotation in (int, float, int | None, float | None)
        if is_number and len(values) == 1 and ":" in str(values[0]):
            low, high = (EvalSet.of("space", {name: end}).parameters[name] for end in values[0].split(":", 1))
            if low >= high:
                raise RequestError("write a range as low:high", name)
            space[name] = IntDistribution(low, high) if isinstance(low, int) else FloatDistribution(low, high)
        else:
            for value in values:
                EvalSet.of("space", {name: value})
            space[name] = CategoricalDistribution([json.dumps(value) for value in values])
    return space


def value_of(drawn: Any, distribution: BaseDistribution) -> Any:
    """Turn a draw into a set's value. Numbers are rounded, so that they read well and near draws share outputs."""
    if not isinstance(distribution, FloatDistribution):
        return json.loads(drawn) if isinstance(drawn, str) else drawn
    decimals = max(2, math.ceil(round(math.log10(_MIN_STEPS / (distribution.high - distribution.low)), 9)))
    return min(max(round(drawn, decimals), distribution.low), distribution.high)
