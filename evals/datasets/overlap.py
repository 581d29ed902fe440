"""Finds test rows that also stand in the training data."""

import re
from collections import defaultdict
from itertools import takewhile

import regex
from rapidfuzz import fuzz, process

from evals.types.cases import Case
from evals.types.records import Overlap

# Unlike `re`, `regex` takes the vowel signs of Hindi or Thai for letters.
_WORD = regex.compile(r"[\u3040-\u30ff\u3400-\u9fff+*/=<>^]|[^\W\u3040-\u30ff\u3400-\u9fff]+")
_NEARLY = 90  # of 100, by edit distance
_RARE_WORDS = 4  # a near copy shares at least one of a row's rarest words
_MAX_CANDIDATES = 2000  # for each of those words
_MIN_ROWS = 5  # fewer may share a start by chance


def overlap(test: list[Case], train: list[Case]) -> dict[str, Overlap]:
    """Find the test rows that repeat a training row.

    Case, punctuation and an instruction that a whole file repeats do not count.

    Rows with other numbers are other questions, however alike their words are.
    """
    tested = [_words(case.headline) for case in test]
    trained = [_words(text) for case in train for text in _user_turns(case)]
    frames = _frame(trained), _frame(tested)
    texts = dict.fromkeys(_without(words, frames) for words in trained)
    by_word: dict[tuple[str, str], list[str]] = defaultdict(list)  # among the rows with the same numbers
    for text in texts:
        numbers = _numbers(text)
        for word in set(text.split()):
            by_word[numbers, word].append(text)
    found: dict[str, Overlap] = {}
    for case, words in zip(test, tested, strict=True):
        numbers = _numbers(text := _without(words, frames))
        sharing = (by_word[key] for word in sorted({*text.split()}) if (key := (numbers, word)) in by_word)
        candidates = (rows[:_MAX_CANDIDATES] for rows in sorted(sharing, key=len)[:_RARE_WORDS])
        if text and text in texts:
            found[case.id] = "exactly"
        elif any(process.extractOne(text, rows, scorer=fuzz.ratio, score_cutoff=_NEARLY) for rows in candidates):
            found[case.id] = "nearly"
    return found


def _user_turns(case: Case) -> list[str]:
    turns = [message["content"] for message in case.messages or () if message["role"] == "user"]
    return (turns or [case.headline]) + [turn.content for turn in case.follow_ups]


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _numbers(text: str) -> str:
    return " ".join(re.findall(r"\d+|[+*/=<>^]", text))


def _frame(rows: list[list[str]]) -> tuple[list[str], list[str]]:
    """The words that all rows start with, and those that they end with."""
    if len({*map(tuple, rows)}) < _MIN_ROWS:
        return [], []
    return _common_start(rows), _common_start([row[::-1] for row in rows])[::-1]


def _common_start(rows: list[list[str]]) -> list[str]:
    return [words[0] for words in takewhile(lambda words: len({*words}) == 1, zip(*rows, strict=False))]


def _without(words: list[str], frames: tuple[tuple[list[str], list[str]], ...]) -> str:
    for start, end in frames:
        if len(words) > len(start) and words[: len(start)] == start:
            words = words[len(start) :]
        if end and len(words) > len(end) and words[-len(end) :] == end:
            words = words[: -len(end)]
    return " ".join(words)
