"""The form of the Eval tab: which prompts to run, under which sets."""

import re
from pathlib import Path
from typing import Any, get_args

import gradio as gr

from evals.analysis.results import Results
from evals.cases import digest
from evals.datasets import BUILT_IN_SETS
from evals.datasets.options import AnswerAs
from evals.runs.plan import Plan, make_plan
from evals.scorers import BUILT_IN
from evals.sets import by_name, format_values, parse_values
from evals.spec import Spec
from handler_core.core import Core
from handler_core.errors import RequestError
from playground.eval.state import EvalState, show_errors_in
from playground.panel.panel import Panel
from playground.widgets import Values, on, render, view

_STARTING_SETS = [["greedy", "temperature=0"], ["warm", "temperature=0.7, top_p=0.9"]]
_PREVIEWED = 4


def lines_of(text: str | None) -> list[str]:
    return [line for line in (text or "").split("\n") if line.strip()]


class Form:
    def __init__(self, core: Core, panel: Panel, state: gr.State) -> None:
        self._core, self._panel, self._state = core, panel, state
        with gr.Row():
            self._file = gr.File(
                label="Data: JSONL, JSON, YAML, CSV, xlsx, Parquet or text", height=132, scale=3, min_width=240
            )
            with gr.Column(scale=1, min_width=180):
                example = gr.Button("Use the example set", size="md")
                clear_prompts = gr.Button("Clear the prompts", size="md")
        self.preview = view()
        with gr.Accordion("How to read the file", open=False):
            self._reading = self._reading_options()
        self._sets = gr.Dataframe(
            _STARTING_SETS,
            headers=["name", "parameters"],
            label="Sets. The first is the baseline. Beside parameters: system, template, shots, prefill, mode.",
            datatype="str",
            type="array",
            column_count=2,
            column_widths=["25%", "75%"],
            interactive=True,
            wrap=True,
            buttons=[],
            elem_id="sets",
        )
        with gr.Row(elem_classes="transfer"):
            take_panel = gr.Button("Add the panel's values as a set", size="sm")
        with gr.Accordion("Grid, repeats and scoring", open=False):
            self._grid = gr.Textbox(
                label="Grid",
                info="One parameter a line. Each combination is a further set.",
                placeholder="temperature=0.3,0.7,1.1",
                lines=2,
            )
            with gr.Row():
                self._repeats = gr.Number(1, label="Repeats", precision=0, min_width=100)
                self._seed = gr.Number(0, label="Run seed", precision=0, min_width=100)
                self._name = gr.Textbox(label="Run name", placeholder="from the prompts", min_width=160)
            self._scorers = gr.Dropdown(
                list(BUILT_IN),
                label="Scorers",
                info="The first decides. Empty: chosen from the file. You can type regex:PATTERN.",
                multiselect=True,
                allow_custom_value=True,
                max_choices=10,
            )
        fields = [self._file, self._sets, self._grid, self._repeats, self._seed, self._name, self._scorers]
        self.inputs = [state, *fields, *self._reading.values()]
        self.outputs = [self.preview, *fields, *self._reading.values()]

        edits = [each.blur if isinstance(each, gr.Textbox) else each.input for each in self._reading.values()]
        on(
            [self._file.upload, self._file.clear, self._scorers.input, *edits],
            show_errors_in(self.preview, self.previewed),
            self.inputs,
            [self.preview],
        )
        on(example.click, show_errors_in(self.preview, self._use_example), self.inputs, self.outputs)
        on(clear_prompts.click, self._clear_prompts, [state], self.outputs)
        on(take_panel.click, show_errors_in(self.preview, self._add_panel), [self._sets, *panel.inputs], self.outputs)

    def plan(self, values: Values, **others: Any) -> Plan:
        state: EvalState = values[self._state]
        file = values[self._file] or state.data
        if not (file or state.added):
            raise RequestError("Upload a prompt file, use the example set, or add an exchange from another tab.")
        options = {name: values[each] for name, each in self._reading.items() if values[each]} | {
            "sets": by_name([(name or text, parse_values(text)) for name, text in self._rows(values)]),
            "grid": lines_of(values[self._grid]),
            "repeats": values[self._repeats],
            "seed": values[self._seed],
            "scorers": values[self._scorers],
        }
        spec = Spec.from_web(str(file) if file else [], options | others)
        source = None if values[self._file] else state.source
        return make_plan(spec, self._core.settings, from_web=True, added=state.added, source=source)

    def run_name(self, plan: Plan, values: Values) -> str:
        """The same prompts get the same name, so that running again resumes."""
        stem = re.sub(r"[^\w.-]+", "-", Path(plan.source).stem)[:40].strip(".-") or "run"
        return (values[self._name] or "").strip() or f"{stem}-{digest([case.key for case in plan.cases])[:6]}"

    def previewed(self, values: Values) -> Values:
        state: EvalState = values[self._state]
        if not (values[self._file] or state.data or state.added):
            return {self.preview: ""}
        plan = self.plan(values)
        shown = [case.under(plan.sets[0].recipe) for case in plan.cases[:_PREVIEWED]]
        return {self.preview: render("preview.html", plan=plan, shown=shown)}

    def filled_from(self, results: Results, values: Values) -> Values:
        """The form that would resume this run."""
        state: EvalState = values[self._state]
        manifest = results.manifest
        state.data, state.source, state.added = results.folder.cases_file, manifest.source, []
        filled = {each: each.value for each in self._reading.values()} | {
            self._file: None,
            self._sets: [[each.name, format_values(each.values_on(self._core.info.model))] for each in manifest.sets],
            self._grid: "",
            self._repeats: manifest.repeats,
            self._seed: manifest.seed,
            self._name: results.name,
            self._scorers: manifest.spec["scorers"],
        }
        return filled | show_errors_in(self.preview, self.previewed)(values | filled)

    def _reading_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {}
        with gr.Row():
            options["limit"] = gr.Number(
                0, label="Only the first N prompts", info="0 takes all.", precision=0, min_width=150
            )
            options["prompt_field"] = gr.Textbox(label="Prompt field", info="Empty: found by its name.", min_width=150)
            options["reference_field"] = gr.Textbox(
                label="Reference field", info="Empty: found by its name.", min_width=150
            )
            options["id_field"] = gr.Textbox(label="Id field", info="Empty: found by its name.", min_width=150)
        with gr.Row():
            options["template"] = gr.Textbox(
                label="Template over fields", placeholder="Question: {question}\nAnswer:", lines=2
            )
            options["system"] = gr.Textbox(label="System prompt for every row", lines=2)
        with gr.Row():
            options["shots"] = gr.Number(0, label="Few-shot examples", info="The first rows, left out.", precision=0)
            options["prefill"] = gr.Textbox(label="Start of every reply")
            options["common"] = gr.Textbox(label="Values for every set", placeholder="max_new_tokens=64")
        with gr.Row():
            options["mode"] = gr.Radio(["auto", "chat", "raw"], value="auto", label="Send prompts as")
            options["answer_as"] = gr.Dropdown(
                [("from the file", ""), *get_args(AnswerAs)], label="A multiple-choice answer is"
            )
            options["split"] = gr.Textbox(label="Sheet or list", info="Empty: the first.", min_width=150)
            options["skip_bad_rows"] = gr.Checkbox(label="Skip rows that cannot be read")
        return options

    def _rows(self, values: Values) -> list[list[str]]:
        rows = [[str(cell or "").strip() for cell in [*row, "", ""][:2]] for row in values[self._sets]]
        return [row for row in rows if any(row)]

    def _use_example(self, values: Values) -> Values:
        values[self._state].data, values[self._state].source = BUILT_IN_SETS["example"], None
        return {self._file: None, self._name: ""} | self.previewed(values | {self._file: None})

    def _clear_prompts(self, values: Values) -> Values:
        values[self._state].data, values[self._state].added = None, []
        return {self._file: None, self._name: "", self.preview: ""}

    def _add_panel(self, values: Values) -> Values:
        rows = self._rows(values)
        name = next(name for number in range(1, len(rows) + 2) if (name := f"panel {number}") not in dict(rows))
        # An eval gives each prompt its own seed and counts repeats itself.
        chosen = {
            name: value
            for name, value in self._panel.parameters(values).items()
            if name not in ("seed", "n", "logprobs")
        }
        return {self._sets: [*rows, [name, format_values(chosen)]]}
