"""Generates the last turn of a transcript."""

import secrets
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from starlette.concurrency import run_in_threadpool

from handler_core.core import Core
from handler_core.errors import RequestError
from handler_core.params import constraints_in
from handler_core.prompts import Chat, Prompt
from playground.transcript.parts import as_history
from playground.transcript.tool_results import Round
from playground.transcript.turns import RAW, Replaced, Setup, Step, Transcript, Turn
from playground.widgets import caller

REDRAW_SECONDS = 0.1
HEARTBEAT_SECONDS = 0.5  # Gradio closes a generator only at a yield
_ALTERNATIVES = 8
_MAX_COLUMNS = 8


def prompt_of(core: Core, turns: tuple[Turn, ...], setup: Setup, *, written: bool = False) -> str | Chat:
    """The last turn's prompt: up to what was typed of it, or with what the model has `written` since."""
    *history, last = turns
    start = last.text if written else last.typed
    if last.role == RAW:
        return core.encoder().infill(last.typed, last.suffix) + start[len(last.typed) :] if last.suffix else start
    if written and last.steps:  # the template may have opened the reasoning, which the text then goes on with
        start = (last.typed or last.steps[0].reply.request.reply_start) + last.marked_text
    messages = setup.messages(tuple(as_history(core, turn) for turn in history))
    return replace(Chat.parse(messages, start), tools=setup.tools)


async def generate_turn(
    core: Core,
    transcript: Transcript,
    turns: tuple[Turn, ...],
    setup: Setup,
    variants: dict[str, dict[str, Any]],
    replaced: Replaced,
) -> AsyncIterator[None]:
    """Add a step to the last of `turns`, yielding whenever there is more to show.

    A request that is refused raises before the transcript changes.
    """
    if len(turns) > 1 and turns[-2].role == "tool" and Round.last_of(core, turns[:-1]).is_open:
        raise RequestError("A tool call still has no result, and the model would invent one. Add it first.")
    last, origin = turns[-1], prompt_of(core, turns, setup)
    prompt: Prompt = last.continuation_ids(origin, core.vocabulary) or prompt_of(core, turns, setup, written=True)
    seed = variants["panel"].get("seed")
    if seed is None:
        seed = transcript.next_seed
    if seed is None:  # a turn keeps its seed, so that many short steps write what one long one would
        seed = last.steps[-1].reply.seed if last.steps else secrets.randbelow(2**31)
    fixed = {"token_healing": False} if isinstance(prompt, list) and variants["panel"].get("token_healing") else {}
    sets = {
        label: {"seed": seed} | _going_on(parameters, last, setup, core) | fixed
        for label, parameters in variants.items()
    }
    is_raw_text = last.role == RAW and isinstance(prompt, str) and not last.suffix
    sent = core.profile.with_recipe(*((last.typed, last.text[len(last.typed) :]) if is_raw_text else (prompt, "")))
    items = [
        (prompt if last.suffix else sent, {"logprobs": _ALTERNATIVES} | parameters) for parameters in sets.values()
    ]
    requests = await run_in_threadpool(core.prepare_all, items)
    if sum(request.params.n for request in requests) > _MAX_COLUMNS:
        raise RequestError(f"at most {_MAX_COLUMNS} replies fit side by side; the APIs and evals take more", "n")

    with core.stream(requests, raises=False, caller=caller()) as stream:
        samples = [
            (label if request.params.n == 1 else f"{label}, sample {sample + 1}", parameters)
            for (label, parameters), request in zip(sets.items(), requests, strict=True)
            for sample in range(request.params.n)
        ]
        steps = tuple(
            Step(reply, prompt, _of_one_sample(parameters, reply.seed), origin, label)
            for (label, parameters), reply in zip(samples, stream.replies.values(), strict=True)
        )
        written = replace(last, steps=(*last.steps, steps[0]), variants=steps if len(steps) > 1 else ())
        transcript.change((*turns[:-1], written), replaced)
        transcript.stream, transcript.next_seed = stream, None
        try:
            yield
            async for _ in stream.batches(REDRAW_SECONDS, HEARTBEAT_SECONDS):
                yield
        finally:
            if transcript.stream is stream:
                transcript.stream, transcript.error = None, ""


def _going_on(parameters: dict[str, Any], turn: Turn, setup: Setup, core: Core) -> dict[str, Any]:
    """A constraint covers the reply so far. As in an eval, that starts after raw text and after a recipe's prefill."""
    is_constrained = constraints_in(core.info.defaults | parameters)
    reply = turn.text[len(turn.typed) :] if turn.role == RAW else turn.text.removeprefix(setup.prefill)
    return parameters | {"constraint_prefix": reply} if is_constrained and (reply or turn.steps) else parameters


def _of_one_sample(parameters: dict[str, Any], seed: int) -> dict[str, Any]:
    return {name: value for name, value in parameters.items() if name != "n"} | {"seed": seed}
