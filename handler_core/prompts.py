"""From what the caller wrote to the token ids that the model sees."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, cast

import jinja2

from handler_core import reasoning, tool_calls
from handler_core.errors import RequestError
from handler_core.messages import Message, parse_message, valid_text
from handler_core.vocabulary import Vocabulary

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
        messages = [parse_message(item, f"messages[{index}]") for index, item in enumerate(raw)]
        return cls(messages, valid_text(prefill, "prefill"))

    def continued(self) -> "Chat":
        """This conversation with a last assistant message turned into the start of the answer."""
        *history, last = self.messages
        is_start = last["role"] == "assistant" and "tool_calls" not in last
        return Chat(history, last["content"] + self.prefill, self.tools) if is_start else self

    def with_prefill_as_message(self) -> list[Message]:
        """What `continued` undoes."""
        return [*self.messages, {"role": "assistant", "content": self.prefill}] if self.prefill else self.messages


Prompt = str | Chat | list[int]


def characters_in(prompt: Prompt) -> int:
    if isinstance(prompt, Chat):
        structured = [message for message in prompt.messages if len(message) > 2] + prompt.tools
        texts = [message["content"] for message in prompt.messages if len(message) == 2]
        return (
            sum(map(len, texts)) + len(prompt.prefill) + sum(len(json.dumps(each, default=str)) for each in structured)
        )
    return len(prompt)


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

    def encode_continuation(
        self, prompt: str | Chat, text: str, *, ends_turn: bool
    ) -> tuple[list[int], int, list[str]]:
        """The ids of both as one text, as in training, and where those of `text` start."""
        alone, warnings = self.encode(prompt)
        ids, _ = self.encode(
            prompt + text if isinstance(prompt, str) else replace(prompt, prefill=prompt.prefill + text)
        )
        if ends_turn and isinstance(prompt, Chat):
            end = self.vocabulary.end_of_turn
            ids += [id for id in [self._tokenizer.eos_token_id if end is None else end] if id is not None]
        start = next((at for at, (one, other) in enumerate(zip(alone, ids, strict=False)) if one != other), len(alone))
        return ids, max(start, 1), warnings

    def starts_in_reasoning(self, prompt: Prompt, ids: list[int]) -> bool:
        """Whether the template, a prefill or the raw text has opened the model's reasoning."""
        prefill = prompt.prefill if isinstance(prompt, Chat) else ""
        before = self.vocabulary.decode(ids[-len(self.vocabulary.encode(prefill)) - 8 :]).removesuffix(prefill)
        return reasoning.is_open((reasoning.OPEN if before.rstrip().endswith(reasoning.OPEN) else "") + prefill)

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
        chat, warnings = self._with_calls_shown(chat)
        text, folded = self._render_keeping_system(chat)
        warnings += folded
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

    def _with_calls_shown(self, chat: Chat) -> tuple[Chat, list[str]]:
        """Where the template drops the assistant's tool calls, they go into its text."""
        if not any("tool_calls" in message for message in chat.messages):
            return chat, []
        without = [
            cast(Message, {key: value for key, value in each.items() if key != "tool_calls"}) for each in chat.messages
        ]
        if self._render_keeping_system(chat)[0] != self._render_keeping_system(replace(chat, messages=without))[0]:
            return chat, []
        for plain, message in zip(without, chat.messages, strict=True):
            plain["content"] += "\n".join(map(tool_calls.as_tagged, message.get("tool_calls", ())))
        warning = f"The chat template ignores tool calls, so they were written as {tool_calls.OPEN} text."
        return replace(chat, messages=without), [warning]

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
        first, *later = rest if rest and rest[0]["role"] == "user" else [Message(role="user", content=""), *rest]
        folded: Message = {"role": "user", "content": "\n\n".join(filter(None, [system["content"], first["content"]]))}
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
