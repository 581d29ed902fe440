"""What the two tabs with a conversation share: the system prompt and tools, and saving and opening it as a file."""

import json
from itertools import islice
from pathlib import Path

import gradio as gr

from evals.datasets import ReadOptions, answer_of, is_message, read_cases, read_history, read_rows
from evals.types import Case
from handler_core.admission import check_prompts
from handler_core.core import Core
from handler_core.errors import RequestError
from handler_core.prompts import NO_TEMPLATE, Chat
from handler_core.prompts.recipe import Example, Recipe
from handler_core.settings import Limits
from handler_core.turns.messages import Message
from handler_core.wording import list_names
from playground.panel.panel import Panel
from playground.tabs.actions import ActionResult
from playground.tabs.base import GenerationTab
from playground.transcript.parts import as_history
from playground.transcript.turns import Setup, Transcript, Turn, turns_of
from playground.widgets import Values, new_download, notice, on_download, view

SETUP_BOX = {"lines": 3, "max_lines": 3, "min_width": 180}  # they fit one row, and leave the turns their room


class ConversationTab(GenerationTab):
    message: gr.Textbox
    setup_title = "System prompt and tools"

    def __init__(self, core: Core, panel: Panel) -> None:
        super().__init__(core, panel)
        self.wire(self._upload.upload, self._open, self._upload)

    def add_transcript(self) -> None:
        if not self.core.encoder().has_template:
            view(notice(NO_TEMPLATE, "warning"))
        with gr.Accordion(self.setup_title, open=False, elem_classes="setup"), gr.Row():
            self.add_setup()
        super().add_transcript()

    def add_setup(self) -> None:
        start = self.core.profile.system_prompt or ""
        self.fields["system"] = gr.Textbox(start, label="System prompt", placeholder="The template's own", **SETUP_BOX)
        self.fields["tools"] = gr.Textbox(label="Tools", placeholder="A JSON list of definitions", **SETUP_BOX)

    def add_transfer_buttons(self) -> None:
        super().add_transfer_buttons()
        on_download(gr.Button("Download", size="sm", min_width=90).click, self._save, self.inputs, self._error)
        self._upload = gr.UploadButton("Upload", size="sm", min_width=90)

    def setup(self, values: Values) -> Setup:
        tools = self.core.settings.parse_json((values[self.fields["tools"]] or "").strip() or "[]", "Tools")
        if not isinstance(tools, list):
            raise RequestError("should be a JSON list of tool definitions", "Tools")
        return Setup(values[self.fields["system"]] or "", tools)

    def recipe(self, values: Values) -> Recipe:
        """The first exchanges that the model did not write are its examples."""
        turns, examples = self.transcript(values).turns, []
        for question, answer in zip(turns[::2], turns[1::2], strict=False):
            if (question.role, answer.role) != ("user", "assistant") or answer.steps or answer.extras:
                break
            examples.append(Example(input=question.text, output=answer.text))
        texts = {
            name: values[self.fields[name]] or None for name in ("system", "template", "prefill") if name in self.fields
        }
        return Recipe(**texts, examples=examples, mode="chat")

    def loaded(self, prompt: str | Chat) -> ActionResult:
        assert isinstance(prompt, Chat)
        turns, system = turns_of(prompt.messages)
        unsent = bool(turns) and turns[-1].role == "user"
        updates = {
            self.fields["system"]: system,
            self.fields["tools"]: json.dumps(prompt.tools, ensure_ascii=False) if prompt.tools else "",
            self.message: turns[-1].text if unsent else "",
        }
        return ActionResult(turns[:-1] if unsent else turns, updates)

    def turns_to_answer(self, transcript: Transcript, message: str | None) -> tuple[Turn, ...]:
        """The turns that the next reply answers: with a new message, or else without the last reply."""
        turns = transcript.turns
        if message and message.strip():
            return (*turns, Turn("user", message))
        return turns[:-1] if turns and turns[-1].role == "assistant" else turns

    def _save(self, values: Values, click: object) -> tuple[Path, str]:
        transcript, setup = self.transcript(values), self.setup(values)
        if not transcript.turns:
            raise RequestError("There is no conversation to download yet.")
        turns = tuple(as_history(self.core, turn, with_reasoning=True) for turn in transcript.turns)
        row = {"messages": setup.messages(turns)} | ({"tools": setup.tools} if setup.tools else {})
        (file := new_download("conversation.jsonl")).write_text(json.dumps(row) + "\n")
        return file, ""

    def _open(self, transcript: Transcript, values: Values) -> ActionResult:
        limits = self.core.settings.for_uploads()
        case, *others = _first_cases(Path(values[self._upload]), limits)
        check_prompts([chat := Chat(_whole_conversation(case), tools=case.tools)], limits)
        if others:
            gr.Info("The file holds more, and only its first conversation was opened.")
        result = ConversationTab.loaded(self, chat)  # a file has no template, so a tab's own stays
        if not result.updates[self.message]:  # a draft stays
            del result.updates[self.message]
        if lost := [field.label for field, text in result.updates.items() if values[field] not in (None, "", text)]:
            gr.Info(f"The file has replaced this, which Undo brings back: {list_names(lost)}.")
        return result


def _first_cases(file: Path, limits: Limits) -> list[Case]:
    """A file of bare messages is one conversation."""
    options = ReadOptions(limit=2, is_test_data=False)
    try:
        rows = [row for _, row in islice(read_rows(file, options, limits, []), limits.max_messages + 1)]
        return read_cases([{"messages": rows}] if _are_messages(rows) else file, options, limits).cases
    except RequestError as error:
        raise type(error)(error.message, error.field) from None  # its hint names a control of the Eval tab


def _are_messages(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _whole_conversation(case: Case) -> list[Message]:
    """Return the file's whole conversation. A case holds the last reply only as a reference."""
    prompt, lists = case.input.chat.messages, [*filter(_are_messages, case.columns.values())]
    lists.sort(key=lambda messages: answer_of(messages[-1]) not in case.references)  # the chosen before the rejected
    for *before, last in map(read_history, lists):
        if last["role"] == "assistant" and before == prompt[len(prompt) - len(before) :]:
            return [*prompt, last]
    if not (case.references or lists or len(prompt) > 1):
        raise RequestError("This file holds no conversation. Give a list of messages, or a prompt with its reply.")
    return [*prompt, *(Message(role="assistant", content=text) for text in case.references[:1])]
