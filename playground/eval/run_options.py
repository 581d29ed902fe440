"""What a new run should find out, and the options of that question. The style sheet hides those of the others."""

from typing import Any

import gradio as gr

from evals.scorers import AUTO, BUILT_IN, JUDGE, PAIRWISE
from evals.types import COMPARING, OPTIONS, READING, RECIPE, SEARCH, Options, format_values
from playground.widgets import Values

COMPARE, TUNE, CHECKPOINTS = "Compare sets", "Find a better prompt", "Compare checkpoints"
TUNING_BUDGET = 50_000

_STYLES = {COMPARE: "for-compare", TUNE: "for-tune", CHECKPOINTS: "for-checkpoints"}
# Which questions take an option, by its name or else its group. All take the others.
_QUESTIONS = {COMPARING: [COMPARE], SEARCH: [TUNE], "repeats": [COMPARE, CHECKPOINTS], "budget": [COMPARE, TUNE]}
_QUESTIONS["forgetting"] = [CHECKPOINTS]
_NAMES = [name for name, option in OPTIONS.items() if option.label and option.group not in (READING, RECIPE)]
_DEFAULTS = {name: Options.model_fields[name].default for name in _NAMES}


class RunOptions:
    def __init__(self) -> None:
        self.fields = {name: _control(name) for name in _NAMES if isinstance(_DEFAULTS[name], bool)}
        with gr.Accordion("More options", open=False), gr.Row(variant="compact"):
            self.fields |= {name: _control(name) for name in _NAMES if name not in self.fields}
            self.name = gr.Textbox(label="Run name", info="Empty: as the data.", min_width=200)

    def options(self, values: Values, question: str, model: str) -> dict[str, Any]:
        """Return a spec's options, but for its data and sets. `model` is the one that judges."""
        given = {name: stated(values[field]) for name, field in self.fields.items() if question in _questions(name)}
        given |= {name: _lines(given[name]) for name in given if isinstance(_DEFAULTS[name], dict)}
        given |= {"tune": question == TUNE, "checkpoints": question == CHECKPOINTS}
        if question == TUNE:
            given["budget"] = given["budget"] or TUNING_BUDGET
        elif not given.get("until_sure"):
            given["budget"] = None
        return given | ({"judge": model} if _asks_a_judge(given["scorers"] or []) else {})

    def filled_from(self, options: dict[str, Any], remedy: dict[str, Any]) -> Values:
        scorers = options.get("scorers", [])
        if options.get("judge") and not _asks_a_judge(scorers):
            scorers = [*(scorers or [AUTO]), PAIRWISE]
        shown = options | remedy | {"scorers": [remedy["scorers"], *scorers] if "scorers" in remedy else scorers}
        shown["forgetting"] = bool(options.get("forgetting") or not options.get("checkpoints"))
        return {self.name: ""} | {
            field: _as_typed(shown[name]) if name in shown else field.value for name, field in self.fields.items()
        }


def stated(value: Any) -> Any:
    """Return None for an empty box."""
    return (value.strip() or None) if isinstance(value, str) else value


def _questions(name: str) -> list[str]:
    return _QUESTIONS.get(name) or _QUESTIONS.get(OPTIONS[name].group) or [*_STYLES]


def _control(name: str) -> Any:
    option, default = OPTIONS[name], _DEFAULTS[name]
    common = {"label": option.label, "elem_classes": ["optional", *map(_STYLES.__getitem__, _questions(name))]}
    if isinstance(default, bool):
        return gr.Checkbox(name == "forgetting", container=False, **common)
    common |= {"info": option.help}
    if name == "scorers":
        common["info"] = f"{option.help} You can type regex:PATTERN or judge:RUBRIC."
        choices = {"multiselect": True, "allow_custom_value": True, "max_choices": 10}
        return gr.Dropdown([*BUILT_IN, PAIRWISE], value=[], min_width=320, scale=2, **choices, **common)
    if isinstance(default, dict):
        return gr.Textbox(placeholder="One parameter a line", lines=2, max_lines=6, min_width=320, scale=2, **common)
    return gr.Textbox(placeholder="" if default is None else str(default), min_width=200, **common)


def _as_typed(value: Any) -> Any:
    if isinstance(value, dict):
        axes = {name: (format_values({name: each}).partition("=")[2] for each in axis) for name, axis in value.items()}
        return "\n".join(f"{name}={','.join(axis)}" for name, axis in axes.items())
    return value if isinstance(value, bool | list) else str(value)


def _asks_a_judge(scorers: list[Any]) -> bool:
    return any(str(scorer).partition(":")[0] in (JUDGE, PAIRWISE) for scorer in scorers)


def _lines(text: str | None) -> list[str]:
    return [line for line in (text or "").split("\n") if line.strip()]
