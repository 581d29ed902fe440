"""Reads the bodies of OpenAI's two completion routes. What we cannot do is refused by name."""

from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from handler_core.core import Core
from handler_core.errors import RequestError
from handler_core.params import BASE
from handler_core.prompts import Prompt
from handler_core.serving.openai_format import constraint_of_format
from handler_core.settings import Limits

# Bookkeeping that cannot change a reply.
_WITHOUT_EFFECT = (
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
    *("prompt_cache_options", "prediction", "parallel_tool_calls"),
)
# Each is accepted only with a value that asks for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "best_of": (1,),
    "verbosity": ("medium",),
    **dict.fromkeys(("audio", "web_search_options"), ()),
}
_PLACEHOLDER_MODELS = ("", "dummy", "tgi")  # what Hugging Face's clients and examples send


class _StreamOptions(BaseModel):
    include_usage: bool = False


class Options(BaseModel):
    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class ChatOptions(Options):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = Field(None, max_length=20)


class CompletionOptions(Options):
    echo: bool = False
    suffix: str = ""


OptionsT = TypeVar("OptionsT", bound=Options)


def model_names(core: Core) -> dict[str, str | None]:
    """What a client may give as `model`, and the adapter that each name picks."""
    bare = {BASE: BASE} if core.info.adapters and not core.adapters.base_is_changed else {}
    return {core.info.model: None, **{name: name for name in core.info.adapters}, **bare}


def split_options(schema: type[OptionsT], body: object) -> tuple[OptionsT, dict[str, Any]]:
    """The route's own options, and the body's other fields. Clients send null for what they leave unset."""
    if not isinstance(body, dict):
        raise RequestError("should be a JSON object", "the body")
    fields = {name: value for name, value in body.items() if value is not None}
    try:
        return schema.model_validate({name: fields.pop(name) for name in schema.model_fields if name in fields}), fields
    except ValidationError as error:
        raise RequestError.from_validation(error) from None


def read_prompts(raw: object, limits: Limits) -> list[Prompt]:
    prompts: list[Any] = raw if isinstance(raw, list) and raw and not isinstance(raw[0], int) else [raw]
    limits.enforce("max_batch_items", len(prompts), "inputs")
    if not all(isinstance(prompt, str | list) for prompt in prompts):
        raise RequestError("should be a string, a list of token ids, or a list of those", "prompt")
    return prompts


def read_parameters(core: Core, body: dict[str, Any], options: Options) -> dict[str, Any]:
    for name, harmless in _UNSUPPORTED.items():
        if name in body and body.pop(name) not in harmless:
            raise RequestError("is not supported", name)
    names = model_names(core)
    # With one model there is nothing to mistake, and clients keep the name that they used before.
    if core.settings.adapters and options.model not in (*names, *_PLACEHOLDER_MODELS):
        raise RequestError(f"choose from {', '.join(names)}", "model")
    constraint = constraint_of_format(body.pop("response_format", None))
    given = {name: value for name, value in body.items() if name not in _WITHOUT_EFFECT}
    # As in OpenAI's API, whatever the profile prefers.
    return {"adapter": names.get(options.model), "skip_special_tokens": True} | given | constraint
