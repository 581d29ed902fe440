"""The parameter panel that the Chat, Completion and Continuation tabs share."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from evals.backends import Backend
from evals.export import TARGETS, ExportSpec
from evals.types import RunSet, digest, parse_values
from handler_core.core import Core
from handler_core.params import BASE, CONSTRAINTS, Params, clean, group_of, resolve
from handler_core.prompts.recipe import Recipe
from playground.exporting import exported
from playground.panel.controls import Control
from playground.panel.presets import DEFAULTS, Presets
from playground.widgets import Values, notice, on, on_download, packed, show_errors_in, stored, unpacked, view

_SECTIONS = {
    "adapter": "Adapter",
    "sampling": "More sampling",
    "stopping": "Stopping",
    "constraints": "Constraints",
    "template": "Chat template",
    "output": "Output",
    "generate": "Beams and rare options",
}
_SET_BY_THE_TABS = ("constraint_prefix",)
_SAME_SIDE_BY_SIDE = ("adapter", "max_new_tokens", "avoid", *CONSTRAINTS)
_SUGGESTED_VARIANTS = ("temperature=0.7", "temperature=1.2", "repetition_penalty=1.2")
_MAX_VARIANTS = 3


class Panel:
    def __init__(self, core: Core, backend: Backend, presets: Presets) -> None:
        self._core, self._backend, self.presets = core, backend, presets
        self._start = resolve(core.info.defaults).model_dump(mode="json")
        self.controls: dict[str, Control] = {}

        # Their choices depend on the browser's storage, which the server does not know between events.
        self._preset = gr.Dropdown([*presets.built_in], value=DEFAULTS, label="Preset", allow_custom_value=True)
        self._applied = stored(DEFAULTS)  # the preset whose values were last shown
        problem = view()
        self._add_controls("basic")
        self._variants = gr.Dropdown(
            self._variant_choices({}),
            value=[],
            label="Side by side with",
            info="Up to three presets, adapters or changes such as `top_k=5`, on one seed and one constraint.",
            multiselect=True,
            allow_custom_value=True,
            max_choices=_MAX_VARIANTS,
        )
        for group, title in _SECTIONS.items():
            with gr.Accordion(title, open=group == "adapter", visible=group != "adapter" or bool(core.info.adapters)):
                self._add_controls(group)
        with gr.Accordion("Your presets", open=False):
            self._name = gr.Textbox(label="Preset name", info="Kept in this browser.", max_length=60)
            with gr.Row():
                save, delete = (gr.Button(label, size="md", min_width=80) for label in ("Save preset", "Delete preset"))
            self._message = view()
        self.components = [control.component for control in self.controls.values()]
        self.inputs = [*self.components, self._variants, *presets.inputs]
        with gr.Accordion("Export these values", open=False):
            self._target = gr.Radio(list(TARGETS), value="endpoint", label="Export as")
            self.open_tab = stored("")  # whose recipe is exported
            self._export_button, self._exported = gr.Button("Export", size="md"), view()

        changed = [presets.stored, self._preset, self._applied, self._message]
        applied = [*self.components, self._name, self._applied, problem]
        on(self._preset.select, show_errors_in(problem, self._apply), [self._preset, *presets.inputs], applied)
        # Only the mouse makes it send `select`, and a reload makes it send `change` too.
        on(
            self._preset.change,
            show_errors_in(problem, self._follow),
            [self._preset, self._applied, *presets.inputs],
            applied,
        )
        on(save.click, show_errors_in(self._message, self._save), [*self.inputs, self._name], changed)
        on(delete.click, show_errors_in(self._message, self._delete), [*presets.inputs, self._name], changed)

    @property
    def kept_fields(self) -> dict[str, Any]:
        """Return the fields to keep across a reload.

        Under another model, other adapters or other defaults, the panel starts afresh.
        """
        fields = {name: control.component for name, control in self.controls.items()}
        fields |= {"preset": self._preset, "applied": self._applied, "variants": self._variants}
        app = digest(self._core.info.model, [*self._core.info.adapters], self._start)
        return {f"{app} {name}": field for name, field in fields.items()}

    def follow_presets(self, restored: Any) -> None:
        lists = [self._preset, self._variants]
        on([restored, self.presets.stored.change], self._offer, self.presets.inputs, lists, trigger_mode="always_last")

    def parameters(self, values: Values) -> dict[str, Any]:
        given = clean({name: control.read(values[control.component]) for name, control in self.controls.items()})
        if given.get("adapter") == (self._start["adapter"] or self._core.info.default_adapter or BASE):
            del given["adapter"]
        return self._changes(self._start | given)

    def variants(self, values: Values) -> dict[str, dict[str, Any]]:
        """The panel's parameters, and those to show beside them, by label."""
        own, presets = self.parameters(values), self.presets.built_in | self.presets.own(values)
        sets = {"panel": own}
        for label in (values[self._variants] or [])[:_MAX_VARIANTS]:
            if label in presets:
                whole = resolve(clean(presets[label])).model_dump(mode="json", exclude={"seed"}, exclude_none=True)
                replaced = CONSTRAINTS if own.keys() & CONSTRAINTS else ()
                same = {
                    name: own[name]
                    for name in _SAME_SIDE_BY_SIDE
                    if name in own and not (name == "adapter" and name in whole)
                }
                sets[label] = {
                    name: value for name, value in self._changes(whole).items() if name not in replaced
                } | same
            else:
                sets[label] = own | clean(parse_values(str(label)))
        return sets

    def show(self, *layers: Mapping[str, Any]) -> Values:
        chosen = resolve(*layers).model_dump(mode="json")
        return {control.component: control.update(chosen[name]) for name, control in self.controls.items()}

    def as_preset(self, *layers: Mapping[str, Any]) -> dict[str, Any]:
        """Return every value that is not neutral, so that a preset means the same under another model."""
        whole = resolve(*layers)
        return whole.changed() | self._changes(whole.model_dump(mode="json", exclude_none=True))

    def _changes(self, given: dict[str, Any]) -> dict[str, Any]:
        """What differs from the app's defaults. Length and temperature always count, or others would imply them."""
        always = ("max_new_tokens", "temperature")
        return {name: value for name, value in given.items() if name in always or value != self._start[name]}

    def _add_controls(self, group: str) -> None:
        for name in Params.model_fields:
            if group_of(name) == group and name not in _SET_BY_THE_TABS:
                self.controls[name] = Control(name, self._start[name], self._core)

    def _variant_choices(self, own: dict[str, Any]) -> list[str]:
        adapters = [f"adapter={name}" for name in (BASE, *self._core.info.adapters)] if self._core.info.adapters else []
        return [*adapters, *_SUGGESTED_VARIANTS, *own, *self.presets.built_in]

    def _offer(self, values: Values) -> Values:
        own = self.presets.own(values)
        return {
            self._preset: gr.update(choices=[*self.presets.built_in, *own]),
            self._variants: gr.update(choices=self._variant_choices(own)),
        }

    def _follow(self, values: Values) -> Values:
        return {} if values[self._preset] == unpacked(values[self._applied], "") else self._apply(values)

    def _apply(self, values: Values) -> Values:
        name, own = values[self._preset], self.presets.own(values)
        if name in own:
            return self.show(clean(own[name])) | {self._name: name, self._applied: packed(name)}
        if name not in self.presets.built_in:
            return {}
        adapter = self.controls["adapter"].component  # a built-in preset is about decoding, not about weights
        return self.show(self.presets.built_in[name]) | {
            adapter: gr.skip(),
            self._name: "",
            self._applied: packed(name),
        }

    def _save(self, values: Values) -> Values:
        name = (values[self._name] or "").strip()
        saved = self.presets.save(name, self.as_preset(self._core.info.defaults, self.parameters(values)))
        said = (
            f"Saved {name}, in the place of its earlier values."
            if name in self.presets.own(values)
            else f"Saved {name}."
        )
        return saved | {self._preset: name, self._applied: packed(name), self._message: notice(said, "info")}

    def _delete(self, values: Values) -> Values:
        name = (values[self._name] or "").strip()
        return self.presets.delete(name, values) | {
            self._preset: DEFAULTS,
            self._applied: packed(DEFAULTS),
            self._message: notice(f"Deleted {name}.", "info"),
        }

    def export_with(self, recipe_of: Callable[[Values], tuple[Recipe, str]], inputs: Iterable[Any]) -> None:
        """Wire the Export button. `recipe_of` gives the open tab's recipe, and what to say of it."""
        inputs = [self._target, *self.inputs, *inputs]
        on_download(self._export_button.click, partial(self._export, recipe_of), inputs, self._exported)

    def _export(
        self, recipe_of: Callable[[Values], tuple[Recipe, str]], values: Values, click: object
    ) -> tuple[Path, str]:
        recipe, said = recipe_of(values)
        parameters = {name: value for name, value in self.parameters(values).items() if name != "n"}
        model = {"info": self._backend.info, "origin": self._backend.origin}
        parts = {name: getattr(recipe, name) for name in ("template", "examples", "prefill", "mode")}
        parts["system"] = recipe.default_system if recipe.system is None else recipe.system
        spec = ExportSpec(RunSet.of("panel", parameters).model_copy(update=model | parts))
        file, notes = exported(spec, values[self._target], self._core.settings)
        return file, f"{said}\n{notes}"
