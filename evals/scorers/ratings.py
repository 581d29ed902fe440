"""Tells ratings, where a near miss is nearly right, from other fractions, where it is wrong."""

import re
from collections import Counter
from fractions import Fraction
from functools import reduce
from operator import and_
from statistics import median

from evals.datasets.layouts import NAMES
from evals.scorers import numbers
from evals.types.cases import Case

_DIGITS = re.compile(r"\d+(?:\.\d+)?")
_SHORT_SCALE, _LONG_SCALE = 10, 100


def fractions_in(references: list[str]) -> list[Fraction]:
    """Return the references as numbers, if all are numbers and a fifth of them are not whole."""
    found = [numbers.final_number(text)[0] for text in references if len(text) < 25 and numbers.states_number(text)]
    values = [value for value in found if value is not None]
    are_fractions = 5 * sum(value.denominator > 1 for value in values) >= len(values) == len(references)
    return values if are_fractions and len({*values}) > 2 else []


def are_ratings(cases: list[Case], values: list[Fraction], *, is_labelled: bool) -> bool:
    """Go by the column's name, a scale that all prompts state, or prompts that give nothing to calculate with."""
    numbers_in = [Counter(_DIGITS.findall(case.headline)) for case in cases]
    shared, first = reduce(and_, numbers_in), next(case for case in cases if case.references)
    has_own_numbers = median((found - shared).total() for found in numbers_in) >= 1
    states_scale = len(shared) > 1 and min(map(Fraction, shared)) <= min(values) < max(values) <= max(
        map(Fraction, shared)
    )
    is_named = first.has_reference_in(NAMES.ratings)
    if max(map(abs, values)) > (_LONG_SCALE if is_named or is_labelled or states_scale else _SHORT_SCALE):
        return False
    if is_named or (states_scale and max(map(Fraction, shared)) <= 2 * max(values)):
        return True
    if 2 * sum("?" in case.headline for case in cases) > len(cases):
        return not has_own_numbers and (is_labelled or 3 * len({*values}) <= 2 * len(values))
    is_bare_text = any(first.column(name) for name in (*NAMES.texts, *dict(NAMES.pairs)))
    return is_labelled or is_bare_text or not has_own_numbers
