"""The class that Inference Endpoints loads from `handler.py`."""

import os
from collections.abc import Mapping
from itertools import islice
from typing import Any

from handler_core.core import Core
from handler_core.errors import HandlerError, RequestError
from handler_core.profiles import Profile
from handler_core.serving import tgi_format
from handler_core.serving.call import Call
from handler_core.serving.handler_requests import HandlerInput, read_inputs
from handler_core.settings import Settings
from handler_core.stream import Reply


class EndpointHandler:
    """`EndpointHandler(path)(request)` answers in the shape of its profile.

    `path` is a model or a LoRA adapter, as a folder or a Hub id; when empty, `HF_MODEL_ID` names it. `base`
    replaces the base that an adapter names. Any other setting, such as `adapters={"name": path}`, can be given by
    keyword, and otherwise comes from the environment.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = "",
        *,
        profile: str | os.PathLike[str] | None = None,
        dtype: object = None,
        base: str | os.PathLike[str] | None = None,
        draft: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        dtype = dtype and str(dtype).removeprefix("torch.")
        self._core = Core(
            Settings.read(
                model=os.fspath(path),
                profile=os.fspath(profile or ""),
                dtype=dtype,
                base=os.fspath(base or ""),
                draft=os.fspath(draft or ""),
                **settings,
            )
        )

    def __call__(self, request: Any) -> Any:
        return handle(self._core, request)


def handle(core: Core, body: object) -> Any:
    try:
        return HandlerCall(core, body).run(core)
    except HandlerError as error:
        return returned_or_raised(core.profile, error)


def returned_or_raised(profile: Profile, error: HandlerError) -> Any:
    if profile.errors == "raise":
        raise error
    return error_reply(profile, {"error": str(error)})


def error_reply(profile: Profile, error: dict[str, str]) -> Any:
    return [error] if profile.errors == "list" else error


class HandlerCall(Call):
    can_stream = False

    def __init__(self, core: Core, body: object) -> None:
        self.streams = isinstance(body, Mapping) and bool(body.get("stream"))
        self.profile, self._core = core.profile, core
        if self.streams and not self.can_stream:
            raise RequestError("a handler cannot stream; the app's POST / can", "stream")
        self.inputs = read_inputs(body, core.profile, core.settings)
        self.requests = core.prepare_all(
            [(given.prompt, given.parameters) for given in self.inputs],
            keep_end=core.profile.long_prompt == "keep_end",
            score_prompt=any(given.options.decoder_input_details for given in self.inputs),
        )

    def response(self, replies: list[Reply]) -> Any:
        inputs = [
            given for given, request in zip(self.inputs, self.requests, strict=True) for _ in range(request.params.n)
        ]
        items = [self._item(given, reply) for given, reply in zip(inputs, replies, strict=True)]
        if self.profile.reply == "choices":
            return {"choices": items}
        if self.profile.reply == "pipeline" and self.inputs[0].is_one_of_several:
            rest = iter(items)
            return [list(islice(rest, request.params.n)) for request in self.requests]
        return items[0] if self.profile.reply == "object" and len(items) == 1 else items

    def text(self, given: HandlerInput, reply: Reply) -> str:
        text = given.echo + reply.text if given.options.return_full_text else reply.text
        return text.strip() if self.profile.strip else text

    def remarks(self, given: HandlerInput, reply: Reply) -> dict[str, Any]:
        """What a client should know before it uses the text."""
        remarks: dict[str, Any] = {}
        if (threshold := self.profile.abstain_below) is not None:
            has_ended = reply.finish_reason != "length"
            confidence = self._core.confidence(reply, given.prompt) if has_ended else None
            remarks = {"confidence": confidence, "abstain": confidence is None or confidence < threshold}
        warnings = [given.warning] if given.warning else []
        if reply.request.dropped_tokens and not reply.request.params.truncate:
            warnings.append(f"The prompt was too long: its first {reply.request.dropped_tokens} tokens were dropped.")
        return remarks | {"warning": " ".join(warnings)} if warnings else remarks

    def _item(self, given: HandlerInput, reply: Reply) -> dict[str, Any]:
        item: dict[str, Any] = {"generated_text": self.text(given, reply)}
        if self.profile.reply == "choices":
            message = {"role": "assistant", "content": item["generated_text"]}
            item = {"message": message, "finish_reason": reply.finish_reason}
        if self.profile.reply == "pipeline" and given.conversation and given.options.return_full_text:
            item["generated_text"] = [*given.conversation, {"role": "assistant", "content": item["generated_text"]}]
        item |= self.remarks(given, reply)
        if given.options.details or given.options.decoder_input_details:
            item["details"] = tgi_format.full_details(reply)
        return item
