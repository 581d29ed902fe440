"""What a set wrote for a case. These are stored, so a change here needs a new format version and a migration."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, Field, computed_field, field_serializer

from evals.types.cases import digest
from handler_core.replies.confidence import answer_logprob
from handler_core.replies.field_confidence import least_sure_field
from handler_core.turns import tool_calls
from handler_core.turns.messages import ToolCall
from handler_core.turns.reasoning import split_reasoning

NOT_GENERATED = "not_generated"  # the finish reason where only likelihoods were wanted
OUTAGE = "outage"  # the finish reason where a server was out of reach for all tries
LOWEST_LOGPROB = -1e30  # JSON has no infinity


Place = tuple[str, str, int]  # a case's id, a set's name and a repeat


class Turn(BaseModel):
    """A reply of the model, in its parts. It does not repeat the prefill."""

    answer: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    is_unfinished: bool = False  # it was cut off inside its reasoning
    written: str | None = None  # the whole reply, where that is more than the answer
    logprob: float | None = None  # of all tokens after the reasoning
    least_sure_field: str = ""  # of an answer that is a JSON object

    @classmethod
    def parse(cls, text: str, *, in_reasoning: bool = False) -> Self:
        """Read a text with `<think>` and `<tool_call>` tags. `in_reasoning` says that the prompt opened the first."""
        split = split_reasoning(text, opened=in_reasoning)
        answer, calls = tool_calls.split_tool_calls(split.answer)
        turn = cls(answer=answer, reasoning=split.reasoning, tool_calls=calls, is_unfinished=split.unfinished)
        return turn.written_as(text)

    def written_as(self, text: str) -> Self:
        return self.model_copy(update={"written": None if text == self.answer else text})

    def with_logprob(self, tokens: Sequence[tuple[str, float]]) -> Self:
        """`tokens` are the text and the logprob of each token that was generated."""
        logprob = answer_logprob(tokens, self.reasoning, self.answer)
        is_known = bool(tokens) and not self.is_unfinished
        return self.model_copy(update={"logprob": round(max(logprob, LOWEST_LOGPROB), 6) if is_known else None})

    def with_least_sure_field(self, tokens: Sequence[tuple[str, float]]) -> Self:
        return self.model_copy(update={"least_sure_field": least_sure_field(tokens, self.reasoning)})

    @property
    def text(self) -> str:
        return self.answer if self.written is None else self.written

    @property
    def answer_with_calls(self) -> str:
        """Return all but the reasoning. Calls that the model wrote in tags keep their spelling."""
        if tool_calls.split_tool_calls(self.text)[1]:
            return split_reasoning(self.text).answer
        return self.answer + "".join(map(tool_calls.as_tagged, self.tool_calls))


class Usage(NamedTuple):
    """The tokens that a server counted, and may charge for."""

    prompt: int = 0
    reply: int = 0
    thinking: int = 0  # a part of `reply`

    @classmethod
    def total(cls, usages: Iterable["Usage | None"]) -> "Usage | None":
        known = [*filter(None, usages)]
        return cls(*map(sum, zip(*known, strict=True))) if known else None


class Generated(BaseModel):
    """The replies that a model wrote for one task."""

    turns: list[Turn] = Field(default_factory=lambda: [Turn()], min_length=1)  # one that failed is empty
    finish_reason: str = "error"
    likelihoods: dict[str, tuple[float, int]] = {}  # by the digest of a continuation: its logprob and its tokens
    token_ids: tuple[list[int], list[int]] | None = None  # of the last prompt and its reply, where a task wants them
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of those, the ones that were not computed again
    new_tokens: int = 0
    usage: Usage | None = None  # over all turns, and over the tries that were cut off
    tokens_per_second: float | None = None
    mean_logprob: float | None = None
    confidence: float | None = None  # the probability of the last answer, under its constraint
    warnings: list[str] = []
    error: str | None = None
    is_too_long: bool = Field(False, exclude=True)  # the error is that the prompt does not fit the context
    room: int | None = None  # the token limit that it got after the default one had cut it off
    first_token: dict[str, float] = Field({}, exclude=True)  # its alternatives' logprobs, where a task wants them

    @computed_field  # type: ignore[prop-decorator]
    @property
    def text(self) -> str:
        """The last reply, as it was written."""
        return self.turns[-1].text

    @property
    def has_reply(self) -> bool:
        return self.finish_reason != NOT_GENERATED

    @field_serializer("turns")
    def _without_empty_parts(self, turns: list[Turn]) -> list[dict[str, Any]]:
        return [{"answer": turn.answer} | turn.model_dump(exclude_defaults=True) for turn in turns]


class Output(Generated):
    """A line of results.jsonl."""

    case_id: str
    case_key: str = ""  # the fingerprint of the case that it was scored as
    set: str
    repeat: int
    seed: int
    key: str  # covers all that decides the text
    scores: dict[str, float] = {}
    reasons: dict[str, str] = {}
    details: dict[str, Any] = {}  # what a score's own table is made of
    unclear: list[str] = []  # the scores that could not read its answer, and gave 0
    faults: list[str] = []
    score_error: str | None = None
    score_key: str = ""  # covers all that decides the scores

    @property
    def place(self) -> Place:
        return self.case_id, self.set, self.repeat


def scores_digest(outputs: Iterable[Output], score: str) -> str:
    """A conclusion that was drawn from these scores holds only while this stays the same."""
    return digest(
        sorted((output.set, output.key, output.scores[score]) for output in outputs if score in output.scores)
    )
