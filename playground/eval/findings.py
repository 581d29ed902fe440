"""The lower half of the Eval tab: the verdict, the matrix a page at a time, and one prompt's outputs."""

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
            # What they offer changes with the run, so the values are checked against the run instead.
            self.score = gr.Dropdown([], label="Score", allow_custom_value=True, min_width=120)
            self.baseline = gr.Dropdown([], label="Baseline", allow_custom_value=True, min_width=120)
            self._show = gr.Radio(list(get_args(Show)), value="all", label="Show prompts", scale=2, min_width=300)
        self._matrix = view(elem_id="matrix")
        self.case = view(elem_id="case")
        self.inputs = [desk, self.score, self.baseline, self._show]
        self.outputs = [self._overview, self._matrix, self.case, self.score, self.baseline]
        on([self.score.input, self.baseline.input, self._show.input], self._refilter, self.inputs, self.outputs)
        on(self._matrix.select, self._clicked, self.inputs, self.outputs)

    def drawn(self, values: Values) -> Values:
        results = values[self._desk].shown_results()
        score, baseline = self._chosen(values)
        return self._rows(values) | {
            self._overview: overview(results, score, baseline),
            self.score: gr.update(choices=results.manifest.scorers, value=score),
            self.baseline: gr.update(choices=results.set_names, value=baseline),
        }

    def _chosen(self, values: Values) -> tuple[str, str]:
        results = values[self._desk].shown_results()
        score, baseline = values[self.score], values[self.baseline]
        return (
            score if score in results.manifest.scorers else results.manifest.scorers[0],
            baseline if baseline in results.set_names else results.set_names[0],
        )

    def _rows(self, values: Values) -> Values:
        desk: Desk = values[self._desk]
        results, (score, baseline) = desk.shown_results(), self._chosen(values)
        table = results.matrix(score, values[self._show])
        pages = max(1, -(-len(table) // _ROWS_A_PAGE))
        desk.page = min(max(desk.page, 0), pages - 1)
        rows = table.iloc[desk.page * _ROWS_A_PAGE :][:_ROWS_A_PAGE]
        opened = desk.opened_case if desk.opened_case in results.cases else None
        return {
            self._matrix: render(
                "matrix.html", results=results, rows=rows, count=len(table), page=desk.page, pages=pages, opened=opened
            ),
            self.case: side_by_side(results, opened, baseline, in_app=True) if opened else "",
        }

    def _refilter(self, values: Values) -> Any:
        values[self._desk].page = 0
        return self.drawn(values) if values[self._desk].results else gr.skip()

    def _clicked(self, values: Values, click: gr.EventData) -> Any:
        desk: Desk = values[self._desk]
        match click._data:
            case {"action": "open", "case": str(id)}:
                desk.opened_case = id
            case {"action": "previous" | "next" as turn}:
                desk.page += 1 if turn == "next" else -1
        return self._rows(values) if desk.results else gr.skip()
