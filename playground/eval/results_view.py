"""The Results view: the recommendation, the tables, and the replies a page at a time."""

import math
from functools import lru_cache
from pathlib import Path
from typing import Any

import gradio as gr
from markupsafe import Markup

from evals.analysis.recommendation import findings_on
from evals.analysis.results import Results
from evals.analysis.voting import preference_pairs
from evals.export import TARGETS, ExportSpec
from evals.reports import downloads, report
from evals.store.folder import explained
from evals.types.records import RunSet
from handler_core.errors import HandlerError, RequestError
from handler_core.settings import Settings
from playground.eval import voting
from playground.eval.jobs import EvalJobs
from playground.eval.run_store import RunVersion, Visitor, recommendation_of, results_of
from playground.eval.selection import Selection
from playground.exporting import exported
from playground.widgets import (
    Values,
    new_download,
    notice,
    on,
    on_download,
    packed,
    render,
    show_errors_in,
    stored,
    view,
)

_ROWS_PER_PAGE = 15
_MAX_SETS_SHOWN = 24  # side by side in the matrix


class ResultsView:
    def __init__(self, settings: Settings, jobs: EvalJobs, visitor: Visitor) -> None:
        self._settings, self._jobs, self._visitor = settings, jobs, visitor
        self.selection = stored({}, "selection.js")
        self.revision = stored("")  # changes when the run has
        self.status = view(elem_id="eval-status")
        self.top = view(elem_id="conclusion")
        self.message = view(elem_id="results-message")
        self._tables = view(elem_id="tables")
        self._filters = view(elem_id="filters")
        self._filter_message = view(elem_id="filter-message")
        self.replies = view(elem_id="matrix")
        self.inputs = [self.selection, visitor.key]
        on_download(self.top.download, self._export, self.inputs, self.message)
        on_download(self._filters.download, self._download, self.inputs, self._filter_message)
        vote = show_errors_in(self._filter_message, self._vote)
        on(self.replies.like, vote, self.inputs, [self.revision, self._filter_message])

    def draw_after(self, restored: Any) -> None:
        changes = [restored, self.selection.change, self.revision.change]
        on(
            changes,
            self._draw,
            self.inputs,
            [self.top, self._tables, self._filters, self.replies],
            trigger_mode="always_last",
        )

    def opened(self, name: str) -> Values:
        return {self.selection: packed({"run": name}), self.message: "", self._filter_message: ""}

    @property
    def outputs(self) -> list[Any]:
        return [self.selection, self.revision, self.message, self._filter_message]

    def shown(self, values: Values) -> tuple[Results, Selection]:
        selection = Selection.read(values[self.selection])
        results = self._visitor.store(values).results(selection.run)
        return results, selection.within(results)

    def chosen(self, values: Values) -> tuple[Results, RunSet]:
        results, selection = self.shown(values)
        return results, results.set_named(
            selection.chosen or recommendation_of(RunVersion.of(results.folder), selection.score).leader
        )

    def _draw(self, values: Values) -> Values:
        empty = {self._tables: "", self._filters: "", self.replies: ""}
        if not (selection := Selection.read(values[self.selection])).run:
            return empty | {self.top: notice("Start a run under New run, or open one under Runs.", "info")}
        try:
            version = RunVersion.of(self._visitor.store(values).open(selection.run))
            results = results_of(version)
            selection = selection.within(results)
            conclusion, tables, leader, columns = _analysis(
                version, selection.run, selection.score, selection.baseline, selection.by
            )
            ids = selection.case_ids(results)
        except HandlerError as error:
            return empty | {self.top: notice(error)}
        shared = {"results": results, "selection": selection}
        slices = [*results.slices(selection.by)] if selection.by else []
        is_running = version.path in self._jobs.running()
        return {
            self.top: render(
                "conclusion.html", **shared, conclusion=conclusion, leader=leader, targets=TARGETS, columns=columns
            ),
            self._tables: tables,
            self._filters: render("filters.html", **shared, slices=slices, count=len(ids)),
            self.replies: voting.ballot(results, selection, is_running)
            if selection.rival
            else _matrix(results, selection, ids),
        }

    def _vote(self, values: Values, click: gr.EventData) -> Values:
        results, selection = self.shown(values)
        voting.cast(results, selection, click._data)
        return {self.revision: packed(RunVersion.of(results.folder).stamp)}

    def _export(self, values: Values, click: object) -> tuple[Path, str]:
        results, chosen = self.chosen(values)
        target = Selection.read(values[self.selection]).target
        file, notes = exported(ExportSpec.of(results, chosen.name), target, self._settings)
        findings = [finding.message for finding in findings_on(results, chosen.name, self.shown(values)[1].score)]
        return file, "\n".join([f"Exported the set {chosen.name}.", notes, *findings]).strip()

    def _download(self, values: Values, click: Any) -> tuple[Path, str]:
        results, selection = self.shown(values)
        name, ids = click.get("action"), selection.case_ids(results)
        if name == "preferences.jsonl" and not any(preference_pairs(results)):
            raise RequestError("No vote has preferred a reply yet, so preferences.jsonl would be empty.")
        if name in ("results.csv", "results.jsonl") and not results.only(ids).outputs:
            raise RequestError("No output passes the filters, so the file would be empty.")
        writers = {
            "report.html": lambda file: downloads.write_report(
                results, file, selection.score, selection.baseline, selection.by, ids
            ),
            "results.csv": lambda file: downloads.write_csv(results.only(ids), file, selection.score),
            "results.jsonl": lambda file: downloads.write_jsonl(results.only(ids), file),
            "preferences.jsonl": lambda file: downloads.write_preferences(results, file),
        }
        if name not in writers:
            raise RequestError("There is no such download.")
        with explained(Path("the downloads")):
            writers[name](file := new_download(name))
        if len(ids) == len(results.cases):
            return file, ""
        if name == "preferences.jsonl":
            return file, f"{name} holds all votes, whatever the filters."
        return file, f"{name} lists the {len(ids):,} of {len(results.cases):,} prompts that pass the filters."


@lru_cache(maxsize=16)
def _analysis(version: RunVersion, name: str, score: str, baseline: str, by: str) -> tuple[Markup, str, str, list[str]]:
    """All that the matrix's filters leave as it is."""
    results, recommendation = results_of(version), recommendation_of(version, score)
    conclusion, tables = (
        report.conclusion(results, recommendation, name),
        report.tables(results, score, baseline, by or None),
    )
    return Markup(conclusion), tables, recommendation.leader, results.slice_columns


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
        scores=results.per_case(selection.score).loc[shown],
        opened=Markup(opened or ""),
        page=page,
        pages=pages,
    )
