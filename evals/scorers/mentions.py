"""Which of a few alternatives, such as options or classes, a text names, and which it rules out."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from evals.scorers.languages import has_negation, is_negating_particle, may_hide_negation
from evals.scorers.matching import folded, whole_word_spans, words

Span = tuple[int, int, str]  # where the text names an alternative, and which

_CONTEXT = 60  # characters on either side of a mention
_LINE_OPENING = re.compile(r"""(?:\A|\n)[\W_]*(?:([^\n:.]{1,30}):[^\w\n]*)?\Z""")
_STATEMENT_END = re.compile(r"""[^\w\n?]*(?:\n|\Z)|[*"']*(?:[.!;]\s| +[-\u2013\u2014(] ?)|",""")
_CLAUSE_END = re.compile(r"[.,;:!?()\n。、—।]| - |\b(?:but|because|since|as|so)\b")
_GIVEN_WORD = re.compile(r"""[*"']*[:?=][ *"']*(\w+) *(?:[^\w '\u2019-]|$)""")
_REACH_AFTER = 3  # words; many languages negate after the word, as in "olumlu değil"
_NEGATION = re.compile(
    r"(?:\b(?:not?|non|nor|neither|never|than|instead of)|n['\u2019]t)[ -]"
    r"(?:(?:an?|the|option|about|be|seem|very|really|quite|entirely|at all) )*[(*\"']*$",
    re.IGNORECASE,
)
_CONJUNCTION = re.compile(
    r"[)*\"']*(?:,? (?:(?P<or>n?or)|and|&) (?:maybe |perhaps )?|(?P<comma>, ?)| ?/ ?)(?:option )?[(*\"']*",
    re.IGNORECASE,
)
_SAME_AGAIN = re.compile(r"[^\w\n]{0,6}")  # as in "B. Paris"
# The "no" of "no idea" is not an answer, and that of "no because" is.
_DETERMINER = re.compile(r"no +(?!(?:because|since|as|but|or|and|for|i|it|he|she|th[ae]\w*|this)\b)\w", re.IGNORECASE)


@dataclass
class Mention:
    """An alternative that a text names, or several that it names together, as in "A or B"."""

    text: str
    start: int
    end: int
    names: list[str]

    @property
    def before(self) -> str:
        return self.text[max(0, self.start - _CONTEXT) : self.start]

    @property
    def after(self) -> str:
        return self.text[self.end : self.end + _CONTEXT]

    @property
    def is_negated(self) -> bool:
        return bool(_NEGATION.search(self.before))

    @property
    def is_stated(self) -> bool:
        """Tell whether it is all that its line's first statement says, as in "Label: spam"."""
        opening = _LINE_OPENING.search(self.text, 0, self.start) if self.start < 10 * _CONTEXT else None
        return bool(opening and _STATEMENT_END.match(self.after)) and not has_negation((opening and opening[1]) or "")

    @property
    def is_concluded(self) -> bool:
        """Tell whether a sentence ends by saying that it applies, as in "This is spam."."""
        follows_subject = words(self.before)[-2:] in (["it", "is"], ["it", "s"], ["this", "is"])
        return follows_subject and bool(_STATEMENT_END.match(self.after))

    @property
    def is_denied(self) -> bool:
        """Tell whether it is a key or a question that gets a no, as in "Spam: false"."""
        given = _GIVEN_WORD.match(self.after)
        return bool(given and (given[1].lower() in ("false", "0", "nein") or has_negation(given[1])))

    def goes_on_with(self, other: "Mention") -> bool:
        if other.names == self.names[-1:] and _SAME_AGAIN.fullmatch(self.text, self.end, other.start):
            return True
        joint = _CONJUNCTION.fullmatch(self.text, self.end, other.start)
        if not joint or joint["or"]:
            return bool(joint)
        # A new clause starts in "not A, B" and in "it is B, and A is wrong".
        return not (joint["comma"] and self.is_negated) and not other.after.startswith(" is ")


def spans_of(text: str, spellings: Mapping[str, str]) -> Iterator[Span]:
    """`spellings` leads from each `folded` way to write an alternative to its name."""
    plain = folded(text)
    for spelling, name in spellings.items():
        for start, end in whole_word_spans(text, spelling) if spelling in plain else ():
            if not (spelling == "no" and _DETERMINER.match(text, start)):
                yield start, end, name


def mentions_in(text: str, spans: Iterable[Span]) -> list[Mention]:
    """Turn spans into mentions. The longer of "very good" and "good" counts, and the first of equal spans."""
    found: list[Mention] = []
    for start, end, name in sorted(spans, key=lambda span: (span[0], -span[1])):
        if found and end <= found[-1].end:
            continue
        mention = Mention(text, start, end, [name])
        if found and found[-1].goes_on_with(mention):
            found[-1].names.append(name)
            found[-1].end = end
        else:
            found.append(mention)
    return found


def may_be_negated(mention: Mention, mentions: list[Mention], prompt: str) -> bool:
    """Tell whether a mention's clause may hold a negation that belongs to none of the mentions."""
    characters = list(mention.text[: mention.end + _CONTEXT])
    for other in mentions:
        if other.start < len(characters):
            negation = _NEGATION.search(other.before)
            start = other.start - (len(negation[0]) if negation else 0)
            characters[start : other.end] = " " * (other.end - start)
    before = _CLAUSE_END.split("".join(characters[: mention.start]))[-1]
    after = _CLAUSE_END.split("".join(characters[mention.end :]))[0]
    # "No it is not" goes on from its answer.
    is_reply = mention.text[mention.start : mention.end].casefold() in ("yes", "no")
    clause = " ".join([*before.split(), *([] if is_reply else after.split()[:_REACH_AFTER])])
    is_denied = (mention.is_denied and not is_reply) or any(map(is_negating_particle, before.split()[-1:]))
    return is_denied or has_negation(clause) or may_hide_negation(clause, prompt)


def names_in(mentions: Iterable[Mention]) -> list[str]:
    return list(dict.fromkeys(name for mention in mentions for name in mention.names))
