"""The results of a run: the verdict, the matrix a page at a time, and one prompt's outputs."""

import math
from typing import Any, get_args

import gradio as gr

from evals.analysis.report import conclusion, side_by_side, tables
from evals.analysis.results import Show
from playground.eval.state import EvalState
from playground.widgets import Values, on, render, view

_ROWS_PER_PAGE = 15


class ResultsView:
    def __init__(self, state: gr.State) -> None:
        self._state = state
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
        on([each.input for each in filters], self._refilter, [state, *filters], self.outputs)
        on(self._matrix.select, self._clicked, [state], self.outputs)

    def redraw(self, state: EvalState) -> Values:
        results = state.shown_results()
        state.score = state.score if state.score in results.manifest.scorers else results.score_named(None)
        state.baseline = state.baseline if state.baseline in results.set_names else results.set_names[0]
        return self._rows(state) | {
            self._overview: conclusion(results, state.score) + tables(results, state.score, state.baseline),
            self._score: gr.update(choices=results.manifest.scorers, value=state.score),
            self._baseline: gr.update(choices=results.set_names, value=state.baseline),
        }

    def _rows(self, state: EvalState) -> Values:
        results = state.shown_results()
        table = results.matrix(results.score_named(state.score), state.show)
        pages = max(1, math.ceil(len(table) / _ROWS_PER_PAGE))
        state.page = min(max(state.page, 0), pages - 1)
        rows = table.iloc[state.page * _ROWS_PER_PAGE :][:_ROWS_PER_PAGE]
        opened = state.opened_case if state.opened_case in results.cases else None
        place = {"count": len(table), "page": state.page, "pages": pages, "opened": opened}
        return {
            self._matrix: render("matrix.html", results=results, rows=rows, **place),
            self.case: side_by_side(results, opened, state.baseline, in_app=True) if opened else "",
        }

    def _refilter(self, values: Values) -> Any:
        state: EvalState = values[self._state]
        state.score, state.baseline, state.show = (values[each] for each in (self._score, self._baseline, self._show))
        state.page = 0
        return self.redraw(state) if state.results else gr.skip()

    def _clicked(self, values: Values, click: gr.EventData) -> Any:
        state: EvalState = values[self._state]
        match click._data:
            case {"action": "open", "case": str(id)}:
                state.opened_case = id
            case {"action": "previous" | "next" as turn}:
                state.page += 1 if turn == "next" else -1
        return self._rows(state) if state.results else gr.skip()
