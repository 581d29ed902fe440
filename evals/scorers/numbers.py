"""The number that a text gives as its answer."""

import re
from fractions import Fraction

from evals.scorers.numerals import COMMA_FIRST, POINT_FIRST, in_digits, words_in_digits
from evals.scorers.statements import MARKUP, STATES, before_next_question, without_scale
from evals.scorers.types import Answer, Score, ScoreFunction, unclear
from handler_core.errors import RequestError

_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# A dash after a digit or a letter is no sign, except in the scripts that have no spaces.
_DECIMAL = r"(?:\d{1,300}(?:\.\d{1,300})?|(?<![\w.])\.\d{1,300})"
_NUMBER = re.compile(
    rf"(?P<sign>(?<![^\W\u3040-\u9fff])(?<!\))-\$?)?(?:(?P<whole>\d{{1,9}}) (?=\d/\d))?(?P<value>{_DECIMAL})"
    rf"(?:/(?P<below>{_DECIMAL})|(?:[eE]| ?[x*] ?10\^\{{?)(?P<exponent>[-+]?\d{{1,3}})\}}?)?"
    rf"(?: (?P<scale>{'|'.join(_SCALES)})\b)?"
)
_TWO_GUESSES = re.compile(r"(?<![\w/])(?<!\d[.,])\d+ or \$?\d+(?![\w%/]|[.,]\d)")
# Around a number, these make it a part of an expression.
_BEFORE_PART = re.compile(r"(?:\^\{?|(?:sqrt|√|\\log|\\ln|\\sin|\\cos|\\tan) ?[{(]?)$")
_AFTER_PART = re.compile(r" ?(?:\^|\\?sqrt|√|\\pi|π)")
_OVER_SCALE = re.compile(r"(?<=\d) ?/ ?(?:5|10|100)(?:\.0)?\b")
_LARGEST = 10**15
_MAX_RIVALS = 20
_MAX_WORDED = 2000  # characters of a reply without a digit that are searched for number words
_MINUS = r"\b(?:negative|minus|moins|menos|meno|минус) |マイナス|(?<![^\W是为于])[负負]"
_SPELLINGS = {
    "[\N{MINUS SIGN}\N{EN DASH}]": "-",
    rf"(?i)(?<![\d)] )(?<!\d)(?:{_MINUS})[*_]*(?=\$?\.?\d)": "-",
    r"\N{MULTIPLICATION SIGN}|\\times|\\cdot": "x",
    r"\{,\}|,\\!|(?<=\d)\\,(?=\d{3})": ",",
    r"(?<=\d)\\[dt]?frac": r" \\frac",
    r"\\[dt]?frac\s*\{(-?[\d.,]+)\}\s*\{([\d.,]+)\}": r"\1/\2",
    r"\\[dt]?frac(\d)(\d)": r"\1/\2",
    r"\\(?=[$%])|\^\{?\\circ\}?|(?<=[A-Za-z}])\^\{?[23]\}?": "",  # currency, degrees and the powers of units
}
_STARTS_NUMBER = r"(?=-?\$?\.?\d)"
_ALONE_ON_ITS_LINE = r"(?=-?\$?\.?\d[\d.,/]*(?: [A-Za-z]+)?[^\w\n]*$)"
_MARKS = re.compile(
    r"(?P<boxed>\\boxed\{)"
    rf"|(?P<hashes>####)[ $]*{_STARTS_NUMBER}(?!\d+(?:[.):] +\S| [A-Z][^\n]*\n\s*\S))"  # not a numbered heading
    r"|(?P<line>^A:)"
    # On a later line, a number with more after it is the first step of the working.
    rf"|{STATES}(?:(?:(?!\n)(?:{MARKUP}))*{_STARTS_NUMBER}|(?:{MARKUP})*{_ALONE_ON_ITS_LINE})"
    rf"|\A(?:{MARKUP})*{_ALONE_ON_ITS_LINE}(?=.*\n\n)",
    re.MULTILINE,
)
_STATED_RATING = re.compile(
    rf"(?i:\b(?:score|rating|similarity|overall))\**:[ *]*{_STARTS_NUMBER}|\A\**(?=-?[\d.]*\d\**(?:, [^\W\d]|\n))"
)
_TERM = r"[($]*-?[\d.,]*\d[)%]*(?: (?!because|since|as\b)[a-z]{2,}\b){0,3}"
_CALCULATION = re.compile(rf"{_TERM}(?: *[-+*/x÷] *{_TERM}){{1,30}} *=[ $]*")


