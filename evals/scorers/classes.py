"""Which one of a few alternatives a reply names: an option of a multiple-choice question, or a class."""

import re
from collections.abc import Iterable, Mapping
from string import ascii_uppercase

from evals.scorers.matching import folded, mentions
from evals.scorers.types import Answer, Score, ScoreFunction, quoted

NO_CLASS, SEVERAL_CLASSES = "(none)", "(several)"
_LETTER_REFERENCE = re.compile(r"\s*[(\[]?([A-Z])[)\].]?\s*", re.IGNORECASE)
_LISTED_OPTION = re.compile(r"^\s*\(?([A-Z])[.):]\s*(\S.*)$", re.MULTILINE)
_DEFAULT_LETTERS = ascii_uppercase[:10]
_NEGATION = re.compile(
    r"(?:\bnot|n't|\bnon|\bnor|\bneither|\bthan|\binstead of)[ -](?:an? |the |option |about )?\(?$", re.IGNORECASE
)
_SYNONYMS = (
    {"true": "yes", "false": "no"},
    {"yes": "true", "no": "false"},
    {"y": "yes", "n": "no"},
    {"t": "true", "f": "false"},
)

# "A" and "I" are words too, so before another word they count only with a bracket or a stop.
_LETTER = r"(?<![\w'])(?:[AI](?! +(?!or\b|and\b|is\b|because\b)[a-z])|[B-HJ-Z]|[a-z](?=[).]|\W*\Z))(?![\w']|\.\w|-\w)"
_LETTERS = rf"[*(\[{{\"'`]*{_LETTER}(?:[*)\]]*(?:,? (?:or|and) |, ?| ?/ ?)\(?{_LETTER})*"
_STATES = r"(?i:answer|choice|option)\**(?: is| would be|:)[:*\s]*(?i:option |choice )?|\\boxed\{(?:\\text\{)?"
_STATED = re.compile(rf"(?:{_STATES})({_LETTERS})")
_LEADING = re.compile(rf"\s*(?:(?i:option|choice) )?({_LETTERS})")


def letter_of(reference: str) -> str | None:
    found = _LETTER_REFERENCE.fullmatch(reference)
    return found[1].upper() if found else None


def are_letters(references: Iterable[str]) -> bool:
    return all((letter_of(each) or "?") in _DEFAULT_LETTERS for each in references)


def choice(answer: Answer) -> Score | None:
    if not answer.references:
        return None
    options = dict(zip(ascii_uppercase, answer.case.options, strict=False)) or dict(
        _LISTED_OPTION.findall(answer.sent.question)
    )
    by_text = {folded(text): letter for letter, text in options.items()}
    right = {letter_of(each) or by_text.get(folded(each), "?") for each in answer.references}
    letters = options.keys() if options.keys() >= right else {*_DEFAULT_LETTERS, *right}
    picked = _picked(answer.text, options, set(letters))
    if len(picked) != 1:
        return Score(0, f"it picks several options: {', '.join(picked)}" if picked else "it picks no option")
    return Score(float(picked[0] in right), f"it picks {picked[0]}")


def label(classes: Iterable[str]) -> ScoreFunction:
    names = {_class_key(each): each.strip() for each in sorted(classes, reverse=True)}
    spellings = {key: key for key in names}
    for synonyms in _SYNONYMS:
        if names.keys() <= synonyms.keys():
            spellings |= {other: key for key, other in synonyms.items()} | {key: key for key in synonyms}

    def score(answer: Answer) -> Score | None:
        if not answer.references:
            return None
        right = [_class_key(each) for each in answer.references]
        named = [names.get(key, key) for key in _named(_class_key(answer.text), spellings)]
        predicted = named[0] if len(named) == 1 else SEVERAL_CLASSES if named else NO_CLASS
        is_right = len(named) == 1 and _class_key(predicted) in right
        reason = f"it names {', '.join(map(quoted, named[:5])) or 'no class'}"
        return Score(float(is_right), reason, [predicted if is_right else names.get(right[0], right[0]), predicted])

    return score


def _picked(text: str, options: Mapping[str, str], letters: set[str]) -> list[str]:
    """By the strongest sign there is: a stated answer, a letter that opens the reply, an option's text, any letter."""

    def valid(part: str) -> list[str]:
        found = (each.upper() for each in re.findall(r"(?<!\w)[A-Za-z](?!\w)", part))
        return [each for each in dict.fromkeys(found) if each in letters]

    spellings = {folded(option).rstrip("."): letter for letter, option in options.items()}
    if stated := [picked for found in _STATED.finditer(text) if (picked := valid(found[1]))]:
        return stated[-1]
    whole = folded(text).rstrip(".")
    if whole in spellings and not valid(whole):
        return [spellings[whole]]
    if (leading := _LEADING.match(text)) and (picked := valid(leading[1])):
        # A reply that only goes through the options picks none of them.
        listed = valid(" ".join(letter for letter, _ in _LISTED_OPTION.findall(text.partition("\n\n")[0])))
        return listed if len(listed) > 1 else picked
    if named := _named(
        folded(text), {option: letter for option, letter in spellings.items() if not valid(option) or len(option) > 1}
    ):
        return named
    loose = (found for found in re.finditer(_LETTER, text) if found[0].isupper())
    return valid(" ".join(found[0] for found in loose if not _NEGATION.search(text[: found.start()][-24:])))


def _named(text: str, spellings: Mapping[str, str]) -> list[str]:
    """What the text names and does not negate. Of "very good" and the "good" in it, the longer counts."""
    found = sorted(
        (
            (start, -end, name)
            for spelling, name in spellings.items()
            if spelling in text
            for start, end in mentions(text, spelling)
        )
    )
    named, covered = [], 0
    for start, minus_end, name in found:
        if -minus_end > covered and not _NEGATION.search(text[:start][-24:]):
            named.append(name)
        covered = max(covered, -minus_end)
    return list(dict.fromkeys(named))


def _class_key(text: str) -> str:
    return folded(text.replace("_", " "))
