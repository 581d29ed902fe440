"""A turn's reasoning, answer and tool calls."""

from dataclasses import replace

from handler_core.core import Core
from handler_core.engine.types import Chunk, Finish
from handler_core.errors import RequestError
from handler_core.prompts import Chat
from handler_core.replies.parser import Parts
from handler_core.turns.reasoning import split_reasoning
from handler_core.turns.tool_calls import CLOSE, OPEN, as_one_text, as_tagged, split_tool_calls
from playground.transcript.turns import Turn


def parts_of(core: Core, turn: Turn) -> Parts:
    request = turn.steps[0].reply.request if turn.steps else None
    if request and _has_own_marks(core, turn):
        chat = turn.steps[0].origin
        parser = core.parser(request, chat.tools if isinstance(chat, Chat) else [])
        parts = parser.feed(Chunk(0, turn.marked_text, finish=Finish("stop")))
        typed = split_reasoning(turn.typed)
        return Parts(typed.reasoning + parts.reasoning, typed.answer + parts.content, parts.calls)
    is_opened = bool(request and request.opens_with_reasoning)
    split = split_reasoning(turn.text, opened=is_opened)
    content, calls = split_tool_calls(split.answer)
    return Parts(
        split.reasoning or turn.extras.get("reasoning_content", ""), content, calls + turn.extras.get("tool_calls", [])
    )


def as_history(core: Core, turn: Turn, *, with_reasoning: bool = False) -> Turn:
    """A reply whose marks are hidden tokens goes back in its parts, since its text alone runs them together."""
    if not _has_own_marks(core, turn):
        return turn
    parts = parts_of(core, turn)
    extras = {"tool_calls": parts.calls, "reasoning_content": parts.reasoning if with_reasoning else ""}
    return replace(turn, typed=parts.content, steps=(), extras={name: value for name, value in extras.items() if value})


def as_typed(core: Core, turn: Turn) -> str:
    """The turn as the start of a reply. There, tags stand for a model's hidden marks."""
    if not (turn.extras or _has_own_marks(core, turn)):
        return turn.text
    parts = parts_of(core, turn)
    return as_one_text(parts.reasoning, parts.content, parts.calls, is_cut_off=True)


def editable_text(core: Core, turn: Turn) -> str:
    """Return what the editor shows of a turn. Calls that stand beside its text are written out as tags."""
    turn = as_history(core, turn)
    return "\n".join(filter(None, [turn.text, *map(as_tagged, turn.extras.get("tool_calls", []))]))


def with_edit(core: Core, turn: Turn, text: str) -> Turn:
    """Return the turn that an edit of `editable_text` stands for."""
    turn = replace(as_history(core, turn, with_reasoning=True), typed=text, steps=(), variants=())
    if not (earlier := turn.extras.get("tool_calls")):
        return turn
    content, calls = split_tool_calls(text)
    if OPEN in content:
        raise RequestError(f'A call is written as {OPEN}{{"name": "…", "arguments": {{…}}}}{CLOSE}, in valid JSON.')
    others = [call for call in earlier if call["function"] not in [new["function"] for new in calls]]
    for call in calls:  # its result names it by its id
        same = next((old for old in earlier if old["function"] == call["function"]), None)
        old = same or (others.pop(0) if others else {})
        earlier = [each for each in earlier if each is not old]
        if "id" in old:
            call["id"] = old["id"]
    extras = {name: value for name, value in (turn.extras | {"tool_calls": calls}).items() if value}
    return replace(turn, typed=content, extras=extras)


def _has_own_marks(core: Core, turn: Turn) -> bool:
    if not (turn.steps and isinstance(turn.steps[0].origin, Chat)):
        return False
    return core.has_own_marks(turn.steps[0].reply.request)
