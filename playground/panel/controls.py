"""A field of `Params` as a component of the page, and its value there and back."""

import json
from typing import Any

import gradio as gr

from handler_core.core import Core
from handler_core.errors import RequestError
from handler_core.params import BASE, Params, valid_range

# A slider's step, and the end of its useful stretch. The box beside it takes the whole range.
_SLIDERS = {"max_new_tokens": (1, 2048, 1), "temperature": (0, 2, 0.01), "top_p": (0, 1, 0.01), "top_k": (0, 200, 1)}
_PLACEHOLDERS = {
    "seed": "random",
    "logit_bias": '{"504": -100}',
    "regex": r"\d{4}-\d\d",
    "json_schema": '{"type": "object"}',
    "chat_template_kwargs": '{"enable_thinking": false}',
    "bad_words_ids": "[[504, 3575]]",
    "sequence_bias": "[[[504, 3575], -5]]",
    "exponential_decay_length_penalty": "[100, 1.05]",
}


class Control:
    def __init__(self, name: str, start: Any, core: Core) -> None:
        self.name = name
        self._limits = core.settings
        field = Params.model_fields[name]
        self._kind = field.annotation
        bounds = valid_range(name).replace(" ", "\N{NO-BREAK SPACE}")
        help = f"{field.description} ({bounds})" if bounds else field.description
        words = {"label": name, "info": help, "value": self._shown(start)}
        self.component: Any
        if name in _SLIDERS:
            self.component = _number_with_slider(name, words)
        elif name == "adapter":
            words["value"] = start or core.info.default_adapter or BASE
            self.component = gr.Dropdown([BASE, *core.info.adapters], **words)
        elif self._kind is bool:
            self.component = gr.Checkbox(**words)
        elif self._kind in (int, float):
            self.component = gr.Number(step=1 if self._kind is int else 0.01, **words)
        else:
            lists = {tuple[str, ...]: r"one a line; \n for a line break"}
            ids = "[504, 3575]" if isinstance(field.default, tuple) else "off"
            placeholder = _PLACEHOLDERS.get(name) or lists.get(self._kind, ids)  # type: ignore[arg-type]
            self.component = gr.Textbox(placeholder=placeholder, lines=2 if self._kind in lists else 1, **words)
        self._start = words["value"]

    def update(self, value: Any) -> Any:
        if self.name == "adapter" and value not in dict(self.component.choices):
            if value:
                raise RequestError(f"{value!r} is not loaded", "adapter")
            return self._start
        return self._shown(value)

    def read(self, shown: Any) -> Any:
        if not isinstance(shown, str) or self.name == "adapter":
            return shown
        if not shown.strip():
            return Params.model_fields[self.name].default
        if self.name in ("regex", "early_stopping"):
            return shown
        if self._kind == tuple[str, ...] and not shown.startswith('["'):
            return [line.replace("\\n", "\n") for line in shown.split("\n") if line]
        try:
            return self._limits.parse_json(shown, self.name)
        except RequestError:
            if shown.lstrip().startswith(("[", "{")):
                raise
            return shown  # validation says what it should have been

    def _shown(self, value: Any) -> Any:
        if self._kind in (bool, int, float):
            return value
        if isinstance(value, str) or value is None or value in ([], {}) or value is False:
            return value or ""
        if self._kind == tuple[str, ...]:
            lines = "\n".join(item.replace("\n", "\\n") for item in value)
            if self.read(lines) == value:
                return lines
        return json.dumps(value, ensure_ascii=False)


def _number_with_slider(name: str, words: dict[str, Any]) -> gr.Number:
    """Gradio's own slider would cut a typed number to its ends."""
    start, end, step = _SLIDERS[name]
    with gr.Group(elem_classes="sliding"):
        number = gr.Number(step=step, **words)
        slider = gr.Slider(start, end, min(end, words["value"]), step=step, label=f"Slider of {name}")
    slider.input(None, slider, number, js="value => value", api_visibility="private")
    number.change(None, number, slider, js=f"value => Math.min(value ?? 0, {end})", api_visibility="private")
    return number
