"""How a model writes its turn. It is learned from finished conversations, as its own chat template renders them."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from handler_core import compat
from handler_core.engine.types import Chunk, Finish, Request
from handler_core.errors import RequestError
from handler_core.models.vocabulary import Vocabulary
from handler_core.prompts import Chat
from handler_core.prompts.chat_template import ANSWER, QUESTION, ChatTemplate
from handler_core.replies.formats import (
    CALL_FORMATS,
    CALL_TAGS,
    REASONING_FORMATS,
    THINK_TAGS,
    CallFormat,
    ReasoningFormat,
)
from handler_core.replies.parser import Parser, Parts, TagParser, TemplateParser
from handler_core.turns.messages import Message, ToolCall

_THOUGHT = "THOUGHT7MARK"
_PARAMETERS = {"city": {"type": "string", "description": "A city"}, "days": {"type": "integer", "description": "Days"}}
_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather",
        "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["city"]},
    },
}
_CALL: ToolCall = {
    "type": "function",
    "function": {"name": "get_weather", "arguments": {"city": "New York", "days": 2}},
    "id": "call12345",
}
_QUESTION: Message = {"role": "user", "content": QUESTION}


@dataclass(frozen=True)
class TurnFormat:
    vocabulary: Vocabulary
    reasoning: ReasoningFormat = THINK_TAGS
    calls: CallFormat = CALL_TAGS
    after_reasoning: str = THINK_TAGS.closer  # all that stands between it and the answer
    after_answer: str = ""  # up to the token that ends the turn, and with it
    end_of_turn: int | None = None
    end_of_call: int | None = None
    shows_calls: bool = False
    answer_follows_prompt: bool = True  # whether an answer starts right where the generation prompt ends
    warnings: dict[str, str] = field(default_factory=dict)  # on the `reasoning` or `calls` that no format reads

    @classmethod
    def learn(cls, template: ChatTemplate, vocabulary: Vocabulary) -> "TurnFormat":
        learned = cls(vocabulary)
        with suppress(RequestError):  # a template that refuses a plain exchange explains that at each request
            learned = learned._with_ending(template)
            if not learned.response_template_is_own:
                learned = learned._with_reasoning(template)._with_calls(template)
        return learned

    @property
    def response_template_is_own(self) -> bool:
        return compat.PARSES_RESPONSES and bool(getattr(self.vocabulary.tokenizer, "response_template", None))

    @property
    def is_tagged(self) -> bool:
        """Whether `<think>` and `<tool_call>` tags in its visible text are all that it marks."""
        return (self.reasoning, self.calls) == (THINK_TAGS, CALL_TAGS) and not self.response_template_is_own

    @cached_property
    def mark_ids(self) -> frozenset[int]:
        """The special tokens that the parser must see, although the text leaves them out."""
        special = self.vocabulary.special_ids
        if self.is_tagged:
            return frozenset()
        if self.response_template_is_own:
            return special
        patterns = repr(self._response_template(has_tools=True)).replace("\\", "")
        return frozenset(id for id in special if self.vocabulary.piece(id) in patterns)

    @property
    def departures(self) -> dict[str, str]:
        """Return how this format differs from a tagged answer right after the prompt.

        An eval's stored outputs depend on that.
        """
        ends_plainly = self.end_of_turn is not None and self.after_answer == self.vocabulary.piece(self.end_of_turn)
        found = {
            "answer": "" if self.answer_follows_prompt and ends_plainly else "as rendered",
            "reasoning": "" if self.reasoning == THINK_TAGS else self.reasoning.name,
            "calls": "" if self.calls == CALL_TAGS else self.calls.name,
        }
        return {part: how for part, how in found.items() if how}

    def parser(self, request: Request, tools: list[Any], *, is_call: bool = False) -> Parser:
        """Choose a reply's parser. Under a grammar the reply is all answer, or with `is_call` all one call's JSON."""
        if request.grammar or self.is_tagged:
            in_reasoning = request.opens_with_reasoning
            return TagParser(in_reasoning=in_reasoning, has_tools=bool(tools), is_call=is_call)
        if self.response_template_is_own:
            prompt = self.vocabulary.decode(request.prompt_ids)
            return TemplateParser(self.vocabulary.tokenizer.response_template, prompt, tools, self.vocabulary)
        template = self._response_template(has_tools=bool(tools))
        return TemplateParser(template, request.reply_start, tools, self.vocabulary)

    def _response_template(self, *, has_tools: bool) -> dict[str, Any]:
        separators = [*self.reasoning.separators, *(self.calls.separators if has_tools else ())]
        opener = re.escape(self.reasoning.opener)
        fields: dict[str, Any] = {
            # Later in a reply, a tag that any text may hold is only text.
            "reasoning": {"open_pattern": rf"\A\s*{opener}" if self.reasoning == THINK_TAGS else opener},
            "content": {"close_pattern": "|".join(separators)} if separators else {},
        }
        fields["reasoning"]["close"] = self.reasoning.closer
        if has_tools:
            fields["tool_calls"] = self.calls.field | {"repeats": True}
        return {"start_anchor_pattern": r"\A", "fields": fields}

    def _with_ending(self, template: ChatTemplate) -> "TurnFormat":
        """The turn ends with the first added token after the answer that does not also end its reasoning."""
        before, after = template.around_answer(Chat([_QUESTION]), {})
        thinking = template.finished(Chat([_QUESTION]), _thinking_reply(), {})
        between = thinking.partition(_THOUGHT)[2].partition(ANSWER)[0]
        added = self.vocabulary.special_ids | self.vocabulary.tokenizer.added_tokens_decoder.keys()
        candidates = [id for id in self.vocabulary.encode(after.strip())[:2] if id in added]
        end = next((id for id in candidates if self.vocabulary.piece(id) not in between), None)
        start, piece, _ = after.partition(self.vocabulary.piece(end)) if end is not None else (after.rstrip(), "", "")
        follows = before == template.render(Chat([_QUESTION]), {})[0]
        return replace(self, end_of_turn=end, after_answer=start + piece, answer_follows_prompt=follows)

    def _with_reasoning(self, template: ChatTemplate) -> "TurnFormat":
        turn = template.finished(Chat([_QUESTION]), _thinking_reply(), {}).partition(QUESTION)[2]
        before, is_shown, rest = turn.partition(_THOUGHT)
        if not is_shown:  # a template that drops reasoning still has to name its marks
            known = next((known for known in REASONING_FORMATS if known.opener in template.source), THINK_TAGS)
            if known == THINK_TAGS or compat.PARSES_RESPONSES:
                return replace(self, reasoning=known, after_reasoning=known.closer)
        for known in REASONING_FORMATS if is_shown else ():
            trial = replace(self, reasoning=known, after_reasoning=rest.partition(ANSWER)[0])
            reply = turn[before.rfind(known.opener) :]
            if known.opener in before and trial._read(reply) == Parts(_THOUGHT, ANSWER):
                return trial
        warning = "The chat template marks reasoning in a way that is not known, so it counts as part of the answer."
        return replace(self, warnings=self.warnings | {"reasoning": warning + compat.FOR_ALL_FORMATS})

    def _with_calls(self, template: ChatTemplate) -> "TurnFormat":
        chat = Chat([_QUESTION], tools=[_TOOL])
        if "New York" not in (whole := self._rendered_calls(template, chat, [_CALL])):
            return self
        answer_prompt = template.around_answer(chat, {})[0]
        start = answer_prompt if whole.startswith(answer_prompt) else template.render(chat, {})[0]
        reply = whole[len(start) :].rstrip()
        # A call may end the turn with a token of its own, which is none of those that close one call of several.
        last = self.vocabulary.encode(reply)[-1]
        twice = self._rendered_calls(template, chat, [_CALL, _CALL]) or whole
        piece = self.vocabulary.piece(last)
        ends_turn = last in self.vocabulary.special_ids and twice[len(start) :].count(piece) == 1
        for known in CALL_FORMATS:
            trial = replace(self, calls=known, shows_calls=True, end_of_call=last if ends_turn else None)
            parts = trial._read(reply.removesuffix(piece) if ends_turn else reply)
            if not parts.content and [call["function"] for call in parts.calls] == [_CALL["function"]]:
                return trial
        warning = "The chat template writes tool calls in a way that is not known, so the model's calls stay text."
        return replace(self, shows_calls=True, warnings=self.warnings | {"calls": warning + compat.FOR_ALL_FORMATS})

    @staticmethod
    def _rendered_calls(template: ChatTemplate, chat: Chat, calls: list[ToolCall]) -> str:
        """Empty where the template refuses them."""
        with suppress(RequestError):
            return template.finished(chat, {"role": "assistant", "content": "", "tool_calls": calls}, {})
        return ""

    def _read(self, reply: str) -> Parts:
        """A rendered turn, as far as the model would write it."""
        if self.end_of_turn is not None:
            reply = reply.partition(self.vocabulary.piece(self.end_of_turn))[0]
        parser: Parser = TagParser(in_reasoning=False, has_tools=True)
        with suppress(ImportError, ValueError):  # an older transformers lacks the parser, or a part that this needs
            parser = TemplateParser(self._response_template(has_tools=True), "", [_TOOL], self.vocabulary)
        parts = parser.feed(Chunk(0, reply, finish=Finish("stop")))
        return replace(parts, content=parts.content.strip())


def _thinking_reply() -> Message:
    return {"role": "assistant", "content": ANSWER, "reasoning_content": _THOUGHT}
