"""Ollama, through its own API. Its /v1 has no top_k, and overrides a Modelfile's temperature."""

import json
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from evals.backends.apis import OpenAiApi, cannot_carry, generated_from, same_names, tool_fields
from evals.backends.http import Connection
from evals.types.outputs import Generated
from handler_core.errors import HandlerError, RequestError
from handler_core.params import BASE
from handler_core.prompts import Chat
from handler_core.turns.messages import parse_tool_call
from handler_core.turns.tool_calls import as_one_text

_LEAST_CONTEXT = 2048  # that any version gives unasked


class OllamaApi(OpenAiApi):
    names: ClassVar = {"max_new_tokens": "num_predict", "repetition_penalty": "repeat_penalty"} | same_names(
        "temperature", "top_k", "top_p", "min_p", "seed", "stop", "presence_penalty", "frequency_penalty"
    )

    def __init__(self, connection: Connection, model: str, digest: str) -> None:
        super().__init__(connection, model, [])
        self.digest = digest
        self._context = 0  # that has been asked for. It only grows, since each change loads the model again.

    def set_thinking(self, thinking: Mapping[str, Any]) -> None:
        (value,) = thinking.values()
        self._thinking = {"think": False if value == "none" else value}

    def parameters(self, parameters: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        options, warnings = super().parameters(parameters)
        body = {"model": options.pop("model"), "stream": False} | self._thinking
        if response_format := options.pop("response_format", None):
            body["format"] = response_format["json_schema"]["schema"]
        options.setdefault("num_predict", options.pop("max_tokens"))
        if options.get("repeat_penalty", 1) != 1:
            options["repeat_last_n"] = _LEAST_CONTEXT  # its default is the last 64 tokens
        return body | {"options": options}, warnings

    def completed(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Leave out a neutral `typical_p`, which newer versions refuse and older ones assume."""
        return {
            name: value for name, value in super().completed(parameters).items() if (name, value) != ("typical_p", 1)
        }

    def adapter_fields(self, stated: dict[str, Any]) -> dict[str, Any]:
        if stated.pop("adapter", BASE) != BASE:
            raise cannot_carry("adapter")
        return {}

    def ask_plainly(self, chat: Chat, parameters: dict[str, Any]) -> Generated:
        body, _ = self.parameters(parameters)
        if "max_new_tokens" not in parameters:
            del body["options"]["num_predict"]
        return self._send(chat, body)

    def rendered(self, chat: Chat) -> str | None:
        body = {"model": self.model, "stream": False, "_debug_render_only": True} | _chat_fields(chat)
        return str(self._connection.post("/api/chat", body)["_debug_info"]["rendered_template"])

    def generate(self, prompt: str | Chat, parameters: dict[str, Any], alternatives: int = 0) -> Generated:
        body, warnings = self.parameters(parameters)
        # Without these, it cuts a long prompt and says nothing.
        body |= {"logprobs": True, "top_logprobs": alternatives, "truncate": False, "shift": False}
        context = self._context_for(prompt, body["options"]["num_predict"])
        if context:
            body["options"] |= dict.fromkeys(["num_ctx", *body["options"].keys() & {"repeat_last_n"}], context)
        generated = self._send(prompt, body)
        if context and generated.prompt_tokens >= context - 1:  # an older one cuts it anyway
            raise RequestError(f"the prompt does not fit the model's context of {context:,} tokens")
        return generated.model_copy(update={"warnings": warnings})

    def _context_for(self, prompt: str | Chat, new_tokens: int) -> int:
        """Return a context that holds the request, or 0 where any does. No token is shorter than a byte."""
        text = prompt if isinstance(prompt, str) else json.dumps(vars(prompt), ensure_ascii=False)
        if (needed := len(text.encode()) + new_tokens) > max(self._context, _LEAST_CONTEXT):
            own_context, template_bytes, longest = self._model_sizes
            self._context = max(own_context, min(longest, 2 ** math.ceil(math.log2(needed + template_bytes))))
        return self._context

    @cached_property
    def _model_sizes(self) -> tuple[int, int, int]:
        """Return the Modelfile's context, the bytes that it adds to a prompt, and the model's longest context."""
        try:
            shown = self._connection.post("/api/show", {"model": self.model})
        except HandlerError:
            shown = {}
        stated = dict(
            line.split(maxsplit=1) for line in shown.get("parameters", "").splitlines() if " " in line.strip()
        )
        lengths = [size for name, size in shown.get("model_info", {}).items() if name.endswith(".context_length")]
        added = len(
            json.dumps([shown.get(name) for name in ("template", "system", "messages")], ensure_ascii=False).encode()
        )
        return int(stated.get("num_ctx", 0)), added, max(lengths, default=2**30)

    def _send(self, prompt: str | Chat, body: dict[str, Any]) -> Generated:
        if isinstance(prompt, str):
            reply = self._connection.post("/api/generate", body | {"prompt": prompt, "raw": True})
        else:
            reply = self._connection.post("/api/chat", body | _chat_fields(prompt))
        message, tokens = reply.get("message") or {"content": reply["response"]}, reply.get("logprobs") or []
        calls = [parse_tool_call(call, "the server's tool calls") for call in message.get("tool_calls") or ()]
        is_cut_off = reply.get("done_reason") == "length"
        return generated_from(
            as_one_text(message.get("thinking", ""), message["content"], calls, is_cut_off=is_cut_off),
            [(token["token"], token["logprob"]) for token in tokens],
            finish_reason="length" if is_cut_off else "stop",
            prompt_tokens=reply.get("prompt_eval_count", 0),
            new_tokens=reply.get("eval_count", 0),
            first_token={
                top["token"]: top["logprob"]
                for token in tokens[:1]
                for top in reversed(token.get("top_logprobs") or ())
            },
        )


def _chat_fields(chat: Chat) -> dict[str, Any]:
    if chat.prefill:  # whether it goes on from one depends on its template
        raise cannot_carry("prefill")
    return {"messages": chat.messages} | tool_fields(chat)
