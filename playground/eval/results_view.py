"""The Results view: the decision, the doubts, a plot and a short table, and then one section at a time."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from evals.analysis import Report, automation
from evals.backends import LoadedBackend
from evals.context import EvalContext
from evals.export import ExportSpec, choose
from evals.reports import render_part, side_by_side
from evals.runs.stored import StoredRun
from evals.types import Note, RunSet
from handler_core.errors import HandlerError
from handler_core.settings import Settings
from playground.eval import applying, files, reviewing, voting
from playground.eval.accuracies import Accuracies, best_accuracy
from playground.eval.jobs import EvalJobs
from playground.eval.remedies import remedy_button
from playground.eval.run_store import RunVersion, Visitor, report_of, run_of
from playground.eval.selection import Selection
from playground.eval.wording import as_control, error_text
from playground.exporting import targets_on_offer
from playground.widgets import Values, notice, on, on_download, packed, render, show_errors_in, stored, view

_ROWS_PER_PAGE = 15
_MAX_SETS_SHOWN = 24  # side by side in the matrix
_SECTIONS = {
    "replies": "Replies",
    "prompt": "The prompt found",
    "review": "Failures and review",
    "confidence": "Confidence",
    "votes": "Votes",
    "details": "All figures",
    "export": "Use and export",
    "apply": "Apply to new rows",
}
_ON_GGUF = (
    "A GGUF takes minutes: each type answers the run's rows. A model folder is made by the command line's export."
)
_ON_THE_COMMAND_LINE = (
    "A GGUF for Ollama or llama.cpp is offered here where llama.cpp is installed, and the app is not public. "
    "The command line's export also makes a model folder."
)


class ResultsView:
    def __init__(self, settings: Settings, jobs: EvalJobs, visitor: Visitor) -> None:
        self._settings, self._jobs, self._visitor = settings, jobs, visitor
        self.selection = stored({}, "selection.js")
        self.revision = stored("")  # changes when the run has
        self.status = view(elem_id="eval-status")
        self.top = view(elem_id="conclusion")
        self.message = view(elem_id="results-message")
        self._overview = view(elem_id="overview")
        self.sections = view(elem_id="sections")
        self.section_message = view(elem_id="section-message")
        self.section = view(elem_id="section")
        self._apply = applying.ApplyView(settings, jobs, visitor, self.selection, self.shown)
        self.inputs = [self.selection, visitor.key]
        on_download(self.sections.download, self._download, self.inputs, self.section_message)
        decide = show_errors_in(self.section_message, self._decide, error_text)
        on([self.section.like, self.section_message.like], decide, self.inputs, [self.revision, self.section_message])

    def draw_after(self, restored: Any) -> None:
        changes = [restored, self.selection.change, self.revision.change]
        outputs = [self.top, self._overview, self.sections, self.section, self._apply.box]
        on(changes, self._draw, self.inputs, outputs, trigger_mode="always_last")

    def opened(self, name: str) -> Values:
        return {
            self.selection: packed({"run": name}),
            self.message: "",
            self.section_message: "",
        } | self._apply.cleared()

    @property
    def outputs(self) -> list[Any]:
        return [self.selection, self.revision, self.message, self.section_message, *self._apply.cleared()]

    def shown(self, values: Values) -> tuple[StoredRun, Selection]:
        selection = Selection.read(values[self.selection])
        run = self._visitor.store(values).run(selection.run)
        selection = selection.within(run)
        return run, selection.model_copy(update={"accuracy": _accuracies(run, selection).chosen})

    def chosen(self, values: Values) -> tuple[StoredRun, RunSet]:
        run, selection = self.shown(values)
        return run, run.set_named(_report(run, selection).set)

    def to_export(self, values: Values, target: str = "") -> tuple[ExportSpec, list[Note]]:
        """Return the set on screen as an export. With a `target`, it is taken even where the run ships none."""
        run, selection = self.shown(values)
        name = _report(run, selection).set
        accuracy = float(selection.accuracy) if selection.abstains else None
        return choose(run, target or selection.target, name if target else selection.chosen, selection.score, accuracy)

    def _draw(self, values: Values) -> Values:
        empty = {self._overview: "", self.sections: "", self.section: "", self._apply.box: gr.Column(visible=False)}
        if not (selection := Selection.read(values[self.selection])).run:
            return empty | {self.top: notice("Start a run under New run, or open one under Runs.", "info")}
        try:
            version = RunVersion.of(self._visitor.store(values).open(selection.run))
            run = run_of(version)
            selection = selection.within(run)
            report = _report(run, selection)
            ids, slices = selection.case_ids(run), [*run.slices(selection.by)] if selection.by else []
        except HandlerError as error:
            return empty | {self.top: notice(error)}
        accuracies = _accuracies(run, selection)
        selection = selection.model_copy(update={"accuracy": accuracies.chosen})
        shared = {"run": run, "selection": selection}
        has_prompt = run.manifest.search == "recipe"
        conclusion = Markup(render_part("recommendation", report, as_control, partial(remedy_button, selection.run)))
        sections = {key: title for key, title in _SECTIONS.items() if key != "prompt" or has_prompt}
        tools = {"report": report, "columns": run.slice_columns, "slices": slices, "accuracies": accuracies.labels}
        return {
            self.top: render("conclusion.html", **shared, conclusion=conclusion),
            self._overview: render_part("overview", report, as_control),
            self.sections: render(
                "sections.html",
                **shared,
                **tools,
                sections=sections,
                count=len(ids),
                targets=targets_on_offer(self._settings),
            ),
            self.section: self._section(run, report, selection, ids),
            self._apply.box: gr.Column(visible=selection.section == "apply"),
        }

    def _section(self, run: StoredRun, report: Report, selection: Selection, ids: list[str]) -> str:
        match selection.section:
            case "replies":
                return _matrix(run, selection, ids)
            case "review":
                return reviewing.card(run, selection, report) + render_part("mistakes", report, as_control)
            case "confidence":
                return _automation(run, selection, report.set) + render_part("confidence", report, as_control)
            case "votes":
                return voting.ballot(run, selection, run.folder.path in self._jobs.running())
            case "prompt" | "details":
                return render_part(selection.section, report, as_control)
            case "apply":
                return applying.prediction(run, selection)
            case "export":
                return notice(_ON_GGUF if "gguf" in targets_on_offer(self._settings) else _ON_THE_COMMAND_LINE, "info")

    def _decide(self, values: Values, click: gr.EventData) -> Values:
        run, selection = self.shown(values)
        self._visitor.store(values).check_quota(0)
        question = ""
        if "case" in click._data:
            context = EvalContext(LoadedBackend(self._jobs.backend), run.folder)
            question = reviewing.decide(context, run, selection, click._data)
        else:
            voting.cast(run, selection, click._data)
        return {self.revision: packed(RunVersion.of(run.folder).stamp), self.section_message: question}

    def _download(self, values: Values, click: Any) -> tuple[Path, str]:
        run, selection = self.shown(values)
        if click.get("action") == "export":
            return files.export(*self.to_export(values), selection.target, self._settings)
        return files.download(run, _report(run, selection), selection, str(click.get("action")))


def _report(run: StoredRun, selection: Selection) -> Report:
    return report_of(RunVersion.of(run.folder), selection.score, selection.baseline, selection.by, selection.named_set)


def _accuracies(run: StoredRun, selection: Selection) -> Accuracies:
    best = None
    if selection.section in ("confidence", "export", "apply"):
        best = best_accuracy(run, _report(run, selection).set, selection.score)
    return Accuracies.of(selection.accuracy, best)


def _automation(run: StoredRun, selection: Selection, name: str) -> str:
    try:
        return notice(automation(run, name, selection.score, float(selection.accuracy)).message, "info")
    except HandlerError as error:
        return notice(f"Automating answers {error.message}", "info")


def _matrix(run: StoredRun, selection: Selection, ids: list[str]) -> str:
    pages = max(1, math.ceil(len(ids) / _ROWS_PER_PAGE))
    page = min(max(selection.page, 0), pages - 1)
    shown = ids[page * _ROWS_PER_PAGE :][:_ROWS_PER_PAGE]
    opened = selection.opened in shown and side_by_side(run, selection.opened, selection.baseline, in_app=True)
    return render(
        "matrix.html",
        run=run,
        selection=selection,
        names=sorted(run.set_names, key=lambda name: name != selection.baseline)[:_MAX_SETS_SHOWN],
        scores=run.all_scores(selection.score).loc[shown],
        opened=Markup(opened or ""),
        page=page,
        pages=pages,
    )
