"""The Chat tab."""

from dataclasses import replace
from itertools import takewhile

import gradio as gr

from handler_core.errors import RequestError
from handler_core.prompts import Chat
from handler_core.prompts.fields import fields_in, fill
from handler_core.prompts.recipe import fields_of_message
from playground.tabs.actions import ActionResult, clear, stop
from playground.tabs.conversation import SETUP_BOX, ConversationTab
from playground.transcript.tool_results import Round
from playground.transcript.turns import Setup, Transcript, Turn
from playground.widgets import Values

_EXAMPLES = {
    "Explain": "Explain in two sentences why the sky is blue.",
    "Write code": "Write a Python function that reverses the words of a sentence.",
    "Tell a story": "Tell a very short story about a lighthouse keeper.",
}


class ChatTab(ConversationTab):
    title = "Chat"
    hint = "Send a message. Then open the reply as tokens, to see what else the model might have said."
    formatted = True
    setup_title = "System prompt, template and tools"

    def build(self) -> None:
        self.add_transcript()
        self.message = gr.Textbox(
            label="Message",
            container=False,
            placeholder="Type a message. Shift+Enter starts a new line.",
            max_lines=12,
            autofocus=True,
        )
        self.fields["message"] = self.message
        with gr.Row(elem_classes="buttons"):
            self.button("Send", self._send, primary=True, also_on=self.message.submit)
            self.button("Stop", stop)
            self.button("Retry", self._retry)
            self.button("Undo", self.undo)
            self.button("Clear", clear)
        self.add_footer({label: {self.message: text} for label, text in _EXAMPLES.items()})

    def add_setup(self) -> None:
        super().add_setup()
        self.fields["template"] = gr.Textbox(
            label="Template for each message", placeholder="Question: {text}", **SETUP_BOX | {"min_width": 230}
        )
        self.fields["prefill"] = gr.Textbox(label="Start of every reply", **SETUP_BOX)

    def setup(self, values: Values) -> Setup:
        return replace(super().setup(values), prefill=values[self.fields["prefill"]] or "")

    def loaded(self, prompt: str | Chat) -> ActionResult:
        assert isinstance(prompt, Chat)
        result = super().loaded(prompt)
        result.updates |= {self.fields["template"]: "", self.fields["prefill"]: prompt.prefill}
        return result

    def changed(self, turns: tuple[Turn, ...], at: int, values: Values) -> ActionResult:
        """Answer a new message or tool result at once. The results of the other calls stay."""
        if turns[at].role not in ("user", "tool"):
            return ActionResult(turns)
        turns = (*turns[: at + 1], *takewhile(lambda turn: turn.role == "tool", turns[at + 1 :]))
        if Round.last_of(self.core, turns).is_open:
            return ActionResult(turns)
        return ActionResult((*turns, self._new_reply(values)), generates=True)

    def _send(self, transcript: Transcript, values: Values) -> ActionResult:
        if transcript.stream:
            raise RequestError("The model is still writing. Wait, or press Stop.")
        if not (values[self.message] or "").strip():
            raise RequestError("Type a message first.")
        if Round.last_of(self.core, transcript.turns).is_open:
            raise RequestError("Give each tool call its result first, or press Undo. The model would invent them.")
        turns = self.turns_to_answer(transcript, self._filled(values[self.fields["template"]], values[self.message]))
        return ActionResult((*turns, self._new_reply(values)), {self.message: ""}, generates=True)

    def _retry(self, transcript: Transcript, values: Values) -> ActionResult:
        if not (turns := self.turns_to_answer(transcript, None)) and not self.setup(values).system:
            raise RequestError("There is nothing to retry yet.")
        return ActionResult((*turns, self._new_reply(values)), generates=True)

    def _new_reply(self, values: Values) -> Turn:
        return Turn("assistant", values[self.fields["prefill"]] or "")

    def _filled(self, template: str | None, message: str) -> str:
        """Fill the template as an export does: text fills one field, and a JSON object fills any."""
        if not template:
            return message
        if not fields_in(template):
            raise RequestError("has no place for the message. Write {text} in it.", "Template for each message")
        return fill(template, fields_of_message(template, message))
