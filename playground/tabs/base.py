"""What the Chat, Completion and Continuation tabs share: the transcript, how an action is carried out, and Undo."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any, ClassVar

import gradio as gr
from starlette.concurrency import run_in_threadpool

from evals.types import Case, fields_of
from handler_core.core import Core
from handler_core.errors import HandlerError, RequestError
from handler_core.prompts import Chat
from handler_core.prompts.recipe import Recipe
from handler_core.turns.messages import valid_text
from handler_core.turns.reasoning import split_reasoning
from handler_core.turns.tool_calls import as_one_text
from playground.panel.panel import Panel
from playground.tabs.actions import Action, ActionResult, on_turn, with_turn
from playground.tabs.presses import LastPress
from playground.transcript.display import history_html, last_turn_html, prompt_view_html
from playground.transcript.generation import generate_turn, prompt_of
from playground.transcript.parts import as_history, with_edit
from playground.transcript.recovery import recover, snapshot
from playground.transcript.snippets import snippets
from playground.transcript.tool_results import Round
from playground.transcript.turns import Replaced, Setup, Transcript, Turn
from playground.widgets import Values, notice, on, packed, render, stored, unpacked, view

_OPEN_EDIT = "Save or cancel your edit first."


class GenerationTab:
    title: ClassVar[str]
    hint: ClassVar[str]
    formatted: ClassVar[bool] = False  # whether replies are shown as Markdown

    def __init__(self, core: Core, panel: Panel) -> None:
        self.core, self.panel = core, panel
        self.fields: dict[str, Any] = {}  # the tab's own inputs
        self._actions: list[tuple[Any, Action]] = []
        with gr.Tab(self.title, id=self.title, elem_id=self.title.lower(), render_children=True) as self.tab:
            self._state, self._press, self._snapshot = gr.State(Transcript()), gr.State(LastPress()), stored({})
            if core.profile.has_recipe:
                view(
                    notice(
                        "This app puts its evaluated recipe around every input. “What the model saw” shows it.", "info"
                    )
                )
            self.build()
            with gr.Accordion("What the model saw", open=False):
                self._prompt_view = view(prompt_view_html(core, None))
            with gr.Accordion("This request as code", open=False):
                self._code = view(render("snippets.html", snippets={}))
        views = [self._history, self._last_turn, self._aside, self._error, self._prompt_view, self._code]
        self.outputs = [*views, self._snapshot, *self.fields.values()]
        for triggers, action in self._actions:
            self.wire(triggers, action)
        self._wire_clicks()

    def build(self) -> None:
        """Lay out the tab, with one call of `add_transcript`."""
        raise NotImplementedError

    def setup(self, values: Values) -> Setup:
        return Setup()

    def changed(self, turns: tuple[Turn, ...], at: int, values: Values) -> ActionResult:
        """Return what follows once the visitor has written the turn `at` of these."""
        return ActionResult(turns)

    def go_on(self, transcript: Transcript, values: Values) -> ActionResult | None:
        if not transcript.turns or transcript.turns[-1].role in ("user", "system", "tool"):
            raise RequestError("There is no reply to go on with yet.")
        return ActionResult(transcript.turns, generates=True)

    def loaded(self, prompt: str | Chat) -> ActionResult:
        """What puts a prompt into the tab, ready to send."""
        raise NotImplementedError

    def recipe(self, values: Values) -> Recipe:
        """Return what the tab puts around an input."""
        raise NotImplementedError

    @property
    def inputs(self) -> list[Any]:
        return [self._state, self._press, self._snapshot, *self.fields.values()]

    @property
    def kept_fields(self) -> dict[str, Any]:
        return {f"{self.title} {name}": field for name, field in (self.fields | {"turns": self._snapshot}).items()}

    def add_transcript(self) -> None:
        with gr.Column(elem_classes="turns"):
            self._history = view()
            self._last_turn = view(last_turn_html(self.core, Transcript(), self.hint, formatted=False))
        self._aside, self._error = view(), view()

    def button(
        self, label: str, action: Action, *, primary: bool = False, also_on: Any = None, small: bool = False
    ) -> gr.Button:
        size = "sm" if small else "md"
        button = gr.Button(label, variant="primary" if primary else "secondary", size=size, min_width=90)
        triggers = [button.click, also_on] if also_on else [button.click]
        action = partial(_keeping_edit, action)
        self._actions.append((triggers, partial(self.once, action) if primary else action))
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

    def transcript(self, values: Values) -> Transcript:
        transcript: Transcript = values[self._state]
        if not transcript.id:  # after a reload, or a restart of the server
            recover(transcript, unpacked(values[self._snapshot], {}), self.core.settings)
        return transcript

    def as_case(self, values: Values) -> Case:
        """The last exchange, with the reply as its reference."""
        if not (turns := self.transcript(values).turns):
            raise RequestError("There is no exchange to add yet.")
        if self.transcript(values).editing is not None:
            raise RequestError(_OPEN_EDIT)
        last = turns[-1]
        if last.role in ("user", "tool"):
            turns, last = (*turns, Turn("assistant")), Turn("assistant")
        elif last.role == "assistant" and not last.steps:  # an edited reply is the answer, not the start of one
            turns = (*turns[:-1], Turn("assistant"))
        prompt, reply = prompt_of(self.core, turns, self.setup(values)), last.text[len(turns[-1].typed) :]
        if (parsed := as_history(self.core, last)) is not last:
            answer = parsed.text.removeprefix(split_reasoning(last.typed).answer)
            reply = as_one_text("", answer, parsed.extras.get("tool_calls", []), is_cut_off=False)
        case = Case(id="", references=[reply] if reply.strip() else [], **fields_of(prompt))
        return case.model_copy(update={"columns": {"prompt": case.question}})

    def apply(self, result: ActionResult, values: Values) -> Values:
        """An action that generates nothing."""
        transcript = self.transcript(values)
        transcript.change(result.turns, self._replaced(result, values))
        return self.redraw(transcript) | result.updates

    def undo(self, transcript: Transcript, values: Values) -> ActionResult:
        """Give each box back what it held. Whatever else stands there by now is set aside."""
        texts = {}
        for name, (before, after) in transcript.undo().items():
            now = values[self.fields[name]] or ""
            transcript.swap(name, "" if now == after else now, before)
            texts[self.fields[name]] = before
        return _unrecorded(texts, values)

    def redraw(self, transcript: Transcript) -> Values:
        return self._redraw_last(transcript) | {
            self._history: history_html(self.core, transcript, formatted=self.formatted),
            self._aside: render("aside.html", aside=transcript.aside),
            self._error: notice(transcript.error) if transcript.error else "",
            self._snapshot: packed(snapshot(self.core, transcript)),
        }

    def wire(self, triggers: Any, action: Action, *inputs: Any) -> None:
        async def handle(values: Values, request: gr.Request) -> AsyncIterator[Values]:
            async for update in self._perform(action, values, request):
                yield update

        on(triggers, handle, [*self.inputs, *self.panel.inputs, *inputs], self.outputs)

    def _wire_clicks(self) -> None:
        async def handle(values: Values, request: gr.Request, click: gr.EventData) -> AsyncIterator[Values]:
            async for update in self._perform(partial(self._clicked, click._data), values, request):
                yield update

        set_by_clicks = [self.panel.controls[name].component for name in ("seed", "token_healing")]
        triggers = [self._history.select, self._last_turn.select, self._aside.select]
        on(triggers, handle, [*self.inputs, *self.panel.inputs], [*self.outputs, *set_by_clicks])

    async def _perform(self, action: Action, values: Values, request: gr.Request) -> AsyncIterator[Values]:
        transcript: Transcript = values[self._state]
        updates: Values = {}
        try:
            self.transcript(values).error = ""
            result = await run_in_threadpool(action, transcript, values) or ActionResult()
            if result.generates and result.turns:
                sets = {"panel": self.panel.parameters(values)} if result.alone else self.panel.variants(values)
                sets = {label: parameters | result.overrides for label, parameters in sets.items()}
                replaced, is_first = self._replaced(result, values), True
                async for _ in generate_turn(self.core, transcript, result.turns, self.setup(values), sets, replaced):
                    drawn = await run_in_threadpool(self.redraw if is_first else self._redraw_last, transcript)
                    yield drawn | (result.updates if is_first else {})
                    is_first = False
            else:
                updates = await run_in_threadpool(self.apply, result, values)
        except HandlerError as error:
            transcript.error = str(error)
            values[self._press].forget()
        url = request.headers.get("origin") or str(request.base_url).rstrip("/")
        drawn = updates or await run_in_threadpool(self.redraw, transcript)
        drawn |= await run_in_threadpool(self._details, transcript, url)
        if transcript.stream:  # its writer draws it; our picture could reach the page after the writer's last
            drawn[self._last_turn] = drawn[self._snapshot] = gr.skip()
        yield drawn

    def _redraw_last(self, transcript: Transcript) -> Values:
        return {self._last_turn: last_turn_html(self.core, transcript, self.hint, formatted=self.formatted)}

    def _details(self, transcript: Transcript, url: str) -> Values:
        step = transcript.last_step
        code = render("snippets.html", snippets=snippets(self.core, step, url) if step else {})
        return {self._prompt_view: prompt_view_html(self.core, step), self._code: code}

    def _replaced(self, result: ActionResult, values: Values) -> Replaced:
        return {
            name: (values[field] or "", result.updates[field])
            for name, field in self.fields.items()
            if result.updates.get(field, values[field] or "") != (values[field] or "")
        }

    def once(self, action: Action, transcript: Transcript, values: Values) -> ActionResult | None:
        """Carry an action out, unless it is the second click of two."""
        inputs = [values[component] for component in (*self.fields.values(), *self.panel.components)]
        return None if values[self._press].is_repeat(inputs, values[self._snapshot]) else action(transcript, values)

    def _clicked(self, click: Any, transcript: Transcript, values: Values) -> ActionResult | None:
        try:
            return self._on_click(click, transcript, values)
        except HandlerError:
            raise
        except (LookupError, TypeError, ValueError, StopIteration):
            raise RequestError("That part of the text has changed. Try again.") from None

    def _on_click(self, click: Any, transcript: Transcript, values: Values) -> ActionResult | None:
        turns = transcript.turns
        match click["action"]:
            case "save":
                at, text = int(click["turn"]), valid_text(click["text"], "the text")
                if not text.strip():
                    raise RequestError("A turn cannot be empty. Type something, or delete the turn.")
                return self.changed(with_turn(turns, at, with_edit(self.core, turns[at], text)), at, values)
            case "results":
                if not (waiting := Round.last_of(self.core, turns)).is_open:  # the second click of two
                    return None
                return self.changed((*turns[: waiting.start], *waiting.results(click["texts"])), waiting.start, values)
            case "more":
                return _keeping_edit(self.go_on, transcript, values)
            case "put back" | "discard":
                name, text = click["field"], valid_text(unpacked(click["given"], ""), "the text")
                is_put_back = click["action"] == "put back"
                transcript.swap(name, values[self.fields[name]] or "" if is_put_back else "", text)
                return _unrecorded({self.fields[name]: text} if is_put_back else {}, values)
        return on_turn(transcript, int(click["turn"]), click, self.panel.controls, self.core.vocabulary)


def _unrecorded(updates: Values, values: Values) -> ActionResult:
    """Change boxes without making a step for Undo of it."""
    values.update(updates)
    return ActionResult(updates=updates)


def _keeping_edit(action: Action, transcript: Transcript, values: Values) -> ActionResult | None:
    """A change of the turns would close the editor, and go on from the text as it was."""
    result = action(transcript, values)
    if transcript.editing is not None and result and result.turns is not None:
        raise RequestError(_OPEN_EDIT)
    return result


def _fill(filled: Values, transcript: Transcript, values: Values) -> ActionResult:
    return ActionResult(updates=filled)
