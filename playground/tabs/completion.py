"""The Completion tab: raw text in, raw text out."""

from typing import Any

import gradio as gr

from handler_core.prompts import Chat
from handler_core.prompts.fields import fields_in
from handler_core.prompts.recipe import Recipe
from handler_core.turns.messages import valid_text
from playground.tabs.actions import ActionResult, stop
from playground.tabs.base import GenerationTab
from playground.transcript.turns import RAW, Transcript, Turn
from playground.widgets import Values, stored, unpacked

_EXAMPLES = {
    "Prose": "The lighthouse had been dark for a week when",
    "Code": 'def median(numbers):\n    """The middle value of a list."""\n',
    "Pattern": "English: cat\nFrench: chat\n\nEnglish: bread\nFrench:",
}


class CompletionTab(GenerationTab):
    title = "Completion"
    hint = "The prompt goes to the model as it is, without a chat template."

    def build(self) -> None:
        self._prompt = gr.Textbox(label="Prompt", lines=5, max_lines=20, elem_classes="exact")
        self._suffix = gr.Textbox(
            label="Text after the gap",
            info="With this, the model fills in the middle.",
            lines=2,
            elem_classes="exact",
            visible=self.core.encoder().infill_tokens is not None,
        )
        self.fields |= {"prompt": self._prompt, "suffix": self._suffix}
        with gr.Row(elem_classes="buttons"):
            self.button("Complete", self._complete, primary=True, also_on=self._prompt.submit)
            self.button("Stop", stop)
            self.button("Go on", self.go_on)
            self.button("Undo", self.undo)
            self.button("Use as prompt", self._use_as_prompt)
        self.add_transcript()
        self._draft = stored("", "draft.js")
        self.add_footer({label: {self._prompt: text} for label, text in _EXAMPLES.items()})

    @property
    def inputs(self) -> list[Any]:
        return [*super().inputs, self._draft]

    def loaded(self, prompt: str | Chat) -> ActionResult:
        return ActionResult((), {self._prompt: prompt, self._suffix: ""})

    def recipe(self, values: Values) -> Recipe:
        """A prompt with a {field} in it is a template."""
        text = values[self._prompt] or ""
        return Recipe(template=text if fields_in(text) else None, mode="raw")

    def _complete(self, transcript: Transcript, values: Values) -> ActionResult:
        return ActionResult((Turn(RAW, values[self._prompt] or "", suffix=values[self._suffix] or ""),), generates=True)

    def _use_as_prompt(self, transcript: Transcript, values: Values) -> ActionResult:
        if not transcript.turns:
            return ActionResult()
        text = transcript.turns[0].text
        if transcript.editing is not None:
            text, transcript.editing = valid_text(unpacked(values[self._draft], ""), "the text") or text, None
        return ActionResult(updates={self._prompt: text})
