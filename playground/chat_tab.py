"""The Chat tab."""

import gradio as gr

from handler_core.errors import RequestError
from playground.conversation import Conversation
from playground.transcript import Transcript, Turn
from playground.widgets import Values
from playground.workspace import Move, clear, stop

_EXAMPLES = {
    "Explain": "Explain in two sentences why the sky is blue.",
    "Write code": "Write a Python function that reverses the words of a sentence.",
    "Tell a story": "Tell a very short story about a lighthouse keeper.",
}


class ChatTab(Conversation):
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

    def edited(self, transcript: Transcript, at: int, text: str) -> Move | None:
        if transcript.turns[at].role == "user":
            return Move((*transcript.turns[:at], Turn("user", text), Turn("assistant")))
        return super().edited(transcript, at, text)

    def _send(self, transcript: Transcript, values: Values) -> Move:
        if transcript.stream:
            raise RequestError("The model is still writing. Wait, or press Stop.")
        if not (values[self.message] or "").strip():
            raise RequestError("Type a message first.")
        return Move((*self.asked(transcript, values[self.message]), Turn("assistant")), {self.message: ""})

    def _retry(self, transcript: Transcript, values: Values) -> Move:
        if not (turns := self.asked(transcript, None)) and not self.system(values):
            raise RequestError("There is nothing to retry yet.")
        return Move((*turns, Turn("assistant")))

    def _undo(self, transcript: Transcript, values: Values) -> Move:
        if not transcript.turns:  # brings back what Clear took
            transcript.undo()
            return Move()
        turns = self.asked(transcript, None)
        transcript.change(turns[:-1])
        return Move(updates={self.message: turns[-1].text} if turns and not values[self.message] else {})
