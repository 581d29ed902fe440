"""The class that Inference Endpoints loads from `handler.py`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from handler_core.core import Core
from handler_core.engine.messages import Alternative, Request, Token
from handler_core.errors import HandlerError, RequestError
from handler_core.profiles import Profile
from handler_core.serving.calls import Call, read_calls
from handler_core.settings import Settings
from handler_core.stream import Reply


class EndpointHandler:
    """`EndpointHandler(path)(request)` answers in the shape of its profile.

    `path` is a model or a LoRA adapter, as a folder or a Hub id; when empty, `HF_MODEL_ID` names it. Any other
    setting, such as `adapters={"name": path}`, can be given by keyword, and otherwise comes from the environment.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = "",
        *,
        profile: str | os.PathLike[str] | None = None,
        dtype: object = None,
        **settings: Any,
    ) -> None:
        dtype = dtype and str(dtype).removeprefix("torch.")
        self._core = Core(
            Settings.read(model=os.fspath(path), profile=os.fspath(profile or ""), dtype=dtype, **settings)
        )

    def __call__(self, request: Any) -> Any:
        return handle(self._core, request)


def handle(core: Core, body: object) -> Any:
    try:
        exchange = Exchange.prepare(core, body)
        return exchange.answer(core.generate(exchange.requests))
    except HandlerError as error:
        return returned_or_raised(core.profile, error)


def returned_or_raised(profile: Profile, error: HandlerError) -> Any:
    if profile.errors == "raise":
        raise error
    return error_reply(profile, {"error": str(error)})


def wants_stream(body: object) -> bool:
    return isinstance(body, Mapping) and bool(body.get("stream"))


def error_reply(profile: Profile, error: dict[str, str]) -> Any:
    return [error] if profile.errors == "list" else error


@dataclass(frozen=True)
class Exchange:
    """A handler request that has passed every check, and how to word its answer."""

    profile: Profile
    calls: list[Call]
    requests: list[Request]

    @classmethod
    def prepare(cls, core: Core, body: object, *, may_stream: bool = False) -> "Exchange":
        if wants_stream(body) and not may_stream:
            raise RequestError("a handler cannot stream; the app's POST / can", "stream")
        calls = read_calls(body, core.profile, core.settings)
        requests = core.prepare_all(
            [(call.prompt, call.parameters) for call in calls],
            keep_end=core.profile.long_prompt == "keep_end",
            score_prompt=any(call.options.decoder_input_details for call in calls),
        )
        return cls(core.profile, calls, requests)

    def answer(self, replies: Iterable[Reply]) -> Any:
        calls = [call for call, request in zip(self.calls, self.requests, strict=True) for _ in range(request.params.n)]
        items = [self._item(call, reply) for call, reply in zip(calls, replies, strict=True)]
        if self.profile.reply == "choices":
            return {"choices": items}
        return items[0] if self.profile.reply == "object" and len(items) == 1 else items

    def text(self, call: Call, reply: Reply) -> str:
        text = call.echo + reply.text if call.options.return_full_text else reply.text
        return text.strip() if self.profile.strip else text

    def _item(self, call: Call, reply: Reply) -> dict[str, Any]:
        item: dict[str, Any] = {"generated_text": self.text(call, reply)}
        if self.profile.reply == "choices":
            message = {"role": "assistant", "content": item["generated_text"]}
            item = {"message": message, "finish_reason": reply.finish_reason}
        if reply.request.dropped_tokens and not reply.request.params.truncate:
            item["warning"] = f"The prompt was too long: its first {reply.request.dropped_tokens} tokens were dropped."
        if call.options.details or call.options.decoder_input_details:
            item["details"] = tgi_details(reply) | {
                "prefill": [tgi_token(token) for token in reply.scored_prompt],
                "tokens": [tgi_token(token) for token in reply.tokens],
                "top_tokens": [tgi_top_tokens(reply, token) for token in reply.tokens if token.alternatives],
            }
        return item


def tgi_details(reply: Reply) -> dict[str, Any]:
    stopped = "stop_sequence" if reply.finish and reply.finish.stop_text else "eos_token"
    return {
        "finish_reason": "length" if reply.finish_reason == "length" else stopped,
        "generated_tokens": len(reply.tokens),
        "input_length": reply.request.prompt_tokens,
        "seed": reply.seed,
    }


def tgi_token(token: Token | Alternative) -> dict[str, Any]:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}


def tgi_top_tokens(reply: Reply, token: Token) -> list[dict[str, Any]]:
    return [tgi_token(other) for other in token.alternatives[: reply.request.params.logprobs]]
