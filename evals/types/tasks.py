"""What a backend is asked to do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from evals.types.cases import digest
from evals.types.outputs import Generated, Usage
from handler_core.prompts import Chat
from handler_core.turns.messages import Message
from handler_core.turns.reasoning import split_reasoning

ROOMS = (1024, 4096, 16384)  # the token limits that a reply gets in turn, while one of ours cuts it off


class Continuation(NamedTuple):
    """A text whose likelihood after the prompt is wanted."""

    text: str
    ends_turn: bool = False
    rendering: str = ""  # named where the answer does not simply follow the generation prompt

    @property
    def key(self) -> str:
        return digest(self if self.rendering else self[:2])


@dataclass(frozen=True)
class Task:
    key: str
    case_id: str
    prompt: str | Chat
    parameters: dict[str, Any]
    follow_ups: tuple[str, ...] = ()
    generates: bool = True
    continuations: tuple[Continuation, ...] = ()
    keeps_token_ids: bool = False
    stored_reply: str | None = None  # of a set that takes its text from the data
    alternatives: int = 0  # of the first token, where the backend can tell them
    unstated: frozenset[str] = frozenset()  # the parameters that are ours, and which a server may therefore refuse

    @property
    def needs_model(self) -> bool:
        return self.generates or bool(self.continuations)

    def without(self, stored: Generated) -> Self:
        """The part of this task that a stored output does not answer."""
        lacks_reply = not stored.has_reply or (self.keeps_token_ids and not stored.token_ids)
        missing = tuple(text for text in self.continuations if text.key not in stored.likelihoods)
        return replace(self, generates=self.generates and lacks_reply, continuations=missing)

    def prompt_after(self, replies: Sequence[Generated]) -> str | Chat:
        """The prompt of the next turn. As from a client, earlier replies go back without their reasoning."""
        prompt = self.prompt
        for reply, question in zip(replies, self.follow_ups, strict=False):
            assert isinstance(prompt, Chat)
            turn = reply.turns[-1]
            answer: Message = {"role": "assistant", "content": split_reasoning(prompt.prefill).answer + turn.answer}
            if turn.tool_calls:
                answer["tool_calls"] = turn.tool_calls
            prompt = Chat([*prompt.messages, answer, {"role": "user", "content": question}], tools=prompt.tools)
        return prompt

    def result(self, replies: Sequence[Generated]) -> Generated | None:
        """Join the replies into one result, or return None while there is a further turn to ask for."""
        if len(replies) <= len(self.follow_ups) and not replies[-1].error:
            return None
        whole = {
            "turns": [reply.turns[-1] for reply in replies],
            "new_tokens": sum(reply.new_tokens for reply in replies),
            "usage": Usage.total(reply.usage for reply in replies),
        }
        return replies[-1].model_copy(update=whole)