def same_number(answer: Answer) -> Score | None:
    text = _answering_part(answer)
    # To "how many million?", the answer "18 million" may stand for 18.
    readings = [text, *(text.replace(f" {word}", "") for word in _SCALES if word in answer.case.question)]
    scores = [
        _against(reading, reference, answer.case.question) for reading in readings for reference in answer.references
    ]
    return max(scores, key=lambda score: score.value, default=None)


def closeness(span: float) -> ScoreFunction:
    """Score a rating from 1 where it is the reference, down to 0 where it is off by the whole scale."""

    def score(answer: Answer) -> Score | None:
        if not (wanted := [number for text in answer.references if (number := final_number(text)[0]) is not None]):
            return None
        replied = given_number(answer, is_comma_first=False, is_rating=True)
        if replied is None or abs(replied) > _LARGEST:
            return unclear("it gives no one number")
        nearest = min(wanted, key=lambda number: abs(number - replied))
        error = float(abs(replied - nearest))
        detail = [f"{float(nearest):g}", f"{float(replied):g}"]
        return Score(max(0.0, 1 - error / span), f"it gives {detail[1]}, which is off by {error:.3g}", detail)

    return score


def _answering_part(answer: Answer) -> str:
    return without_scale(before_next_question(answer.text, _MARKS.search))


def states_number(reference: str) -> bool:
    bare = _bare(reference)
    is_marked = any(mark["boxed"] or mark["hashes"] for mark in _MARKS.finditer(bare))
    return bool(_NUMBER.fullmatch(bare) or is_marked) and final_number(reference)[0] is not None


def final_number(text: str, locales: tuple[str, ...] = POINT_FIRST) -> tuple[Fraction | None, str]:
    r"""Return the last number marked by `\boxed{}`, `####` or "the answer is", or else the last, as spelled."""
    text = _respelled(text, locales)
    marks = list(_MARKS.finditer(text))
    # Words are the weakest mark: a model may write on after its `####`.
    mark = next((mark for mark in reversed(marks) if mark.lastgroup), None)
    if mark and mark["boxed"]:
        return _boxed(text[mark.end() :])
    if mark and not mark["line"]:
        return _after(mark)
    if marks and not mark:
        return _only([_after(stated) for stated in marks[-_MAX_RIVALS:]])
    numbers = list(_NUMBER.finditer(text))
    # Without a mark, a number after a question may answer one that the model made up.
    asked = text.rfind("?", 0, numbers[-1].start()) if numbers and not mark else -1
    before_question = [number for number in numbers if number.end() <= text.rfind("\n", 0, max(asked, 0))]
    is_alone = numbers and text.strip().rpartition("\n")[2].strip(" .*") == numbers[-1][0]
    return _only([*map(_value, ([] if is_alone else before_question[-1:]) + numbers[-1:])])


def _after(mark: re.Match[str]) -> tuple[Fraction | None, str]:
    start = mark.end()
    while calculation := _CALCULATION.match(mark.string, start):
        start = calculation.end()
    return _value(_NUMBER.search(mark.string, start))


def _only(answers: list[tuple[Fraction | None, str]]) -> tuple[Fraction | None, str]:
    if len(different := dict(answers)) == 1:
        return answers[-1]
    return None, " or ".join(different.values())


def given_number(answer: Answer, *, is_comma_first: bool, is_rating: bool) -> Fraction | None:
    """Return the one number that a reply gives, where there is no reference to compare it with."""
    text, locales = _answering_part(answer), COMMA_FIRST if is_comma_first else POINT_FIRST
    replied, spelling = _rating(_OVER_SCALE.sub("", text), locales) if is_rating else final_number(text, locales)
    return replied if spelling else _in_words(text, answer.case.question)[0]


