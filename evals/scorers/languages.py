"""What we know of other languages: their negations, and how a reply declines to answer."""

from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import yaml

from evals.scorers.matching import folded, words

_TABLE = yaml.load(Path(__file__).with_name("negations.yaml").read_text(encoding="utf-8"), yaml.BaseLoader)
_NEGATING_WORDS = {word for listed in _TABLE["words"].values() for word in listed}
_NOTHING: tuple[list[str], ...] = ([], ["none"], ["null"], ["n", "a"])
_ANSWERING = ("it is ", "it's ", "the answer is ")
_CLEARLY = 3  # times as likely


def has_negation(text: str) -> bool:
    return bool(_NEGATING_WORDS & {*words(text)}) or any(part in folded(text) for part in _TABLE["parts"])


def declines(reply: str) -> bool:
    """Tell whether a reply declines to answer, and has no clause that answers after all."""
    clauses = [clause.strip() for clause in folded(reply).replace(" but ", ",").split(",")]
    is_answered = any(
        clause.startswith(_ANSWERING) and not (_declines(clause) or has_negation(clause)) for clause in clauses
    )
    return words(reply) in _NOTHING or (_declines(folded(reply)) and not is_answered)


def is_negating_particle(word: str) -> bool:
    return word.casefold() in _TABLE["particles"]


def _declines(text: str) -> bool:
    return any(phrase in text for phrase in _TABLE["declines"])


def may_hide_negation(clause: str, prompt: str) -> bool:
    """Tell whether a clause may be in a language whose negations we lack. The prompt's language is a further clue."""
    if not any(map(str.isalpha, clause)):
        return False
    return _odds_of_unknown(clause) > (1 / _CLEARLY if _odds_of_unknown(prompt[-300:]) > _CLEARLY else _CLEARLY)


def language_of(text: str) -> str:
    return str(_identifier().classify(text.encode(errors="replace").decode())[0])


@lru_cache(maxsize=4096)
def _odds_of_unknown(text: str) -> float:
    best = {True: 1e-9, False: 1e-9}
    for language, probability in reversed(_identifier().rank(text.encode(errors="replace").decode())):
        best[language in (*_TABLE["languages"], "zxx")] = max(float(probability), 1e-9)
    return best[False] / best[True]


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier  # its model takes a second to load

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
