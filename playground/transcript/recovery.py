"""Brings a transcript back after a reload: whole where this server still has it, and else from the browser's text."""

import secrets
from typing import Any
from weakref import WeakValueDictionary

from handler_core.core import Core
from handler_core.settings import Limits
from handler_core.turns.messages import parse_message, valid_text
from playground.transcript.parts import as_history
from playground.transcript.turns import RAW, Transcript, Turn

_known: WeakValueDictionary[str, Transcript] = WeakValueDictionary()  # for as long as Gradio keeps their sessions


def snapshot(core: Core, transcript: Transcript) -> dict[str, Any]:
    turns = [as_history(core, turn, with_reasoning=True).message | {"suffix": turn.suffix} for turn in transcript.turns]
    return {"turns": turns} | {name: getattr(transcript, name) for name in ("id", "editing", "aside", "version")}


def recover(transcript: Transcript, saved: dict[str, Any], limits: Limits) -> None:
    """Restore a transcript under a new id, since a duplicated browser tab brings the same snapshot."""
    transcript.id = secrets.token_hex(16)
    _known[transcript.id] = transcript
    if before := _known.get(str(saved.get("id"))):
        transcript.turns, transcript.earlier, transcript.next_seed = before.turns, before.earlier[:], before.next_seed
    elif isinstance(turns := saved.get("turns"), list):
        transcript.turns = tuple(map(_turn, turns[: limits.max_messages + 1]))
    if saved.get("editing") in range(len(transcript.turns)):
        transcript.editing = int(saved["editing"])
    for entry in aside[: limits.max_messages] if isinstance(aside := saved.get("aside"), list) else ():
        match entry:
            case [str(name), text]:
                transcript.aside.append((name, valid_text(text, "the text")))


def _turn(saved: object) -> Turn:
    if isinstance(saved, dict) and saved.get("role") == RAW:
        return Turn(
            RAW, valid_text(saved.get("content"), "the text"), suffix=valid_text(saved.get("suffix"), "the text")
        )
    return Turn.of(parse_message(saved, "the saved conversation"))
