"""From a prompt to the token ids that the model sees."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from handler_core.errors import RequestError
from handler_core.models.vocabulary import Vocabulary, shared_length
from handler_core.prompts import NO_TEMPLATE, Chat, Prompt
from handler_core.prompts.chat_template import ChatTemplate, Variables
from handler_core.replies.turn_format import TurnFormat
from handler_core.settings import Limits
from handler_core.turns import reasoning, tool_calls
from handler_core.turns.messages import valid_text

_TEMPLATE_GROWTH = 2  # a template may write a variable or a tool once for every message
_INFILL_TOKENS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen coder, CodeGemma
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
)


class Encoded(NamedTuple):
    ids: list[int]
    warnings: list[str]  # on what had to be changed, or is suspect
    reply_start: str = ""  # what the prompt holds of the reply, in the model's own marks


class PromptEncoder:
    """Encodes prompts for one tokenizer."""

    def __init__(self, vocabulary: Vocabulary, limits: Limits) -> None:
        self._limits = limits
        self.vocabulary = vocabulary
        self._tokenizer = vocabulary.tokenizer
        self.has_template = bool(self._tokenizer.chat_template)
        self.template = ChatTemplate(self._tokenizer)
        self.turn_format = TurnFormat.learn(self.template, vocabulary) if self.has_template else TurnFormat(vocabulary)
        known = self._tokenizer.get_added_vocab()
        self.infill_tokens = next((tokens for tokens in _INFILL_TOKENS if known.keys() >= set(tokens)), None)

    def encode(self, prompt: Prompt, variables: Variables, *, is_constrained: bool = False) -> Encoded:
        """`variables` are the chat template's. A reply that `is_constrained` can only be an answer."""
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt, variables, is_constrained)
        if isinstance(prompt, str):
            return self._encode_raw(prompt)
        if not prompt:
            raise RequestError("is empty", "prompt")
        self.vocabulary.check_ids(prompt, "prompt")
        return Encoded(list(prompt), [], self._open_reasoning(self.vocabulary.decode(prompt[-8:])))

    def encode_continuation(
        self, prompt: str | Chat, text: str, variables: Variables, *, ends_turn: bool
    ) -> tuple[Encoded, int]:
        """Both as one text, as in training, and where the tokens of `text` start."""
        alone = self.encode(prompt, variables, is_constrained=True)
        if isinstance(prompt, str):
            whole = self._encode_raw(prompt + text)
        elif ends_turn and not prompt.prefill:
            whole = self._encoded(self._finished(prompt, text, variables), [])
        else:
            start, _ = self._with_prefill(replace(prompt, prefill=prompt.prefill + text), variables)
            whole = self._encoded(start + (self.turn_format.after_answer if ends_turn else ""), [])
        shared = shared_length(alone.ids, whole.ids)
        if isinstance(prompt, Chat):  # the template's last line breaks may be split otherwise before an answer
            decode = self.vocabulary.decode
            while shared < len(whole.ids) and decode(alone.ids).startswith(decode(whole.ids[: shared + 1])):
                shared += 1
        return whole._replace(warnings=alone.warnings), max(shared, 1)

    def is_in_reasoning(self, reply_start: str) -> bool:
        marks = self.turn_format.reasoning
        return reply_start.rfind(marks.opener) > reply_start.rfind(marks.closer)

    def infill(self, prefix: str, suffix: str) -> str:
        """The raw prompt that asks for the text between `prefix` and `suffix`."""
        if self.infill_tokens is None:
            raise RequestError("this model has no fill-in-the-middle tokens", "suffix")
        start, gap, end = self.infill_tokens
        return f"{start}{prefix}{gap}{suffix}{end}"

    def _encode_raw(self, text: str) -> Encoded:
        ids, start, warnings = self._ids(text, "prompt"), self.vocabulary.start_ids, []
        if start and ids[: len(start)] == start:
            warnings.append("The prompt starts with BOS and the tokenizer adds one too. Only one was sent.")
        elif ids or start:
            ids = start + ids
        elif self._tokenizer.bos_token_id is None:
            raise RequestError("is empty, and this model has no BOS token to start from", "prompt")
        else:
            ids = [self._tokenizer.bos_token_id]
            warnings.append("The prompt is empty, so the model starts from its BOS token.")
        return Encoded(ids, warnings, self._open_reasoning(text))

    def chat_text(self, chat: Chat, variables: Variables, *, is_constrained: bool) -> tuple[str, list[str], str]:
        """Render a chat. Return its text, any warnings, and the part of the reply that the text holds."""
        if not self.has_template:
            raise RequestError(NO_TEMPLATE, "messages")
        text, warnings = self.template.render(chat, variables)
        self._limits.enforce("max_prompt_chars", len(text) // _TEMPLATE_GROWTH, "half of what the chat template wrote")
        reply_start = self._open_reasoning(text)
        if chat.prefill:
            text, reply_start = self._with_prefill(chat, variables)
        elif is_constrained:
            answer_prompt, reply_start = self._answer_prompt(chat, variables), ""
            # A last space belongs to the answer's first token.
            text = text if answer_prompt.rstrip(" ") == text else answer_prompt
        return text, warnings, reply_start

    def _encode_chat(self, chat: Chat, variables: Variables, is_constrained: bool) -> Encoded:
        text, warnings, reply_start = self.chat_text(chat, variables, is_constrained=is_constrained)
        if any(self.vocabulary.spells_special_token(message["content"]) for message in chat.messages):
            warnings.append("A message spells out a special token, which the model sees as the real one.")
        warnings += [warning for part, warning in self.turn_format.warnings.items() if part != "calls" or chat.tools]
        return self._encoded(text, warnings)._replace(reply_start=reply_start)

    def _with_prefill(self, chat: Chat, variables: Variables) -> tuple[str, str]:
        """The prompt, and the reply so far in the model's own marks.

        A prefill starts the answer, unless it opens the reasoning itself or closes the one that the template opened.
        It is added here, since the template may trim it.
        """
        marks, prefill = self.turn_format.reasoning, chat.prefill
        prompt = self.template.render(chat, variables)[0]
        if marks.opener != reasoning.OPEN and prefill.lstrip().startswith(reasoning.OPEN):
            thought, closing, answer = prefill.lstrip().removeprefix(reasoning.OPEN).partition(reasoning.CLOSE)
            prefill = marks.opener + thought + (self.turn_format.after_reasoning + answer.lstrip() if closing else "")
        if prefill.lstrip().startswith(marks.opener.lstrip()):
            return self._before_reasoning(prompt) + prefill, prefill
        if (opened := self._open_reasoning(prompt)) and marks.closer in prefill:
            return prompt + prefill, opened + prefill
        answer_prompt = self._answer_prompt(chat, variables)
        if answer_prompt.startswith(prompt) and (prompt + prefill).startswith(answer_prompt):
            return prompt + prefill, prefill  # it has the marks before an answer already
        return answer_prompt + prefill, prefill

    def _answer_prompt(self, chat: Chat, variables: Variables) -> str:
        """Up to the first character of the answer."""
        with suppress(RequestError):  # some templates write no finished conversation
            return self.template.around_answer(chat, variables)[0]
        return self.template.render(chat, variables)[0]

    def _finished(self, chat: Chat, reference: str, variables: Variables) -> str:
        """The conversation with this reply, up to the token that ends its turn."""
        text = self.template.finished(chat, {"role": "assistant", "content": reference}, variables)
        if chat.tools and self.turn_format.shows_calls and (calls := tool_calls.calls_in_json(reference)):
            text = self.template.finished(chat, {"role": "assistant", "content": "", "tool_calls": calls}, variables)
        after = self.template.around_answer(chat, variables)[1]
        return text.removesuffix(after) + self.turn_format.after_answer if text.endswith(after) else text

    def _open_reasoning(self, prompt: str) -> str:
        """The end of a prompt that has just opened the reasoning; otherwise nothing."""
        opener = self.turn_format.reasoning.opener
        return prompt[prompt.rfind(opener) :] if prompt.rstrip().endswith(opener) else ""

    def _before_reasoning(self, prompt: str) -> str:
        """A generation prompt without the reasoning that it opens, or opens and closes."""
        for mark in (self.turn_format.reasoning.closer, self.turn_format.reasoning.opener):
            if prompt.rstrip().endswith(mark):
                prompt = prompt.rstrip().removesuffix(mark)
        return prompt

    def _encoded(self, rendered: str, warnings: list[str]) -> Encoded:
        if not (ids := self._ids(rendered, "messages")):
            raise RequestError("the chat template made an empty prompt of them", "messages")
        if ids[:2] == [self._tokenizer.bos_token_id] * 2:
            return Encoded(ids[1:], [*warnings, "The chat template writes a double BOS. Only one was sent."])
        return Encoded(ids, warnings)

    def _ids(self, text: str, field: str) -> list[int]:
        ids = self.vocabulary.encode(valid_text(text, field))
        if (last := max(ids, default=0)) >= self.vocabulary.size:
            raise RequestError(f"holds {self.vocabulary.piece(last)}, which the model has no embedding for", "prompt")
        return ids
