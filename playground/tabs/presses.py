"""Tells the second click of a double click from a new press of a button."""

import time
from dataclasses import dataclass
from typing import Any

_DOUBLE_CLICK_SECONDS = 0.6


@dataclass
class LastPress:
    time: float = 0
    inputs: list[Any] | None = None
    shown: str = ""  # the transcript, as the page had it

    def is_repeat(self, inputs: list[Any], shown: str) -> bool:
        """Tell whether this press repeats the last, and otherwise remember it.

        A repeat brings the same inputs, or the boxes that the first click has emptied. It comes at once, or, however
        late a busy server gets to it, from a page that has not yet seen what the first did.
        """
        is_same = self.inputs and all(now in (then, "") for then, now in zip(self.inputs, inputs, strict=True))
        if is_same and (shown == self.shown or time.monotonic() - self.time < _DOUBLE_CLICK_SECONDS):
            return True
        self.time, self.inputs, self.shown = time.monotonic(), inputs, shown
        return False

    def forget(self) -> None:
        self.inputs = None
