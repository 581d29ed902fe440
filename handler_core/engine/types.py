"""What goes into the engine and what comes out. Plain data, so that it can cross to another process."""

from dataclasses import dataclass, field
from typing import Any, Literal

from handler_core.engine.sampling.ngrams import Ngrams
from handler_core.errors import HandlerError
from handler_core.models.adapters import Adapter
from handler_core.params import Params


@dataclass(frozen=True)
class Grammar:
    source: str
    prefix: bytes = b""  # the part of the reply that the prompt holds already


@dataclass(frozen=True)
class Request:
    """A prompt and its parameters, validated and within the limits."""

    prompt_ids: list[int]
    params: Params
    seed: int
    adapter: Adapter | None = None
    grammar: Grammar | None = None
    prompt_ngrams: Ngrams | None = None
    healed: int | None = None  # taken off the prompt's end; the first new token must start with it
    starts_reply: bool = False  # the new text opens a message, and does not continue the prompt's text
    reply_start: str = ""  # what the prompt holds of the reply, in the model's own marks
    starts_in_reasoning: bool = False
    score_from: int | None = None  # the first prompt token whose logprob is wanted
    # With each scored token, the logprobs of so many of the likeliest, or of the ids in its row of this array.
    distributions: int | Any = None
    generates: bool = True  # otherwise it only scores its prompt
    background: bool = False  # gives way to requests that someone is waiting for
    dropped_tokens: int = 0
    warnings: tuple[str, ...] = ()

    @property
    def opens_with_reasoning(self) -> bool:
        """A constraint holds the reply from its first token, and leaves it no room to reason."""
        return self.starts_in_reasoning and not self.grammar

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt_ids) if self.healed is None else len(self.prompt_ids) + 1


@dataclass(frozen=True, slots=True)
class Alternative:
    id: int
    text: str
    special: bool
    logprob: float  # the model's own, before penalties, temperature and filters
    sampling_prob: float | None = None  # after all of those
    removed_by: str | None = None


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: str
    special: bool = False
    logprob: float | None = None
    alternatives: tuple[Alternative, ...] = ()
    allowed_logprob: float = 0.0  # of all tokens that its constraint allowed


@dataclass(frozen=True, slots=True)
class TokenWithDistribution(Token):
    ids: Any = None  # arrays, since hundreds of `Alternative`s a token would be slow
    logprobs: Any = None


@dataclass(frozen=True)
class Finish:
    reason: Literal["stop", "length", "error"]
    stop_text: str | None = None  # the stop string that matched
    cached_tokens: int = 0
    error: HandlerError | None = None


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next part of one reply. The texts of a reply's chunks join to exactly its final text."""

    index: int
    text: str = ""
    tokens: tuple[Token, ...] = ()
    finish: Finish | None = None
    prompt: list[Token] = field(default_factory=list)  # the scored prompt, when it was asked for
    marked: str | None = None  # the text with the special tokens that mark its parts, where it has any

    @property
    def marked_text(self) -> str:
        return self.text if self.marked is None else self.marked
