"""Renders a conversation with a tokenizer's chat template, and finds out what the template drops."""

import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import jinja2

from handler_core.errors import RequestError
from handler_core.prompts import Chat
from handler_core.turns import tool_calls
from handler_core.turns.messages import Message
from handler_core.turns.reasoning import REASONING_FIELDS

QUESTION, ANSWER = "QUESTION7MARK", "ANSWER7MARK"  # stand for a message's text, to find it in a rendering
_REFUSALS = (jinja2.TemplateError, ValueError, TypeError, ArithmeticError, AttributeError, RecursionError)

Variables = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.source = str(tokenizer.chat_template)
        # These would be taken as arguments of the call, and one of them is a template to run.
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}

    def render(self, chat: Chat, variables: Variables) -> tuple[str, list[str]]:
        """Up to the start of the reply, with warnings on what had to be changed or is not shown."""
        chat, warnings = self._fitted(chat, variables)
        text = self._render(chat, variables)
        if chat.tools and not self._matters(chat, replace(chat, tools=[]), variables):
            warnings.append("The chat template ignores tool definitions, so the model does not see them.")
        if variables and not any(name in self.source for name in variables):
            warnings.append(f"The chat template has no use for {', '.join(map(repr, variables))[:200]}.")
        if self._lacks_generation_prompt:
            warnings.append("The chat template has no generation prompt, so the model is not told to start its reply.")
        return text, warnings

    def finished(self, chat: Chat, reply: Message, variables: Variables) -> str:
        """The conversation with its reply, as the model was trained on it."""
        chat, _ = self._fitted(chat, variables)
        return self._render(replace(chat, messages=[*chat.messages, reply]), variables, opens_reply=False)

    def around_answer(self, chat: Chat, variables: Variables) -> tuple[str, str]:
        """What a finished conversation has before the text of its last answer, and after it."""
        before, found, after = self.finished(chat, {"role": "assistant", "content": ANSWER}, variables).rpartition(
            ANSWER
        )
        if not found:
            raise RequestError("the model's chat template does not show the assistant's answer", "messages")
        return before, after

    def _fitted(self, chat: Chat, variables: Variables) -> tuple[Chat, list[str]]:
        """The conversation in a form of which the template drops nothing, with a warning for each change."""
        if reserved := sorted(self._reserved & variables.keys()):
            raise RequestError(f"cannot set {reserved[0]}", "chat_template_kwargs")
        chat, warnings = self._with_system_shown(chat, variables)
        if self._drops(chat, _with_other_calls, variables):
            chat = _changed(chat, _with_calls_as_text)
            warnings.append(f"The chat template ignores tool calls, so they were written as {tool_calls.OPEN} text.")
        if self._drops(chat, _with_other_result, variables):
            chat = _changed(chat, _with_result_as_user)
            warnings.append("The chat template drops tool results, so they were sent as the user's messages.")
        return chat, warnings

    @cached_property
    def _lacks_generation_prompt(self) -> bool:
        """Some templates need none: in them, the reply follows the end of the user's turn directly."""
        question = Chat([{"role": "user", "content": QUESTION}])
        with suppress(RequestError):
            asked, unasked = (self._render(question, {}, opens_reply=opens) for opens in (True, False))
            return asked == unasked and len(self.around_answer(question, {})[0].rstrip()) > len(asked)
        return False

    def _with_system_shown(self, chat: Chat, variables: Variables) -> tuple[Chat, list[str]]:
        if not chat.messages or chat.messages[0]["role"] != "system":
            return chat, []
        system, *rest = chat.messages
        changed = replace(chat, messages=[{"role": "system", "content": system["content"] + "."}, *rest])
        try:
            if self._matters(chat, changed, variables):
                return chat, []
            fault = "drops"
        except RequestError:
            fault = "refuses"
        first, *later = rest if rest and rest[0]["role"] == "user" else [Message(role="user", content=""), *rest]
        folded: Message = {"role": "user", "content": "\n\n".join(filter(None, [system["content"], first["content"]]))}
        warning = f"The chat template {fault} a system turn, so its text was put before the first user turn."
        return replace(chat, messages=[folded, *later]), [warning]

    def _drops(self, chat: Chat, change: Callable[[Message], Message], variables: Variables) -> bool:
        changed = _changed(chat, change)
        return changed != chat and not self._matters(chat, changed, variables)

    def _matters(self, chat: Chat, changed: Chat, variables: Variables) -> bool:
        """Templates may trim or rewrite a text, so we ask whether it matters, and not whether it appears."""
        return self._render(chat, variables) != self._render(changed, variables)

    @cached_property
    def _takes_parts(self) -> bool:
        """The templates of some models that also see images show a text only as one of a list of parts."""

        def shows(content: object) -> bool:
            with suppress(*_REFUSALS):
                return QUESTION in self._tokenizer.apply_chat_template(
                    [{"role": "user", "content": content}], tokenize=False
                )
            return False

        return not shows(QUESTION) and shows([{"type": "text", "text": QUESTION}])

    def _render(self, chat: Chat, variables: Variables, *, opens_reply: bool = True) -> str:
        if not chat.messages:
            raise RequestError("needs a message before the assistant's", "messages")
        options = {"tools": chat.tools or None, "tokenize": False, "add_generation_prompt": opens_reply, **variables}
        messages = [self._as_read(message) for message in chat.messages]
        try:
            try:
                return str(self._tokenizer.apply_chat_template(messages, **options))
            except TypeError:  # DeepSeek's takes a call's arguments only as JSON text
                return str(self._tokenizer.apply_chat_template([*map(_with_json_arguments, messages)], **options))
        except _REFUSALS as error:
            raise RequestError(f"the model's chat template refuses them: {str(error)[:300]}", "messages") from None

    def _as_read(self, message: Message) -> dict[str, Any]:
        fields: dict[str, Any] = dict(message)
        if "reasoning_content" in message:
            fields |= dict.fromkeys(REASONING_FIELDS, message["reasoning_content"])
        return fields | {"content": [{"type": "text", "text": message["content"]}]} if self._takes_parts else fields


def _changed(chat: Chat, change: Callable[[Message], Message]) -> Chat:
    return replace(chat, messages=[*map(change, chat.messages)])


def _with_functions(message: Any, change: Callable[[Any], dict[str, Any]]) -> Any:
    if "tool_calls" not in message:
        return message
    return message | {
        "tool_calls": [
            call | {"function": call["function"] | change(call["function"])} for call in message["tool_calls"]
        ]
    }


def _with_json_arguments(message: dict[str, Any]) -> Any:
    return _with_functions(
        message, lambda function: {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    )


def _with_other_calls(message: Message) -> Any:
    def other(function: Any) -> dict[str, Any]:
        arguments = {
            key: f"{value}_" if isinstance(value, str) else value for key, value in function["arguments"].items()
        }
        return {"name": f"{function['name']}_", "arguments": arguments}

    return _with_functions(message, other)


def _with_calls_as_text(message: Message) -> Message:
    calls = "\n".join(map(tool_calls.as_tagged, message.get("tool_calls", ())))
    fields = {key: value for key, value in message.items() if key != "tool_calls"}
    return cast(Message, fields | {"content": message["content"] + calls})


def _with_other_result(message: Message) -> Message:
    return {**message, "content": f"{message['content']}."} if message["role"] == "tool" else message


def _with_result_as_user(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
