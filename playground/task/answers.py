"""Answers one input alone, with the prompt and the parameters that the profile's handler would use."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

from starlette.concurrency import run_in_threadpool

from evals.scorers import json_or_none
from handler_core.core import Core
from handler_core.errors import RequestError
from handler_core.params import resolve
from handler_core.profiles import Profile
from handler_core.prompts import Chat, last_text
from handler_core.replies.parser import Parts
from handler_core.serving.handler_requests import read_inputs
from handler_core.stream import Reply
from playground.transcript.generation import HEARTBEAT_SECONDS, REDRAW_SECONDS
from playground.transcript.parts import parts_of
from playground.transcript.turns import Step, Turn
from playground.widgets import caller


@dataclass(frozen=True)
class Answer:
    """An answer as far as it has been written."""

    text: str  # with the recipe's prefill, and without reasoning or calls
    finish_reason: str | None
    confidence: float | None
    threshold: float | None  # below which a person should check it
    record: Any = None  # the JSON object or list that the whole answer is
    parts: Parts = field(default_factory=Parts)
    reply: Reply | None = None  # unless an index has answered

    @property
    def abstains(self) -> bool:
        return self.threshold is not None and (self.confidence is None or self.confidence < self.threshold)

    def as_json(self) -> dict[str, Any]:
        return {
            "answer": self.text if self.record is None else self.record,
            "confidence": self.confidence,
            "abstain": self.abstains,
            "tool_calls": self.parts.calls,
        } | (self.reply.summary() if self.reply else {})


async def answer(core: Core, profile: Profile, inputs: object) -> AsyncGenerator[Answer]:
    """Yield the answer to a text, or to the fields of the recipe's template, whenever there is more of it."""
    if not isinstance(inputs, str | dict):
        raise RequestError("should be a text, or an object with the template's fields", "inputs")
    body = {"inputs": inputs, "tools": profile.demo.tools if profile.demo else []}
    (given,) = await run_in_threadpool(read_inputs, body, profile, core.settings)
    assert not isinstance(given.prompt, list)
    if (index := profile.recipe.index) and not profile.recipe.nearest:  # the set no_llm
        ((text, confidence),) = await run_in_threadpool(list, index.answers([last_text(given.prompt)]))
        yield Answer(text, "stop", confidence, profile.abstain_below, _record(text))
        return
    parameters = _parameters(core, profile) | {"n": 1, "logprobs": 0}
    keep_end = profile.long_prompt == "keep_end"
    request = await run_in_threadpool(core.prepare, given.prompt, parameters, keep_end=keep_end)
    with core.stream([request], caller=caller()) as stream:
        async for _ in stream.batches(REDRAW_SECONDS, HEARTBEAT_SECONDS):
            yield await run_in_threadpool(_read, core, profile, given.prompt, stream.replies[0])


def _read(core: Core, profile: Profile, prompt: str | Chat, reply: Reply) -> Answer:
    prefill = profile.recipe.prefill or ""
    parts = parts_of(core, Turn("assistant", prefill, (Step(reply, prompt, {}, prompt),)))
    has_ended = reply.finish_reason not in (None, "length")
    confidence = core.confidence(reply, prompt) if has_ended else None
    record = _record(parts.content, parts.content.removeprefix(prefill)) if has_ended else None
    return Answer(parts.content.strip(), reply.finish_reason, confidence, profile.abstain_below, record, parts, reply)


def _record(*texts: str) -> Any:
    return next((value for value in map(json_or_none, texts) if isinstance(value, dict | list)), None)


def _parameters(core: Core, profile: Profile) -> dict[str, Any]:
    """State every value that differs from the app's own defaults, which may be those of another task."""
    wanted, own = (
        resolve(defaults).model_dump(mode="json") for defaults in (core.defaults(profile), core.info.defaults)
    )
    changes = {name: value for name, value in wanted.items() if value != own[name] or name == "temperature"}
    if stuck := [name for name, value in changes.items() if value is None]:
        raise RequestError(f"This app's profile sets {stuck[0]}, and the set does not. Start the app without it.")
    return changes
