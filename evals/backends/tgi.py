"""The APIs that take `inputs` and `parameters`: a handler of ours, and Text Generation Inference."""

from typing import Any, ClassVar

from evals.backends.apis import OpenAiApi, cannot_carry, chat_fields, generated_from, handler_values, same_names
from evals.backends.http import Connection
from evals.types.outputs import Generated, Turn
from handler_core.errors import RequestError
from handler_core.params import BASE, FILTERS, resolve
from handler_core.prompts import Chat


class HandlerApi:
    """A handler of ours, which takes every parameter by our name."""

    model = "the handler"
    digest = ""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def parameters(self, parameters: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        return handler_values(parameters) | {"details": True, "return_full_text": False}, []

    def generate(self, prompt: str | Chat, parameters: dict[str, Any], alternatives: int = 0) -> Generated:
        inputs: Any = prompt if isinstance(prompt, str) else prompt.with_prefill_as_message()
        if isinstance(prompt, Chat) and prompt.tools:
            inputs = {"messages": inputs, "tools": prompt.tools}
        return self.send(inputs, parameters)

    def send(self, inputs: Any, parameters: dict[str, Any]) -> Generated:
        return read_handler_reply(
            self._connection.post("/", {"inputs": inputs, "parameters": self.parameters(parameters)[0]})
        )


class TgiApi:
    """Text Generation Inference. It refuses neutral values, and its chat route has few of its parameters."""

    digest = ""
    _names: ClassVar = same_names(
        "max_new_tokens", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "seed", "stop", "truncate"
    )
    _on_chat_route: ClassVar = {
        "max_new_tokens": "max_tokens",
        "adapter_id": "model",
        "grammar": "response_format",
    } | same_names("temperature", "top_p", "seed", "stop")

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
            raise cannot_carry(lost)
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


def read_handler_reply(reply: Any) -> Generated:
    item = reply[0] if isinstance(reply, list) else reply.get("choices", [reply])[0]
    if "error" in item:
        raise RequestError(str(item["error"])[:300])
    details = item.get("details") or {}
    ending = details.get("finish_reason") or item.get("finish_reason") or "unknown"
    unknown = "The server gave no details, so it is neither TGI nor a handler of ours, and may ignore parameters."
    return generated_from(
        item["message"]["content"] if "message" in item else item["generated_text"],
        [(token.get("text"), token["logprob"]) for token in details.get("tokens", ())],
        finish_reason=ending if ending in ("length", "unknown") else "stop",
        prompt_tokens=details.get("input_length", 0),
        new_tokens=details.get("generated_tokens", 0),
        warnings=[*filter(None, [item.get("warning"), not details and unknown])],
    )
