"""Blind voting between two sets of the open run."""

from functools import partial

import gradio as gr

from evals.voting import next_ballot, tallies
from playground.eval.desk import Desk, reporting_to
from playground.eval.findings import Findings
from playground.widgets import Values, on, render, view


class Ballots:
    def __init__(self, desk: gr.State, findings: Findings) -> None:
        self._desk, self._findings = desk, findings
        with gr.Accordion("Vote blind, where there is no reference", open=False):
            with gr.Row(equal_height=True):
                self.rival = gr.Dropdown([], label="The baseline against", allow_custom_value=True, scale=2)
                start = gr.Button("Show a pair", size="md")
            self._ballot = view(elem_id="ballot")
            with gr.Row(elem_classes="buttons"):
                buttons = {
                    side: gr.Button(label, size="md", min_width=90)
                    for side, label in ((0, "A is better"), (None, "Tie"), (1, "B is better"))
                }
        inputs, outputs = [self.rival, desk], [self._ballot, *findings.outputs]
        on(start.click, reporting_to(self._ballot, self._next), inputs, outputs)
        for side, button in buttons.items():
            on(
                button.click,
                reporting_to(self._ballot, partial(self._vote, side)),
                inputs,
                outputs,
                trigger_mode="once",
            )

    def _next(self, values: Values) -> Values:
        desk: Desk = values[self._desk]
        results = desk.shown_results()
        desk.ballot = next_ballot(
            results, results.set_named(desk.baseline).name, results.set_named(values[self.rival]).name
        )
        case = desk.ballot and results.cases[desk.ballot.case_id]
        return {self._ballot: render("ballot.html", ballot=desk.ballot, case=case, tallies=tallies(results))}

    def _vote(self, side: int | None, values: Values) -> Values:
        desk: Desk = values[self._desk]
        folder = desk.shown_results().folder
        if desk.ballot:
            folder.append(folder.votes_file, desk.ballot.model_copy(update={"winner": side}))
        return self._next(values) | self._findings.drawn(desk)
