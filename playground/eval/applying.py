"""The section "Apply" of the Results view: upload a table, watch it being answered, and download it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from itertools import accumulate
from pathlib import Path

import gradio as gr
from starlette.concurrency import run_in_threadpool

from evals.apply import Application, Choice, apply_to_file, choose
from evals.context import EvalContext
from evals.runs.stored import StoredRun
from evals.types import Note, Progress, Spec
from handler_core.errors import HandlerError
from handler_core.prompts import characters_in
from handler_core.settings import Settings
from playground.eval.jobs import OUTPUT_BYTES, EvalJob, EvalJobs
from playground.eval.run_store import Visitor
from playground.eval.selection import Selection
from playground.eval.wording import LABELS, as_control, error_text
from playground.widgets import Values, new_download, notice, on, render, view

_FORMATS = {"CSV": ".csv", "xlsx": ".xlsx", "JSONL": ".jsonl", "Parquet": ".parquet"}
_READING = ("prompt_field", "columns", "split", "encoding")
_STOPPED = "Stopped. What was finished is kept, so Apply goes on from there."

Shown = Callable[[Values], tuple[StoredRun, Selection]]


def prediction(run: StoredRun, selection: Selection) -> str:
    """Render what the run predicts of the chosen sets. Its findings stand at the top of the page."""
    try:
        return _notices([note for note in _choice(run, selection).notes if note.kind == "conclusion"])
    except HandlerError as error:
        return notice(error_text(error))


class ApplyView:
    def __init__(self, settings: Settings, jobs: EvalJobs, visitor: Visitor, selection: gr.HTML, shown: Shown) -> None:
        self._settings, self._jobs, self._visitor, self._shown = settings, jobs, visitor, shown
        with gr.Column(visible=False, elem_id="apply") as self.box:
            self._file = gr.File(label="The new rows: CSV, xlsx, JSONL or Parquet", height=130, elem_id="new-rows")
            with gr.Accordion("More about reading the new rows", open=False), gr.Row(variant="compact"):
                self._reading = {name: gr.Textbox(label=LABELS[name], min_width=160) for name in _READING}
            with gr.Row(equal_height=True):
                self._format = gr.Radio([*_FORMATS], value="CSV", label="Save as", scale=3)
                button = gr.Button("Apply", variant="primary", scale=1)
            self._status = view(elem_id="apply-status")
            self._answered = gr.File(label="The table with its answers", visible=False, elem_id="answered")
        shown_by = [selection, visitor.key]
        inputs = [*shown_by, self._file, self._format, *self._reading.values()]
        on(button.click, self._apply, inputs, [self._status, self._answered], trigger_mode="once")
        on([self._file.upload, self._file.clear], lambda values: self.cleared(), [self._format], self.cleared())
        on(self._status.select, self._stop, shown_by, [])

    def cleared(self) -> Values:
        return {self._status: "", self._answered: gr.update(value=None, visible=False)}

    async def _apply(self, values: Values) -> AsyncIterator[Values]:
        """Follow the work to its end. Leaving the page stops it, and loses no reply."""
        notes: list[Note] = []
        yield self.cleared()
        if not values[self._file]:
            yield {self._status: notice("Upload the new rows first.")}
            return
        try:
            job, out = await run_in_threadpool(self._start, values, notes)
            async with aclosing(job.follow()) as watched:
                async for progress in watched:
                    yield {self._status: _progress_line(progress) + _notices(notes)}
            await asyncio.wrap_future(job.outcome)
        except HandlerError as error:
            yield {self._status: _notices(notes) + notice(error_text(error))}
            return
        if out.exists():
            yield {self._status: _notices(notes), self._answered: gr.File(str(out), visible=True)}
        else:
            yield {self._status: notice(_STOPPED, "info")}

    def _start(self, values: Values, notes: list[Note]) -> tuple[EvalJob, Path]:
        (run, selection), source = self._shown(values), Path(values[self._file])
        choice, limits = _choice(run, selection), self._settings.for_uploads()
        stated = {name: (values[field] or "").strip() or None for name, field in self._reading.items()}
        spec = Spec.of(stated, {"limit": limits.max_web_outputs + 1})  # one row too many is enough to refuse a file
        out = new_download(f"{source.stem[:50]}-answered{_FORMATS[values[self._format]]}")
        job = EvalJob(run.folder, self._visitor.store(values).check_quota)

        def work(context: EvalContext) -> None:
            with Application(choice, spec, limits, notes.append) as application:
                notes.extend(apply_to_file(application, source, out, context, lambda: self._check(application, job)))

        self._jobs.launch(job, work)
        return job, out

    def _check(self, application: Application, job: EvalJob) -> None:
        """Hold a table to the limits of an eval from the web."""
        outputs = len(application.values) * len(application.choice.sets)
        self._settings.enforce("max_web_outputs", outputs, "rows times sets, at least")
        job.check_quota(OUTPUT_BYTES * outputs)
        for characters in accumulate(map(characters_in, application.prompts())):
            self._settings.enforce("max_web_chars", characters, "characters in all prompts")

    def _stop(self, values: Values) -> None:
        with suppress(HandlerError):  # the run has gone
            if job := self._jobs.running().get(self._shown(values)[0].folder.path):
                job.stop.set()


def _choice(run: StoredRun, selection: Selection) -> Choice:
    accuracy = float(selection.accuracy) if selection.abstains or selection.fallback else None
    return choose(run, selection.chosen or None, accuracy, selection.fallback or None, selection.score)


def _progress_line(progress: Progress) -> str:
    return render("status.html", name="", line={"progress": progress})


def _notices(notes: list[Note]) -> str:
    return "".join(notice(note.worded(as_control), "warning" if note.is_finding else "info") for note in notes)
