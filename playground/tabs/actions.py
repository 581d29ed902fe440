"""What the buttons of a tab, and clicks in its transcript, ask for."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from handler_core.errors import RequestError
from handler_core.models.vocabulary import Vocabulary
from playground.transcript.turns import Transcript, Turn
from playground.widgets import Values


@dataclass
class ActionResult:
    """One step for Undo. None of it happens if the request is refused."""

    turns: tuple[Turn, ...] | None = None
    updates: Values = field(default_factory=dict)  # of the page
    generates: bool = False  # the model goes on with the last of the turns
    overrides: dict[str, Any] = field(default_factory=dict)  # of the panel's parameters
    alone: bool = False  # without what the panel asks to see side by side


Action = Callable[[Transcript, Values], ActionResult | None]


def stop(transcript: Transcript, values: Values) -> None:
    transcript.stop()


def clear(transcript: Transcript, values: Values) -> ActionResult:
    return ActionResult(())


def with_turn(turns: tuple[Turn, ...], at: int, turn: Turn) -> tuple[Turn, ...]:
    return (*turns[:at], turn, *turns[at + 1 :])


def on_turn(
    transcript: Transcript, at: int, click: dict[str, Any], controls: dict[str, Any], vocabulary: Vocabulary
) -> ActionResult | None:
    turns, turn = transcript.turns, transcript.turns[at]
    match click["action"]:
        case "show":
            transcript.shown_as[at] = str(click["way"])[:20]
        case "pick":
            picked = (at, int(click["step"]), int(click["token"]))
            has_alternatives = turn.steps[picked[1]].reply.tokens[picked[2]].alternatives
            transcript.picked = picked if has_alternatives and picked != transcript.picked else None
        case "edit" | "cancel":
            transcript.editing = at if click["action"] == "edit" else None
        case "delete":
            return ActionResult((*turns[:at], *turns[at + 1 :]))
        case "seed":
            return ActionResult(updates={controls["seed"].component: str(turn.steps[-1].reply.seed)})
        case "keep":
            if at != len(turns) - 1:
                raise RequestError("Later turns rest on the first of these replies. Undo them to keep another.")
            return ActionResult(with_turn(turns, at, turn.with_variant(turn.variants[int(click["variant"])])))
        case "heal":
            again = (*turns[:at], replace(turn, steps=turn.steps[:-1], variants=()))
            overrides = {"token_healing": True, "max_new_tokens": turn.steps[-1].parameters["max_new_tokens"]}
            return ActionResult(again, {controls["token_healing"].component: True}, True, overrides)
        case "branch":
            step, id = int(click["step"]), int(click["id"])
            cut = turn.steps[step].cut_at(int(click["token"]), id, vocabulary)
            branched = (*turns[:at], replace(turn, steps=(*turn.steps[:step], cut), variants=()))
            return ActionResult(branched, generates=id not in vocabulary.eos_ids, overrides={"n": 1}, alone=True)
    return None
