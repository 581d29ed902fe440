"""The Results view: the decision, the doubts, a plot and a short table, and then one section at a time."""

import math
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, get_args

import gradio as gr
from markupsafe import Markup

from evals.analysis.confidence import automation
from evals.analysis.recommendation import set_to_ship
from evals.analysis.results import Results
from evals.backends import LoadedBackend
from evals.context import EvalContext
from evals.reports import report
from evals.reports.insights import Insights
from evals.types.records import RunSet
from handler_core.errors import HandlerError
from handler_core.settings import Settings
from playground.eval import files, reviewing, voting
from playground.eval.jobs import EvalJobs
from playground.eval.remedies import remedy_button
from playground.eval.run_store import RunVersion, Visitor, recommendation_of, results_of
from playground.eval.selection import Selection
from playground.eval.wording import error_text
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
}
_ACCURACIES = {text: f"{float(text):.0%}" for text in get_args(Selection.model_fields["accuracy"].annotation)}
_ON_THE_COMMAND_LINE = (
    "A model for Ollama, llama.cpp or vLLM is made by the command line's export, from this run's folder."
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
        self.inputs = [self.selection, visitor.key]
        on_download(self.sections.download, self._download, self.inputs, self.section_message)
        decide = show_errors_in(self.section_message, self._decide, error_text)
        on(self.section.like, decide, self.inputs, [self.revision, self.section_message])

    def draw_after(self, restored: Any) -> None:
        changes = [restored, self.selection.change, self.revision.change]
        outputs = [self.top, self._overview, self.sections, self.section]
        on(changes, self._draw, self.inputs, outputs, trigger_mode="always_last")

    def opened(self, name: str) -> Values:
        return {self.selection: packed({"run": name}), self.message: "", self.section_message: ""}

    @property
    def outputs(self) -> list[Any]:
        return [self.selection, self.revision, self.message, self.section_message]

    def shown(self, values: Values) -> tuple[Results, Selection]:
        selection = Selection.read(values[self.selection])
        results = self._visitor.store(values).results(selection.run)
        return results, selection.within(results)

    def chosen(self, values: Values) -> tuple[Results, RunSet]:
        results, selection = self.shown(values)
        leader = recommendation_of(RunVersion.of(results.folder), selection.score).leader
        return results, results.set_named(selection.shown_set(leader))

    def _draw(self, values: Values) -> Values:
        empty = {self._overview: "", self.sections: "", self.section: ""}
        if not (selection := Selection.read(values[self.selection])).run:
            return empty | {self.top: notice("Start a run under New run, or open one under Runs.", "info")}
        try:
            version = RunVersion.of(self._visitor.store(values).open(selection.run))
            results = results_of(version)
            selection = selection.within(results)
            conclusion, overview, leader = _analysis(version, selection.run, selection.score, selection.baseline)
            ids, slices = selection.case_ids(results), [*results.slices(selection.by)] if selection.by else []
        except HandlerError as error:
            return empty | {self.top: notice(error)}
        shared = {"results": results, "selection": selection}
        has_prompt = (results.manifest.spec.get("tune") or {}).get("search") == "recipe"
        sections = {key: title for key, title in _SECTIONS.items() if key != "prompt" or has_prompt}
        tools = {"leader": leader, "columns": results.slice_columns, "slices": slices, "accuracies": _ACCURACIES}
        return {
            self.top: render("conclusion.html", **shared, conclusion=conclusion),
            self._overview: overview,
            self.sections: render(
                "sections.html",
                may_ship=recommendation_of(version, selection.score).may_ship,
                **shared,
                **tools,
                sections=sections,
                count=len(ids),
            ),
            self.section: self._section(version, selection, selection.shown_set(leader), ids),
        }

    def _section(self, version: RunVersion, selection: Selection, chosen: str, ids: list[str]) -> str:
        results, insights = results_of(version), partial(_insights, version, selection.score, chosen)
        match selection.section:
            case "replies":
                return _matrix(results, selection, ids)
            case "prompt":
                return report.insight("prompt", insights(), results)
            case "review":
                return reviewing.card(results, selection, insights()) + report.insight("mistakes", insights(), results)
            case "confidence":
                return _automation(results, selection, chosen) + report.insight("confidence", insights(), results)
            case "votes":
                return voting.ballot(results, selection, version.path in self._jobs.running())
            case "details":
                return _details(version, selection.score, selection.by)
            case "export":
                return notice(_ON_THE_COMMAND_LINE, "info")

    def _decide(self, values: Values, click: gr.EventData) -> Values:
        results, selection = self.shown(values)
        self._visitor.store(values).check_quota(0)
        if "case" in click._data:
            context = EvalContext(LoadedBackend(self._jobs.backend), results.folder)
            reviewing.decide(context, results, selection, click._data)
        else:
            voting.cast(results, selection, click._data)
        return {self.revision: packed(RunVersion.of(results.folder).stamp)}

    def _download(self, values: Values, click: Any) -> tuple[Path, str]:
        (results, selection), chosen = self.shown(values), self.chosen(values)[1].name
        if click.get("action") == "export":
            if not selection.chosen:
                set_to_ship(results, selection.score)
            return files.export(results, selection, chosen, self._settings)
        return files.download(results, selection, chosen, str(click.get("action")))


@lru_cache(maxsize=16)
def _analysis(version: RunVersion, name: str, score: str, baseline: str) -> tuple[Markup, str, str]:
    """All that the sections leave as it is."""
    results, recommendation = results_of(version), recommendation_of(version, score)
    conclusion = report.conclusion(results, recommendation, partial(remedy_button, name))
    return Markup(conclusion), report.overview(results, score, baseline), recommendation.leader


@lru_cache(maxsize=4)
def _insights(version: RunVersion, score: str, name: str) -> Insights:
    return Insights(results_of(version), score, name)


@lru_cache(maxsize=4)
def _details(version: RunVersion, score: str, by: str) -> str:
    return report.details(results_of(version), score, by or None)


def _automation(results: Results, selection: Selection, name: str) -> str:
    try:
        return notice(automation(results, name, selection.score, float(selection.accuracy)).message, "info")
    except HandlerError as error:
        return notice(f"Automating answers {error.message}", "info")


def _matrix(results: Results, selection: Selection, ids: list[str]) -> str:
    pages = max(1, math.ceil(len(ids) / _ROWS_PER_PAGE))
    page = min(max(selection.page, 0), pages - 1)
    shown = ids[page * _ROWS_PER_PAGE :][:_ROWS_PER_PAGE]
    opened = selection.opened in shown and report.side_by_side(
        results, selection.opened, selection.baseline, in_app=True
    )
    return render(
        "matrix.html",
        results=results,
        selection=selection,
        names=sorted(results.set_names, key=lambda name: name != selection.baseline)[:_MAX_SETS_SHOWN],
        scores=results.all_scores(selection.score).loc[shown],
        opened=Markup(opened or ""),
        page=page,
        pages=pages,
    )
