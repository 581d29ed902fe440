"""The option of a multiple-choice question that a reply picks."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from evals.scorers.matching import folded, normalized
from evals.scorers.mentions import Mention, may_be_negated, mentions_in, names_in, spans_of
from evals.scorers.statements import MARKUP, STATES, before_next_question
from evals.scorers.types import Answer, Score, unclear
from evals.types.cases import LETTERS, Case

_LETTER_REFERENCE = re.compile(r"\s*[(\[]?([A-Z])[)\].]?\s*", re.IGNORECASE)
_TWO_LETTERS = re.compile(r"\b[A-Z]{2}\b")  # of the options after Z
_LISTED_OPTION = re.compile(r"^[ \t]*\(?([A-Z])[.):]\s*(\S.*)$", re.MULTILINE)
_DEFAULT_LETTERS = LETTERS[:10]
# "I" is a word too, and so is "A" at the start of a sentence.
_LETTER = re.compile(
    r"(?<![A-Za-z\d'\u2019°\\])"
    r"(?:[AI](?! +(?!or\b|and\b|is\b|because\b)[a-z])|(?<=[a-z] )A|[B-HJ-Z]|[a-z](?=[).]|\W*\Z))"
    r"(?![A-Za-z\d'\u2019]|[.-]\w)"
)
_OPENERS = rf"(?:{MARKUP}|[(\[{{]|\\text(?:bf)?|(?i:option|choice) )*"
_OPENING = re.compile(_OPENERS)
_PICKS = r"(?i:(?:option|choice)\**(?: is| would be|:)|\bI(?:'d| would| will)? (?:pick|choose|go with))"
_STATED = re.compile(rf"(?:{STATES}|{_PICKS}|\\boxed){_OPENERS}\Z")
_IS = r"[)*\"'.]* (?:is|are) (?:both |all |also )?"
_CALLED_RIGHT = re.compile(rf"{_IS}(?:the )?(?:correct|right|best|answer)(?: \w+)?(?:[.,:;!\n]|\Z| because)")
_CALLED_WRONG = re.compile(rf"{_IS}(?:incorrect|wrong|not (?:the )?(?:correct|right|answer))\b")
_ENDS_SENTENCE = re.compile(r"[)*\"']*(?:[.!]\s|[.!]?\Z|\n| because)")
_ASKS_FOR_THE_WRONG_ONE = re.compile(r"\b(?:not|except|false|incorrect|wrong|untrue)\b", re.IGNORECASE)


def letter_of(reference: str) -> str | None:
    found = _LETTER_REFERENCE.fullmatch(reference)
    return found[1].upper() if found else None


def is_letter(reference: str, question: str) -> bool:
    """Late letters, such as Y and N, count only where the question lists them."""
    letter = letter_of(reference)
    return letter is not None and (letter in _DEFAULT_LETTERS or letter in dict(_LISTED_OPTION.findall(question)))


def option_count(case: Case) -> int:
    """Count a row's options or, where its reference is a letter, those that its question lists."""
    if case.options or not (case.references and is_letter(case.references[0], case.question)):
        return len(case.options)
    return max(listed_count(case.question), LETTERS.index(letter_of(case.references[0]) or "A") + 1)


def listed_count(question: str) -> int:
    """Count the options that a question lists, by the last of their letters."""
    return max((LETTERS.index(letter) + 1 for letter, _ in _LISTED_OPTION.findall(question)), default=0)


def choice(answer: Answer) -> Score | None:
    if not answer.references:
        return None
    options = dict(zip(LETTERS, answer.case.options, strict=False)) or dict(
        _LISTED_OPTION.findall(answer.sent.question)
    )
    by_text = {folded(text): letter for letter, text in options.items()}
    right = {
        reference if reference in options else letter_of(reference) or by_text.get(folded(reference), "?")
        for reference in answer.references
    }
    question = _Question(
        letters=options.keys() if options.keys() >= right else {*_DEFAULT_LETTERS, *right},
        spellings={text.rstrip("."): letter for text, letter in by_text.items()},
        asks_for_the_wrong_one=bool(_ASKS_FOR_THE_WRONG_ONE.search(_LISTED_OPTION.split(answer.case.question)[0])),
    )
    text = before_next_question(normalized(answer.text), question.picks_in)
    picked = names_in(picks := question.picks_in(text))
    if len(picked) != 1:
        return unclear(f"it picks several options: {', '.join(picked)}" if picked else "it picks no option")
    if question.is_doubtful(picks[0], answer.case.question):
        return unclear(f"it names {picked[0]} beside what may be a negation")
    return Score(float(picked[0] in right), f"it picks {picked[0]}", [min(right), picked[0]])


@dataclass
class _Question:
    letters: Collection[str]
    spellings: dict[str, str]
    asks_for_the_wrong_one: bool  # then calling an option wrong may pick it

    def picks_in(self, text: str) -> list[Mention]:
        """Find the picked options by the strongest sign.

        In order: a stated answer, an option called right, one that opens the reply, any mention.
        """
        mentions = self._mentions(text, with_lowercase=True)
        stated = [mention for mention in mentions if _STATED.search(mention.before)]
        called_right = [mention for mention in mentions if self._is_called(_CALLED_RIGHT, mention)]
        return stated[-1:] or called_right or _leading(mentions) or self._mentions(text, with_lowercase=False)

    def is_doubtful(self, pick: Mention, prompt: str) -> bool:
        mentions = self._all_mentions(pick.text, with_lowercase=False)
        return not self.asks_for_the_wrong_one and may_be_negated(pick, mentions, prompt)

    def _mentions(self, text: str, *, with_lowercase: bool) -> list[Mention]:
        """Find the mentioned options, without those that the text rules out."""
        mentions = self._all_mentions(text, with_lowercase=with_lowercase)
        return [mention for mention in mentions if not (mention.is_negated or self._is_called(_CALLED_WRONG, mention))]

    def _all_mentions(self, text: str, *, with_lowercase: bool) -> list[Mention]:
        letters = [
            (*found.span(), found[0].upper())
            for found in (*_LETTER.finditer(text), *_TWO_LETTERS.finditer(text))
            if (found[0].upper() if with_lowercase else found[0]) in self.letters
        ]
        return mentions_in(text, [*letters, *spans_of(text, self.spellings)])

    def _is_called(self, verdict: re.Pattern[str], mention: Mention) -> bool:
        return not self.asks_for_the_wrong_one and bool(verdict.match(mention.after))


def _leading(mentions: list[Mention]) -> list[Mention]:
    """The mention that opens the reply. Where more lines open with a letter, it only goes through the options."""
    if not mentions or not _OPENING.fullmatch((first := mentions[0]).text, 0, first.start):
        return []
    if not (_is_by_letter(first) or _ENDS_SENTENCE.match(first.after)):
        return []
    paragraph_end = (first.text + "\n\n").index("\n\n", first.end)
    later = (mention for mention in mentions[1:] if mention.start < paragraph_end and _is_by_letter(mention))
    return [first, *(mention for mention in later if mention.before.rstrip(" (*").endswith("\n"))]


def _is_by_letter(mention: Mention) -> bool:
    return any(pattern.match(mention.text, mention.start) for pattern in (_LETTER, _TWO_LETTERS))
