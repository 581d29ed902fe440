"""Named sets of parameters: the built-in ones, and those that a browser holds."""

from typing import Any

import gradio as gr

from handler_core.core import Core
from handler_core.errors import RequestError
from handler_core.params import MAX_SEED, merge
from handler_core.profiles import PROFILES
from playground.widgets import Values, packed, stored, unpacked

DEFAULTS = "Model defaults"
# The first release kept all presets as one value under these two. It is read, and never written.
_FIRST_STORAGE = {"storage_key": "handler-lab-presets", "secret": "handler-lab"}


class Presets:
    def __init__(self, core: Core) -> None:
        self.built_in = {
            DEFAULTS: core.info.defaults,
            "greedy": merge(core.info.defaults, {"temperature": 0}),
            "balanced": merge(core.info.defaults, {"temperature": 0.7, "top_p": 0.9}),
            "creative": merge(core.info.defaults, {"temperature": 1.0, "top_p": 0.95}),
        }
        if (bare := core.defaults(PROFILES["default"])) != core.info.defaults:
            self.built_in["Model defaults, without the profile"] = bare
        self.stored = stored({}, "presets.js")
        self._first = gr.BrowserState({"format_version": 1, "presets": {}}, **_FIRST_STORAGE)
        self.inputs = [self.stored, self._first]

    def own(self, values: Values) -> dict[str, Any]:
        first = values[self._first].get("presets") if isinstance(values[self._first], dict) else None
        found = {name: _with_valid_seed(entry) for name, entry in (first if isinstance(first, dict) else {}).items()}
        found |= {name: unpacked(text, {}) for name, text in unpacked(values[self.stored], {}).items()}
        return {name: entry for name, entry in found.items() if entry}

    def save(self, name: str, parameters: dict[str, Any]) -> Values:
        if not name or name in self.built_in:
            raise RequestError("Give the preset a name of its own.")
        return {self.stored: packed({name: packed(parameters)})}

    def delete(self, name: str, values: Values) -> Values:
        if name not in self.own(values):
            raise RequestError("Enter the name of one of your presets.")
        return {self.stored: packed({name: ""})}


def _with_valid_seed(preset: Any) -> Any:
    """Bound a stored seed, since the browser rounded the highest ones up."""
    if isinstance(preset, dict) and isinstance(preset.get("seed"), int | float):
        return preset | {"seed": min(int(preset["seed"]), MAX_SEED)}
    return preset
