"""Between the Eval tab and the playground: exchanges go there, and sets and outputs come back."""

import html
from functools import partial
from typing import Any

import gradio as gr

from evals.export import ExportSpec
from evals.runs.stored import StoredRun
from evals.runs.tasks import parameters_of
from evals.types import RunSet
from handler_core.core import Core
from handler_core.errors import HandlerError
from handler_core.params import constraints_in
from handler_core.wording import list_names
from playground.eval.selection import clicked_output
from playground.eval.tab import EvalTab
from playground.panel.panel import Panel
from playground.tabs.base import GenerationTab
from playground.tabs.chat import ChatTab
from playground.tabs.completion import CompletionTab
from playground.tabs.continuation import ContinuationTab
from playground.widgets import Values, notice, on, packed


class Links:
    def __init__(
        self,
        core: Core,
        evaluation: EvalTab,
        panel: Panel,
        tabs: gr.Tabs,
        chat: ChatTab,
        completion: CompletionTab,
        continuation: ContinuationTab,
    ) -> None:
        self._core, self._panel, self._tabs = core, panel, tabs
        self._data, self._results = evaluation.form.data, evaluation.results
        self._chat, self._completion, self._continuation = playground = chat, completion, continuation
        for tab in playground:
            added = self._data.added
            on(tab.to_eval.click, partial(self._add_exchange, tab), [*tab.inputs, added], [added, *tab.outputs])
        inputs = [*self._results.inputs, *(component for tab in playground for component in tab.inputs)]
        outputs = [
            tabs,
            panel.open_tab,
            self._results.section_message,
            panel.presets.stored,
            *panel.components,
            chat.setup_fold,
        ]
        outputs += [component for tab in playground for component in tab.outputs]
        on([self._results.sections.apply, self._results.section.apply], self._clicked, inputs, outputs)

    def _add_exchange(self, tab: GenerationTab, values: Values) -> Values:
        transcript = tab.transcript(values)
        try:
            added = [*self._data.added_cases(values), tab.as_case(values)]
        except HandlerError as error:
            transcript.error = str(error)
            return tab.redraw(transcript)
        reference = "with the reply as its reference" if added[-1].references else "all as a prompt, with no reference"
        gr.Info(f"Added to the Eval tab's prompts, {reference} ({len(added)} so far).")
        return self._data.with_added(added)

    def _clicked(self, values: Values, click: gr.EventData) -> Values:
        try:
            if click._data.get("action") == "output":
                return self._open_output(values, click._data)
            run, chosen = self._results.chosen(values)
            spec = ExportSpec.of(run, chosen.name)
            return self._save_preset(run, spec) if click._data.get("action") == "preset" else self._use(spec, values)
        except HandlerError as error:
            gr.Warning(html.escape(str(error)))  # the button may be far from the view's own message
            return {self._results.section_message: notice(error)}

    def _save_preset(self, run: StoredRun, spec: ExportSpec) -> Values:
        name = f"{run.name}: {spec.chosen.name}"
        said = f"Saved the preset “{name}” in this browser."
        if parts := spec.prompt_parts:
            said += f" A preset holds only parameters, and not the set's {list_names(parts)}."
        saved = self._panel.presets.save(name, self._panel.as_preset(spec.parameters))
        return saved | {self._results.section_message: notice(said, "info")}

    def _use(self, spec: ExportSpec, values: Values) -> Values:
        """As its export would answer."""
        shown = self._parameters(spec.chosen, spec.parameters)
        if spec.mode == "raw":
            return (
                shown
                | self._completion.apply(self._completion.with_recipe(spec.recipe), values)
                | self._select(self._completion)
            )
        tools = spec.cases[0].tools if all(case.tools == spec.cases[0].tools for case in spec.cases) else []
        result = self._chat.with_recipe(spec.recipe.model_copy(update={"system": spec.system}), tools)
        fold = {self._chat.setup_fold: gr.Accordion(open=bool(spec.prompt_parts or tools))}
        return shown | self._chat.apply(result, values) | self._select(self._chat) | fold

    def _open_output(self, values: Values, click: Any) -> Values:
        """The next reply repeats the output. Later ones get fresh seeds."""
        run, _ = self._results.shown(values)
        output = clicked_output(run, click)
        case, chosen = run.cases[output.case_id], run.set_named(output.set)
        shown = self._parameters(chosen, chosen.info.defaults if chosen.info else {}, parameters_of(case, chosen))
        prompt = case.to_send(chosen.recipe)
        tab: GenerationTab = self._completion
        if not isinstance(prompt, str):  # in Continuation, a constraint would cover the prefill too
            is_constrained = constraints_in(parameters_of(case, chosen))
            tab = self._continuation if prompt.prefill and not is_constrained else self._chat
        loaded = tab.apply(tab.loaded(prompt), values)
        tab.transcript(values).next_seed = output.seed
        return shown | loaded | self._select(tab)

    def _parameters(self, chosen: RunSet, *layers: dict[str, Any]) -> Values:
        if chosen.info and chosen.info.model != self._core.info.model:
            gr.Warning(html.escape(f"{chosen.name} ran on {chosen.info.model}. Here {self._core.info.model} answers."))
        return self._panel.show(*layers, {"seed": None})

    def _select(self, tab: GenerationTab) -> Values:
        return {self._tabs: gr.Tabs(selected=tab.title), self._panel.open_tab: packed(tab.title)}
