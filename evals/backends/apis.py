"""OpenAI's API, and a set in its words. A server may ignore what it does not know, so the rest is refused, not sent."""

import json
import math
from collections.abc import Mapping
from itertools import zip_longest
from statistics import fmean
from typing import Any, ClassVar

from evals.backends.http import Connection, MissingRouteError, RefusalError
from evals.types.outputs import Generated, Turn, Usage
from handler_core.errors import HandlerError, RequestError
from handler_core.params import BASE, FILTERS, Params, resolve
from handler_core.prompts import Chat
from handler_core.turns.messages import parse_tool_call
from handler_core.turns.tool_calls import as_one_text
from handler_core.wording import Hint

_NEUTRAL = Params().model_dump(mode="json")
_VERY_UNLIKELY = -9999.0  # OpenAI's logprob for it
PENALTIES = ("presence_penalty", "frequency_penalty")
_HIDDEN_THOUGHT = "(not shown by the server)"
NOT_ENFORCED = "The server does not enforce this json_schema, so a reply may break it."


def same_names(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def cannot_carry(name: str) -> RequestError:
    return RequestError("this server's API cannot carry it", name)


def stated_values(parameters: dict[str, Any]) -> dict[str, Any]:
    resolved = resolve(parameters).model_dump(mode="json")
    stated = parameters.keys() - {"n"} | ({"temperature"} if parameters.get("do_sample") is False else set())
    return {name: value for name, value in resolved.items() if name in stated}


def handler_values(parameters: dict[str, Any]) -> dict[str, Any]:
    """Our own servers also understand "sample, at your default temperature"."""
    stated = stated_values(parameters)
    return stated | {"do_sample": True} if parameters.get("do_sample") and "temperature" not in stated else stated


def tool_fields(chat: Chat) -> dict[str, Any]:
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in chat.tools]
    return {"tools": tools} if tools else {}


def generated_from(
    text: str, tokens: list[tuple[str | None, float | None]], thinking_tokens: int = 0, **measures: Any
) -> Generated:
    """`tokens` are the text and the logprob of each, as far as the server gives them."""
    known = [
        (piece or "", max(logprob, _VERY_UNLIKELY))
        for piece, logprob in tokens
        if logprob is not None and not math.isnan(logprob)
    ]
    mean_logprob = round(fmean(logprob for _, logprob in known), 4) if known else None
    turn = Turn.parse(text).with_logprob(known).with_least_sure_field(known)
    confidence = None if turn.logprob is None else min(1.0, math.exp(turn.logprob))
    usage = Usage(measures["prompt_tokens"], measures["new_tokens"], thinking_tokens)
    return Generated(turns=[turn], mean_logprob=mean_logprob, confidence=confidence, usage=usage, **measures)


