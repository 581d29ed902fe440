"""From what the caller wrote to the token ids that the model sees."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jinja2

from handler_core.errors import RequestError
from handler_core.vocabulary import Vocabulary

Message = dict[str, str]
ROLES = ("system", "user", "assistant", "tool")
NO_TEMPLATE = "This model has no chat template, so it cannot take a conversation. Raw completion works."
_INFILL_TOKENS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen coder, CodeGemma
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001  DeepSeek coder
)


@dataclass(frozen=True)
class Chat:
    """A conversation to answer. The answer starts with `prefill`."""

    messages: list[Message]
    prefill: str = ""
    tools: list[Any] = field(default_factory=list)

    @classmethod
    def parse(cls, raw: object, prefill: object = "") -> "Chat":
        if not isinstance(raw, list | tuple) or not raw:
            raise RequestError("should be a list of at least one {role, content} object", "messages")
        messages = [_message(item, f"messages[{index}]") for index, item in enumerate(raw)]
        return cls(messages, valid_text(prefill, "prefill"))

    def continued(self) -> "Chat":
        """This conversation with a last assistant message turned into the start of the answer."""
        *history, last = self.messages
        return Chat(history, last["content"] + self.prefill, self.tools) if last["role"] == "assistant" else self

    def with_prefill_as_message(self) -> list[Message]:
        """What `continued` undoes."""
        return [*self.messages, {"role": "assistant", "content": self.prefill}] if self.prefill else self.messages


Prompt = str | Chat | list[int]


def characters_in(prompt: Prompt) -> int:
    if isinstance(prompt, Chat):
        return sum(len(message["content"]) for message in prompt.messages) + len(prompt.prefill)
    return len(prompt)


def valid_text(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise RequestError("should be a string", where)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"holds half of a surrogate pair at character {error.start}", where) from None
    return value


def _message(raw: object, where: str) -> Message:
    if not isinstance(raw, Mapping):
        raise RequestError("should be a {role, content} object", where)
    for name in ("tool_calls", "function_call", "audio"):
        if raw.get(name):
            raise RequestError("is not supported", f"{where}.{name}")
    role = "system" if raw.get("role") == "developer" else raw.get("role")
    if role not in ROLES:
        raise RequestError(f"should be one of {', '.join(ROLES)}", f"{where}.role")
    content = raw.get("content")
    if isinstance(content, list):
        content = "".join(_text_part(part, f"{where}.content") for part in content)
    return {"role": str(role), "content": valid_text(content, f"{where}.content")}


def _text_part(part: object, where: str) -> str:
    if not isinstance(part, Mapping):
        raise RequestError("should be a string or a list of text parts", where)
    if part.get("type") != "text":
        raise RequestError(f"parts of type {ascii(part.get('type'))[:40]} are not supported, only text", where)
    return valid_text(part.get("text"), where)


class Prompter:
    """Encodes prompts for one tokenizer. What it had to change, or finds suspect, comes back as warnings."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._tokenizer = vocabulary.tokenizer
        self.has_template = bool(self._tokenizer.chat_template)
        known = self._tokenizer.get_added_vocab()
        self.infill_tokens = next((tokens for tokens in _INFILL_TOKENS if known.keys() >= set(tokens)), None)

    def encode(self, prompt: Prompt) -> tuple[list[int], list[str]]:
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt)
        if isinstance(prompt, str):
            return self._encode_raw(valid_text(prompt, "prompt"))
        if not prompt:
            raise RequestError("is empty", "prompt")
        self.vocabulary.check_ids(prompt, "prompt")
        return list(prompt), []

    def infill(self, prefix: str, suffix: str) -> str:
        """The raw prompt that asks for the text between `prefix` and `suffix`."""
        if self.infill_tokens is None:
            raise RequestError("this model has no fill-in-the-middle tokens", "suffix")
        start, gap, end = self.infill_tokens
        return f"{start}{prefix}{gap}{suffix}{end}"

    def _encode_raw(self, text: str) -> tuple[list[int], list[str]]:
        ids, start = self.vocabulary.encode(text), self.vocabulary.start_ids
        if start and ids[: len(start)] == start:
            return ids, ["The prompt starts with BOS and the tokenizer adds one too. Only one was sent."]
        if ids or start:
            return start + ids, []
        if self._tokenizer.bos_token_id is None:
            raise RequestError("is empty, and this model has no BOS token to start from", "prompt")
        return [self._tokenizer.bos_token_id], ["The prompt is empty, so the model starts from its BOS token."]

    def _encode_chat(self, chat: Chat) -> tuple[list[int], list[str]]:
        if not self.has_template:
            raise RequestError(NO_TEMPLATE, "messages")
        for message in chat.messages:
            valid_text(message["content"], "messages")
        text, warnings = self._render_keeping_system(chat)
        # Appended here, not by the template, which may trim it; and encoded as one text, as it was in training.
        ids = self.vocabulary.encode(text + chat.prefill)
        if not ids:
            raise RequestError("the chat template made an empty prompt of them", "messages")
        if ids[:2] == [self._tokenizer.bos_token_id] * 2:
            ids = ids[1:]
            warnings.append("The chat template writes a double BOS. Only one was sent.")
        if chat.tools and text == self._render_keeping_system(Chat(chat.messages))[0]:
            warnings.append("The chat template ignores tool definitions, so the model does not see them.")
        if any(self.vocabulary.spells_special_token(message["content"]) for message in chat.messages):
            warnings.append("A message spells out a special token, which the model sees as the real one.")
        return ids, warnings

    def _render_keeping_system(self, chat: Chat) -> tuple[str, list[str]]:
        if not chat.messages or chat.messages[0]["role"] != "system":
            return self._render(chat.messages, chat.tools), []
        system, *rest = chat.messages
        try:
            text = self._render(chat.messages, chat.tools)
            # Templates may trim or rewrite the text, so ask whether it matters rather than whether it appears.
            if text != self._render([{"role": "system", "content": system["content"] + "."}, *rest], chat.tools):
                return text, []
            fault = "drops"
        except RequestError:
            fault = "refuses"
        first, *later = rest if rest and rest[0]["role"] == "user" else [{"role": "user", "content": ""}, *rest]
        folded = {"role": "user", "content": "\n\n".join(filter(None, [system["content"], first["content"]]))}
        warning = f"The chat template {fault} a system turn, so its text was put before the first user turn."
        return self._render([folded, *later], chat.tools), [warning]

    def _render(self, messages: list[Message], tools: list[Any]) -> str:
        if not messages:
            raise RequestError("needs a message before the assistant's", "messages")
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tools=tools or None, tokenize=False, add_generation_prompt=True
                )
            )
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            raise RequestError(f"the model's chat template refuses them: {error}", "messages") from None
