"""The one type for what we tell the user beside the figures."""

from dataclasses import dataclass
from typing import Literal, get_args

from handler_core.wording import Hint, Wording, as_key, with_hint

# A finding is a reason to doubt a result. The first four stop a "Ship" of the set that they name.
FindingKind = Literal[
    "weak_scorer", "regression", "failures", "unreadable", "collapse", "no_instruction", "cut_off", "overfit", "drift",
    "unused_column", "unapplied_checks", "train_overlap", "searched_rows", "budget", "server", "same_score",
    "judge_unchecked", "logged_replies", "pattern", "unlike_rows",
]  # fmt: skip
Kind = Literal[
    FindingKind,
    "conclusion",  # of a search, or on automating answers
    "table",  # of figures, as Markdown
    "votes",
    "columns",  # which column became what
    "scoring",  # why a scorer was chosen
    "setup",  # what was guessed, changed or left out
    "incomplete",  # what the scores lack
    "basis",  # what else the scores rest on
    "outputs",  # a warning that a model or a server gave
    "usage",  # the tokens that a server counted
    "confidence",
    "suspects",
]


@dataclass(frozen=True)
class Note:
    text: str
    hint: Hint | None = None
    kind: Kind = "setup"
    set: str | None = None  # None where it is about the whole run
    hinted_sets: tuple[str, ...] = ()  # which the hint is for, where that is not `set`

    @property
    def is_finding(self) -> bool:
        return self.kind in get_args(FindingKind)

    def worded(self, wording: Wording) -> str:
        return with_hint(self.text, self.hint, wording)

    def __str__(self) -> str:
        return self.worded(as_key)
