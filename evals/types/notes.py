"""What a user should know of how their input was understood and run."""

from dataclasses import dataclass
from typing import Literal

from handler_core.wording import Hint, Wording, as_key, with_hint


@dataclass(frozen=True)
class Note:
    text: str
    hint: Hint | None = None
    # A warning tells of a guess, or of something left out. The last three become findings.
    kind: Literal["columns", "scoring", "warning", "unused_column", "unapplied_checks", "budget"] = "warning"

    @property
    def is_finding(self) -> bool:
        return self.kind in ("unused_column", "unapplied_checks", "budget")

    def worded(self, wording: Wording) -> str:
        return with_hint(self.text, self.hint, wording)

    def __str__(self) -> str:
        return self.worded(as_key)
