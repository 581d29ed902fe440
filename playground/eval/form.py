"""The form of the Eval tab: which prompts to run, under which sets."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import gradio as gr

from evals.analysis.results import Results
from evals.cases import digest
from evals.datasets import EXAMPLE, PromptSet, ReadOptions, read_cases
from evals.runs.plan import Plan
from evals.scorers import BUILT_IN, CLEAN, Scoring
from evals.sets import ParameterSet, combine, format_values, parse_values
from handler_core.core import Core
from handler_core.errors import RequestError
from playground.eval.state import EvalState, show_errors_in
from playground.panel.panel import Panel
from playground.widgets import Values, on, render, view

_STARTING_SETS = [["greedy", "temperature=0"], ["warm", "temperature=0.7, top_p=0.9"]]
_PREVIEWED = 4


class Form:
    def __init__(self, core: Core, panel: Panel, state: gr.State) -> None:
        self._core, self._panel, self._state = core, panel, state
        with gr.Row():
            self._file = gr.File(label="Prompts: JSONL, JSON, CSV, TSV or text", height=132, scale=3, min_width=240)
            with gr.Column(scale=1, min_width=180):
                example = gr.Button("Use the example set", size="md")
                clear_prompts = gr.Button("Clear the prompts", size="md")
        self.preview = view()
        with gr.Accordion("How to read the file", open=False):
            self._reading = self._reading_options()
        self._sets = gr.Dataframe(
            _STARTING_SETS,
            headers=["name", "parameters"],
            label="Parameter sets. The first is the baseline; system=… sets a system prompt.",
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
                [*BUILT_IN, CLEAN],
                label="Scorers",
                info="The first decides. Empty: chosen from the file. You can type regex:PATTERN.",
                multiselect=True,
                allow_custom_value=True,
                max_choices=10,
            )
        self.prompt_inputs = [state, self._file, *self._reading.values()]
        self.outputs = [
            self._file,
            self.preview,
            self._sets,
            self._grid,
            self._repeats,
            self._seed,
            self._name,
            self._scorers,
        ]
        self.inputs = [*self.prompt_inputs, *(each for each in self.outputs if each is not self.preview)]

        edits = [each.blur if isinstance(each, gr.Textbox) else each.input for each in self._reading.values()]
        on(
            [self._file.upload, self._file.clear, *edits],
            show_errors_in(self.preview, self.previewed),
            self.prompt_inputs,
            [self.preview],
        )
        on(example.click, show_errors_in(self.preview, self._use_example), self.prompt_inputs, self.outputs)
        on(clear_prompts.click, self._clear_prompts, [state], self.outputs)
        on(take_panel.click, show_errors_in(self.preview, self._add_panel), [self._sets, *panel.inputs], self.outputs)

    def plan(self, values: Values) -> tuple[Plan, Scoring, str]:
        """With the run's name. The same prompts get the same name, so that running again resumes."""
        prompts, settings = self._prompts(values), self._core.settings
        if not prompts.cases:
            raise RequestError("Upload a prompt file, use the example set, or add an exchange from another tab.")
        named = [ParameterSet.of(name or spec, parse_values(spec)) for name, spec in self._rows(values)]
        sets = combine(named, [line for line in (values[self._grid] or "").split("\n") if line.strip()])
        plan = Plan(prompts.name, prompts.cases, sets, max(values[self._repeats] or 1, 1), values[self._seed] or 0)
        settings.enforce("max_web_outputs", plan.size, "prompts times sets times repeats")
        stem = re.sub(r"[^\w.-]+", "-", Path(prompts.name).stem)[:40].strip(".-") or "run"
        content = digest([case.content_digest for case in plan.cases])[:6]
        name = (values[self._name] or "").strip() or f"{stem}-{content}"
        return plan, Scoring.choose(values[self._scorers] or [], plan.cases), name

    def previewed(self, values: Values) -> Values:
        prompts = self._prompts(values)
        note = Scoring.choose([], prompts.cases).notes[0] if prompts.cases else ""
        return {self.preview: render("preview.html", prompts=prompts, shown=prompts.cases[:_PREVIEWED], note=note)}

    def filled_from(self, results: Results, values: Values) -> Values:
        """The form that would resume this run."""
        state: EvalState = values[self._state]
        manifest = results.manifest
        state.given, state.added = PromptSet(manifest.source, list(results.cases.values())), []
        scorers = [name for name in manifest.scorers if name in BUILT_IN]
        return {
            self._file: None,
            self._sets: [[each.name, format_values(each.values)] for each in manifest.sets],
            self._grid: "",
            self._repeats: manifest.repeats,
            self._seed: manifest.seed,
            self._name: results.name,
            self._scorers: scorers,
        } | self.previewed(values | {self._file: None})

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
        with gr.Row():
            options["template"] = gr.Textbox(
                label="Template over fields", placeholder="Question: {question}\nAnswer:", lines=2
            )
            options["system"] = gr.Textbox(label="System prompt for every row", lines=2)
        with gr.Row():
            options["mode"] = gr.Radio(["auto", "chat", "raw"], value="auto", label="Send prompts as")
            options["skip_bad_rows"] = gr.Checkbox(label="Skip rows that cannot be read")
        return options

    def _prompts(self, values: Values) -> PromptSet:
        state: EvalState = values[self._state]
        chosen = {name: values[each] for name, each in self._reading.items() if values[each]}
        # One past the limit is enough to refuse the run, however long the file is.
        most = self._core.settings.max_web_outputs + 1
        chosen["limit"] = min(max(chosen.get("limit", most), 1), most)
        found = state.given or PromptSet("added")
        if values[self._file]:
            found = read_cases(
                Path(values[self._file]), ReadOptions(profile=self._core.profile, **chosen), self._core.settings
            )
        cases = found.cases[: chosen["limit"]]
        taken = {case.id for case in cases}
        ids = (id for number in range(1, len(cases) + len(state.added) + 1) if (id := f"added-{number}") not in taken)
        return replace(
            found,
            cases=cases + [case.model_copy(update={"id": id}) for case, id in zip(state.added, ids, strict=False)],
        )

    def _rows(self, values: Values) -> list[list[str]]:
        rows = [[str(cell or "").strip() for cell in [*row, "", ""][:2]] for row in values[self._sets]]
        return [row for row in rows if any(row)]

    def _use_example(self, values: Values) -> Values:
        values[self._state].given = read_cases(EXAMPLE, ReadOptions(), self._core.settings)
        return {self._file: None, self._name: ""} | self.previewed(values | {self._file: None})

    def _clear_prompts(self, values: Values) -> Values:
        values[self._state].given, values[self._state].added = None, []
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
