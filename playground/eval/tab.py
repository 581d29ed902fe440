"""The Eval tab: puts its parts together, and runs, tunes and reopens."""

import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import gradio as gr
from starlette.concurrency import run_in_threadpool

from evals.analysis.results import Results
from evals.folder import RunFolder
from evals.planning import Plan, parameters_of
from evals.running import Workbench, run
from evals.tuning import DEFAULT_SPACE, Tuning, parse_space, tune
from handler_core.core import Core
from handler_core.errors import HandlerError, RequestError
from playground.eval.ballots import Ballots
from playground.eval.desk import Desk, reporting_to
from playground.eval.findings import Findings
from playground.eval.form import Form
from playground.eval.jobs import Job, Jobs
from playground.eval.shelf import Shelf
from playground.eval.takeaway import PANEL, Takeaway
from playground.panel import Panel
from playground.widgets import Values, notice, on, render, view
from playground.workspace import Workspace

_REDRAW_SECONDS = 2
_REDRAW_SHARE = 0.05  # of the time, at most, goes into redrawing a large run


class EvalTab:
    def __init__(self, core: Core, panel: Panel, jobs: Jobs, page: gr.Blocks, visitor: gr.BrowserState) -> None:
        self._visitor = visitor
        self._core, self._panel, self._jobs = core, panel, jobs
        with gr.Tab("Eval", id="Eval", elem_id="eval", render_children=True):
            self._desk = desk = gr.State(Desk())
            self._form = form = Form(core, panel, desk)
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
                self._findings = Findings(desk)
                self._ballots = Ballots(desk, self._findings)
            self._takeaway = Takeaway(desk, panel, jobs.backend, is_public=core.settings.is_public)

        inputs = [self._visitor, *form.inputs]
        outputs = [
            self._status,
            self._runs,
            self._shown,
            self._ballots.rival,
            self._takeaway.chosen,
            *self._findings.outputs,
        ]
        on(start.click, partial(self._follow, self._running), inputs, outputs)
        on(search.click, partial(self._follow, self._tuning), [*inputs, self._space, self._budget], outputs)
        on(stop.click, self._stop, [desk], [])
        on(
            self._runs.input,
            reporting_to(self._status, self._reopen_run),
            [*inputs, self._runs],
            [*outputs, *form.outputs],
        )
        on(page.load, self._welcome, [self._visitor], [self._visitor, self._runs])

    def link(self, tabs: gr.Tabs, chat: Workspace, completion: Workspace, continuation: Workspace) -> None:
        """Exchanges come here from the other tabs, and outputs go there."""
        spaces = (chat, completion, continuation)
        for space in spaces:
            inputs = [space.state, *space.fields, *self._form.prompt_inputs]
            on(space.to_eval.click, partial(self._add_exchange, space), inputs, [self._form.preview, *space.outputs])

        def reopen(values: Values, click: gr.EventData) -> Values:
            results, wanted = values[self._desk].shown_results(), click._data
            places = {(each.set, str(each.repeat)): each for each in results.by_case.get(str(wanted.get("case")), ())}
            if not (output := places.get((str(wanted.get("set")), str(wanted.get("repeat"))))):
                raise RequestError("That output is no longer part of the run.")
            case, chosen = results.cases[output.case_id], results.set_named(output.set)
            space = completion if case.messages is None else continuation if case.prefill else chat
            parameters = self._panel.show(
                results.manifest.model.defaults, parameters_of(case, chosen), {"seed": output.seed}
            )
            return (
                space.load(values[space.state], case.to_send(chosen.system))
                | parameters
                | {tabs: gr.Tabs(selected=space.title)}
            )

        outputs = [tabs, self._status, *self._panel.components, *(each for space in spaces for each in space.outputs)]
        on(
            self._findings.case.select,
            reporting_to(self._status, reopen),
            [self._desk, *(space.state for space in spaces)],
            outputs,
        )

    def _shelf(self, values: Values) -> Shelf:
        return Shelf(self._core.settings, values[self._visitor])

    def _welcome(self, values: Values) -> Values:
        visitor = values[self._visitor] or secrets.token_hex(16)
        return {
            self._visitor: visitor,
            self._runs: gr.update(choices=Shelf(self._core.settings, visitor).names(), value=None),
        }

    def _running(self, plan: Plan, name: str, values: Values) -> tuple[Callable[[Workbench], Any], str]:
        return partial(run, plan), name

    def _tuning(self, plan: Plan, name: str, values: Values) -> tuple[Callable[[Workbench], Any], str]:
        space = parse_space([line for line in (values[self._space] or "").split("\n") if line.strip()])
        return lambda bench: tune(plan, bench, max(values[self._budget] or 0, 1), space), f"{name}-tuned"

    def _job(self, kind: Callable[..., Any], values: Values) -> Job[Any]:
        plan, scoring, name = self._form.plan(values)
        work, name = kind(plan, name, values)
        shelf = self._shelf(values)
        return Job(shelf.place(name), scoring, work, shelf.check_quota)

    async def _follow(self, kind: Callable[..., Any], values: Values) -> AsyncIterator[Values]:
        desk: Desk = values[self._desk]
        if desk.job:
            yield {self._status: notice("An eval is running already. Wait, or press Stop.")}
            return
        job = None
        try:
            desk.job = job = await run_in_threadpool(self._job, kind, values)
            desk.clear_view()
            due = time.monotonic()
            async with aclosing(self._jobs.follow(job)) as updates:
                async for progress in updates:
                    yield {self._status: render("progress.html", progress=progress)}
                    if (started := time.monotonic()) > due and progress.done and kind == self._running:
                        yield await run_in_threadpool(self._load, job.folder, values)
                        due = time.monotonic() + max(_REDRAW_SECONDS, (time.monotonic() - started) / _REDRAW_SHARE)
            status = notice(_ending(job), "info")
        except HandlerError as error:
            status = notice(error)
        finally:
            desk.job = None
        final: Values = {self._status: status}
        if job and job.progress.total and job.folder.exists:
            final |= await run_in_threadpool(self._load, job.folder, values)
        yield final

    def _stop(self, values: Values) -> None:
        if job := values[self._desk].job:
            job.stop.set()

    def _load(self, folder: RunFolder, values: Values) -> Values:
        values[self._desk].results = results = Results(folder)
        return self._findings.drawn(values[self._desk]) | {
            self._shown: gr.update(visible=True),
            self._runs: gr.update(choices=self._shelf(values).names(), value=results.name),
            self._ballots.rival: gr.update(choices=results.set_names, value=results.set_names[-1]),
            self._takeaway.chosen: gr.update(choices=[*results.set_names, PANEL], value=results.best_set().name),
        }

    def _reopen_run(self, values: Values) -> Values:
        desk: Desk = values[self._desk]
        if not values[self._runs]:
            return {self._runs: gr.skip()}
        folder = self._shelf(values).open(values[self._runs])
        if desk.results and desk.results.folder.path == folder.path:
            return {self._runs: gr.skip()}
        desk.clear_view()
        shown = self._load(folder, values)
        return shown | self._form.filled_from(desk.shown_results(), values) | {self._status: "", self._runs: gr.skip()}

    def _add_exchange(self, space: Workspace, values: Values) -> Values:
        desk: Desk = values[self._desk]
        try:
            self._core.settings.enforce("max_web_outputs", len(desk.added) + 1, "added prompts")
            desk.added.append(space.as_case(values))
        except HandlerError as error:
            values[space.state].error = str(error)
            return space.drawn(values[space.state])
        gr.Info(f"Added to the Eval tab's prompts, with the reply as its reference ({len(desk.added)} so far).")
        return reporting_to(self._form.preview, self._form.previewed)(values)


def _ending(job: Job[Any]) -> str:
    outcome = job.outcome.result()
    if isinstance(outcome, Tuning):
        return str(outcome)
    if outcome is None or outcome.done < outcome.total:
        return (
            f"Stopped at {job.progress.done:,} of {job.progress.total:,}. What is done is kept; start again to go on."
        )
    return f"Done: {outcome}"
