"""What the two tabs with a conversation share: the system prompt, and saving and opening it as a file."""

import json
from pathlib import Path

import gradio as gr

from evals.datasets import ReadOptions, read_cases
from handler_core.core import Core
from handler_core.errors import HandlerError, RequestError
from handler_core.prompts import NO_TEMPLATE, Chat
from playground.panel.panel import Panel
from playground.tabs.base import GenerationTab
from playground.transcript.turns import Transcript, Turn, messages_of, turns_of
from playground.widgets import Values, new_download, notice, on, on_download, view


class ConversationTab(GenerationTab):
    message: gr.Textbox

    def __init__(self, core: Core, panel: Panel) -> None:
        super().__init__(core, panel)
        on(self._upload.upload, self._open, [self.state, self._upload], self.outputs)

    def add_transcript(self) -> None:
        if not self.core.prompter().has_template:
            view(notice(NO_TEMPLATE, "warning"))
        with gr.Accordion("System prompt", open=False):
            start = self.core.profile.system_prompt or ""
            self._system = gr.Textbox(
                start, label="System prompt", show_label=False, lines=2, placeholder="The template's own"
            )
        self.fields.append(self._system)
        super().add_transcript()

    def add_footer(self, examples: dict[str, Values]) -> None:
        super().add_footer(examples)
        on_download(self._download, self._save, [self.state, self._system], view(elem_classes="message"))

    def add_transfer_buttons(self) -> None:
        super().add_transfer_buttons()
        self._download = gr.Button("Download", size="sm", min_width=90)
        self._upload = gr.UploadButton("Upload", size="sm", min_width=90)

    def system(self, values: Values) -> str:
        return values[self._system] or ""

    def load(self, transcript: Transcript, prompt: str | Chat) -> Values:
        assert isinstance(prompt, Chat)
        turns, system = turns_of(prompt.messages)
        unsent = bool(turns) and turns[-1].role == "user"
        transcript.change(turns[:-1] if unsent else turns)
        return self.redraw(transcript) | {self._system: system, self.message: turns[-1].text if unsent else ""}

    def turns_to_answer(self, transcript: Transcript, message: str | None) -> tuple[Turn, ...]:
        """The turns that the next reply answers: with a new message, or else without the last reply."""
        turns = transcript.turns
        if message and message.strip():
            return (*turns, Turn("user", message))
        return turns[:-1] if turns and turns[-1].role == "assistant" else turns

    def _save(self, values: Values) -> tuple[Path, str]:
        transcript: Transcript = values[self.state]
        if not transcript.turns:
            raise RequestError("There is no conversation to download yet.")
        file = new_download("conversation.jsonl")
        file.write_text(json.dumps({"messages": messages_of(transcript.turns, self.system(values))}) + "\n")
        return file, ""

    def _open(self, values: Values) -> Values:
        transcript: Transcript = values[self.state]
        file, first_only = Path(values[self._upload]), ReadOptions(limit=1)
        try:
            (case,) = read_cases(file, first_only, self.core.settings).cases
            messages = case.input.chat.messages + [
                {"role": "assistant", "content": text} for text in case.references[:1]
            ]
            self.core.settings.enforce("max_messages", len(messages), "messages")
        except HandlerError as error:
            transcript.error = str(error)
            return self.redraw(transcript)
        turns, system = turns_of(messages)
        transcript.change(turns)
        return self.redraw(transcript) | {self._system: system}
