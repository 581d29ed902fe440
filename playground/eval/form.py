"""The New run view: the data, one question, what that question needs, and one button."""

from contextlib import suppress
from typing import Any

import gradio as gr

from evals.datasets import BUILT_IN_SETS
from evals.runs.plan import Plan, make_plan
from evals.runs.rerun import options_of, plan_on_rows_of
from evals.runs.stored import StoredRun
from evals.runs.tasks import parameters_of
from evals.store.trainer_folder import adapter_sets, checkpoint_names
from evals.types import RECIPE_KEYS, TUNED, Note, Spec
from handler_core.core import Core
from handler_core.errors import HandlerError, RequestError
from handler_core.wording import Hint, list_names
from playground.eval.data_picker import DataPicker
from playground.eval.file_remedies import FileRemedies
from playground.eval.run_options import CHECKPOINTS, COMPARE, TUNE, RunOptions, stated
from playground.eval.run_store import Visitor
from playground.eval.sets_editor import SetsEditor, as_rows, factored
from playground.eval.wording import LABELS, as_control, error_text
from playground.panel.panel import Panel
from playground.transcript.display import token_runs
from playground.widgets import Values, notice, on, packed, render, show_errors_in, unpacked, view

_PREVIEWED = 3


class Form:
    def __init__(self, core: Core, panel: Panel, visitor: Visitor) -> None:
        self._core, self._panel = core, panel
        self._checkpoints = checkpoint_names(core.info.adapters)
        self.message = view(elem_id="form-message")
        with gr.Row():
            with gr.Column(min_width=320):
                self.data = DataPicker(visitor, core.settings)
            with gr.Column(min_width=320):
                self._preview = view(elem_id="preview")
        self._question = gr.Radio(
            [COMPARE, TUNE, CHECKPOINTS], value=COMPARE, label="What do you want to find out?", elem_id="question"
        )
        view(render("questions.html"))
        self._sets = SetsEditor()
        self._remedies = FileRemedies(self._sets)
        with gr.Row(elem_classes=["transfer", "optional", "for-compare"]):
            take_panel = gr.Button("Add the playground's parameters as a set", size="sm")
        self._options = RunOptions()
        with gr.Column(elem_id="run-bar"):
            self.problem = view(elem_id="form-problem")
            with gr.Row():
                self._size = view(elem_id="size")
                self.button = gr.Button("Run", variant="primary", size="md", scale=0, min_width=140)
        self.fields = (
            self.data.fields
            | self._options.fields
            | {"name": self._options.name, "question": self._question, "sets": self._sets.rows}
            | {"remedies": self._remedies.applied}
        )
        self.inputs = [visitor.key, *self.fields.values()]
        add_panel = show_errors_in(self.problem, self._add_panel)
        on(take_panel.click, add_panel, [self._sets.rows, *panel.inputs], [self._sets.rows, self.problem])
        on(self.message.select, self._restore, [self._sets.rows], [*self.fields.values(), self.message])
        sets = [self._sets.rows, self._remedies.applied]
        on(self._preview.select, self._answer, sets, [*sets, self._question, *self.data.options.values()])
        on(self.data.replaced, self._for_other_data, sets, [*sets, self.message])

    def draw_after(self, restored: Any) -> None:
        self.data.offer_columns_after(restored)
        edits = [restored, *(field.change for field in self.fields.values())]
        on(edits, self._draw, self.inputs, [self._preview, self._size], trigger_mode="always_last")
        # In the browser, since the server's answer to an edit could wipe the error of a later click.
        gr.on(edits, None, None, self.problem, js="() => ''", api_visibility="private")

    def plan(self, values: Values) -> Plan:
        file, added, question = self.data.file(values), self.data.added_cases(values), values[self._question]
        if not (file or added):
            raise RequestError("Upload a prompt file, use a built-in set, or add an exchange from another tab.")
        if question == CHECKPOINTS and not self._checkpoints:
            raise RequestError("This app has no checkpoints. Start it with a training's output folder as its model.")
        keys = {name: stated(values[control]) for name, control in self.data.options.items()}
        keys |= self._options.options(values, question, self._core.info.model)
        keys["common"] = self._sets.common(values)
        if question == COMPARE:
            keys["sets"] = self._sets.sets(values)
        else:
            keys["sets"] = ["baseline"] if question == TUNE else adapter_sets(self._checkpoints)
        if earlier := self.data.earlier_run(values):
            return plan_on_rows_of(earlier, keys, self._core.settings, added)
        return make_plan(
            Spec.from_web(str(file) if file else [], keys), self._core.settings, from_web=True, added=added
        )

    def run_name(self, values: Values) -> str:
        return stated(values[self._options.name]) or ""

    def filled_from(
        self, run: StoredRun, name: str, values: Values, remedy: dict[str, Any], faulty_sets: list[Any]
    ) -> Values:
        """The form that makes this run again, with the exchanges that have been added since, and a finding's remedy."""
        model = self._core.info.model
        sets = (options := options_of(run, model))["sets"]
        notes = [f"Run makes a new run. {name} stays as it is, and lends its outputs, reviews and votes."]
        if remedy and unpacked(values[self.data.source], {}) == {"run": name} and values[self._question] == COMPARE:
            with suppress(HandlerError):  # so that a second remedy adds to the first
                sets = {key: self._sets.common(values) | own for key, own in self._sets.sets(values).items()} or sets
        before = dict(sets)
        notes += _apply_remedy(sets, remedy, faulty_sets)
        changed = next((name for name in sets if sets[name] != before.get(name)), "")
        recorded = self._remedies.recorded(before.get(changed, {}), sets.get(changed, {}))
        if run.spec.judge not in (None, model):
            notes.append(f"Its judge was {run.spec.judge}; here the loaded model judges.")
        if run.spec.tune and run.all_cases_file == run.folder.cases_file:
            notes.append("It kept only the prompts that its search held back. For all of them, upload the file again.")
        if remedy.keys() & self.data.options.keys():
            notes.append("To read the file otherwise, upload it again.")
        in_run = {(case.identity(), *case.as_in_file.references) for case in run.cases.values()}
        added = [case for case in self.data.added_cases(values) if (case.identity(), *case.references) not in in_run]
        is_search = run.spec.tune and (TUNED not in sets or any(str(key).endswith("budget") for key in remedy))
        question = (
            CHECKPOINTS if run.spec.compares_checkpoints and self._checkpoints else TUNE if is_search else COMPARE
        )
        if question == TUNE:
            sets.pop(TUNED, None)
        form = {"action": "restore", "given": packed({key: values[field] for key, field in self.fields.items()})}
        undo = render("button.html", label="Bring back the form as it was", data=form)
        return (
            self.data.reset({"run": name})
            | self._options.filled_from(options, remedy)
            | self.data.with_added(added)
            | recorded
            | {self._question: question, self._sets.rows: as_rows(*factored(sets))}
            | {self.message: notice(" ".join(notes), "info") + f'<div class="toolbar">{undo}</div>'}
        )

    def _restore(self, values: Values, click: gr.EventData) -> Values:
        before = unpacked(click._data.get("given"), {})
        return {field: before[key] for key, field in self.fields.items() if key in before} | {self.message: ""}

    def _for_other_data(self, values: Values) -> Values:
        updates = self._remedies.taken_back(values)
        rows = self._sets.rows_in(updates)
        said = (
            ["What was added to the sets for the last file is taken out."] if rows != self._sets.rows_in(values) else []
        )
        if not any(row.get("template") or row.get("shots", "").startswith("[") for row in rows):
            return updates | {self.message: notice(said[0], "info") if said else ""}
        said.append("The sets still have a template or examples, which may be those of another task.")
        fresh = {"action": "restore", "given": packed({"sets": self._sets.rows.value})}
        button = render("button.html", label="Start with fresh sets", data=fresh)
        return updates | {self.message: notice(" ".join(said), "info") + f'<div class="toolbar">{button}</div>'}

    def _draw(self, values: Values) -> Values:
        if not (unpacked(values[self.data.source], {}) or unpacked(values[self.data.added], [])):
            return {self._preview: render("preview.html", plan=None), self._size: render("size.html", plan=None)}
        try:
            plan = self.plan(values)
            first, case = plan.sets[0], plan.cases[0]
            recipe = first.model_copy(update={"info": self._core.info}).recipe
            request = self._core.prepare(case.to_send(recipe), parameters_of(case, first))
        except HandlerError as error:
            question = notice(error_text(error)) + self._answers(error.hint)
            return {self._preview: question, self._size: render("size.html", plan=None)}
        preview = render(
            "preview.html",
            plan=plan,
            notes=[*plan.scoring.notes, *plan.notes, *map(Note, request.warnings)],
            wording=as_control,
            answers=self._answers,
            shown=[previewed.under(recipe) for previewed in plan.cases[:_PREVIEWED]],
            runs=token_runs(self._core, request.prompt_ids),
        )
        general = len(BUILT_IN_SETS["general"].read_bytes().splitlines()) if plan.spec.forgetting else 0
        return {self._preview: preview, self._size: render("size.html", plan=plan, general=general)}

    def _answers(self, hint: Hint | None) -> str:
        """A button for each way in which a question about the file can be settled."""
        buttons = []
        while hint:
            for value in hint.values if hint.option in (*self.data.options, "template", "sets") else ():
                label = hint.action if hint.option == "sets" else LABELS[hint.option]
                label += "" if value is True or hint.option == "sets" else f": {value}"
                data = {"action": "answer", "option": hint.option, "given": packed([value])}
                buttons += [] if value is None else [render("button.html", label=label, data=data)]
            hint = hint.otherwise
        return f'<div class="toolbar answers">{"".join(buttons)}</div>' if buttons else ""

    def _answer(self, values: Values, click: gr.EventData) -> Values:
        option, (value, *_) = str(click._data.get("option")), unpacked(click._data.get("given"), []) or [""]
        if option in self.data.options:
            return {self.data.options[option]: value}
        if option == "sets":
            name, own = next(iter(_stated_sets(value).items()), ("set", {}))
            added = self._sets.with_set(values, name, own) | self._remedies.recorded({}, own, values)
            return added | {self._question: COMPARE}
        before = {"template": self._sets.rows_in(values)[0].get("template", "")}
        recorded = self._remedies.recorded(before if before["template"] else {}, {"template": str(value)}, values)
        return self._sets.with_template(values, str(value)) | recorded

    def _add_panel(self, values: Values) -> Values:
        # An eval gives each prompt its own seed and counts repeats itself.
        parameters = {
            name: value
            for name, value in self._panel.parameters(values).items()
            if name not in ("seed", "n", "logprobs")
        }
        return self._sets.with_set(values, "panel", parameters)


def _apply_remedy(sets: dict[str, dict[str, Any]], remedy: dict[str, Any], faulty_sets: list[Any]) -> list[str]:
    """Change the faulty sets, and those that share their value, so that they stay comparable. Says what changed."""
    notes, common = [], remedy.get("common")
    changes = {key: value for key, value in remedy.items() if key in RECIPE_KEYS}
    for key, value in (changes | (common if isinstance(common, dict) else {})).items():
        faulty_values = [values.get(key) for name, values in sets.items() if name in faulty_sets or not faulty_sets]
        changed = [name for name, values in sets.items() if values.get(key) in faulty_values]
        sets |= {name: sets[name] | {key: value} for name in changed}
        notes.append(f"“{LABELS.get(key, key)}” is changed in {list_names(changed)}.")
    for name, values in _stated_sets(remedy.get("sets")).items():
        sets[added := f"{name} (logged)" if name in sets else name] = values
        notes.append(f"The set {added} is added.")
    return notes


def _stated_sets(hinted: object) -> dict[str, dict[str, Any]]:
    """Return the sets that a hint names, without the model's own, which the form has already."""
    named = hinted.items() if isinstance(hinted, dict) else ()
    return {name: values for name, values in named if values and isinstance(values, dict)}
