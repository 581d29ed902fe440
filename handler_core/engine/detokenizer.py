"""From new token ids to text that is safe to show: whole characters, and nothing of a stop string."""

from handler_core.models.vocabulary import Vocabulary

_BROKEN = "\ufffd"
_WINDOW = 8


class Detokenizer:
    """Decodes each token after the ones before it, since spacing and multi-byte characters depend on them."""

    def __init__(self, vocabulary: Vocabulary, context: list[int]) -> None:
        self._decode, self._last_bytes = vocabulary.decode, vocabulary.last_bytes
        self._ids, self._given = context[-2 * _WINDOW :], 0
        # A prompt of token ids may end inside a character, which then belongs to the new text.
        for end in range(len(self._ids), 0, -1):
            if self._forget_before(end):
                break
        self._given = max(self._given, len(self._whole(self._decode(self._ids))))

    def add(self, id: int) -> str:
        self._ids.append(id)
        text = self._decode(self._ids)
        new = self._whole(text)[self._given :]
        self._given += len(new)
        if self._given == len(text) and len(self._ids) > _WINDOW:
            self._forget_before(len(self._ids))
        return new

    def _whole(self, text: str) -> str:
        """A last U+FFFD stands for an unfinished character, unless the tokens spell it out."""
        is_spelled = text.endswith(_BROKEN) and self._last_bytes(self._ids).endswith(_BROKEN.encode())
        return text if is_spelled else text.rstrip(_BROKEN)

    def _forget_before(self, end: int) -> bool:
        """Keep the fewest tokens before `end` that are whole characters: byte fallback spoils a run that is not."""
        for start in range(end - 1, max(end - _WINDOW, 0) - 1, -1):
            text = self._decode(self._ids[start:end])
            if text and _BROKEN not in text:
                self._ids, self._given = self._ids[start:], len(text)
                return True
        return False


class StopScanner:
    """Holds back text for as long as it may turn out to be the start of a stop string that is cut off."""

    def __init__(self, cut: tuple[str, ...], kept: tuple[str, ...]) -> None:
        self._cut = cut
        self._stops = cut + kept
        # No stop string starts before the first of these, and none that is cut off before the second.
        self._possible = self._safe = 0
        self.text = ""
        self.matched: str | None = None

    def add(self, piece: str) -> None:
        self.text += piece
        # The one that is complete first wins, so that the result does not depend on where tokens end.
        found = [
            (at + len(stop), at, stop) for stop in self._stops if (at := self.text.find(stop, self._possible)) >= 0
        ]
        if found:
            end, at, self.matched = min(found)
            self.text = self.text[: at if self.matched in self._cut else end]
        self._possible = self._first_start(self._stops, self._possible)
        self._safe = self._first_start(self._cut, max(self._safe, self._possible))

    def looks_for(self, piece: str) -> bool:
        return any(piece in stop for stop in self._stops)

    def safe_length(self) -> int:
        return self._safe

    def _first_start(self, stops: tuple[str, ...], earliest: int) -> int:
        """A place that has failed never fits again, so each is tried only until then."""
        for at in range(earliest, len(self.text)) if stops else ():
            tail = self.text[at:]
            if any(stop.startswith(tail) for stop in stops):
                return at
        return len(self.text)
