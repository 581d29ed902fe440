"""Renders a conversation with a tokenizer's chat template, and finds out what the template drops."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import jinja2

from handler_core.errors import RequestError
from handler_core.prompts import Chat
from handler_core.prompts.messages import Message
from handler_core.replies import tool_calls


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # These would be taken as arguments of the call, and one of them is a template to run.
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}

    def render(self, chat: Chat, variables: Mapping[str, Any]) -> tuple[str, list[str]]:
        """Up to the start of the reply, with warnings on what had to be changed or is not shown."""
        if reserved := sorted(self._reserved & variables.keys()):
            raise RequestError(f"cannot set {reserved[0]}", "chat_template_kwargs")
        chat, warnings = self._with_system_shown(chat, variables)
        text = self._render(chat, variables)
        if any("tool_calls" in message for message in chat.messages) and text == self._render(
            _without_calls(chat), variables
        ):
            chat = _without_calls(chat, as_text=True)
            text = self._render(chat, variables)
            warnings.append(f"The chat template ignores tool calls, so they were written as {tool_calls.OPEN} text.")
        if chat.tools and text == self._render(replace(chat, tools=[]), variables):
            warnings.append("The chat template ignores tool definitions, so the model does not see them.")
        if variables and not any(name in self.source for name in variables):
            warnings.append(f"The chat template has no use for {', '.join(map(repr, variables))[:200]}.")
        if self._lacks_generation_prompt:
            warnings.append("The chat template has no generation prompt, so the model is not told to start its reply.")
        return text, warnings

    @cached_property
    def source(self) -> str:
        return str(self._tokenizer.chat_template)

    @cached_property
    def _lacks_generation_prompt(self) -> bool:
        """Some templates need none: in them, the reply follows the end of the user's turn directly."""
        question: list[Message] = [{"role": "user", "content": "Question"}]
        try:
            asked, unasked = (self._render(Chat(question), {}, opens_reply=opens) for opens in (True, False))
            answered = self._render(
                Chat([*question, {"role": "assistant", "content": "Marker"}]), {}, opens_reply=False
            )
        except RequestError:
            return False
        return asked == unasked and "Marker" in answered and len(answered.partition("Marker")[0].rstrip()) > len(asked)

    def _with_system_shown(self, chat: Chat, variables: Mapping[str, Any]) -> tuple[Chat, list[str]]:
        if not chat.messages or chat.messages[0]["role"] != "system":
            return chat, []
        system, *rest = chat.messages
        changed = replace(chat, messages=[{"role": "system", "content": system["content"] + "."}, *rest])
        try:
            # Templates may trim or rewrite the text, so ask whether it matters rather than whether it appears.
            if self._render(chat, variables) != self._render(changed, variables):
                return chat, []
            fault = "drops"
        except RequestError:
            fault = "refuses"
        first, *later = rest if rest and rest[0]["role"] == "user" else [Message(role="user", content=""), *rest]
        folded: Message = {"role": "user", "content": "\n\n".join(filter(None, [system["content"], first["content"]]))}
        warning = f"The chat template {fault} a system turn, so its text was put before the first user turn."
        return replace(chat, messages=[folded, *later]), [warning]

    def _render(self, chat: Chat, variables: Mapping[str, Any], *, opens_reply: bool = True) -> str:
        if not chat.messages:
            raise RequestError("needs a message before the assistant's", "messages")
        options = {"tools": chat.tools or None, "tokenize": False, "add_generation_prompt": opens_reply}
        try:
            return str(self._tokenizer.apply_chat_template(chat.messages, **options, **variables))
        except (jinja2.TemplateError, ValueError, TypeError, ArithmeticError, AttributeError, RecursionError) as error:
            raise RequestError(f"the model's chat template refuses them: {str(error)[:300]}", "messages") from None


def _without_calls(chat: Chat, *, as_text: bool = False) -> Chat:
    messages = [
        cast(Message, {key: value for key, value in message.items() if key != "tool_calls"})
        for message in chat.messages
    ]
    for plain, message in zip(messages, chat.messages, strict=True) if as_text else ():
        plain["content"] += "\n".join(map(tool_calls.as_tagged, message.get("tool_calls", ())))
    return replace(chat, messages=messages)
