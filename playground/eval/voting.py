"""Blind voting between two sets of the open run."""

from functools import partial

import gradio as gr

from evals.analysis.voting import next_pair, tallies
from playground.eval.results_view import ResultsView
from playground.eval.state import EvalState, show_errors_in
from playground.widgets import Values, on, render, view


class Voting:
    def __init__(self, state: gr.State, results_view: ResultsView) -> None:
        self._state, self._results_view = state, results_view
        with gr.Accordion("Vote blind, where there is no reference", open=False):
            with gr.Row(equal_height=True):
                self.variant = gr.Dropdown([], label="Compare the baseline with", allow_custom_value=True, scale=2)
                start = gr.Button("Show a pair", size="md")
            self._pair_view = view(elem_id="pair")
            with gr.Row(elem_classes="buttons"):
                buttons = {
                    side: gr.Button(label, size="md", min_width=90)
                    for side, label in ((0, "A is better"), (None, "Tie"), (1, "B is better"))
                }
        inputs, outputs = [self.variant, state], [self._pair_view, *results_view.outputs]
        on(start.click, show_errors_in(self._pair_view, self._next), inputs, outputs)
        for side, button in buttons.items():
            on(
                button.click,
                show_errors_in(self._pair_view, partial(self._vote, side)),
                inputs,
                outputs,
                trigger_mode="once",
            )

    def _next(self, values: Values) -> Values:
        state: EvalState = values[self._state]
        results = state.shown_results()
        state.pair = next_pair(
            results, results.set_named(state.baseline).name, results.set_named(values[self.variant]).name
        )
        case = state.pair and results.as_sent(state.pair.case_id, state.baseline)
        return {self._pair_view: render("vote.html", pair=state.pair, case=case, tallies=tallies(results))}

    def _vote(self, side: int | None, values: Values) -> Values:
        state: EvalState = values[self._state]
        folder = state.shown_results().folder
        if state.pair:
            folder.append(folder.votes_file, state.pair.model_copy(update={"winner": side}))
        return self._next(values) | self._results_view.redraw(state)
