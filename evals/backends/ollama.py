"""Ollama, through its own API. Its /v1 has no top_k, and overrides a Modelfile's temperature."""

from typing import Any, ClassVar

from evals.backends.apis import OpenAiApi, cannot_carry, generated_from, same_names, tool_fields
from evals.types.outputs import Generated
from handler_core.params import BASE
from handler_core.prompts import Chat
from handler_core.prompts.messages import parse_tool_call
from handler_core.replies.tool_calls import as_one_text


class OllamaApi(OpenAiApi):
    names: ClassVar = {"max_new_tokens": "num_predict", "repetition_penalty": "repeat_penalty"} | same_names(
        "temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "stop", "presence_penalty", "frequency_penalty"
    )
    revision = "its own API"
    notes: ClassVar[list[str]] = ["What a set leaves unstated has the Modelfile's value, or Ollama's own default."]

    def parameters(self, parameters: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        options, warnings = super().parameters(parameters)
        body = {"model": options.pop("model"), "stream": False}
        if response_format := options.pop("response_format", None):
            body["format"] = response_format["json_schema"]["schema"]
        options.setdefault("num_predict", options.pop("max_tokens"))
        if options.get("repeat_penalty", 1) != 1:
            options["repeat_last_n"] = -1  # its default is the last 64 tokens
        return body | {"options": options}, warnings

    def adapter_fields(self, stated: dict[str, Any]) -> dict[str, Any]:
        if stated.pop("adapter", BASE) != BASE:
            raise cannot_carry("adapter")
        return {}

    def ask_plainly(self, chat: Chat, parameters: dict[str, Any]) -> Generated:
        return self.generate(chat, parameters)

    def rendered(self, chat: Chat) -> str | None:
        body = {"model": self.model, "stream": False, "_debug_render_only": True} | _chat_fields(chat)
        return str(self._connection.post("/api/chat", body)["_debug_info"]["rendered_template"])

    def generate(self, prompt: str | Chat, parameters: dict[str, Any], alternatives: int = 0) -> Generated:
        body, warnings = self.parameters(parameters)
        body |= {"logprobs": True, "top_logprobs": alternatives}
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
            warnings=warnings,
        )


def _chat_fields(chat: Chat) -> dict[str, Any]:
    if chat.prefill:  # whether it goes on from one depends on its template
        raise cannot_carry("prefill")
    return {"messages": chat.messages} | tool_fields(chat)
