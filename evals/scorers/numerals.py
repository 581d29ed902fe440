"""Numbers as other languages and scripts write them, respelled as plain digits."""

import re
import unicodedata
from contextlib import suppress

from babel.numbers import NumberFormatError, get_group_symbol, parse_decimal
from text_to_num import alpha2digit

from evals.scorers.languages import language_of
from evals.scorers.matching import normalized

# One for each way to separate digits: 1,234.5  1.234,5  1'234.5  1,23,456.7
POINT_FIRST, COMMA_FIRST = ("en", "de", "de_CH", "en_IN"), ("de", "en", "de_CH", "en_IN")
_LANGUAGES = ("en", "de", "fr", "es", "it", "nl", "pt")  # whose number words are known
_SEPARATED = re.compile(r"(?<![\d.,])\d{1,30}(?:[.,'’]\d{1,30}){1,30}(?!\d)")
_SPACED = re.compile(r"(?<![\d.,/])\d{1,3}(?:[ \u00a0\u202f\u2009]\d{3}){1,30}(?![\d/])")
_WITH_UNITS = re.compile(r"\d[\d.]{0,20}(?:[十百千万亿]\d{0,8}){1,8}")
_IN_CHINESE = re.compile(r"[零一二两三四五六七八九十][零一二两三四五六七八九十百千万亿点]{0,30}")
_SAME_UNITS = str.maketrans("萬億만억천", "万亿万亿千")


def in_digits(text: str, locales: tuple[str, ...] = POINT_FIRST) -> str:
    """Rewrite each number without separators and with a point. The first locale that can read it counts."""
    text = "".join(map(_plain_character, normalized(text))) if not text.isascii() else text
    text = _SPACED.sub(lambda found: "".join(found[0].split()), text)
    text = _SEPARATED.sub(lambda found: _parsed(found[0], locales), text)
    return _WITH_UNITS.sub(_from_chinese, text.translate(_SAME_UNITS))


def words_in_digits(text: str, question: str) -> str:
    """Other languages count only in a text that is not English, since "once" and "due" are numbers in some."""
    for language in _LANGUAGES[:1] if language_of(f"{question} {text}") == "en" else _LANGUAGES:
        text = alpha2digit(text, language, 0)
    return _IN_CHINESE.sub(_from_chinese, text)


def _plain_character(character: str) -> str:
    if character.isdecimal():
        return str(unicodedata.decimal(character))
    if unicodedata.decomposition(character).startswith("<fraction>"):
        return " " + unicodedata.normalize("NFKC", character).replace("\N{FRACTION SLASH}", "/")
    return character


def _parsed(written: str, locales: tuple[str, ...]) -> str:
    for locale in locales:
        with suppress(NumberFormatError):
            spelling = re.sub("['’]", get_group_symbol("de_CH"), written)
            return f"{parse_decimal(spelling, locale=locale, strict=True):f}"
    return written


def _from_chinese(found: re.Match[str]) -> str:
    import cn2an  # it takes a quarter of a second to import

    try:
        return f"{cn2an.cn2an(found[0], 'smart'):.15g}"
    except (ValueError, KeyError):
        return found[0]
