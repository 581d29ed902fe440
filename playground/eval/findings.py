"""The lower half of the Eval tab: the verdict, the matrix a page at a time, and one prompt's outputs."""

import math
from typing import Any, get_args

import gradio as gr

from evals.analysis.report import overview, side_by_side
from evals.analysis.results import Show
from playground.eval.desk import Desk
from playground.widgets import Values, on, render, view

_ROWS_A_PAGE = 15


class Findings:
    def __init__(self, desk: gr.State) -> None:
        self._desk = desk
        self._overview = view()
        with gr.Row():
            # What they offer changes with the run, so their values are checked against the run instead.
            self._score = gr.Dropdown([], label="Score", allow_custom_value=True, min_width=120)
            self._baseline = gr.Dropdown([], label="Baseline", allow_custom_value=True, min_width=120)
            self._show = gr.Radio(list(get_args(Show)), value="all", label="Show prompts", scale=2, min_width=300)
        self._matrix = view(elem_id="matrix")
        self.case = view(elem_id="case")
        self.outputs = [self._overview, self._matrix, self.case, self._score, self._baseline]
        filters = [self._score, self._baseline, self._show]
        on([each.input for each in filters], self._refilter, [desk, *filters], self.outputs)
        on(self._matrix.select, self._clicked, [desk], self.outputs)

    def drawn(self, desk: Desk) -> Values:
        results = desk.shown_results()
        desk.score = desk.score if desk.score in results.manifest.scorers else results.score_named(None)
        desk.baseline = desk.baseline if desk.baseline in results.set_names else results.set_names[0]
        return self._rows(desk) | {
            self._overview: overview(results, desk.score, desk.baseline),
            self._score: gr.update(choices=results.manifest.scorers, value=desk.score),
            self._baseline: gr.update(choices=results.set_names, value=desk.baseline),
        }

    def _rows(self, desk: Desk) -> Values:
        results = desk.shown_results()
        table = results.matrix(results.score_named(desk.score), desk.show)
        pages = max(1, math.ceil(len(table) / _ROWS_A_PAGE))
        desk.page = min(max(desk.page, 0), pages - 1)
        rows = table.iloc[desk.page * _ROWS_A_PAGE :][:_ROWS_A_PAGE]
        opened = desk.opened_case if desk.opened_case in results.cases else None
        place = {"count": len(table), "page": desk.page, "pages": pages, "opened": opened}
        return {
            self._matrix: render("matrix.html", results=results, rows=rows, **place),
            self.case: side_by_side(results, opened, desk.baseline, in_app=True) if opened else "",
        }

    def _refilter(self, values: Values) -> Any:
        desk: Desk = values[self._desk]
        desk.score, desk.baseline, desk.show = (values[each] for each in (self._score, self._baseline, self._show))
        desk.page = 0
        return self.drawn(desk) if desk.results else gr.skip()

    def _clicked(self, values: Values, click: gr.EventData) -> Any:
        desk: Desk = values[self._desk]
        match click._data:
            case {"action": "open", "case": str(id)}:
                desk.opened_case = id
            case {"action": "previous" | "next" as turn}:
                desk.page += 1 if turn == "next" else -1
        return self._rows(desk) if desk.results else gr.skip()
