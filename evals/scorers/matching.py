"""How near a text is to a reference, from 0 to 1."""

import re
from collections import Counter
from decimal import Decimal
from functools import cache
from typing import Any

# A comma joins digits only where exactly three follow. A dash after a digit or a letter is no sign.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
_DECIMAL_COMMA = re.compile(r"-?(?![1-9]\d{0,2},\d{3}$)\d+,\d+")  # a whole cell, where it cannot be thousands
_ANSWER_MARK = re.compile(r"(?:####|\\boxed\{)[ $]*(?=-?\$?\.?\d)")
# Scripts written without spaces count each character as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")


def exact(text: str, reference: str) -> float:
    return float(text.strip() == reference.strip())


def contains(text: str, reference: str) -> float:
    """As whole words, in any letter case: `N` is not in `Lincoln`, nor `4` in `4.5`."""
    wanted, text = " ".join(reference.casefold().split()), " ".join(text.casefold().split())
    for found in re.finditer(re.escape(wanted), text):
        before, after = text[max(found.start() - 2, 0) : found.start()], text[found.end() : found.end() + 2]
        if not _runs_on(wanted[-1], after) and not _runs_on(wanted[0], before[::-1]):
            return 1.0
    return 0.0


def _runs_on(edge: str, beyond: str) -> bool:
    in_word = beyond[:1].isalnum() and _WORD.fullmatch(edge + beyond[:1])
    return bool(in_word or (edge.isdigit() and re.fullmatch(r"[.,]\d", beyond)))


def final_number(text: str) -> Decimal | None:
    r"""The number after the last `####` or `\boxed{`, or else the last one of all."""
    text = text.replace("\N{MINUS SIGN}", "-")
    marks = list(_ANSWER_MARK.finditer(text))
    numbers = _NUMBER.findall(text[marks[-1].end() :])[:1] if marks else _NUMBER.findall(text)
    return Decimal(re.sub("[,$]", "", numbers[-1])) if numbers else None


def states_number(reference: str) -> bool:
    bare = reference.strip().removeprefix("$")
    return bool(_ANSWER_MARK.search(reference) or _NUMBER.fullmatch(bare) or _DECIMAL_COMMA.fullmatch(bare))


def same_number(text: str, reference: str) -> float:
    if _DECIMAL_COMMA.fullmatch(reference.strip()):
        text, reference = (re.sub(r"(?<=\d),(?=\d)", ".", each) for each in (text, reference))
    wanted = final_number(reference)
    return float(wanted is not None and final_number(text) == wanted)


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def token_f1(text: str, reference: str) -> float:
    given, wanted = Counter(words(text)), Counter(words(reference))
    total = given.total() + wanted.total()
    return 2 * (given & wanted).total() / total if total else exact(text, reference)


def chrf(text: str, reference: str) -> float:
    return float(_chrf_metric().sentence_score(text, [reference]).score) / 100


@cache
def _chrf_metric() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF()
