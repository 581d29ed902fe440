"""The Continuation tab: a conversation, and the start of the assistant's reply."""

from dataclasses import replace

import gradio as gr

from handler_core.errors import RequestError
from handler_core.prompts import Chat
from playground.tabs.actions import ActionResult, clear, stop
from playground.tabs.conversation import ConversationTab
from playground.transcript.parts import as_typed
from playground.transcript.turns import Transcript, Turn
from playground.widgets import Values

_EXAMPLES = {
    "A list": ("Name five fruits.", "1. Apple\n2."),
    "JSON": ("Describe Paris as JSON, with its name and country.", '{"name":'),
    "Reasoning": ("What is 12 times 12?", "<think>Twelve times twelve is"),
}


class ContinuationTab(ConversationTab):
    title = "Continuation"
    hint = "Write the start of the reply yourself, and let the model go on from there. Every turn can be edited."

    def build(self) -> None:
        self.add_transcript()
        with gr.Row():
            self.message = gr.Textbox(
                label="User message", info="Starts a new exchange.", lines=2, scale=3, min_width=220
            )
            self._prefill = gr.Textbox(
                label="Start of the reply",
                info="Without a user message, it is added to the last reply.",
                lines=2,
                scale=3,
                min_width=220,
                elem_classes="exact",
            )
            self._step_tokens = gr.Number(10, label="Tokens per step", precision=0, scale=1, min_width=120)
        self.fields |= {"message": self.message, "prefill": self._prefill, "step": self._step_tokens}
        with gr.Row(elem_classes="buttons"):
            self.button("Continue", self._start, primary=True)
            self.button("Stop", stop)
            self.button("Continue again", self.go_on)
            self.button("Step", self._step)
            self.button("Undo", self.undo)
            self.button("Clear", clear)
        self.add_footer({label: {self.message: ask, self._prefill: start} for label, (ask, start) in _EXAMPLES.items()})

    def loaded(self, prompt: str | Chat) -> ActionResult:
        assert isinstance(prompt, Chat)
        result = super().loaded(prompt)
        result.updates[self._prefill] = prompt.prefill
        return result

    def go_on(self, transcript: Transcript, values: Values) -> ActionResult | None:
        """Go on with the last reply, after the start that waits in its box unless that belongs to a new message."""
        result = super().go_on(transcript, values)
        is_waiting = values[self._prefill] and not (values[self.message] or "").strip()
        return self.once(self._start, transcript, values) if is_waiting else result

    def _start(self, transcript: Transcript, values: Values) -> ActionResult:
        message, prefill, turns = values[self.message] or "", values[self._prefill] or "", transcript.turns
        if not message.strip() and turns and turns[-1].role == "assistant":
            last = Turn("assistant", as_typed(self.core, turns[-1]) + prefill) if prefill else turns[-1]
            return ActionResult((*turns[:-1], last), {self._prefill: ""}, generates=True)
        if not (turns := self.turns_to_answer(transcript, message)) and not self.setup(values).system:
            raise RequestError("Type a user message first.")
        return ActionResult((*turns, Turn("assistant", prefill)), {self.message: "", self._prefill: ""}, generates=True)

    def _step(self, transcript: Transcript, values: Values) -> ActionResult | None:
        if (tokens := values[self._step_tokens] or 1) < 1:
            raise RequestError("should be at least 1", "Tokens per step")
        takes_text = (values[self.message] or "").strip() or values[self._prefill]  # other steps may follow fast
        result = self.once(self._start, transcript, values) if takes_text else self._start(transcript, values)
        return result and replace(result, overrides={"max_new_tokens": tokens})
