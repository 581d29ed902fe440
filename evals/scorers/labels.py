"""The class that a reply names."""

import re
from collections.abc import Iterable

from evals.scorers.matching import folded, normalized
from evals.scorers.mentions import Mention, may_be_negated, mentions_in, names_in, spans_of
from evals.scorers.statements import without_scale
from evals.scorers.types import Answer, Score, ScoreFunction, Scorer, TurnScorer, quoted, unclear
from evals.types.cases import digest
from evals.types.records import ScoreInfo
from handler_core.wording import list_names

NO_CLASS, SEVERAL_CLASSES = "(none)", "(several)"
_MAX_MENTIONS = 50  # that are read of a reply which loops
_SYNONYMS = (
    {"true": "yes", "false": "no"},
    {"yes": "true", "no": "false"},
    {"y": "yes", "n": "no"},
    {"t": "true", "f": "false"},
)


def are_yes_and_no(classes: Iterable[str]) -> bool:
    keys = {*map(class_key, classes)}
    return any(keys <= synonyms.keys() for synonyms in _SYNONYMS)


def scorer(name: str, classes: list[str]) -> Scorer:
    info = ScoreInfo(evidence="class", aggregate="classes" if name == "label" else "several_classes")
    return TurnScorer(name, info, label(classes, several=name == "labels"), version=digest(classes))


def label(classes: Iterable[str], *, several: bool = False) -> ScoreFunction:
    names = {class_key(class_name): class_name.strip() for class_name in sorted(classes, reverse=True)}
    spellings = {key: key for key in names}
    for synonyms in _SYNONYMS:
        if names.keys() <= synonyms.keys():
            spellings |= {other: key for key, other in synonyms.items()} | {key: key for key in synonyms}
    opposites = {found[1]: key for key in names if (found := re.fullmatch(r"no[tn]?[ -](.+)", key))}

    def score(answer: Answer) -> Score | None:
        if not (answer.references or (several and answer.case.labels is not None)):
            return None
        right, text = [class_key(name) for name in answer.references], without_scale(_plain(normalized(answer.text)))
        mentions = mentions_in(text, spans_of(text, spellings))
        stated = [] if several else [mention for mention in mentions[:_MAX_MENTIONS] if mention.is_stated]
        if len(names_in(stated)) == 1 and not _takes_back(stated[0], mentions):
            mentions = stated  # the rest gives reasons
        affirmed = [mention for mention in mentions if not mention.is_negated]
        keys = names_in(affirmed) or [opposites[key] for key in names_in(mentions) if key in opposites]
        # A class that is plainly named once stands, whatever else the reply says of it.
        plain = names_in(
            mention
            for mention in affirmed[:_MAX_MENTIONS]
            if not may_be_negated(mention, mentions, answer.case.question)
        )
        doubtful = [names.get(key, key) for key in names_in(affirmed) if key not in plain]
        named = [names.get(key, key) for key in keys]
        if several:
            listed = answer.references if answer.case.labels is None else answer.case.labels
            wanted = [names.get(class_key(name), name) for name in listed]
            if doubtful or (wanted and not named):
                return unclear(_doubt(doubtful, named), [wanted, []])
            return _f1(wanted, named)
        reference = names.get(right[0], right[0])
        if doubtful or len(named) != 1:
            return unclear(_doubt(doubtful, named), [reference, SEVERAL_CLASSES if len(named) > 1 else NO_CLASS])
        is_right = keys[0] in right
        return Score(float(is_right), f"it names {quoted(named[0])}", [named[0] if is_right else reference, named[0]])

    return score


def _takes_back(stated: Mention, mentions: list[Mention]) -> bool:
    """Tell whether another class may replace the stated one. After a title such as "Label:", only a conclusion does."""
    has_title = ":" in stated.before.rpartition("\n")[2]
    others = [mention for mention in mentions if mention.names != stated.names]
    return any(other.is_concluded for other in others) if has_title or "\n" in stated.after[:3] else bool(others)


def _doubt(doubtful: list[str], named: list[str]) -> str:
    if doubtful:
        return f"it names {quoted(doubtful[0])} beside what may be a negation"
    return f"it names {', '.join(map(quoted, named[:5])) or 'no class'}"


def _f1(wanted: list[str], named: list[str]) -> Score:
    missing, extra = [name for name in wanted if name not in named], [name for name in named if name not in wanted]
    faults = [f"{fault} {list_names(names)}" for fault, names in (("it lacks", missing), ("it adds", extra)) if names]
    value = 2 * (len(wanted) - len(missing)) / (len(wanted) + len(named)) if wanted or named else 1
    return Score(value, "; ".join(faults) or "it names them all, and no other", [wanted, named])


def _plain(text: str) -> str:
    """pandas saves the class 1 as 1.0 when its column has a gap."""
    return re.sub(r"(?<=\d)\.0+(?!\.?\d)", "", text.replace("_", " "))


def class_key(name: str) -> str:
    """Return what two spellings of one class share: not their letter case, spacing or closing punctuation."""
    plain = folded(_plain(name))
    return plain.rstrip(".!,;。").strip("\"' ") or plain
