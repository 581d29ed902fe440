"""The fields of Text Generation Inference, which the handler shares with it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from handler_core.errors import RequestError

if TYPE_CHECKING:  # they import torch, which reading a logged request does not need
    from handler_core.engine.types import Alternative, Token
    from handler_core.stream import Reply


def constraint_of_grammar(grammar: object) -> dict[str, Any]:
    """TGI's `grammar` as our parameter."""
    if grammar is None:
        return {}
    if (
        not isinstance(grammar, Mapping)
        or grammar.get("type") not in ("regex", "json", "json_schema")
        or grammar.get("value") is None
    ):
        raise RequestError("should have a `value`, and a `type` of regex, json or json_schema", "grammar")
    value = grammar["value"]
    if grammar["type"] == "json_schema" and isinstance(value, Mapping):
        value = value.get("schema", value)
    return {"regex" if grammar["type"] == "regex" else "json_schema": value}


def full_details(reply: "Reply") -> dict[str, Any]:
    return details(reply) | {
        "prefill": [token_fields(token) for token in reply.scored_prompt],
        "tokens": [token_fields(token) for token in reply.tokens],
        "top_tokens": [top_tokens(reply, token) for token in reply.tokens if token.alternatives],
    }


def details(reply: "Reply") -> dict[str, Any]:
    stopped = "stop_sequence" if reply.finish and reply.finish.stop_text else "eos_token"
    return {
        "finish_reason": "length" if reply.finish_reason == "length" else stopped,
        "generated_tokens": len(reply.tokens),
        "input_length": reply.request.prompt_tokens,
        "seed": reply.seed,
    }


def token_fields(token: "Token | Alternative") -> dict[str, Any]:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}


def top_tokens(reply: "Reply", token: "Token") -> list[dict[str, Any]]:
    return [token_fields(other) for other in token.alternatives[: reply.request.params.logprobs]]
