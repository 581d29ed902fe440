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


def recur(values: list[Fraction]) -> bool:
    return 3 * len({*values}) <= len(values)


def are_ratings(cases: list[Case], values: list[Fraction], *, is_labelled: bool) -> bool:
    """Go by the column's name, a scale that all prompts state, or prompts that give nothing to calculate with."""
    numbers_in = [Counter(_DIGITS.findall(case.headline)) for case in cases]
    shared, first = reduce(and_, numbers_in), max(cases, key=lambda case: bool(case.references))
    own_numbers, ends = median((found - shared).total() for found in numbers_in), sorted(map(float, shared))
    states_scale = len(ends) > 1 and ends[0] <= min(values) and max(values) <= ends[-1] <= 2 * max(values)
    is_sure = states_scale or first.has_reference_in(NAMES.ratings) or any(map(first.column, dict(NAMES.pairs)))
    # Large labels that recur are codes, such as a diagnosis's.
    may_be_large = is_sure or (is_labelled and own_numbers < 2 and not recur(values))
    if max(map(abs, values)) > (_LONG_SCALE if may_be_large else _SHORT_SCALE):
        return False
    if not is_sure and _ask_own_questions(cases):
        return own_numbers < 1 and (is_labelled or recur(values))
    return is_sure or is_labelled or own_numbers < (2 if recur(values) else 1)


def _ask_own_questions(cases: list[Case]) -> bool:
    """Tell whether most prompts ask a question, and not all the same one."""
    questions = [case.headline.partition("?")[0] for case in cases if "?" in case.headline]
    return 2 * len(questions) > len(cases) and len({*questions}) > 1
