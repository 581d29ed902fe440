"""What we need to know about a tokenizer's tokens."""

import bisect
import codecs
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from handler_core.errors import RequestError
from handler_core.turns import reasoning, tool_calls

# Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + at): byte for at, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}
_TAGS = (reasoning.OPEN, reasoning.CLOSE, tool_calls.OPEN, tool_calls.CLOSE)


class Vocabulary:
    def __init__(self, tokenizer: Any, model: Any) -> None:
        self.tokenizer = tokenizer
        self.size: int = model.get_input_embeddings().weight.shape[0]
        added = {id: token for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        # These tags stay in the text even where they are special, or reasoning and calls could not be told apart.
        tags = {id for id, token in added.items() if token.content in _TAGS}
        added = {id: token for id, token in added.items() if id not in tags}
        self.special_ids = frozenset([*added, *tokenizer.all_special_ids]) - tags
        self._special_text = re.compile("|".join(re.escape(token.content) for token in added.values()) or "(?!)")

        plain, marked = self.encode("a"), tokenizer.encode("a")
        self.start_ids: list[int] = marked[: marked.index(plain[0])] if plain and plain[0] in marked else []

        configured = model.generation_config.eos_token_id
        self.configured_eos = frozenset(configured if isinstance(configured, list) else [configured]) - {None}
        self.eos_ids = frozenset[int]()
        self.add_ends([*self.configured_eos, tokenizer.eos_token_id])
        self.mark_ids = frozenset[int]()  # the special tokens that a reply's parser must see
        self._pieces: dict[int, str] = {}
        self._anchor = plain[-1:]

    def add_ends(self, ids: Iterable[int | None]) -> None:
        self.eos_ids |= {id for id in ids if id is not None and 0 <= id < self.size}

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def piece(self, id: int) -> str:
        """One token's text in mid-sentence. Decoded alone, a SentencePiece token would lose its leading space."""
        if id not in self._pieces:
            alone = id in self.special_ids
            anchor = [] if alone else self._anchor
            self._pieces[id] = self.decode([*anchor, id])[len(self.decode(anchor)) :]
        return self._pieces[id]

    def token_bytes(self, id: int) -> bytes:
        """Return a token's bytes, also if it is only a part of a character."""
        if "\ufffd" not in (piece := self.piece(id)):
            return piece.encode()
        spelling = self.tokenizer.convert_ids_to_tokens(id)
        if fallback := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(fallback[1])
        return bytes(map(_BYTES.__getitem__, spelling)) if _BYTES.keys() >= set(spelling) else piece.encode()

    def last_bytes(self, ids: Sequence[int]) -> bytes:
        """Return the last tokens' bytes, which hold at least the last character."""
        return b"".join(map(self.token_bytes, ids[-4:]))

    def partial_character(self, ids: Sequence[int]) -> bytes:
        """The start of a character that these tokens leave unfinished."""
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        decoder.decode(self.last_bytes(ids))
        return decoder.getstate()[0]

    def label(self, id: int) -> tuple[int, str, bool]:
        """A token's id, its text and whether it is special: how `Token` and `Alternative` begin."""
        return id, self.piece(id), id in self.special_ids

    def check_ids(self, ids: Iterable[object], field: str) -> None:
        if not all(type(id) is int and 0 <= id < self.size for id in ids):
            raise RequestError(f"token ids are whole numbers from 0 to {self.size - 1}", field)

    def spells_special_token(self, text: str) -> bool:
        return bool(self._special_text.search(text))

    def without_special_tokens(self, text: str) -> str:
        return self._special_text.sub("", text)

    def extensions(self, id: int) -> list[int]:
        """The ordinary tokens whose spelling starts with this one's, itself included."""
        if id in self.special_ids:
            return []
        start = self.tokenizer.convert_ids_to_tokens(id) or ""
        low = bisect.bisect_left(self._spellings, (start,))
        high = bisect.bisect_left(self._spellings, (start + "\U0010ffff",))
        return [other for _, other in self._spellings[low:high]]

    def ends_inside_token(self, ids: Sequence[int]) -> bool:
        """Whether a prompt ends in a space or a word fragment that the model normally sees inside a longer token."""
        last = self.piece(ids[-1])
        fragment = len(ids) > 1 and last.isascii() and last.isalpha() and self.piece(ids[-2])[-1:].isalpha()
        return (last.endswith((" ", "\t")) or fragment) and len(self.extensions(ids[-1])) > 1

    @cached_property
    def _spellings(self) -> list[tuple[str, int]]:
        tokens = self.tokenizer.get_vocab().items()
        return sorted((text, id) for text, id in tokens if id < self.size and id not in self.special_ids)


def shared_length(ids: list[int], others: list[int]) -> int:
    """Return the length of the start that both lists have."""
    pairs = enumerate(zip(ids, others, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(ids), len(others)))
