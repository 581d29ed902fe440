"""The Eval tab: puts its parts together, and runs, tunes and reopens."""

import secrets
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial

import gradio as gr
from starlette.concurrency import run_in_threadpool

from evals.analysis.recommendation import recommend
from evals.analysis.results import Results
from evals.runs.folder import RunFolder
from evals.runs.tasks import parameters_of
from evals.runs.tuning import DEFAULT_SPACE, Tuning
from handler_core.core import Core
from handler_core.errors import HandlerError, RequestError
from playground.eval.export_panel import PANEL, ExportPanel
from playground.eval.form import Form, lines_of
from playground.eval.jobs import EvalJob, EvalJobs
from playground.eval.results_view import ResultsView
from playground.eval.run_store import RunStore
from playground.eval.state import EvalState, show_errors_in
from playground.eval.voting import Voting
from playground.panel.panel import Panel
from playground.tabs.base import GenerationTab
from playground.widgets import Values, notice, on, render, view

_REDRAW_SECONDS = 2
_REDRAW_SHARE = 0.05  # of the time, at most, goes into redrawing a large run


class EvalTab:
    def __init__(self, core: Core, panel: Panel, jobs: EvalJobs, page: gr.Blocks, visitor: gr.BrowserState) -> None:
        self._visitor = visitor
        self._core, self._panel, self._jobs = core, panel, jobs
        with gr.Tab("Eval", id="Eval", elem_id="eval", render_children=True):
            self._state = state = gr.State(EvalState())
            self._form = form = Form(core, panel, state)
            with gr.Accordion("What Tune searches", open=False), gr.Row():
                self._space = gr.Textbox(
                    "\n".join(DEFAULT_SPACE),
                    label="Search space",
                    info="name=low:high or name=a,b. It starts from the first set.",
                    lines=4,
                    scale=2,
                )
                self._budget = gr.Number(50_000, label="Budget", info="Generated tokens.", precision=0)
            with gr.Row(elem_classes="buttons"):
                start = gr.Button("Run", variant="primary", size="md", min_width=90)
                stop, search = (gr.Button(label, size="md", min_width=90) for label in ("Stop", "Tune"))
            self._status = view(elem_id="eval-status")
            self._runs = gr.Dropdown([], label="Open a run", allow_custom_value=True)
            with gr.Column(visible=False) as self._shown:
                self._results_view = ResultsView(state)
                self._voting = Voting(state, self._results_view)
            self._export_panel = ExportPanel(state, panel, jobs.backend, is_public=core.settings.is_public)

        inputs = [self._visitor, *form.inputs]
        outputs = [
            self._status,
            self._runs,
            self._shown,
            self._voting.variant,
            self._export_panel.chosen,
            *self._results_view.outputs,
        ]
        on(start.click, partial(self._follow, False), inputs, outputs)
        on(search.click, partial(self._follow, True), [*inputs, self._space, self._budget], outputs)
        on(stop.click, self._stop, [state], [])
        on(
            self._runs.input,
            show_errors_in(self._status, self._reopen_run),
            [*inputs, self._runs],
            [*outputs, *form.outputs],
        )
        on(page.load, self._on_page_load, [self._visitor], [self._visitor, self._runs])

    def link(self, tabs: gr.Tabs, chat: GenerationTab, completion: GenerationTab, continuation: GenerationTab) -> None:
        """Exchanges come here from the other tabs, and outputs go there."""
        tabs_with_prompts = (chat, completion, continuation)
        for tab in tabs_with_prompts:
            inputs = [tab.state, *tab.fields, *self._form.inputs]
            on(tab.to_eval.click, partial(self._add_exchange, tab), inputs, [self._form.preview, *tab.outputs])

        def reopen(values: Values, click: gr.EventData) -> Values:
            results, wanted = values[self._state].shown_results(), click._data
            places = {(each.set, str(each.repeat)): each for each in results.by_case.get(str(wanted.get("case")), ())}
            if not (output := places.get((str(wanted.get("set")), str(wanted.get("repeat"))))):
                raise RequestError("That output is no longer part of the run.")
            case, chosen = results.cases[output.case_id], results.set_named(output.set)
            prompt = case.to_send(chosen.recipe)
            tab = completion if isinstance(prompt, str) else continuation if prompt.prefill else chat
            parameters = self._panel.show(
                chosen.info.defaults if chosen.info else {}, parameters_of(case, chosen), {"seed": output.seed}
            )
            return tab.load(values[tab.state], prompt) | parameters | {tabs: gr.Tabs(selected=tab.title)}

        outputs = [
            tabs,
            self._status,
            *self._panel.components,
            *(each for tab in tabs_with_prompts for each in tab.outputs),
        ]
        on(
            self._results_view.case.select,
            show_errors_in(self._status, reopen),
            [self._state, *(tab.state for tab in tabs_with_prompts)],
            outputs,
        )

    def _run_store(self, values: Values) -> RunStore:
        return RunStore(self._core.settings, values[self._visitor])

    def _on_page_load(self, values: Values) -> Values:
        visitor = values[self._visitor] or secrets.token_hex(16)
        return {
            self._visitor: visitor,
            self._runs: gr.update(choices=RunStore(self._core.settings, visitor).names(), value=None),
        }

    def _job(self, is_tuning: bool, values: Values) -> EvalJob:
        tune = {"budget": values[self._budget], "space": lines_of(values[self._space])} if is_tuning else None
        plan = self._form.plan(values, tune=tune)
        name, store = self._form.run_name(plan, values), self._run_store(values)
        return EvalJob(plan, store.new_folder(f"{name}-tuned" if is_tuning else name), store.check_quota)

    async def _follow(self, is_tuning: bool, values: Values) -> AsyncIterator[Values]:
        state: EvalState = values[self._state]
        if state.job:
            yield {self._status: notice("An eval is running already. Wait, or press Stop.")}
            return
        job = None
        try:
            state.job = job = await run_in_threadpool(self._job, is_tuning, values)
            state.clear_view()
            due = time.monotonic()
            async with aclosing(self._jobs.follow(job)) as updates:
                async for progress in updates:
                    yield {self._status: render("progress.html", progress=progress)}
                    if (started := time.monotonic()) > due and progress.done and not is_tuning:
                        yield await run_in_threadpool(self._load, job.folder, values)
                        due = time.monotonic() + max(_REDRAW_SECONDS, (time.monotonic() - started) / _REDRAW_SHARE)
            status = notice(_ending(job), "info")
        except HandlerError as error:
            status = notice(error)
        finally:
            state.job = None
        final: Values = {self._status: status}
        if job and job.progress.total and job.folder.exists:
            final |= await run_in_threadpool(self._load, job.folder, values)
        yield final

    def _stop(self, values: Values) -> None:
        if job := values[self._state].job:
            job.stop.set()

    def _load(self, folder: RunFolder, values: Values) -> Values:
        values[self._state].results = results = Results(folder)
        return self._results_view.redraw(values[self._state]) | {
            self._shown: gr.update(visible=True),
            self._runs: gr.update(choices=self._run_store(values).names(), value=results.name),
            self._voting.variant: gr.update(choices=results.set_names, value=results.set_names[-1]),
            self._export_panel.chosen: gr.update(choices=[*results.set_names, PANEL], value=recommend(results).leader),
        }

    def _reopen_run(self, values: Values) -> Values:
        state: EvalState = values[self._state]
        if not values[self._runs]:
            return {self._runs: gr.skip()}
        folder = self._run_store(values).open(values[self._runs])
        if state.results and state.results.folder.path == folder.path:
            return {self._runs: gr.skip()}
        state.clear_view()
        shown = self._load(folder, values)
        return shown | self._form.filled_from(state.shown_results(), values) | {self._status: "", self._runs: gr.skip()}

    def _add_exchange(self, tab: GenerationTab, values: Values) -> Values:
        state: EvalState = values[self._state]
        try:
            self._core.settings.enforce("max_web_outputs", len(state.added) + 1, "added prompts")
            state.added.append(tab.as_case(values))
        except HandlerError as error:
            values[tab.state].error = str(error)
            return tab.redraw(values[tab.state])
        gr.Info(f"Added to the Eval tab's prompts, with the reply as its reference ({len(state.added)} so far).")
        return show_errors_in(self._form.preview, self._form.previewed)(values)


def _ending(job: EvalJob) -> str:
    outcome = job.outcome.result()
    if isinstance(outcome, Tuning):
        return str(outcome)
    if outcome is None or outcome.done < outcome.total:
        return (
            f"Stopped at {job.progress.done:,} of {job.progress.total:,}. What is done is kept; start again to go on."
        )
    return f"Done: {outcome}"
