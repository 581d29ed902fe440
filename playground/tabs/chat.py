"""The Chat tab."""

import gradio as gr

from handler_core.errors import RequestError
from playground.tabs.base import ActionResult, clear, stop
from playground.tabs.conversation import ConversationTab
from playground.transcript.turns import Transcript, Turn
from playground.widgets import Values

_EXAMPLES = {
    "Explain": "Explain in two sentences why the sky is blue.",
    "Write code": "Write a Python function that reverses the words of a sentence.",
    "Tell a story": "Tell a very short story about a lighthouse keeper.",
}


class ChatTab(ConversationTab):
    title = "Chat"
    hint = "Send a message. Then open the reply as tokens, to see what else the model might have said."

    def build(self) -> None:
        self.add_transcript()
        self.message = gr.Textbox(
            label="Message",
            container=False,
            placeholder="Type a message. Shift+Enter starts a new line.",
            max_lines=12,
            autofocus=True,
        )
        self.fields.append(self.message)
        with gr.Row(elem_classes="buttons"):
            self.button("Send", self._send, primary=True, also_on=self.message.submit)
            self.button("Stop", stop)
            self.button("Retry", self._retry)
            self.button("Undo", self._undo)
            self.button("Clear", clear)
        self.add_footer({label: {self.message: text} for label, text in _EXAMPLES.items()})

    def edited(self, transcript: Transcript, at: int, text: str) -> ActionResult | None:
        if transcript.turns[at].role == "user":
            return ActionResult((*transcript.turns[:at], Turn("user", text), Turn("assistant")))
        return super().edited(transcript, at, text)

    def _send(self, transcript: Transcript, values: Values) -> ActionResult:
        if transcript.stream:
            raise RequestError("The model is still writing. Wait, or press Stop.")
        if not (values[self.message] or "").strip():
            raise RequestError("Type a message first.")
        return ActionResult(
            (*self.turns_to_answer(transcript, values[self.message]), Turn("assistant")), {self.message: ""}
        )

    def _retry(self, transcript: Transcript, values: Values) -> ActionResult:
        if not (turns := self.turns_to_answer(transcript, None)) and not self.system(values):
            raise RequestError("There is nothing to retry yet.")
        return ActionResult((*turns, Turn("assistant")))

    def _undo(self, transcript: Transcript, values: Values) -> ActionResult:
        if not transcript.turns:  # brings back what Clear took
            transcript.undo()
            return ActionResult()
        turns = self.turns_to_answer(transcript, None)
        transcript.change(turns[:-1])
        return ActionResult(updates={self.message: turns[-1].text} if turns and not values[self.message] else {})
