"""The parameter panel that all tabs share."""

from collections.abc import Mapping
from typing import Any

import gradio as gr

from evals.sets import parse_values
from handler_core.core import Core
from handler_core.errors import HandlerError, RequestError
from handler_core.params import BASE, Params, clean, group_of, merge, resolve
from handler_core.profiles import PROFILES
from playground.panel.controls import Control
from playground.widgets import Values, notice, on, view

_SECTIONS = {
    "adapter": "Adapter",
    "sampling": "More sampling",
    "stopping": "Stopping",
    "constraints": "Constraints",
    "template": "Chat template",
    "output": "Output",
    "generate": "Beams and rare options",
}
_DEFAULTS = "Model defaults"
_SUGGESTED_VARIANTS = ("temperature=0.7", "temperature=1.2", "repetition_penalty=1.2")
_MAX_VARIANTS = 3
# Browsers hold presets under these two, so changing either would lose them. The secret hides nothing.
_STORAGE = {"storage_key": "handler-lab-presets", "secret": "handler-lab"}


class Panel:
    def __init__(self, core: Core, page: gr.Blocks) -> None:
        self._core = core
        self._start = resolve(core.info.defaults).model_dump(mode="json")
        self._presets = {_DEFAULTS: core.info.defaults, "greedy": merge(core.info.defaults, {"temperature": 0})}
        self._presets["Model defaults, without the profile"] = core.defaults(PROFILES["default"])
        self._presets |= {
            f"profile: {name}": core.defaults(each) for name, each in PROFILES.items() if name != "default"
        }
        self._saved = gr.BrowserState({"format_version": 1, "presets": {}}, **_STORAGE)
        self.controls: dict[str, Control] = {}

        # Their choices depend on the browser's storage, which the server does not know between events.
        self._preset = gr.Dropdown(list(self._presets), value=_DEFAULTS, label="Preset", allow_custom_value=True)
        self._add_controls("basic")
        self._variants = gr.Dropdown(
            self._variant_choices({}),
            label="Side by side with",
            info="Up to three presets, adapters or changes such as `top_k=5`, on one seed.",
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
        self.inputs = [*self.components, self._variants, self._saved]
        lists = [self._saved, self._preset, self._variants, self._message]
        on(self._preset.input, self._apply, [self._preset, self._saved], [*self.components, self._name])
        on(save.click, self._save, [*self.inputs, self._name], lists)
        on(delete.click, self._delete, [self._saved, self._name], lists)
        on(page.load, lambda values: self._offer(self._own(values)), [self._saved], [self._preset, self._variants])

    def parameters(self, values: Values) -> dict[str, Any]:
        given = clean({name: control.read(values[control.component]) for name, control in self.controls.items()})
        if given.get("adapter") == (self._start["adapter"] or self._core.info.default_adapter or BASE):
            del given["adapter"]
        return self._changes(given)

    def variants(self, values: Values) -> dict[str, dict[str, Any]]:
        """The panel's parameters, and those to show beside them, by label."""
        own, presets = self.parameters(values), self._presets | self._own(values)
        sets = {"panel": own}
        for label in (values[self._variants] or [])[:_MAX_VARIANTS]:
            if label in presets:
                whole = resolve(clean(presets[label])).model_dump(mode="json", exclude_none=True)
                adapter = {"adapter": own["adapter"]} if "adapter" in own else {}
                sets[label] = adapter | self._changes(whole) | {"max_new_tokens": own["max_new_tokens"]}
            else:
                sets[label] = own | clean(parse_values(str(label)))
        return sets

    def show(self, *layers: Mapping[str, Any]) -> Values:
        chosen = resolve(*layers).model_dump(mode="json")
        return {control.component: control.update(chosen[name]) for name, control in self.controls.items()}

    def _changes(self, given: dict[str, Any]) -> dict[str, Any]:
        """What differs from the app's defaults. Length and temperature always count, or others would imply them."""
        always = ("max_new_tokens", "temperature")
        return {name: value for name, value in given.items() if name in always or value != self._start[name]}

    def _add_controls(self, group: str) -> None:
        for name in Params.model_fields:
            if group_of(name) == group:
                self.controls[name] = Control(name, self._start[name], self._core)

    def _own(self, values: Values) -> dict[str, Any]:
        saved = values[self._saved]
        return dict(saved["presets"]) if isinstance(saved, dict) and isinstance(saved.get("presets"), dict) else {}

    def _variant_choices(self, own: dict[str, Any]) -> list[str]:
        adapters = [f"adapter={name}" for name in (BASE, *self._core.info.adapters)] if self._core.info.adapters else []
        return [*adapters, *_SUGGESTED_VARIANTS, *own, *self._presets]

    def _offer(self, own: dict[str, Any], **chosen: str) -> Values:
        return {
            self._preset: gr.update(choices=[*self._presets, *own], **chosen),
            self._variants: gr.update(choices=self._variant_choices(own)),
        }

    def _apply(self, values: Values) -> Values:
        name, own = values[self._preset], self._own(values)
        if name in own:
            return self.show(clean(own[name])) | {self._name: name}
        if name not in self._presets:
            return {self._name: gr.skip()}
        adapter = self.controls["adapter"].component  # a built-in preset is about decoding, not about weights
        return self.show(self._presets[name]) | {adapter: gr.skip()}

    def _save(self, values: Values) -> Values:
        name = (values[self._name] or "").strip()
        try:
            if not name or name in self._presets:
                raise RequestError("Give it a name of its own.")
            # With all that is not neutral, so that it means the same under another model or profile.
            whole = resolve(self._core.info.defaults, own := self.parameters(values))
            return self._store(self._own(values) | {name: whole.changed() | own}, f"Saved {name}.", name)
        except HandlerError as error:
            return {self._message: notice(error)}

    def _delete(self, values: Values) -> Values:
        own, name = self._own(values), (values[self._name] or "").strip()
        if own.pop(name, None) is None:
            return {self._message: notice("Enter the name of one of your presets.")}
        return self._store(own, f"Deleted {name}.", _DEFAULTS)

    def _store(self, own: dict[str, Any], message: str, chosen: str) -> Values:
        stored = {self._saved: {"format_version": 1, "presets": own}, self._message: notice(message, "info")}
        return stored | self._offer(own, value=chosen)
