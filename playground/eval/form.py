"""The New run view: the data, the sets, the scorers, and how to run them."""

from typing import Any

import gradio as gr

from evals.analysis.results import Results
from evals.runs.plan import Plan, make_plan
from evals.runs.tasks import parameters_of
from evals.scorers import AUTO, BUILT_IN
from evals.scorers.judge import JUDGE, PAIRWISE
from evals.strategies.space import DEFAULT_SPACE
from evals.training.checkpoints import adapter_sets
from evals.training.trainer_folder import checkpoint_names
from evals.types.notes import Note
from evals.types.records import TUNED
from evals.types.sets import format_values
from evals.types.spec import Spec
from handler_core.core import Core
from handler_core.errors import HandlerError, RequestError
from playground.eval.data_picker import DataPicker
from playground.eval.run_store import Visitor
from playground.eval.sets_editor import SetsEditor, as_rows, factored
from playground.eval.wording import LABELS, as_control, error_text
from playground.panel.panel import Panel
from playground.transcript.display import token_runs
from playground.widgets import Values, notice, on, render, show_errors_in, unpacked, view

_PREVIEWED = 3
_TUNING_BUDGET = 50_000


class Form:
    def __init__(self, core: Core, panel: Panel, visitor: Visitor) -> None:
        self._core, self._panel = core, panel
        self._checkpoints = checkpoint_names(core.info.adapters)
        self.message = view(elem_id="form-message")
        with gr.Row():
            with gr.Column(min_width=320):
                _heading("1. Data")
                self.data = DataPicker(visitor)
            with gr.Column(min_width=320):
                self._preview = view(elem_id="preview")
        _heading(
            "2. Sets", "The first is the baseline. An empty cell takes what “All sets” gives, or else the row's own."
        )
        self._sets = SetsEditor()
        with gr.Row(elem_classes="transfer"):
            take_panel = gr.Button("Add the playground's parameters as a set", size="sm")
        self._options = self._add_options()
        self._size = view(elem_id="size")
        ways = {"run": "Run", "until_sure": LABELS["until_sure"], "tune": "Tune"}
        if self._checkpoints:
            ways["checkpoints"] = f"Compare the {len(self._checkpoints)} checkpoints"
        with gr.Row(elem_classes="buttons"):
            self.buttons = {
                way: gr.Button(label, variant="primary" if way == "run" else "secondary", size="md", min_width=140)
                for way, label in ways.items()
            }
        self.problem = view(elem_id="form-problem")
        self.fields = self.data.fields | self._options | {"sets": self._sets.rows}
        self.inputs = [visitor.key, *self.fields.values()]
        add_panel = show_errors_in(self.problem, self._add_panel)
        on(take_panel.click, add_panel, [self._sets.rows, *panel.inputs], [self._sets.rows, self.problem])

    def draw_after(self, restored: Any) -> None:
        edits = [restored, *(field.change for field in self.fields.values())]
        on(edits, self._draw, self.inputs, [self._preview, self._size], trigger_mode="always_last")
        # In the browser, since the server's answer to an edit could wipe the error of a later click.
        gr.on(edits, None, None, self.problem, js="() => ''", api_visibility="private")

    def plan(self, values: Values, way: str = "run") -> Plan:
        (file, source), added = self.data.file(values), self.data.added_cases(values)
        if not (file or added):
            raise RequestError("Upload a prompt file, use a built-in set, or add an exchange from another tab.")
        keys = {
            name: _stated(values[control])
            for name, control in (self.data.options | self._options).items()
            if name != "name"
        }
        stopping = {name: keys.pop(name) for name in ("margin", "budget", "space")}
        keys["common"], keys["sets"] = self._sets.read(values)
        keys["grid"] = _lines(keys["grid"])
        if any(str(scorer).partition(":")[0] in (JUDGE, PAIRWISE) for scorer in keys["scorers"] or ()):
            keys["judge"] = self._core.info.model
        keys |= {
            "until_sure": {"until_sure": True, "margin": stopping["margin"], "budget": stopping["budget"]},
            "tune": {"tune": {"budget": stopping["budget"] or _TUNING_BUDGET, "space": _lines(stopping["space"])}},
            "checkpoints": {"sets": adapter_sets(self._checkpoints), "grid": None, "forgetting": True},
        }.get(way, {})
        if earlier := self.data.earlier_run(values):
            keys["mapping"] = {"classes": earlier.manifest().mapping.classes}
        spec = Spec.from_web(str(file) if file else [], keys)
        return make_plan(spec, self._core.settings, from_web=True, added=added, source=source)

    def run_name(self, values: Values) -> str:
        return (values[self._options["name"]] or "").strip()

    def filled_from(self, results: Results, name: str, values: Values, remedy: dict[str, Any]) -> Values:
        """The form that makes this run again, with the exchanges that have been added since, and a finding's remedy."""
        manifest, notes = results.manifest, [f"Run makes a new run. {name} stays as it is, and lends its outputs."]
        tune, scorers = manifest.spec.get("tune") or {}, manifest.spec.get("scorers", [])
        if manifest.judge and not any(scorer.partition(":")[0] in (JUDGE, PAIRWISE) for scorer in scorers):
            scorers = [*(scorers or [AUTO]), PAIRWISE]
        if manifest.judge not in ("", self._core.info.model):
            notes.append(f"Its judge was {manifest.judge}; here the loaded model judges.")
        if TUNED in results.set_names and not results.folder.tuning_cases_file.exists():
            notes.append("It kept only the prompts that its search held back. For all of them, upload the file again.")
        controls = {
            "repeats": manifest.repeats,
            "seed": str(manifest.seed),
            "scorers": scorers,
            "forgetting": bool(manifest.spec.get("forgetting")),
            "margin": "" if manifest.spec.get("margin") is None else str(manifest.spec["margin"]),
            "budget": str(tune.get("budget") or manifest.spec.get("budget") or ""),
        }
        if tune.get("space"):
            controls["space"] = "\n".join(_axis(name, choices) for name, choices in tune["space"].items())
        sets = {eval_set.name: eval_set.values_on(self._core.info.model) | remedy for eval_set in manifest.sets}
        in_run = {case.content_digest for case in results.cases.values()}
        added = [case for case in self.data.added_cases(values) if case.content_digest not in in_run]
        return (
            self.data.reset({"run": name})
            | {field: controls.get(key, field.value) for key, field in self._options.items()}
            | self.data.with_added(added)
            | {self._sets.rows: as_rows(*factored(sets))}
            | {self.message: notice(" ".join(notes), "info")}
        )

    def _add_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {}

        def text(name: str, value: str = "", **others: Any) -> None:
            options[name] = gr.Textbox(value, **{"label": LABELS.get(name), "min_width": 130} | others)

        text(
            "grid",
            placeholder="temperature=0.3,0.7,1.1",
            info="One parameter a line. Each combination is a further set.",
            max_lines=6,
        )
        _heading("3. Score and run")
        with gr.Row(elem_classes="compact"):
            options["scorers"] = gr.Dropdown(
                [*BUILT_IN, PAIRWISE],
                value=[],
                label=LABELS["scorers"],
                info="The first decides. Empty: chosen from the file. You can type regex:PATTERN or judge:RUBRIC.",
                multiselect=True,
                allow_custom_value=True,
                max_choices=10,
                scale=3,
                min_width=280,
            )
            options["repeats"] = gr.Number(1, label=LABELS["repeats"], info="Samples of each prompt.", min_width=130)
            text("seed", "0", info="The same in every set.")
            text("name", label="Run name", info="Empty: as the data.")
        with gr.Row(elem_classes="compact"):
            text(
                "space",
                "\n".join(DEFAULT_SPACE),
                info="Tune starts from the first set: name=low:high or name=a,b.",
                lines=4,
                scale=3,
                min_width=280,
            )
            text("margin", placeholder="0.02", info="For Run until sure.")
            text("budget", info=f"Generated tokens, for Run until sure and Tune (default {_TUNING_BUDGET:,}).", scale=2)
        options["forgetting"] = gr.Checkbox(
            label=LABELS["forgetting"], container=False, visible=bool(self._core.info.adapters)
        )
        return options

    def _draw(self, values: Values) -> Values:
        if not (unpacked(values[self.data.source], {}) or unpacked(values[self.data.added], [])):
            return {self._preview: render("preview.html", plan=None), self._size: ""}
        try:
            plan = self.plan(values)
            first, case = plan.sets[0], plan.cases[0]
            recipe = first.model_copy(update={"info": self._core.info}).recipe
            request = self._core.prepare(case.to_send(recipe), parameters_of(case, first))
        except HandlerError as error:
            return {self._preview: notice(error_text(error)), self._size: ""}
        preview = render(
            "preview.html",
            plan=plan,
            notes=[*plan.scoring.notes, *plan.notes, *map(Note, request.warnings)],
            wording=as_control,
            shown=[previewed.under(recipe) for previewed in plan.cases[:_PREVIEWED]],
            runs=token_runs(self._core, request.prompt_ids),
        )
        return {self._preview: preview, self._size: render("size.html", plan=plan)}

    def _add_panel(self, values: Values) -> Values:
        # An eval gives each prompt its own seed and counts repeats itself.
        parameters = {
            name: value
            for name, value in self._panel.parameters(values).items()
            if name not in ("seed", "n", "logprobs")
        }
        return self._sets.with_set(values, "panel", parameters)


def _heading(title: str, help: str = "") -> None:
    view(render("heading.html", title=title, help=help))


def _stated(value: Any) -> Any:
    """None for an empty box."""
    return value.strip() or None if isinstance(value, str) else value


def _lines(text: str | None) -> list[str]:
    return [line for line in (text or "").split("\n") if line.strip()]


def _axis(name: str, choices: list[Any]) -> str:
    return f"{name}=" + ",".join(format_values({name: choice}).partition("=")[2] for choice in choices)
