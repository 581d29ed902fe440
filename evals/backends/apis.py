"""Each server's own words for a set. A server may ignore what it does not know, so the rest is refused, not sent."""

import json
from itertools import zip_longest
from pathlib import PurePath
from statistics import fmean
from typing import Any, ClassVar

from evals.backends.http import Connection
from evals.types.outputs import Generated, Turn
from handler_core.errors import RequestError
from handler_core.params import BASE, FILTERS, Params, resolve
from handler_core.prompts import Chat
from handler_core.prompts.messages import parse_tool_call
from handler_core.replies.tool_calls import as_one_text

_NEUTRAL = Params().model_dump(mode="json")
_PENALTIES = ("presence_penalty", "frequency_penalty")


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def _cannot_carry(name: str) -> RequestError:
    return RequestError("this server's API cannot carry it", name)


def _stated(parameters: dict[str, Any]) -> dict[str, Any]:
    resolved = resolve(parameters).model_dump(mode="json")
    stated = parameters.keys() - {"n"} | ({"temperature"} if parameters.get("do_sample") is False else set())
    return {name: value for name, value in resolved.items() if name in stated}


def _generated(text: str, tokens: list[tuple[str | None, float | None]], **measures: Any) -> Generated:
    """`tokens` are the text and the logprob of each, as far as the server gives them."""
    known = [(piece or "", logprob) for piece, logprob in tokens if logprob is not None]
    mean_logprob = round(fmean(logprob for _, logprob in known), 4) if known else None
    return Generated(turns=[Turn.parse(text).with_logprob(known)], mean_logprob=mean_logprob, **measures)


