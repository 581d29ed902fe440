"""How a recipe is shared out between a chat template and the client that sends to it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from evals.export.contents import ExportSpec
from evals.types.cases import Case
from handler_core.errors import RequestError
from handler_core.params import Params
from handler_core.prompts import Chat
from handler_core.prompts.fields import fields_in, fill
from handler_core.prompts.recipe import Input, Recipe, render, with_system
from handler_core.turns.messages import Message

MARK = "MESSAGE7MARK"  # stands for a client's text, to find it in a rendering
IN_THE_FOLDER = ("adapter", "adapter_scale", "chat_template_kwargs")  # merged, or written into the template


@dataclass(frozen=True)
class CarriedRecipe:
    spec: ExportSpec

    def __post_init__(self) -> None:
        if self.spec.chosen.index:
            raise RequestError(f"The set {self.spec.chosen.name} needs its index, which only our handler can use.")

    @cached_property
    def around_message(self) -> list[str] | None:
        """The template's text between the uses of its one field. None where a message cannot fill it."""
        template = self.spec.recipe.template or "{message}"
        try:
            return fill(template, {fields_in(template)[0]: MARK}).split(MARK)
        except RequestError:  # it has several fields, or reaches into one
            return None

    @cached_property
    def recipe(self) -> Recipe:
        """The part that the server applies, apart from the template."""
        return self.spec.recipe.model_copy(update={"template": None, "mode": self.spec.mode})

    def prompt_for(self, messages: list[Message], *, with_template: bool = True) -> str | Chat:
        """Return the prompt that the server should make of a client's messages."""
        *earlier, last = messages
        text = last["content"].join(self.around_message or ["", ""]) if with_template else last["content"]
        messages = [*earlier, {**last, "content": text}]
        if self.spec.system and messages[0]["role"] != "system":
            messages = with_system(messages, self.spec.system)
        return render(Input(Chat(messages)), self.recipe)

    def sent_by_client(self, case: Case) -> Chat:
        """Return the part of a row that a client must send, because the server cannot know it."""
        recipe, row_chat = self.spec.recipe, case.input.chat
        messages = [message for message in row_chat.messages if message["role"] != "system"]
        if recipe.template:
            is_carried = self.around_message is not None
            text = fill(f"{{{fields_in(recipe.template)[0]}}}" if is_carried else recipe.template, case.columns)
            earlier = messages[:-1] if messages and messages[-1]["role"] == "user" else messages
            messages = [*earlier, {"role": "user", "content": text}]
        if (
            recipe.system is None
            and row_chat.messages
            and row_chat.messages[0]["role"] == "system"
            and not self.spec.system
        ):
            messages = [row_chat.messages[0], *messages]
        return Chat(messages, "" if recipe.prefill is not None else row_chat.prefill, row_chat.tools)

    def values_of(self, names: Iterable[str]) -> dict[str, Any]:
        """Return those of these parameters that the set has changed, and that the folder does not hold."""
        changed = Params.model_validate(self.spec.parameters).changed()
        return {name: self.spec.parameters[name] for name in names if name in changed and name not in IN_THE_FOLDER}

    def duties(self, lost_parameters: list[str]) -> dict[str, Any]:
        """List what a client must send itself."""
        spec = self.spec
        duties: dict[str, Any] = {name: spec.parameters[name] for name in lost_parameters if name not in IN_THE_FOLDER}
        if self.around_message is None:
            duties["this template, filled in, as its message"] = spec.recipe.template
        if spec.lacks_layout:
            duties["the whole prompt"] = "as `cases` prints it, since it was put together from several columns"
        if names := sorted({name for case in spec.cases for name in spec.parameters_of(case)} - {"seed"}):
            duties["each row's own"] = ", ".join(names)
        if any(len(chat.messages) > 1 or chat.tools or chat.prefill for chat in map(self.sent_by_client, spec.cases)):
            duties["each row's conversation"] = "with its system prompt, earlier turns, prefill and tools"
        return duties
