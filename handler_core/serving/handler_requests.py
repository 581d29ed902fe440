"""Reads a handler's request in any of the shapes that clients send it, without changing it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, ValidationError

from handler_core.errors import RequestError
from handler_core.params import is_parameter
from handler_core.profiles import Profile
from handler_core.prompts import Chat, Prompt, characters_in
from handler_core.prompts.fields import fields_in
from handler_core.prompts.recipe import Input, render
from handler_core.serving.openai_format import constraint_of_format
from handler_core.serving.tgi_format import constraint_of_grammar
from handler_core.settings import Limits
from handler_core.turns.messages import Message

logger = logging.getLogger(__name__)

# Arguments of `generate` and of the pipeline that cannot change what we write.
_WITHOUT_EFFECT = ("pad_token_id", "bos_token_id", "use_cache", "clean_up_tokenization_spaces")
# TGI's, which we lack: accepted only where they ask for nothing.
_UNSUPPORTED = {"best_of": 1, "watermark": False}
_CONSTRAINT_READERS = {"grammar": constraint_of_grammar, "response_format": constraint_of_format}  # TGI's and OpenAI's


class Options(BaseModel):
    """The parameters that shape the reply, not the decoding."""

    return_full_text: bool
    details: bool = False
    decoder_input_details: bool = False


@dataclass(frozen=True)
class HandlerInput:
    prompt: Prompt
    parameters: dict[str, Any]
    options: Options
    echo: str  # what `return_full_text` puts before the new text
    warning: str = ""
    conversation: list[Message] | None = None  # where the client sent one, without the start of the reply
    is_one_of_several: bool = False


def read_inputs(body: object, profile: Profile, limits: Limits) -> list[HandlerInput]:
    requests = body if isinstance(body, list) and body else [body]
    limits.enforce("max_batch_items", len(requests), "requests")
    limits.enforce_depth(body, "the request")
    inputs, size = [], 0
    for request in requests:
        if not isinstance(request, Mapping):
            raise RequestError("A request is an object with `inputs`, or a list of such objects.")
        parameters, options = _parameters(request, profile)
        items, is_list = _items(request, profile, limits)
        for item in items:
            given = _input(item, profile, limits)
            if given.mode == "chat" and not given.chat.tools:  # OpenAI's clients put them beside the messages
                given = replace(given, chat=replace(given.chat, tools=_tools(request.get("tools"))))
            echo = item if isinstance(item, str) else given.chat.prefill
            try:
                prompt = render(given, profile.recipe)
            except RequestError as error:
                raise type(error)(error.message, "inputs") from None
            conversation = given.chat.messages if isinstance(item, list) else None
            warning = _replaced(given.chat, profile)
            inputs.append(HandlerInput(prompt, parameters, options, echo, warning, conversation, is_list))
            limits.enforce("max_batch_items", len(inputs), "inputs")
            size += characters_in(prompt)
            limits.enforce("max_prompt_chars", size, "prompt characters")
    return inputs


def _items(request: Mapping[str, Any], profile: Profile, limits: Limits) -> tuple[list[Any], bool]:
    key = next((key for key in ("inputs", "prompt", "messages") if request.get(key) is not None), None)
    if key is None:
        raise RequestError("is missing", "inputs")
    inputs = request[key]
    if profile.one_string_only and not (isinstance(inputs, str) and inputs.strip()):
        raise RequestError("should be one string that is not blank", key)
    one = (
        not isinstance(inputs, list)
        or key == "messages"
        or any(isinstance(entry, Mapping) and "role" in entry for entry in inputs)
    )
    items = [inputs] if one else inputs
    limits.enforce("max_batch_items", len(items), key)
    if not items or any(item == "" for item in items):
        raise RequestError("is empty, or holds an empty item", key)
    return items, not one


def _input(item: object, profile: Profile, limits: Limits) -> Input:
    """A string fills a template of one field, and an object fills any."""
    recipe = profile.recipe
    names = fields_in(recipe.template or "")
    if isinstance(item, str):
        if recipe.template and len(names) != 1:
            raise RequestError(f"should be an object with the template's fields: {', '.join(names)}", "inputs")
        return profile.text_input([{"role": "user", "content": item}], dict.fromkeys(names, item))
    fields = item if isinstance(item, Mapping) else {"messages": item}
    if recipe.template and "messages" not in fields:
        return profile.text_input([], fields)
    if not isinstance(fields.get("messages"), list):
        raise RequestError("should be a string, a conversation, or a list of those", "inputs")
    chat = replace(Chat.parse(fields["messages"], limits=limits).continued(), tools=_tools(fields.get("tools")))
    if len(names) == 1 and fields.keys() == {"messages"} and names != ["messages"] and chat.messages:
        fields = {names[0]: chat.messages[-1]["content"]}
    return Input(chat, "chat", fields)


def _tools(tools: object) -> list[Any]:
    if not isinstance(tools or [], list):
        raise RequestError("should be a list of tool definitions", "tools")
    return tools or []  # type: ignore[return-value]


def _replaced(chat: Chat, profile: Profile) -> str:
    """A warning, where the recipe takes the place of something that the client sent."""
    recipe = profile.recipe
    systems = {message["content"] for message in chat.messages if message["role"] == "system"}
    if recipe.system is not None and systems - {recipe.system, profile.system_prompt}:
        return "The request's system prompt was replaced by the one that was evaluated."
    if recipe.prefill is not None and chat.prefill not in ("", recipe.prefill):
        return "The request's start of the reply was replaced by the one that was evaluated."
    return ""


def _parameters(request: Mapping[str, Any], profile: Profile) -> tuple[dict[str, Any], Options]:
    nested = request.get("parameters")
    if nested is not None and not isinstance(nested, Mapping):
        raise RequestError("should be an object or null", "parameters")
    # The top level also holds fields that are none of our business, so only known names are taken from there.
    given = {name: value for name, value in request.items() if is_parameter(name) or name in Options.model_fields}
    given |= {name: request[name] for name in _CONSTRAINT_READERS if isinstance(request.get(name), Mapping)}
    given |= nested or {}
    for name in ("generation_parameters", "generate_kwargs"):  # the stock endpoint's places for them
        if isinstance(given.get(name), Mapping):
            given |= given.pop(name)
    given = {name: value for name, value in given.items() if value is not None and name not in _WITHOUT_EFFECT}
    for name, neutral in _UNSUPPORTED.items():
        if given.pop(name, neutral) != neutral:
            raise RequestError("is not supported", name)
    for name, read in _CONSTRAINT_READERS.items():
        given |= read(given.pop(name, None))
    stated = {name: given.pop(name) for name in Options.model_fields if name in given}
    try:
        options = Options.model_validate({"return_full_text": profile.echo} | stated)
    except ValidationError as error:
        raise RequestError.from_validation(error) from None

    if profile.unknown_parameters == "ignore" and (unknown := [name for name in given if not is_parameter(name)]):
        logger.warning("Ignoring unknown parameters: %s", ascii(unknown)[:200])
        given = {name: value for name, value in given.items() if name not in unknown}
    implied: dict[str, Any] = {"skip_special_tokens": False} if profile.keep_special_tokens else {}
    if options.details or options.decoder_input_details or profile.abstain_below is not None:
        implied["logprobs"] = 0
    return implied | given, options
