"""The servers that speak OpenAI's API with words of their own."""

import json
from pathlib import PurePath
from typing import Any, ClassVar

from evals.backends.apis import (
    NOT_ENFORCED,
    PENALTIES,
    OpenAiApi,
    chat_fields,
    handler_values,
    same_names,
    stated_values,
)
from evals.backends.http import Connection
from evals.types.outputs import Generated
from handler_core.errors import RequestError
from handler_core.params import BASE, FILTERS, Params, resolve
from handler_core.prompts import Chat


class AnthropicApi(OpenAiApi):
    """Anthropic's OpenAI-style API, which takes most of OpenAI's fields and silently ignores them."""

    names: ClassVar = {"max_new_tokens": "max_tokens"} | same_names("temperature", "top_p", "stop")
    takes_effort = False

    def parameters(self, parameters: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        body, warnings = super().parameters(parameters)
        if body.get("temperature", 0) > 1:
            raise RequestError("this server would lower it to 1", "temperature")
        return body, [*warnings, NOT_ENFORCED] if "response_format" in body else warnings


class HandlerLabApi(OpenAiApi):
    names: ClassVar = same_names(*Params.model_fields, "do_sample") | OpenAiApi.names
    continues, takes_effort = True, False

    def __init__(self, connection: Connection, model: str, listed: list[str]) -> None:
        super().__init__(connection, model, [])  # an adapter is a parameter here, which the server checks

    def completed(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return handler_values(parameters)

    def adapter_fields(self, stated: dict[str, Any]) -> dict[str, Any]:
        return {}


class VllmApi(OpenAiApi):
    names: ClassVar = (
        OpenAiApi.names
        | {"min_new_tokens": "min_tokens"}
        | same_names(
            "top_k", "min_p", "repetition_penalty", "ignore_eos", "skip_special_tokens", "chat_template_kwargs"
        )
    )
    continues = True

    def completed(self, parameters: dict[str, Any]) -> dict[str, Any]:
        stated = stated_values(parameters)
        return stated | {"top_k": -1} if stated.get("top_k") == 0 else stated  # every version takes -1 for "off"

    @staticmethod
    def constraint_fields(stated: dict[str, Any]) -> dict[str, Any]:
        outputs = {
            key: value for key, name in (("choice", "choices"), ("regex", "regex")) if (value := stated.pop(name, None))
        }
        return {"structured_outputs": outputs} if outputs else OpenAiApi.constraint_fields(stated)

    def rendered(self, chat: Chat) -> str | None:
        tokens = self._connection.post("/tokenize", {"model": self.model} | chat_fields(chat))["tokens"]
        return str(self._connection.post("/detokenize", {"model": self.model, "tokens": tokens})["prompt"])


class LlamaCppApi(OpenAiApi):
    """The API of llama-server.

    Its defaults filter the tokens and apply the temperature last, so every parameter is stated, in transformers' order.
    """

    names: ClassVar = (
        OpenAiApi.names
        | {"repetition_penalty": "repeat_penalty"}
        | same_names("top_k", "min_p", "typical_p", "ignore_eos", "chat_template_kwargs")
    )
    takes_effort = False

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
        return stated_values(parameters) | whole.model_dump(
            include={"temperature", "repetition_penalty", *FILTERS, *PENALTIES}
        )

    @staticmethod
    def constraint_fields(stated: dict[str, Any]) -> dict[str, Any]:
        literals = [json.dumps(choice, ensure_ascii=False) for choice in stated.pop("choices", ())]
        return {"grammar": f"root ::= {' | '.join(literals)}"} if literals else OpenAiApi.constraint_fields(stated)

    def generate(self, prompt: str | Chat, parameters: dict[str, Any], alternatives: int = 0) -> Generated:
        if isinstance(prompt, Chat) and prompt.prefill:  # as raw text, since its own way depends on the template
            prompt = f"{self.rendered(Chat(prompt.messages, tools=prompt.tools))}{prompt.prefill}"
        return super().generate(prompt, parameters, alternatives)

    def rendered(self, chat: Chat) -> str | None:
        return str(self._connection.post("/apply-template", chat_fields(chat))["prompt"])

    def adapter_fields(self, stated: dict[str, Any]) -> dict[str, Any]:
        if (name := stated.pop("adapter", None)) is None:
            return {}
        chosen = [id for id, path in self._adapters.items() if name in (str(id), path.stem, path.name, str(path))]
        if name != BASE and len(chosen) != 1:
            known = ", ".join([BASE, *(path.stem for path in self._adapters.values())])
            raise RequestError(f"choose one that the server was started with (--lora): {known}", "adapter")
        scale = stated.pop("adapter_scale", 1.0)
        return {"lora": [{"id": id, "scale": scale if id in chosen else 0.0} for id in self._adapters]}
