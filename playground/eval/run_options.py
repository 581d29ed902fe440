"""What a new run should find out, and the options of that question. The style sheet hides those of the others."""

from typing import Any

import gradio as gr

from evals.analysis.results import Results
from evals.scorers import AUTO, BUILT_IN
from evals.scorers.judge import JUDGE, PAIRWISE
from evals.types.sets import format_values
from evals.types.spec import Tune
from playground.eval.wording import LABELS
from playground.widgets import Values

COMPARE, TUNE, CHECKPOINTS = "Compare sets", "Find a better prompt", "Compare checkpoints"
TUNING_BUDGET = 50_000


class RunOptions:
    def __init__(self) -> None:
        self.fields: dict[str, Any] = {}
        self._add("until_sure", gr.Checkbox, "for-compare", container=False)
        self._add("forgetting", gr.Checkbox, "for-checkpoints", value=True, container=False)
        with gr.Accordion("More options", open=False):
            with gr.Row(variant="compact"):
                self._add(
                    "scorers",
                    gr.Dropdown,
                    choices=[*BUILT_IN, PAIRWISE],
                    value=[],
                    info="The first decides. Empty: chosen from the file. You can type regex:PATTERN or judge:RUBRIC.",
                    multiselect=True,
                    allow_custom_value=True,
                    max_choices=10,
                    scale=3,
                    min_width=280,
                )
                self._add("repeats", gr.Number, "for-compare for-checkpoints", value=1, info="Samples of each prompt.")
                self._add("seed", value="0", info="The same in every set.")
                self._add("cluster", info="A column. Rows that share its value count as one.")
                self._add("name", label="Run name", info="Empty: as the data.")
            with gr.Row(variant="compact"):
                lines = {"max_lines": 6, "lines": 2, "scale": 3, "min_width": 280}
                grid = "One parameter a line. Each combination is a further set."
                self._add("grid", shown="for-compare", placeholder="temperature=0.3,0.7,1.1", info=grid, **lines)
                self._add(
                    "space",
                    shown="for-tune",
                    placeholder="temperature=0:1.2",
                    info="name=low:high or name=a,b",
                    **lines,
                )
                self._add("margin", shown="for-compare", placeholder="0.02", info="Sets that differ by less are equal.")
                self._add(
                    "budget",
                    shown="for-compare for-tune",
                    info="Generated tokens, for a run that stops early or searches.",
                )
                self._add(
                    "prompt_budget",
                    shown="for-tune",
                    placeholder=str(Tune().prompt_budget),
                    info="Prompt tokens that it may compute.",
                )

    def keys(self, values: Values, question: str, model: str) -> dict[str, Any]:
        """Of a spec, but for its data and sets. `model` is the one that judges."""
        given = {name: stated(values[field]) for name, field in self.fields.items()}
        keys = {name: given[name] for name in ("scorers", "seed", "cluster")}
        if _asks_a_judge(keys["scorers"] or []):
            keys["judge"] = model
        if question == TUNE:
            tune = {"budget": given["budget"] or TUNING_BUDGET, "space": _lines(given["space"])}
            return keys | {"tune": tune | ({"prompt_budget": given["prompt_budget"]} if given["prompt_budget"] else {})}
        keys["repeats"] = given["repeats"]
        if question == CHECKPOINTS:
            return keys | {"checkpoints": True, "forgetting": given["forgetting"]}
        stopping = {"until_sure": True, "budget": given["budget"]} if given["until_sure"] else {}
        return keys | stopping | {"grid": _lines(given["grid"]), "margin": given["margin"]}

    def filled_from(self, results: Results, remedy: dict[str, Any]) -> Values:
        manifest, spec = results.manifest, results.manifest.spec
        tune, scorers = spec.get("tune") or {}, spec.get("scorers", [])
        if manifest.judge and not _asks_a_judge(scorers):
            scorers = [*(scorers or [AUTO]), PAIRWISE]
        controls = {
            "repeats": manifest.repeats,
            "seed": str(manifest.seed),
            "cluster": spec.get("cluster") or "",
            "scorers": [remedy["scorers"], *scorers] if "scorers" in remedy else scorers,
            "until_sure": bool(spec.get("until_sure")),
            "forgetting": bool(spec.get("forgetting") or not spec.get("checkpoints")),
            "margin": "" if spec.get("margin") is None else str(spec["margin"]),
            "budget": str(remedy.get("budget") or tune.get("budget") or spec.get("budget") or ""),
            "prompt_budget": str(remedy.get("prompt_budget") or tune.get("prompt_budget") or ""),
            "space": "\n".join(_axis(name, choices) for name, choices in (tune.get("space") or {}).items()),
        }
        return {field: controls.get(name, field.value) for name, field in self.fields.items()}

    def _add(self, name: str, kind: Any = gr.Textbox, shown: str = "", **options: Any) -> None:
        classes = ["optional", *shown.split()] if shown else []
        self.fields[name] = kind(**{"label": LABELS.get(name), "min_width": 130} | options, elem_classes=classes)


def stated(value: Any) -> Any:
    """None for an empty box."""
    return (value.strip() or None) if isinstance(value, str) else value


def _asks_a_judge(scorers: list[Any]) -> bool:
    return any(str(scorer).partition(":")[0] in (JUDGE, PAIRWISE) for scorer in scorers)


def _lines(text: str | None) -> list[str]:
    return [line for line in (text or "").split("\n") if line.strip()]


def _axis(name: str, choices: list[Any]) -> str:
    return f"{name}=" + ",".join(format_values({name: choice}).partition("=")[2] for choice in choices)