class OpenAiApi:
    names: ClassVar = {"max_new_tokens": "max_tokens"} | _same(
        "temperature", "top_p", "seed", "stop", "logit_bias", *_PENALTIES
    )
    continues = False  # whether it goes on from the start of a reply
    revision = ""  # set where earlier releases sent the same set otherwise, so that their outputs are not reused
    notes: ClassVar[list[str]] = ["What a set leaves unstated has the server's own default."]

    def __init__(self, connection: Connection, model: str, listed: list[str]) -> None:
        self.model = model
        self._connection, self._listed = connection, listed
        self._refused: set[str] = set()  # fields of our own that the model turned out not to take

    def parameters(self, parameters: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The body's fields, and warnings."""
        stated = self.completed(parameters)
        body = {"model": self.model, "max_tokens": _NEUTRAL["max_new_tokens"]} | self.adapter_fields(stated)
        if schema := stated.pop("json_schema", None):
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        warnings = []
        for name, value in stated.items():
            if name in self.names:
                body[self.names[name]] = value
            elif value != _NEUTRAL[name]:
                raise _cannot_carry(name)
            elif name in (*FILTERS, "repetition_penalty"):
                warnings.append(f"{name}={value} cannot be sent to this server, so its own default applies.")
        return body, warnings

    def completed(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """A penalty of 0 is OpenAI's default, and other servers misread it."""
        return {name: value for name, value in _stated(parameters).items() if value or name not in _PENALTIES}

    def adapter_fields(self, stated: dict[str, Any]) -> dict[str, Any]:
        name = stated.pop("adapter", BASE)
        if name != BASE and self._listed and name not in self._listed:
            raise RequestError(f"the server has only {', '.join(self._listed[:20])}", "adapter")
        return {} if name == BASE and name not in self._listed else {"model": name}

    def generate(self, prompt: str | Chat, parameters: dict[str, Any], alternatives: int = 0) -> Generated:
        body, warnings = self.parameters(parameters)
        if isinstance(prompt, str):
            path, body = "/v1/completions", body | {"prompt": prompt, "logprobs": 1}
        else:
            if prompt.prefill and not self.continues:
                raise _cannot_carry("prefill")
            path, body = "/v1/chat/completions", body | chat_fields(prompt) | {"logprobs": True}
            if alternatives:
                body["top_logprobs"] = alternatives
        return self.send(path, body).model_copy(update={"warnings": warnings})

    def send(self, path: str, body: dict[str, Any]) -> Generated:
        return self._read(self._post(path, body))

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        """OpenAI's reasoning models refuse two fields, and say so."""
        refused = self._refused | ({"top_logprobs"} if "logprobs" in self._refused else set())
        renamed = {"max_completion_tokens": body["max_tokens"]} if "max_tokens" in refused else {}
        try:
            return self._connection.post(
                path, {name: value for name, value in body.items() if name not in refused} | renamed
            )
        except RequestError as error:
            signs = {"max_tokens": "max_completion_tokens", "logprobs": "logprobs"}
            if not (more := {name for name, sign in signs.items() if sign in str(error)} - refused):
                raise
            self._refused |= more
            return self._post(path, body)

    def _read(self, reply: Any) -> Generated:
        choice, usage = reply["choices"][0], reply.get("usage") or {}
        stated = choice.get("logprobs") or {}
        tokens = stated.get("content") or [
            {"token": text, "logprob": logprob}
            for text, logprob in zip_longest(stated.get("tokens") or (), stated.get("token_logprobs") or ())
        ]
        message = choice.get("message") or {"content": choice["text"]}
        ending = choice.get("finish_reason") or "unknown"
        calls = [parse_tool_call(call, "the server's tool calls") for call in message.get("tool_calls") or ()]
        thought = message.get("reasoning_content") or message.get("reasoning") or ""
        if (
            not thought
            and (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
            and not (message["content"] or calls)
        ):
            thought = "(not shown by the server)"
        return _generated(
            as_one_text(thought, message.get("content") or "", calls, is_cut_off=ending == "length"),
            [(token.get("token"), token["logprob"]) for token in tokens],
            finish_reason=ending if ending in ("length", "unknown", "content_filter") else "stop",
            prompt_tokens=usage.get("prompt_tokens", 0),
            new_tokens=usage.get("completion_tokens", 0),
            first_token={
                alternative["token"]: alternative["logprob"]
                for token in tokens[:1]
                for alternative in reversed(token.get("top_logprobs") or ())
                if alternative["logprob"] is not None
            },
        )


class HandlerLabApi(OpenAiApi):
    names: ClassVar = _same(*Params.model_fields) | OpenAiApi.names
    continues = True
    notes: ClassVar[list[str]] = []

    def completed(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return _stated(parameters) | (
            {"do_sample": True} if parameters.get("do_sample") and "temperature" not in parameters else {}
        )

    def adapter_fields(self, stated: dict[str, Any]) -> dict[str, Any]:
        return {"do_sample": True} if stated.pop("do_sample", False) else {}


class VllmApi(OpenAiApi):
    names: ClassVar = (
        OpenAiApi.names
        | {"min_new_tokens": "min_tokens"}
        | _same("top_k", "min_p", "repetition_penalty", "ignore_eos", "skip_special_tokens", "chat_template_kwargs")
    )
    continues = True

    def completed(self, parameters: dict[str, Any]) -> dict[str, Any]:
        stated = _stated(parameters)
        return stated | {"top_k": -1} if stated.get("top_k") == 0 else stated  # every version takes -1 for "off"


class LlamaCppApi(OpenAiApi):
    """Its own defaults filter the tokens, and its temperature comes last. So all is stated, in transformers' order."""

    names: ClassVar = (
        OpenAiApi.names
        | {"repetition_penalty": "repeat_penalty"}
        | _same("top_k", "min_p", "typical_p", "ignore_eos", "chat_template_kwargs")
    )
    revision = "all values stated"
    notes: ClassVar[list[str]] = []

    def __init__(self, connection: Connection, model: str, listed: list[str]) -> None:
        super().__init__(connection, model, listed)
        found = connection.probe("/lora-adapters")
        self._adapters = (
            {adapter["id"]: PurePath(adapter["path"]) for adapter in found} if isinstance(found, list) else {}
        )

    def parameters(self, parameters: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        body, warnings = super().parameters(parameters)
        if body["presence_penalty"] or body["frequency_penalty"]:
            warnings.append("llama-server's presence and frequency penalties count the prompt's tokens too.")
        is_penalised = warnings or body["repeat_penalty"] != 1
        window = {"repeat_last_n": 32768} if is_penalised else {}  # its default is the last 64 tokens
        return body | window | {"samplers": ["penalties", "temperature", "top_k", "top_p", "min_p", "typ_p"]}, warnings

    def completed(self, parameters: dict[str, Any]) -> dict[str, Any]:
        whole = resolve({"do_sample": False}, parameters)
        return _stated(parameters) | whole.model_dump(
            include={"temperature", "repetition_penalty", *FILTERS, *_PENALTIES}
        )

    def adapter_fields(self, stated: dict[str, Any]) -> dict[str, Any]:
        if (name := stated.pop("adapter", None)) is None:
            return {}
        chosen = [id for id, path in self._adapters.items() if name in (str(id), path.stem, path.name, str(path))]
        if name != BASE and len(chosen) != 1:
            known = ", ".join([BASE, *(path.stem for path in self._adapters.values())])
            raise RequestError(f"choose one that the server was started with (--lora): {known}", "adapter")
        scale = stated.pop("adapter_scale", 1.0)
        return {"lora": [{"id": id, "scale": scale if id in chosen else 0.0} for id in self._adapters]}


class HandlerApi:
    """A handler of ours, which takes every parameter by our name."""

    model = "the handler"
    revision = ""
    notes: ClassVar[list[str]] = []

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def parameters(self, parameters: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        stated = _stated(parameters)
        if parameters.get("do_sample") and "temperature" not in stated:
            stated["do_sample"] = True
        return stated | {"details": True, "return_full_text": False}, []

    def generate(self, prompt: str | Chat, parameters: dict[str, Any], alternatives: int = 0) -> Generated:
        inputs: Any = prompt if isinstance(prompt, str) else prompt.with_prefill_as_message()
        if isinstance(prompt, Chat) and prompt.tools:
            inputs = {"messages": inputs, "tools": prompt.tools}
        return read_handler_reply(
            self._connection.post("/", {"inputs": inputs, "parameters": self.parameters(parameters)[0]})
        )


class TgiApi:
    """Text Generation Inference. It refuses neutral values, and its chat route has few of its parameters."""

    revision = "native names"
    notes: ClassVar[list[str]] = []
    _names: ClassVar = _same(
        "max_new_tokens", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "seed", "stop", "truncate"
    )
    _on_chat_route: ClassVar = {
        "max_new_tokens": "max_tokens",
        "adapter_id": "model",
        "grammar": "response_format",
    } | _same("temperature", "top_p", "seed", "stop")

    def __init__(self, connection: Connection, model: str) -> None:
        self.model = model
        self._connection = connection
        self._chat = OpenAiApi(connection, "tgi", [])

    def parameters(self, parameters: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        params = resolve({"do_sample": False}, parameters)
        # There, any filter turns sampling on.
        changed = {
            name: value
            for name, value in params.changed().items()
            if not (params.greedy and name in ("temperature", *FILTERS))
        }
        fields: dict[str, Any] = {"max_new_tokens": params.max_new_tokens, "do_sample": not params.greedy}
        warnings = []
        if (adapter := changed.pop("adapter", BASE)) != BASE:
            fields["adapter_id"] = adapter
            warnings.append(f"TGI does not list its adapters. Make sure that it was started with {adapter}.")
        for name, kind in (("regex", "regex"), ("json_schema", "json")):
            if name in changed:
                fields["grammar"] = {"type": kind, "value": changed.pop(name)}
        if lost := next((name for name in changed if name not in self._names), None):
            raise _cannot_carry(lost)
        return fields | changed, warnings

    def generate(self, prompt: str | Chat, parameters: dict[str, Any], alternatives: int = 0) -> Generated:
        fields, warnings = self.parameters(parameters)
        if isinstance(prompt, Chat) and not prompt.prefill and fields.keys() <= {"do_sample", *self._on_chat_route}:
            body = {self._on_chat_route[name]: value for name, value in fields.items() if name != "do_sample"}
            start = {"model": "tgi", "temperature": 1.0 if fields["do_sample"] else 0.0, "logprobs": True}
            generated = self._chat.send("/v1/chat/completions", start | body | chat_fields(prompt))
        else:
            wanted = fields | {"details": True, "return_full_text": False}
            generated = read_handler_reply(
                self._connection.post("/", {"inputs": self._as_text(prompt), "parameters": wanted})
            )
        for stop in fields.get("stop", ()):  # it keeps the stop string
            turn = Turn.parse(generated.text.partition(stop)[0])
            generated.turns = [turn.model_copy(update={"logprob": generated.turns[0].logprob})]
        return generated.model_copy(update={"warnings": generated.warnings + warnings})

    def _as_text(self, prompt: str | Chat) -> str:
        if isinstance(prompt, str):
            return prompt
        body = {"model": "tgi"} | chat_fields(Chat(prompt.messages, tools=prompt.tools))
        return str(self._connection.post("/chat_tokenize", body)["templated_text"]) + prompt.prefill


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
    fields: dict[str, Any] = {"messages": messages}
    if chat.tools:
        fields["tools"] = [
            tool if "function" in tool else {"type": "function", "function": tool} for tool in chat.tools
        ]
    return fields | {"continue_final_message": True, "add_generation_prompt": False} if chat.prefill else fields


def read_handler_reply(reply: Any) -> Generated:
    item = reply[0] if isinstance(reply, list) else reply.get("choices", [reply])[0]
    if "error" in item:
        raise RequestError(str(item["error"])[:300])
    details = item.get("details") or {}
    ending = details.get("finish_reason") or item.get("finish_reason") or "unknown"
    unknown = "The server gave no details, so it is neither TGI nor a handler of ours, and may ignore parameters."
    return _generated(
        item["message"]["content"] if "message" in item else item["generated_text"],
        [(token.get("text"), token["logprob"]) for token in details.get("tokens", ())],
        finish_reason=ending if ending in ("length", "unknown") else "stop",
        prompt_tokens=details.get("input_length", 0),
        new_tokens=details.get("generated_tokens", 0),
        warnings=[*filter(None, [item.get("warning"), not details and unknown])],
    )
