"""The class that a reply names."""

import re
from collections.abc import Iterable

from evals.scorers.matching import folded
from evals.scorers.mentions import mentions_in, names_in, spans_of
from evals.scorers.types import Answer, Score, ScoreFunction, quoted

NO_CLASS, SEVERAL_CLASSES = "(none)", "(several)"
_SYNONYMS = (
    {"true": "yes", "false": "no"},
    {"yes": "true", "no": "false"},
    {"y": "yes", "n": "no"},
    {"t": "true", "f": "false"},
)


def label(classes: Iterable[str]) -> ScoreFunction:
    names = {_key(each): each.strip() for each in sorted(classes, reverse=True)}
    spellings = {key: key for key in names}
    for synonyms in _SYNONYMS:
        if names.keys() <= synonyms.keys():
            spellings |= {other: key for key, other in synonyms.items()} | {key: key for key in synonyms}
    opposites = {found[1]: key for key in names if (found := re.fullmatch(r"no[tn]?[ -](.+)", key))}

    def score(answer: Answer) -> Score | None:
        if not answer.references:
            return None
        right, text = [_key(each) for each in answer.references], _plain(answer.text)
        mentions = mentions_in(text, spans_of(text, spellings))
        keys = names_in(each for each in mentions if not each.is_negated) or [
            opposites[key] for key in names_in(mentions) if key in opposites
        ]
        named = [names.get(key, key) for key in keys]
        predicted = named[0] if len(named) == 1 else SEVERAL_CLASSES if named else NO_CLASS
        is_right = len(keys) == 1 and keys[0] in right
        reason = f"it names {', '.join(map(quoted, named[:5])) or 'no class'}"
        return Score(float(is_right), reason, [predicted if is_right else names.get(right[0], right[0]), predicted])

    return score


def _plain(text: str) -> str:
    """pandas saves the class 1 as 1.0 when its column has a gap."""
    return re.sub(r"(?<=\d)\.0+(?!\.?\d)", "", text.replace("_", " "))


def _key(name: str) -> str:
    return folded(_plain(name))
