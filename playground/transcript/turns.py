"""One visitor's text in one tab, exactly as it was typed and written. No Gradio here."""

from dataclasses import dataclass, field, replace
from typing import Any, cast

from handler_core.engine.detokenizer import Detokenizer
from handler_core.engine.types import Token
from handler_core.errors import RequestError
from handler_core.models.vocabulary import Vocabulary
from handler_core.prompts import Chat, Prompt
from handler_core.stream import Reply, Stream
from handler_core.turns.messages import Message

RAW = "raw"  # the role of the Completion tab's one turn
_UNDO_STEPS = 50


@dataclass(frozen=True)
class Step:
    """One request's worth of a turn."""

    reply: Reply
    prompt: Prompt
    parameters: dict[str, Any]
    origin: str | Chat  # the turn's own start, as text, when this step was made
    label: str = ""

    @property
    def stopped_naturally(self) -> bool:
        return self.reply.finish_reason == "stop"

    def cut_at(self, index: int, id: int, vocabulary: Vocabulary) -> "Step":
        """This step up to a token, with the alternative `id` in that token's place."""
        request, kept = self.reply.request, self.reply.tokens[:index]
        old = self.reply.tokens[index]
        chosen = next(alternative for alternative in old.alternatives if alternative.id == id)
        context = ([] if request.starts_reply else request.prompt_ids) + [token.id for token in kept]
        text = chosen.text if chosen.special else Detokenizer(vocabulary, context).add(id)
        if request.healed is not None and not kept:
            text = text.removeprefix(vocabulary.piece(request.healed))
        tokens = [*kept, Token(id, text, chosen.special, chosen.logprob, old.alternatives)]
        shown = "".join(token.text for token in tokens if not (token.special and request.params.skip_special_tokens))
        marked = "".join(token.text for token in tokens if not token.special or token.id in vocabulary.mark_ids)
        return replace(self, reply=Reply(request, self.reply.seed, shown, marked, tokens))


@dataclass(frozen=True)
class Turn:
    role: str
    typed: str = ""
    steps: tuple[Step, ...] = ()
    suffix: str = ""  # the text after the gap, when filling in the middle
    variants: tuple[Step, ...] = ()  # all that were made side by side for the last step, that one included
    extras: dict[str, Any] = field(default_factory=dict)  # of its message, such as tool calls

    @classmethod
    def of(cls, message: Message) -> "Turn":
        extras = {name: value for name, value in message.items() if name not in ("role", "content")}
        return cls(message["role"], message["content"], extras=extras)

    @property
    def message(self) -> Message:
        return cast(Message, {"role": self.role, "content": self.text} | self.extras)

    @property
    def text(self) -> str:
        return self.typed + "".join(step.reply.text for step in self.steps)

    @property
    def marked_text(self) -> str:
        """What the model wrote, with the special tokens that mark its parts."""
        return "".join(step.reply.marked_text for step in self.steps)

    @property
    def token_count(self) -> int:
        return sum(len(step.reply.tokens) for step in self.steps)

    @property
    def tokens_per_second(self) -> float | None:
        """Return the speed over all steps, without the pauses between them."""
        timed = [(len(step.reply.tokens) - 1, rate) for step in self.steps if (rate := step.reply.tokens_per_second)]
        seconds = sum(count / rate for count, rate in timed)
        return round(sum(count for count, _ in timed) / seconds, 1) if timed else None

    def with_variant(self, step: Step) -> "Turn":
        """Return this turn with one of the steps that were made side by side as its last."""
        return replace(self, steps=(*self.steps[:-1], step), variants=())

    def continuation_ids(self, origin: str | Chat, vocabulary: Vocabulary) -> list[int] | None:
        """The very tokens that the model wrote, unless the text no longer is what they spell."""
        if not self.steps or (last := self.steps[-1]).origin != origin:
            return None
        if last.reply.finish and last.reply.finish.stop_text:
            return None
        new = last.reply.ids
        while new and new[-1] in vocabulary.eos_ids:
            new.pop()
        return last.reply.request.prompt_ids + new if new or last.reply.request.healed is None else None


@dataclass(frozen=True)
class Setup:
    """What a conversation has beside its turns."""

    system: str = ""
    tools: list[Any] = field(default_factory=list)
    prefill: str = ""  # starts every reply

    def messages(self, turns: tuple[Turn, ...]) -> list[Message]:
        start: list[Message] = [{"role": "system", "content": self.system}] if self.system else []
        return start + [turn.message for turn in turns]


Replaced = dict[str, tuple[str, str]]  # each text box that was changed, to its text before and after


@dataclass
class Transcript:
    id: str = ""  # empty until the browser's copy has been looked at
    turns: tuple[Turn, ...] = ()
    earlier: list[tuple[tuple[Turn, ...], Replaced]] = field(default_factory=list)
    stream: Stream | None = None  # while a reply is being written
    error: str = ""
    editing: int | None = None
    shown_as: dict[int, str] = field(default_factory=dict)  # by turn: "text" or "tokens"
    picked: tuple[int, int, int] | None = None  # turn, step and token
    next_seed: int | None = None  # for one reply
    aside: list[tuple[str, str]] = field(default_factory=list)  # each box and text that had to make room for another
    version: int = 0  # counts the changes of the turns

    def change(self, turns: tuple[Turn, ...] | None, replaced: Replaced) -> None:
        """Make one step for Undo. Without new turns, a reply goes on and an editor stays open."""
        if turns not in (None, self.turns) or replaced:
            self.earlier = [*self.earlier, (self.turns, replaced)][-_UNDO_STEPS:]
        if turns is not None:
            self._show(turns)

    def swap(self, name: str, outgoing: str, incoming: str) -> None:
        """Set a box's text aside, since another takes its place."""
        others = [entry for entry in self.aside if entry not in ((name, outgoing), (name, incoming))]
        self.aside = [*others, (name, outgoing)] if outgoing.strip() and outgoing != incoming else others

    def undo(self) -> Replaced:
        if not self.earlier:
            raise RequestError("There is nothing to undo.")
        turns, replaced = self.earlier.pop()
        self._show(turns)
        return replaced

    def stop(self) -> None:
        if self.stream:
            self.stream.close()
        self.stream = None

    @property
    def last_step(self) -> Step | None:
        return next((turn.steps[-1] for turn in reversed(self.turns) if turn.steps), None)

    def _show(self, turns: tuple[Turn, ...]) -> None:
        self.stop()
        self.version += 1
        self.turns, self.error, self.editing, self.picked = turns, "", None, None
        self.shown_as = {at: way for at, way in self.shown_as.items() if at < len(turns)}


def turns_of(messages: list[Message]) -> tuple[tuple[Turn, ...], str]:
    """The turns, and the system prompt."""
    system = ""
    if messages and messages[0]["role"] == "system":
        system, messages = messages[0]["content"], messages[1:]
    return tuple(map(Turn.of, messages)), system
