"""The state of one reply while it is generated: its tokens, its text, and when it ends."""

import threading
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from handler_core.engine.detokenizer import Detokenizer, StopScanner
from handler_core.engine.sampling.avoid import AvoidedReplies
from handler_core.engine.sampling.grammar import Constraint
from handler_core.engine.types import Alternative, Chunk, Finish, Request, Token
from handler_core.errors import HandlerError, RequestError
from handler_core.models.vocabulary import Vocabulary
from handler_core.params import MAX_SEED


def sample_seed(request: Request, sample: int) -> int:
    return (request.seed + sample) & MAX_SEED


@dataclass(frozen=True, eq=False)
class Recipient:
    """A stream as the engine sees it. All its replies share one."""

    emit: Callable[[Chunk], None]  # called on the driver's thread, so it must not block
    caller: str = ""
    cancelled: threading.Event = field(default_factory=threading.Event)


class Sequence:
    def __init__(self, request: Request, sample: int, index: int, vocabulary: Vocabulary, recipient: Recipient) -> None:
        self.request = request
        self.params = params = request.params
        self.vocabulary = vocabulary
        self.seed = sample_seed(request, sample)
        self.eos_ids = vocabulary.eos_ids | set(params.eos_token_id)
        self.avoided = (
            AvoidedReplies(params.avoid, 1.0 if params.greedy else params.temperature) if params.avoid else None
        )
        self.slots = array("q")  # where the KV of the first tokens lies; the scheduler's to change
        self.cached_tokens: int | None = None
        # The position whose logits score the next prompt token; None once there is none left to score.
        self.score_position = None if request.score_from is None else max(request.score_from, 1) - 1
        self._scored = [Token(*vocabulary.label(request.prompt_ids[0]))] if request.score_from == 0 else []
        self.finished = False
        self.aborted = False
        self.recipient = recipient
        self.turn = 0
        self._index = index
        self._begin()

    def _begin(self) -> None:
        request = self.request
        # A prompt's last token is run only to generate from it.
        self.ids = list(request.prompt_ids) if request.generates else request.prompt_ids[:-1]
        self.constraint: Constraint | None = None
        self.ngrams = request.prompt_ngrams and request.prompt_ngrams.continued()
        context = [] if request.starts_reply else request.prompt_ids
        if request.grammar and not request.grammar.prefix and self.vocabulary.partial_character(context):
            context = self.vocabulary.encode("a")  # the grammar starts afresh, so it never finishes that character
        self._detokenizer = Detokenizer(self.vocabulary, context)
        self._scanner = StopScanner(self.params.stop, self.params.stop_strings)
        self._already_typed = "" if request.healed is None else self.vocabulary.piece(request.healed)
        self._sent = 0
        self._unsent: list[Token] = []
        self._marks: list[tuple[int, str]] = []  # unsent hidden tokens that the parser needs, each with its place

    @property
    def is_cancelled(self) -> bool:
        return self.recipient.cancelled.is_set()

    @property
    def new_ids(self) -> list[int]:
        return self.ids[len(self.request.prompt_ids) :]

    @property
    def new_count(self) -> int:
        return len(self.ids) - len(self.request.prompt_ids)

    def append(
        self,
        id: int,
        logprob: float | None = None,
        alternatives: tuple[Alternative, ...] = (),
        allowed_logprob: float = 0.0,
    ) -> None:
        """Take the next token. An unwanted reply starts again, which leaves `new_count` at 0."""
        if self.avoided:
            self.avoided.record(id)
        self.ids.append(id)
        if self.ngrams:
            self.ngrams.add_last(self.ids)
        ends = id in self.eos_ids and not self.params.ignore_eos
        special = ends or id in self.vocabulary.special_ids
        is_hidden = (
            special
            and self.params.skip_special_tokens
            and (ends or not self._scanner.looks_for(self.vocabulary.piece(id)))
        )
        text = "" if is_hidden else self._decode(id)
        if is_hidden and id in self.vocabulary.mark_ids:
            self._marks.append((len(self._scanner.text), self.vocabulary.piece(id)))
        self._scanner.add(text)
        shown = self.vocabulary.piece(id) if special else text
        self._unsent.append(Token(id, shown, special, logprob, alternatives, allowed_logprob))

        complete = not ends and self.constraint is not None and self.constraint.advance(id)
        if ends or complete or self._scanner.matched:
            self._end("stop", text if ends else "")
        elif self.new_count >= self.params.max_new_tokens:
            self._end("length")
        elif not (self.avoided and self.avoided.may_reject(self._scanner.text[: self._scanner.safe_length()])):
            self._send(self._scanner.safe_length())

    def finish(self, finish: Finish) -> None:
        if not self.finished:
            self.finished = True
            length = self._sent if finish.error else len(self._scanner.text)
            self._send(length, replace(finish, cached_tokens=self.cached_tokens or 0))

    def fail(self, error: HandlerError) -> None:
        self.aborted = True
        self.finish(Finish("error", error=error))

    def add_scored(self, tokens: list[Token]) -> None:
        """Take the next tokens of the prompt, with their logprobs. All are sent together."""
        assert self.score_position is not None
        self._scored += tokens
        self.score_position += len(tokens)
        if self.score_position == len(self.request.prompt_ids) - 1:
            self.score_position = None
            self.recipient.emit(Chunk(self._index, prompt=self._scored))
            if not self.request.generates:
                self.finish(Finish("length"))

    def _decode(self, id: int) -> str:
        text = self._detokenizer.add(id).removeprefix(self._already_typed)
        self._already_typed = ""
        return text

    def _end(self, reason: Literal["stop", "length"], eos_text: str = "") -> None:
        spellings = self._scanner.text, self._scanner.text.removesuffix(eos_text)
        if not self.avoided or not any(map(self.avoided.rejects, spellings)):
            self.finish(Finish(reason, self._scanner.matched))
        elif self.avoided.exclude():
            self._begin()
        else:
            self.fail(RequestError("the model found no reply that is not on this list", "avoid"))

    def _send(self, length: int, finish: Finish | None = None) -> None:
        text = marked = self._scanner.text[self._sent : length]
        due = [(place - self._sent, mark) for place, mark in self._marks if place <= length]
        for place, mark in reversed(due):
            marked = marked[:place] + mark + marked[place:]
        del self._marks[: len(due)]
        self.recipient.emit(Chunk(self._index, text, tuple(self._unsent), finish, marked=marked if due else None))
        self._sent, self._unsent = length, []