class OpenAiApi:
    names: ClassVar = {"max_new_tokens": "max_tokens"} | same_names(
        "temperature", "top_p", "seed", "stop", "logit_bias", *PENALTIES
    )
    continues = False  # whether it goes on from the start of a reply
    takes_effort = True  # whether it heeds `reasoning_effort`
    digest = ""  # of its weights, where it tells

    def __init__(self, connection: Connection, model: str, listed: list[str]) -> None:
        self.model = model
        self._connection, self._listed = connection, listed
        self._refused: set[str] = set()  # fields of our own that the model turned out not to take
        self._thinking: dict[str, Any] = {}

    def set_thinking(self, thinking: Mapping[str, Any]) -> None:
        """Send a set's `reasoning_effort` or `think` with every request."""
        if lost := [name for name in thinking if name != "reasoning_effort" or not self.takes_effort]:
            raise cannot_carry(lost[0])
        self._thinking = dict(thinking)

    def parameters(self, parameters: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The body's fields, and warnings."""
        stated = self.completed(parameters)
        body = {"model": self.model, "max_tokens": _NEUTRAL["max_new_tokens"]} | self.adapter_fields(stated)
        body |= self.constraint_fields(stated)
        warnings = []
        for name, value in stated.items():
            if name in self.names:
                body[self.names[name]] = value
            elif value != _NEUTRAL[name]:
                raise cannot_carry(name)
            elif name in (*FILTERS, "repetition_penalty"):
                warnings.append(f"{name}={value} cannot be sent to this server, so its own default applies.")
        return body, warnings

    def completed(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """A penalty of 0 is OpenAI's default, and other servers misread it."""
        return {name: value for name, value in stated_values(parameters).items() if value or name not in PENALTIES}

    def adapter_fields(self, stated: dict[str, Any]) -> dict[str, Any]:
        if (name := stated.pop("adapter", None)) is None:
            return {}
        if name != BASE and self._listed and name not in self._listed:
            raise RequestError(f"the server has only {', '.join(self._listed[:20])}", "adapter")
        return {} if name == BASE and name not in self._listed else {"model": name}

    @staticmethod
    def constraint_fields(stated: dict[str, Any]) -> dict[str, Any]:
        """Take out of `stated` the constraints that this server has other words for, and return those words."""
        if (schema := stated.pop("json_schema", None)) is None:
            return {}
        described = {"name": "reply", "schema": schema, "strict": True}
        return {"response_format": {"type": "json_schema", "json_schema": described}}

    def ask_plainly(self, chat: Chat, parameters: dict[str, Any]) -> Generated:
        """Ask as a client would that states only these parameters."""
        body, _ = self.parameters(parameters)
        unasked = self.parameters({})[0].keys() - {self.names.get(name) for name in stated_values(parameters)}
        kept = {name: value for name, value in body.items() if name not in unasked}
        plain = {"model": self.model} | kept
        return self.send("chat/completions", plain | chat_fields(chat))

    def rendered(self, chat: Chat) -> str | None:
        """The prompt that the server makes of a conversation, where it tells."""
        return None

    def generate(self, prompt: str | Chat, parameters: dict[str, Any], alternatives: int = 0) -> Generated:
        body, warnings = self.parameters(parameters)
        if isinstance(prompt, str):
            try:
                generated = self.send("completions", body | {"prompt": prompt, "logprobs": 1})
            except MissingRouteError as error:
                hint = Hint("If the model takes no raw text, send chat", "mode", ("chat",))
                raise HandlerError(error.cause, hint=hint) from None
        elif prompt.prefill and not self.continues:
            raise cannot_carry("prefill")
        else:
            wanted = {"logprobs": True} | ({"top_logprobs": alternatives} if alternatives else {})
            generated = self.send("chat/completions", body | chat_fields(prompt) | wanted)
        generated.warnings[:0] = warnings
        return generated

    def send(self, path: str, body: dict[str, Any]) -> Generated:
        """Post a request. Fields of our own that the server refuses by name are replaced, from then on."""
        body, refused = body | self._thinking, {*self._refused}
        while True:
            try:
                generated = self._read(self._connection.post(path, _without(refused, body)))
                break
            except RefusalError as error:
                if "output limit was reached" in error.message:  # OpenAI's way to cut off a model that still thinks
                    thought = as_one_text(_HIDDEN_THOUGHT, "", [], is_cut_off=True)
                    return Generated(turns=[Turn.parse(thought)], finish_reason="length")
                if not (named := _own_fields_named(error) & body.keys() - refused):
                    raise
                refused |= named
        self._refused |= refused - {"response_format"}  # another row may have another schema
        if "logprobs" in refused:
            generated.warnings.append("The server refuses logprobs, so its replies have no confidence.")
        if "response_format" in refused:
            generated.warnings.append(NOT_ENFORCED)
        return generated

    def _read(self, reply: Any) -> Generated:
        choice, usage = reply["choices"][0], _usage_of(reply.get("usage") or {})
        stated = choice.get("logprobs") or {}
        tokens = stated.get("content") or [
            {"token": text, "logprob": logprob}
            for text, logprob in zip_longest(stated.get("tokens") or (), stated.get("token_logprobs") or ())
        ]
        message = choice["message"] if "message" in choice else {"content": choice["text"]}
        ending = choice.get("finish_reason") or "unknown"
        calls = [parse_tool_call(call, "the server's tool calls") for call in message.get("tool_calls") or ()]
        thought = message.get("reasoning_content") or message.get("reasoning") or ""
        content = message.get("content") or message.get("refusal") or ""
        if ending == "content_filter":
            raise RequestError("the server's content filter withheld the reply, or its end")
        if (usage.thinking or ending == "length") and "message" in choice and not (content or calls or thought):
            thought = _HIDDEN_THOUGHT
        return generated_from(
            as_one_text(thought, content, calls, is_cut_off=ending == "length"),
            [(token.get("token"), token["logprob"]) for token in tokens],
            usage.thinking,
            finish_reason=ending if ending in ("length", "unknown") else "stop",
            prompt_tokens=usage.prompt,
            new_tokens=usage.reply,
            first_token={
                alternative["token"]: alternative["logprob"]
                for token in tokens[:1]
                for alternative in reversed(token.get("top_logprobs") or ())
                if alternative["logprob"] is not None
            },
        )


def _own_fields_named(error: RefusalError) -> set[str]:
    signs = {
        "max_tokens": "max_completion_tokens" in error.message and error.names("max_tokens"),
        "logprobs": error.names("logprobs") or error.names("top_logprobs"),
        "response_format": error.names("response_format") or error.names("strict"),
    }
    return {field for field, is_named in signs.items() if is_named}


def _without(refused: set[str], body: dict[str, Any]) -> dict[str, Any]:
    body = dict(body)
    if "max_tokens" in refused & body.keys():
        body["max_completion_tokens"] = body.pop("max_tokens")
    if "logprobs" in refused:
        body = {name: value for name, value in body.items() if name not in ("logprobs", "top_logprobs")}
    if "response_format" in refused and "json_schema" in (wanted := body["response_format"]):
        loose = {name: value for name, value in wanted["json_schema"].items() if name != "strict"}
        body["response_format"] = wanted | {"json_schema": loose}  # strict takes only some schemas
    return body


def _usage_of(counts: dict[str, Any]) -> Usage:
    """Read a reply's counts, any of which may be null. Gemini has its thinking only in the total."""
    prompt, shown = counts.get("prompt_tokens") or 0, counts.get("completion_tokens") or 0
    reply = max(shown, (counts.get("total_tokens") or 0) - prompt) if prompt else shown
    thinking = (counts.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    return Usage(prompt, reply, thinking or (reply - shown if counts.get("completion_tokens") is not None else 0))


def chat_fields(chat: Chat) -> dict[str, Any]:
    """OpenAI wants a call's arguments as JSON text, and ids that tie each result to its call."""
    messages: list[dict[str, Any]] = []
    unanswered: list[str] = []
    for message in map(dict[str, Any], chat.with_prefill_as_message()):
        calls = message.pop("tool_calls", [])
        for number, call in enumerate(calls):
            function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
            unanswered.append(call.get("id", f"{len(messages):05}{number:04}"))
            message.setdefault("tool_calls", []).append(
                {"id": unanswered[-1], "type": "function", "function": function}
            )
        if message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        messages.append(message)
    fields = {"messages": messages} | tool_fields(chat)
    return fields | {"continue_final_message": True, "add_generation_prompt": False} if chat.prefill else fields
