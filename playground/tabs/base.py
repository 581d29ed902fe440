"""What the Chat, Completion and Continuation tabs share: the transcript, what can be done to it, and its details."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import gradio as gr

from evals.cases import Case, fields_of
from handler_core.core import Core
from handler_core.errors import HandlerError, RequestError
from handler_core.messages import valid_text
from handler_core.prompts import Chat
from playground.panel.panel import Panel
from playground.transcript.display import prompt_view_html, transcript_html
from playground.transcript.generation import generate_turn, prompt_of
from playground.transcript.snippets import snippets
from playground.transcript.turns import Transcript, Turn
from playground.widgets import Values, on, render, view


@dataclass
class ActionResult:
    """What a button or a click asks for."""

    generate: tuple[Turn, ...] | None = None  # turns whose last one the model is to go on with
    updates: Values = field(default_factory=dict)  # of the page; made only if the request is accepted
    overrides: dict[str, Any] = field(default_factory=dict)  # of the panel's parameters
    alone: bool = False  # without what the panel asks to see side by side


Action = Callable[[Transcript, Values], ActionResult | None]


class GenerationTab:
    title: ClassVar[str]
    hint: ClassVar[str]

    def __init__(self, core: Core, panel: Panel) -> None:
        self.core, self.panel = core, panel
        self.fields: list[Any] = []  # the tab's own inputs
        self._actions: list[tuple[Any, Action]] = []
        with gr.Tab(self.title, id=self.title, elem_id=self.title.lower(), render_children=True):
            self.state = gr.State(Transcript())
            self.build()
            with gr.Accordion("What the model saw", open=False):
                self._prompt_view = view(prompt_view_html(core, None))
            with gr.Accordion("This request as code", open=False):
                self._code = view(render("snippets.html", snippets={}))
        self._inputs = [self.state, *self.fields, *panel.inputs]
        self.outputs = [self._transcript, self._prompt_view, self._code, *self.fields]
        for triggers, action in self._actions:
            self._wire(triggers, action)
        self._wire_clicks()

    def build(self) -> None:
        """Lay out the tab, with one call of `add_transcript`."""
        raise NotImplementedError

    def system(self, values: Values) -> str:
        return ""

    def edited(self, transcript: Transcript, at: int, text: str) -> ActionResult | None:
        turns = transcript.turns
        transcript.change((*turns[:at], Turn(turns[at].role, text, suffix=turns[at].suffix), *turns[at + 1 :]))
        return None

    def load(self, transcript: Transcript, prompt: str | Chat) -> Values:
        """Put a prompt into the tab, ready to send."""
        raise NotImplementedError

    def add_transcript(self) -> None:
        self._transcript = view(transcript_html(self.core, Transcript(), self.hint), elem_classes="transcript-view")

    def button(
        self, label: str, action: Action, *, primary: bool = False, also_on: Any = None, small: bool = False
    ) -> gr.Button:
        size = "sm" if small else "md"
        button = gr.Button(label, variant="primary" if primary else "secondary", size=size, min_width=90)
        self._actions.append(([button.click, also_on] if also_on else [button.click], action))
        return button

    def add_footer(self, examples: dict[str, Values]) -> None:
        with gr.Row(elem_classes="footer"):
            with gr.Row(elem_classes="examples"):
                for label, filled in examples.items():
                    self.button(label, partial(_fill, filled), small=True)
            with gr.Row(elem_classes="transfer"):
                self.add_transfer_buttons()

    def add_transfer_buttons(self) -> None:
        self.to_eval = gr.Button("Add to the eval", size="sm", min_width=90)

    def as_case(self, values: Values) -> Case:
        """The last exchange, with the reply as its reference."""
        turns: tuple[Turn, ...] = values[self.state].turns
        if not turns:
            raise RequestError("There is no exchange to add yet.")
        last = turns[-1]
        if last.role == "user":
            turns, last = (*turns, Turn("assistant")), Turn("assistant")
        elif last.role == "assistant" and not last.steps:  # an edited reply is the answer, not the start of one
            turns = (*turns[:-1], Turn("assistant"))
        prompt, references = prompt_of(self.core, turns, self.system(values)), [last.text[len(turns[-1].typed) :]]
        case = Case(id="", references=[each for each in references if each.strip()], **fields_of(prompt))
        return case.model_copy(update={"columns": {"prompt": case.question}})

    def redraw(self, transcript: Transcript, url: str | None = None) -> Values:
        """With the page's `url`, the details too."""
        redraw = {self._transcript: transcript_html(self.core, transcript, self.hint)}
        if url is None:
            return redraw
        step = transcript.last_step
        code = render("snippets.html", snippets=snippets(self.core, step, url) if step else {})
        return redraw | {self._prompt_view: prompt_view_html(self.core, step), self._code: code}

    def _wire(self, triggers: Any, action: Action) -> None:
        async def handle(values: Values, request: gr.Request) -> AsyncIterator[Values]:
            async for update in self._perform(action, values, request):
                yield update

        on(triggers, handle, self._inputs, self.outputs)

    def _wire_clicks(self) -> None:
        async def handle(values: Values, request: gr.Request, click: gr.EventData) -> AsyncIterator[Values]:
            async for update in self._perform(partial(self._clicked, click._data), values, request):
                yield update

        set_by_clicks = [self.panel.controls[name].component for name in ("seed", "token_healing")]
        on(self._transcript.select, handle, self._inputs, [*self.outputs, *set_by_clicks])

    async def _perform(self, action: Action, values: Values, request: gr.Request) -> AsyncIterator[Values]:
        transcript: Transcript = values[self.state]
        transcript.error, updates = "", {}
        try:
            result = action(transcript, values) or ActionResult()
            if result.generate:
                sets = {"panel": self.panel.parameters(values)} if result.alone else self.panel.variants(values)
                sets = {label: parameters | result.overrides for label, parameters in sets.items()}
                first = result.updates
                async for _ in generate_turn(self.core, transcript, result.generate, self.system(values), sets):
                    yield self.redraw(transcript) | first
                    first = {}
            else:
                updates = result.updates
        except HandlerError as error:
            transcript.error = str(error)
        redraw = self.redraw(transcript, request.headers.get("origin") or str(request.base_url).rstrip("/"))
        if transcript.stream:  # its writer draws it; our picture could reach the page after the writer's last
            redraw[self._transcript] = gr.skip()
        yield redraw | updates

    def _clicked(self, click: Any, transcript: Transcript, values: Values) -> ActionResult | None:
        try:
            return self._act(transcript, click["action"], int(click["turn"]), click)
        except HandlerError:
            raise
        except (LookupError, TypeError, ValueError, StopIteration):
            raise RequestError("That part of the text has changed. Try again.") from None

    def _act(self, transcript: Transcript, action: str, at: int, click: dict[str, Any]) -> ActionResult | None:
        turns, controls = transcript.turns, self.panel.controls
        turn = turns[at]
        match action:
            case "tokens":
                transcript.as_tokens ^= {at}
            case "pick":
                picked = (at, int(click["step"]), int(click["token"]))
                has_alternatives = turn.steps[picked[1]].reply.tokens[picked[2]].alternatives
                transcript.picked = picked if has_alternatives and picked != transcript.picked else None
            case "edit" | "cancel":
                transcript.editing = at if action == "edit" else None
            case "save":
                return self.edited(transcript, at, valid_text(click["text"], "the text"))
            case "delete":
                transcript.change((*turns[:at], *turns[at + 1 :]))
            case "seed":
                return ActionResult(updates={controls["seed"].component: str(turn.steps[-1].reply.seed)})
            case "keep":
                kept = replace(turn, steps=(*turn.steps[:-1], turn.variants[int(click["variant"])]), variants=())
                transcript.change((*turns[:at], kept, *turns[at + 1 :]))
            case "heal":
                again = replace(turn, steps=turn.steps[:-1], variants=())
                return ActionResult(
                    (*turns[:at], again), {controls["token_healing"].component: True}, {"token_healing": True}
                )
            case "more":
                return ActionResult(turns[: at + 1])
            case "branch":
                return self._branch(transcript, at, int(click["step"]), int(click["token"]), int(click["id"]))
        return None

    def _branch(self, transcript: Transcript, at: int, step: int, token: int, id: int) -> ActionResult | None:
        turn, vocabulary = transcript.turns[at], self.core.vocabulary
        cut = turn.steps[step].cut_at(token, id, vocabulary)
        turns = (*transcript.turns[:at], replace(turn, steps=(*turn.steps[:step], cut), variants=()))
        if id not in vocabulary.eos_ids:
            return ActionResult(turns, overrides={"n": 1}, alone=True)
        transcript.change(turns)
        return None


def _fill(filled: Values, transcript: Transcript, values: Values) -> ActionResult:
    return ActionResult(updates=filled)


def stop(transcript: Transcript, values: Values) -> None:
    transcript.stop()


def undo(transcript: Transcript, values: Values) -> None:
    transcript.undo()


def clear(transcript: Transcript, values: Values) -> None:
    transcript.change(())


def go_on(transcript: Transcript, values: Values) -> ActionResult:
    if not transcript.turns or transcript.turns[-1].role == "user":
        raise RequestError("There is no reply to go on with yet.")
    return ActionResult(transcript.turns)
