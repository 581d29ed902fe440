"""The results that a reply's tool calls wait for. A model that answers without all of them invents the others."""

from dataclasses import dataclass
from itertools import zip_longest

from handler_core.core import Core
from handler_core.errors import RequestError
from handler_core.turns.messages import ToolCall, valid_text
from playground.transcript.parts import parts_of
from playground.transcript.turns import Turn


@dataclass(frozen=True)
class Round:
    """The tool calls that a conversation ends with, and the results that follow them."""

    start: int  # the place of the first result among the turns
    pairs: list[tuple[ToolCall, Turn | None]]

    @classmethod
    def last_of(cls, core: Core, turns: tuple[Turn, ...]) -> "Round":
        start = len(turns)
        while start and turns[start - 1].role == "tool":
            start -= 1
        calls = parts_of(core, turns[start - 1]).calls if start and turns[start - 1].role == "assistant" else []
        by_id = {turn.extras.get("tool_call_id"): turn for turn in turns[start:]}
        if by_id.keys() <= {call.get("id", "") for call in calls}:
            return cls(start, [(call, by_id.get(call.get("id"))) for call in calls])
        return cls(start, [*zip_longest(calls, turns[start:][: len(calls)])])

    @property
    def is_open(self) -> bool:
        return any(result is None for _, result in self.pairs)

    def results(self, texts: list[object]) -> tuple[Turn, ...]:
        """Return one turn for each call, from the texts that were typed for them."""
        turns = tuple(
            Turn("tool", valid_text(text, "the result"), extras=_naming(call))
            for (call, _), text in zip(self.pairs, texts, strict=True)
        )
        if not all(turn.text.strip() for turn in turns):
            raise RequestError("Type a result for every call. The model would invent one that is missing.")
        return turns


def _naming(call: ToolCall) -> dict[str, str]:
    return {"name": call["function"]["name"]} | ({"tool_call_id": call["id"]} if "id" in call else {})
