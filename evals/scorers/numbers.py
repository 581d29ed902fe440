"""The number that a text gives as its answer."""

import re
from fractions import Fraction

from evals.scorers.statements import MARKUP, STATES, before_next_question
from evals.scorers.types import Answer, Score
from handler_core.errors import RequestError

_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# A comma joins digits only where exactly three follow. A dash after a digit or a letter is no sign.
_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3}){1,99}(?!\d)|\d{1,300})(?:\.\d{1,300})?|(?<![\w.])\.\d{1,300})"
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])-\$?)?(?:(?P<whole>\d{{1,9}}) (?=\d/\d))?(?P<value>{_DECIMAL})"
    rf"(?:/(?P<below>{_DECIMAL})|(?:[eE]| ?[x*] ?10\^\{{?)(?P<exponent>[-+]?\d{{1,3}})\}}?)?"
    rf"(?: (?P<scale>{'|'.join(_SCALES)})\b)?"
)
_TWO_GUESSES = re.compile(r"(?<![\w/])(?<!\d[.,])\d+ or \$?\d+(?![\w%/]|[.,]\d)")
# Around a number, these make it a part of an expression.
_BEFORE_PART = re.compile(r"(?:\^\{?|(?:sqrt|√|\\log|\\ln|\\sin|\\cos|\\tan) ?[{(]?)$")
_AFTER_PART = re.compile(r" ?(?:\^|\\?sqrt|√|\\pi|π)")
_DECIMAL_COMMA = re.compile(r"-?(?![1-9]\d{0,2},\d{3}$)\d+,\d+")  # a whole cell, where it cannot be thousands
_SPELLINGS = {
    "[\N{MINUS SIGN}\N{EN DASH}]": "-",
    r"\N{MULTIPLICATION SIGN}|\\times|\\cdot": "x",
    r"\{,\}|,\\!|(?<=\d)(?:\\,|[\u202f\u2009])(?=\d{3})": ",",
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
_TERM = r"[($]*-?[\d.,]*\d[)%]*(?: (?!because|since|as\b)[a-z]{2,}\b){0,3}"
_CALCULATION = re.compile(rf"{_TERM}(?: *[-+*/x÷] *{_TERM}){{1,30}} *=[ $]*")


def same_number(answer: Answer) -> Score | None:
    text = before_next_question(answer.text, _MARKS.search)
    # To "how many million?", the answer "18 million" may stand for 18.
    readings = [text, *(text.replace(f" {word}", "") for word in _SCALES if word in answer.case.question)]
    scores = [_against(each, reference) for each in readings for reference in answer.references]
    return max(scores, key=lambda score: score.value, default=None)


def states_number(reference: str) -> bool:
    bare = _bare(reference)
    is_marked = any(mark["boxed"] or mark["hashes"] for mark in _MARKS.finditer(bare))
    is_bare = _NUMBER.fullmatch(bare) or _DECIMAL_COMMA.fullmatch(bare)
    return bool(is_bare or is_marked) and final_number(reference)[0] is not None


def final_number(text: str) -> tuple[Fraction | None, str]:
    r"""With its spelling: the number that `\boxed{}`, `####` or "the answer is" last marks, or else the last of all."""
    text = _respelled(text)
    marks = list(_MARKS.finditer(text))
    # Words are the weakest mark: a model may write on after its `####`.
    mark = next((each for each in reversed(marks) if each.lastgroup), marks[-1] if marks else None)
    if mark and mark["boxed"]:
        return _boxed(text[mark.end() :])
    if mark and not mark["line"]:
        start = mark.end()
        while calculation := _CALCULATION.match(text, start):
            start = calculation.end()
        return _value(_NUMBER.search(text, start))
    return _value(next(reversed(list(_NUMBER.finditer(text))), None))


def _against(text: str, reference: str) -> Score:
    if _DECIMAL_COMMA.fullmatch(_bare(reference)):
        text, reference = (re.sub(r"(?<=\d),(?=\d)", ".", each) for each in (text, reference))
    wanted, (given, spelling) = final_number(reference)[0], final_number(text)
    if wanted is None:
        raise RequestError(f"the reference {reference[-40:]!r} gives no plain number; try the scorer math")
    if given is None:
        return Score(0, f"{spelling[:60]} is no plain number" if spelling else "it gives no number")
    return Score(float(given == wanted), f"it gives {spelling[:60]}")


def _bare(reference: str) -> str:
    return _respelled(reference).strip().removeprefix("$").removesuffix("%")


def _respelled(text: str) -> str:
    for pattern, plain in _SPELLINGS.items():
        text = re.sub(pattern, plain, text)
    return text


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
    below = Fraction((found["below"] or "1").replace(",", ""))
    if _BEFORE_PART.search(before) or _AFTER_PART.match(after) or not below:
        return None, (before + found[0] + after).strip()
    for guesses in _TWO_GUESSES.finditer(found.string):
        if guesses.start() <= found.start("value") < guesses.end():
            return None, guesses[0]
    value = Fraction(found["value"].replace(",", "")) / below * Fraction(10) ** int(found["exponent"] or 0)
    value = (value + int(found["whole"] or 0)) * _SCALES.get(found["scale"], 1)
    return -value if found["sign"] else value, found[0]
