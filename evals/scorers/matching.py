"""How near a text is to a reference, from 0 to 1."""

import re
import unicodedata
from collections import Counter
from functools import cache
from typing import Any

import regex
from rapidfuzz.distance import LCSseq

# In a script without spaces, each character counts as a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WORD = regex.compile(rf"[[{_UNSPACED}]&&\w]\p{{M}}*|[\w--[{_UNSPACED}]]+", regex.VERSION1)
_HANGUL = regex.compile(r"\p{Hangul}")
_FULL_WIDTH = regex.compile(r"[\uff01-\uffef\u3000]+")
# Each keeps the text's length. The lowercase of a dotted I would be two characters.
_PLAIN = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'", "\u0130": "I"})


def normalized(text: str) -> str:
    """Composed, and at the usual width. Other compatibility forms stay, since 2² is not 22."""
    return unicodedata.normalize("NFC", _FULL_WIDTH.sub(lambda wide: unicodedata.normalize("NFKC", wide[0]), text))


def exact(text: str, reference: str) -> float:
    return float(unicodedata.normalize("NFC", text.strip()) == unicodedata.normalize("NFC", reference.strip()))


def contains(text: str, reference: str) -> float:
    wanted = folded(reference.casefold())
    return float(bool(whole_word_spans(normalized(text.casefold()), wanted.rstrip(".") or wanted)))


def folded(text: str) -> str:
    return " ".join(normalized(text).translate(_PLAIN).lower().split())


def whole_word_spans(text: str, wanted: str) -> list[tuple[int, int]]:
    """`n` is not in `lincoln`, nor `4` in `4.5` or `-4`. `text` is `normalized`, and `wanted` `folded`."""
    text, spans = text.translate(_PLAIN), []
    pattern = r"\s+".join(map(re.escape, wanted.split()))
    for found in re.finditer(pattern, text, re.IGNORECASE) if wanted else ():
        before, after = text[max(found.start() - 3, 0) : found.start()], text[found.end() : found.end() + 2]
        changes_number = wanted[0].isdigit() and re.search(r"(?<![\w)])(?:-\$?|\.)$", before)
        is_subtraction = wanted[0] == "-" and before[-1:].isalnum()
        has_suffix = _HANGUL.match(after)  # Korean joins its particles and its copula to the word
        if not (
            (_runs_on(wanted[-1], after) and not has_suffix)
            or _runs_on(wanted[0], before[::-1][:2])
            or changes_number
            or is_subtraction
        ):
            spans.append(found.span())
    return spans


def _runs_on(edge: str, beyond: str) -> bool:
    in_word = beyond[:1] not in ("", "_") and _WORD.fullmatch(edge + beyond[:1])
    return bool(in_word or (edge.isdigit() and re.fullmatch(r"[.,/:]\d", beyond)))


def words(text: str) -> list[str]:
    return _WORD.findall(normalized(text.casefold()))


def token_f1(text: str, reference: str) -> float:
    written, wanted = Counter(words(text)), Counter(words(reference))
    total = written.total() + wanted.total()
    return 2 * (written & wanted).total() / total if total else exact(text, reference)


def rouge_l(text: str, reference: str) -> float:
    """The F-measure of the longest common subsequence of words."""
    written, wanted = words(text), words(reference)
    total = len(written) + len(wanted)
    return 2 * LCSseq.similarity(written, wanted) / total if total else exact(text, reference)


def chrf(text: str, reference: str) -> float:
    return float(_chrf_metric().sentence_score(normalized(text), [normalized(reference)]).score) / 100


@cache
def _chrf_metric() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF()
