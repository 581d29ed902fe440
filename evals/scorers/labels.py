"""The class that a reply names."""

import re
from collections.abc import Iterable

from evals.scorers.matching import folded
from evals.scorers.mentions import mentions_in, names_in, spans_of
from evals.scorers.types import Answer, Score, ScoreFunction, Scorer, TurnScorer, quoted
from evals.types.cases import digest
from evals.types.records import ScoreInfo
from handler_core.wording import list_names

NO_CLASS, SEVERAL_CLASSES = "(none)", "(several)"
_SYNONYMS = (
    {"true": "yes", "false": "no"},
    {"yes": "true", "no": "false"},
    {"y": "yes", "n": "no"},
    {"t": "true", "f": "false"},
)


def are_yes_and_no(classes: Iterable[str]) -> bool:
    keys = {*map(_key, classes)}
    return any(keys <= synonyms.keys() for synonyms in _SYNONYMS)


def scorer(name: str, classes: list[str]) -> Scorer:
    info = ScoreInfo(evidence="class", aggregate="classes" if name == "label" else "several_classes")
    return TurnScorer(name, info, label(classes, several=name == "labels"), version=digest(classes))


def label(classes: Iterable[str], *, several: bool = False) -> ScoreFunction:
    names = {_key(each): each.strip() for each in sorted(classes, reverse=True)}
    spellings = {key: key for key in names}
    for synonyms in _SYNONYMS:
        if names.keys() <= synonyms.keys():
            spellings |= {other: key for key, other in synonyms.items()} | {key: key for key in synonyms}
    opposites = {found[1]: key for key in names if (found := re.fullmatch(r"no[tn]?[ -](.+)", key))}

    def score(answer: Answer) -> Score | None:
        if not (answer.references or (several and answer.case.labels is not None)):
            return None
        right, text = [_key(each) for each in answer.references], _plain(answer.text)
        mentions = mentions_in(text, spans_of(text, spellings))
        keys = names_in(each for each in mentions if not each.is_negated) or [
            opposites[key] for key in names_in(mentions) if key in opposites
        ]
        named = [names.get(key, key) for key in keys]
        if several:
            wanted = answer.references if answer.case.labels is None else answer.case.labels
            return _f1([names.get(_key(name), name) for name in wanted], named)
        predicted = named[0] if len(named) == 1 else SEVERAL_CLASSES if named else NO_CLASS
        is_right = len(keys) == 1 and keys[0] in right
        reason = f"it names {', '.join(map(quoted, named[:5])) or 'no class'}"
        return Score(float(is_right), reason, [predicted if is_right else names.get(right[0], right[0]), predicted])

    return score


def _f1(wanted: list[str], named: list[str]) -> Score:
    missing, extra = [name for name in wanted if name not in named], [name for name in named if name not in wanted]
    faults = [f"{fault} {list_names(names)}" for fault, names in (("it lacks", missing), ("it adds", extra)) if names]
    value = 2 * (len(wanted) - len(missing)) / (len(wanted) + len(named)) if wanted or named else 1
    return Score(value, "; ".join(faults) or "it names them all, and no other", [wanted, named])


def _plain(text: str) -> str:
    """pandas saves the class 1 as 1.0 when its column has a gap."""
    return re.sub(r"(?<=\d)\.0+(?!\.?\d)", "", text.replace("_", " "))


def _key(name: str) -> str:
    return folded(_plain(name))
