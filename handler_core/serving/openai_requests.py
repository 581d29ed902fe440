"""Reads the bodies of OpenAI's two completion routes. What we cannot do is refused by name."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from handler_core.core import Core
from handler_core.engine.messages import Request
from handler_core.errors import RequestError
from handler_core.params import BASE
from handler_core.prompts import Chat, Prompt, valid_text
from handler_core.serving.calls import constraint_of_format

# Bookkeeping that cannot change a reply.
_WITHOUT_EFFECT = ("user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key", "parallel_tool_calls")
# Each is accepted only with a value that asks for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "best_of": (1,),
    "store": (False,),
    **dict.fromkeys(("audio", "prediction", "reasoning_effort", "web_search_options", "verbosity"), ()),
}
_PLACEHOLDER_MODELS = ("", "dummy", "tgi")  # what Hugging Face's clients and examples send


class _StreamOptions(BaseModel):
    include_usage: bool = False


class _Options(BaseModel):
    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class _ChatOptions(_Options):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


class _CompletionOptions(_Options):
    echo: bool = False
    suffix: str = ""


@dataclass(frozen=True)
class Order:
    """A request that has passed every check."""

    requests: list[Request]
    model: str
    stream: bool
    include_usage: bool
    echoes: list[str] = field(default_factory=list)  # one a reply, when they were asked for
    prompt_only: bool = False  # `max_tokens: 0` with `echo`: how harnesses ask for a text's logprobs


def model_names(core: Core) -> dict[str, str | None]:
    """What a client may give as `model`, and the adapter that each name picks."""
    bare = {BASE: BASE} if core.info.adapters else {}
    return {core.info.model: None, **{name: name for name in core.info.adapters}, **bare}


def read_chat(core: Core, body: dict[str, Any]) -> Order:
    options = _take(_ChatOptions, body)
    chat = Chat.parse(body.pop("messages", None))
    if options.add_generation_prompt == options.continue_final_message:
        raise RequestError("should be the opposite of continue_final_message", "add_generation_prompt")
    if options.continue_final_message:
        if chat.messages[-1]["role"] != "assistant":
            raise RequestError("needs a last message from the assistant", "continue_final_message")
        chat = chat.continued()
    if options.top_logprobs and not options.logprobs:
        raise RequestError("needs `logprobs: true`", "top_logprobs")
    parameters = _parameters(core, body, options) | ({"logprobs": options.top_logprobs} if options.logprobs else {})
    return _order(core, options, [core.prepare(chat, parameters)])


def read_completion(core: Core, body: dict[str, Any]) -> Order:
    options = _take(_CompletionOptions, body)
    prompts = _prompts(body.pop("prompt", None))
    if options.suffix:
        prompts = [core.prompter().infill(valid_text(each, "prompt"), options.suffix) for each in prompts]
    prompt_only = options.echo and body.get("max_tokens") == 0
    parameters = _parameters(core, body, options) | ({"max_tokens": 1} if prompt_only else {})
    scored = options.echo and "logprobs" in parameters
    requests = core.prepare_all([(prompt, parameters) for prompt in prompts], score_prompt=scored)
    echoes = [
        prompt if isinstance(prompt, str) else core.vocabulary.decode(request.prompt_ids)
        for prompt, request in zip(prompts, requests, strict=True)
        for _ in range(request.params.n * options.echo)
    ]
    return _order(core, options, requests, echoes=echoes, prompt_only=prompt_only)


def _order(core: Core, options: _Options, requests: list[Request], **others: Any) -> Order:
    model = options.model if options.model in model_names(core) else core.info.model
    return Order(requests, model, options.stream, options.stream_options.include_usage, **others)


def _take(schema: Any, body: dict[str, Any]) -> Any:
    try:
        return schema.model_validate({name: body.pop(name) for name in schema.model_fields if name in body})
    except ValidationError as error:
        raise RequestError.from_validation(error) from None


def _prompts(raw: object) -> list[Prompt]:
    prompts: list[Any] = raw if isinstance(raw, list) and raw and not isinstance(raw[0], int) else [raw]
    if not all(isinstance(prompt, str | list) for prompt in prompts):
        raise RequestError("should be a string, a list of token ids, or a list of those", "prompt")
    return prompts


def _parameters(core: Core, body: dict[str, Any], options: _Options) -> dict[str, Any]:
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