def _rating(text: str, locales: tuple[str, ...]) -> tuple[Fraction | None, str]:
    """Return the number that a reply opens with or calls its score, or else its final one."""
    plain = _respelled(text, locales)
    stated = [] if _MARKS.search(plain) else [*_STATED_RATING.finditer(plain)]
    return _value(_NUMBER.search(plain, stated[-1].end())) if stated else final_number(text, locales)


def has_decimal_comma(reference: str) -> bool:
    """Tell whether a reference shows that the file's language writes numbers with a decimal comma."""
    has_comma = re.search(r",\d*\D*$", reference) and final_number(reference) == final_number(reference, COMMA_FIRST)
    return bool(has_comma) and len(reference.split()) < 3


def _against(text: str, reference: str, question: str) -> Score:
    locales, others = (COMMA_FIRST, POINT_FIRST) if has_decimal_comma(reference) else (POINT_FIRST, COMMA_FIRST)
    wanted, (replied, spelling) = final_number(reference)[0], final_number(text, locales)
    if wanted is None:
        raise RequestError(f"the reference {reference[-40:]!r} gives no plain number; try the scorer math")
    if not spelling:
        replied, spelling = _in_words(text, question)
    if replied is None:
        return unclear(f"{spelling[:60]} is not one plain number" if spelling else "it gives no number")
    if replied != wanted == final_number(text, others)[0]:
        return unclear(f"its number is {spelling[:60]} or {float(wanted):g}, by how its separator is read")
    return Score(float(replied == wanted), f"it gives {spelling[:60]}")


def _in_words(text: str, question: str) -> tuple[Fraction | None, str]:
    """Find a number written in words. "One" is left out, since it is as often an article or a pronoun."""
    digits = without_scale(_respelled(words_in_digits(text[:_MAX_WORDED], question[:_MAX_WORDED]), POINT_FIRST))
    if _MARKS.search(digits) or (len(text.split()) == 1 and len(text) < 10):
        return final_number(digits)
    cardinals = (number for number in _NUMBER.finditer(digits) if not re.match("[a-zº]", digits[number.end() :]))
    return _only([number for number in map(_value, cardinals) if number[0] != 1])


def _bare(reference: str) -> str:
    return _respelled(reference, POINT_FIRST).strip().strip("$€£¥% ")


def _respelled(text: str, locales: tuple[str, ...]) -> str:
    for pattern, plain in _SPELLINGS.items():
        text = re.sub(pattern, plain, text)
    return in_digits(text, locales)


def _boxed(rest: str) -> tuple[Fraction | None, str]:
    depth, end = 1, len(rest)
    for brace in re.finditer("[{}]", rest):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            end = brace.start()
            break
    inside = re.sub(r"\\(?:text|textbf|mathrm|mathbf)\s*\{([^{}]*)\}|\\[ ,!]", r" \1", rest[:end]).rpartition("=")[2]
    number = _NUMBER.match(bare := inside.strip(" $"))
    is_alone = number and re.fullmatch(r"[%°.]?(?: +[A-Za-z][A-Za-z /.]*)? *", bare[number.end() :])
    return _value(number) if is_alone else (None, rest[:end])


def _value(found: re.Match[str] | None) -> tuple[Fraction | None, str]:
    if found is None:
        return None, ""
    before, after = found.string[max(0, found.start() - 8) : found.start()], found.string[found.end() :][:8]
    below = Fraction(found["below"] or "1")
    if _BEFORE_PART.search(before) or _AFTER_PART.match(after) or not below:
        return None, (before + found[0] + after).strip()
    for guesses in _TWO_GUESSES.finditer(found.string):
        if guesses.start() <= found.start("value") < guesses.end():
            return None, guesses[0]
    value = Fraction(found["value"]) / below * Fraction(10) ** int(found["exponent"] or 0)
    value = (value + int(found["whole"] or 0)) * _SCALES.get(found["scale"], 1)
    return -value if found["sign"] else value, found[0]
