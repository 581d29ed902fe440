"""From a prompt to the token ids that the model sees."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from handler_core.errors import RequestError
from handler_core.models.vocabulary import Vocabulary
from handler_core.prompts import NO_TEMPLATE, Chat, Prompt
from handler_core.prompts.chat_template import ChatTemplate
from handler_core.prompts.messages import valid_text
from handler_core.replies import reasoning
from handler_core.settings import Limits

_TEMPLATE_GROWTH = 2  # a template may write a variable or a tool once for every message
_INFILL_TOKENS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen coder, CodeGemma
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001  DeepSeek coder
)


class PromptEncoder:
    """Encodes prompts for one tokenizer. What it had to change, or finds suspect, comes back as warnings."""

    def __init__(self, vocabulary: Vocabulary, limits: Limits) -> None:
        self._limits = limits
        self.vocabulary = vocabulary
        self._tokenizer = vocabulary.tokenizer
        self.has_template = bool(self._tokenizer.chat_template)
        self.template = ChatTemplate(self._tokenizer)
        known = self._tokenizer.get_added_vocab()
        self.infill_tokens = next((tokens for tokens in _INFILL_TOKENS if known.keys() >= set(tokens)), None)

    def encode(self, prompt: Prompt, variables: Mapping[str, Any] = {}) -> tuple[list[int], list[str]]:
        """`variables` are the chat template's."""
        if isinstance(prompt, str | Chat):
            ids, warnings = (
                self._encode_chat(prompt, variables) if isinstance(prompt, Chat) else self._encode_raw(prompt)
            )
            if (last := max(ids)) >= self.vocabulary.size:
                raise RequestError(
                    f"holds {self.vocabulary.piece(last)}, which the model has no embedding for", "prompt"
                )
            return ids, warnings
        if not prompt:
            raise RequestError("is empty", "prompt")
        self.vocabulary.check_ids(prompt, "prompt")
        return list(prompt), []

    def encode_continuation(
        self, prompt: str | Chat, text: str, variables: Mapping[str, Any], *, ends_turn: bool
    ) -> tuple[list[int], int, list[str]]:
        """The ids of both as one text, as in training, and where those of `text` start."""
        alone, warnings = self.encode(prompt, variables)
        ids, _ = self.encode(
            prompt + text if isinstance(prompt, str) else replace(prompt, prefill=prompt.prefill + text), variables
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
        ids, start = self.vocabulary.encode(valid_text(text, "prompt")), self.vocabulary.start_ids
        if start and ids[: len(start)] == start:
            return ids, ["The prompt starts with BOS and the tokenizer adds one too. Only one was sent."]
        if ids or start:
            return start + ids, []
        if self._tokenizer.bos_token_id is None:
            raise RequestError("is empty, and this model has no BOS token to start from", "prompt")
        return [self._tokenizer.bos_token_id], ["The prompt is empty, so the model starts from its BOS token."]

    def _encode_chat(self, chat: Chat, variables: Mapping[str, Any]) -> tuple[list[int], list[str]]:
        if not self.has_template:
            raise RequestError(NO_TEMPLATE, "messages")
        text, warnings = self.template.render(chat, variables)
        self._limits.enforce("max_prompt_chars", len(text) // _TEMPLATE_GROWTH, "half of what the chat template wrote")
        # Appended here, not by the template, which may trim it; and encoded as one text, as it was in training.
        ids = self.vocabulary.encode(valid_text(text + chat.prefill, "messages"))
        if not ids:
            raise RequestError("the chat template made an empty prompt of them", "messages")
        if ids[:2] == [self._tokenizer.bos_token_id] * 2:
            ids = ids[1:]
            warnings.append("The chat template writes a double BOS. Only one was sent.")
        if any(self.vocabulary.spells_special_token(message["content"]) for message in chat.messages):
            warnings.append("A message spells out a special token, which the model sees as the real one.")
        return ids, warnings
