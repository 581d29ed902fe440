"""The Eval tab: its three views, and what moves between them."""

import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import gradio as gr
from starlette.concurrency import run_in_threadpool

from handler_core.core import Core
from handler_core.errors import HandlerError, RequestError
from handler_core.settings import on_zero_gpu
from playground.eval.form import Form
from playground.eval.jobs import EvalJob, EvalJobs
from playground.eval.results_view import ResultsView
from playground.eval.run_store import RunStore, RunVersion, Visitor
from playground.eval.runs_view import runs_html, status_html
from playground.eval.selection import Selection
from playground.eval.starting import resume, start_new
from playground.eval.wording import error_text
from playground.panel.panel import Panel
from playground.widgets import Values, notice, on, packed, stored, unpacked, view

_REDRAW_SECONDS = 3
_OUTPUTS_PER_SECOND = 500  # a larger run is redrawn less often, so that drawing takes little from generating
_TRAINING_SECONDS = 3600  # between two evaluations of a training, after which its run is no longer watched

Step = Callable[[Values], tuple[Values, EvalJob | None]]


class EvalTab:
    def __init__(self, core: Core, panel: Panel, jobs: EvalJobs, visitor: Visitor, timer: gr.Timer) -> None:
        self._core, self._jobs, self._visitor, self._timer = core, jobs, visitor, timer
        with gr.Tab("Eval", id="Eval", elem_id="eval", render_children=True) as tab, gr.Tabs() as self._views:
            with gr.Tab("New run", id="new", elem_id="new-run", render_children=True):
                self.form = form = Form(core, panel, visitor)
            with gr.Tab("Runs", id="runs", render_children=True) as runs_tab:
                self._runs_page, self._runs_message = stored(0), view(elem_id="runs-message")
                self._runs = view(elem_id="runs")
            with gr.Tab("Results", id="results", render_children=True):
                self.results = run = ResultsView(core.settings, jobs, visitor)
        self._opening = [tab.select, runs_tab.select]

        inputs = [*form.inputs, *run.inputs]
        messages = [form.message, form.problem, self._runs_message]
        outputs = [self._views, self._timer, self._runs_page, *messages, *run.outputs]
        on(form.button.click, partial(self._carry_out, form.problem, self._start), inputs, outputs, trigger_mode="once")
        for clicked, place in (
            (self._runs, self._runs_message),
            (run.status, run.message),
            (run.top, run.message),
        ):
            on(clicked.select, self._click_handler(place), inputs, [*outputs, *form.fields.values()])

    @property
    def kept_fields(self) -> dict[str, Any]:
        return {
            f"Eval {name}": field for name, field in (self.form.fields | {"selection": self.results.selection}).items()
        }

    def draw_after(self, restored: Any) -> None:
        self.form.draw_after(restored)
        self.results.draw_after(restored)
        key, run = self._visitor.key, self.results
        on(restored, lambda values: {key: values[key] or secrets.token_hex(16)}, [key], [key])
        changes = [
            restored,
            self._timer.tick,
            self._runs_page.change,
            run.selection.change,
            run.revision.change,
        ]
        outputs = [self._runs, self._timer, run.status, run.revision]
        on(
            [*changes, *self._opening],
            self._refresh,
            [*run.inputs, self._runs_page],
            outputs,
            trigger_mode="always_last",
        )

    def _refresh(self, values: Values) -> Values:
        """The list and the progress. The timer runs for as long as one of the visitor's runs does."""
        try:
            store = self._visitor.store(values)
        except RequestError:  # a first visit, whose key is on its way
            return {self._runs: gr.skip()}
        name, was_running = Selection.read(values[self.results.selection]).run, self._jobs.running(store.root)
        drawn = {
            self._runs: runs_html(store, self._jobs, unpacked(values[self._runs_page], 0)),
            self.results.status: status_html(store, self._jobs, name),
        }
        if job := was_running.get(store.root / name):
            seconds = max(
                _REDRAW_SECONDS, job.progress.total // _OUTPUTS_PER_SECOND if job.progress.unit == "outputs" else 0
            )
            drawn[self.results.revision] = packed(time.monotonic() // seconds)
        elif name in store.names():
            drawn[self.results.revision] = packed(RunVersion.of(store.open(name)).stamp)
        is_growing = was_running or self._jobs.running(store.root) or _may_be_in_training(store, name)
        return drawn | {self._timer: gr.Timer(active=bool(is_growing))}

    async def _carry_out(self, place: gr.HTML, step: Step, values: Values) -> AsyncGenerator[Values]:
        try:
            updates, job = await run_in_threadpool(step, values)
        except HandlerError as error:
            updates, job = {place: notice(error_text(error))}, None
        yield {place: "", self._timer: gr.Timer(active=True)} | updates
        if job and on_zero_gpu():  # the GPU is lent to a request, so there the run ends with its caller
            async with aclosing(job.follow()) as progress:
                async for _ in progress:
                    yield {place: gr.skip()}

    def _click_handler(self, place: gr.HTML) -> Callable[..., AsyncIterator[Values]]:
        async def handle(values: Values, click: gr.EventData) -> AsyncIterator[Values]:
            async with aclosing(self._carry_out(place, partial(self._clicked, click._data), values)) as updates:
                async for update in updates:
                    yield update

        return handle

    def _start(self, values: Values) -> tuple[Values, EvalJob]:
        job = start_new(self._jobs, self._visitor.store(values), self.form.plan(values), self.form.run_name(values))
        return self._opened(job.folder.path.name) | {self.form.message: ""}, job

    def _opened(self, name: str) -> Values:
        return self.results.opened(name) | {self._views: gr.Tabs(selected="results")}

    def _clicked(self, click: Any, values: Values) -> tuple[Values, EvalJob | None]:
        store, name = self._visitor.store(values), str(click.get("run"))
        is_open = name == Selection.read(values[self.results.selection]).run
        updates: Values = {self.results.revision: packed(secrets.token_hex(4))}
        match click.get("action"):
            case "page":
                updates[self._runs_page] = str(click.get("page"))
            case "open":
                updates |= self._opened(name)
            case "edit":
                remedy = {click.get("option"): given for given in unpacked(click.get("given"), [])}
                faulty_sets = unpacked(click.get("sets"), [])
                updates |= self.form.filled_from(store.run(name), name, values, remedy, faulty_sets)
                updates[self._views] = gr.Tabs(selected="new")
            case "stop":
                if job := self._jobs.running().get(store.open(name).path):
                    job.stop.set()
            case "resume":
                return updates, resume(self._core, self._jobs, store, store.run(name), click.get("text"))
            case "rename":
                renamed = store.rename(name, str(click.get("text")).strip())
                updates |= self.results.opened(renamed) if is_open else {}
                updates |= self.form.data.after_rename(name, renamed, values)
            case "delete":
                store.delete(name)
                updates |= self.results.opened("") if is_open else {}
        return updates, None


def _may_be_in_training(store: RunStore, name: str) -> bool:
    with suppress(HandlerError, OSError):
        run = store.run(name)
        is_recent = time.time() - run.folder.manifest_file.stat().st_mtime < _TRAINING_SECONDS
        return is_recent and run.is_from_training
    return False
