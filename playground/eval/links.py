"""Between the Eval tab and the playground: exchanges go there, and sets and outputs come back."""

import html
from functools import partial
from typing import Any

import gradio as gr

from evals.analysis import decide, headline
from evals.export import ExportSpec, demo_profile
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
from playground.task.tab import TaskTab
from playground.widgets import Values, notice, on, packed


class Links:
    def __init__(
        self,
        core: Core,
        evaluation: EvalTab,
        panel: Panel,
        tabs: gr.Tabs,
        task: TaskTab,
        chat: ChatTab,
        completion: CompletionTab,
        continuation: ContinuationTab,
    ) -> None:
        self._core, self._panel, self._tabs, self._task = core, panel, tabs, task
        self._data, self._results = evaluation.form.data, evaluation.results
        self._chat, self._completion, self._continuation = playground = chat, completion, continuation
        for tab in playground:
            added = self._data.added
            on(tab.to_eval.click, partial(self._add_exchange, tab), [*tab.inputs, added], [added, *tab.outputs])
        inputs = [*self._results.inputs, *task.inputs, *(component for tab in playground for component in tab.inputs)]
        outputs = [tabs, panel.open_tab, self._results.section_message, panel.presets.stored, *panel.components]
        outputs += task.outputs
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
            if click._data.get("action") == "preset":
                return self._save_preset(run, ExportSpec.of(run, chosen.name))
            return self._use(run, chosen, values)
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

    def _use(self, run: StoredRun, chosen: RunSet, values: Values) -> Values:
        """Open the Task tab as a Space that is exported from this set would."""
        spec, _ = self._results.to_export(values, "space")
        notes = [f"This is the set {chosen.name} of the run {run.name}.", *self._on_other_weights(chosen)]
        notes += [] if decide(run).may_ship else [headline(run)]
        index = [self._results.shown(values)[1].run, chosen.index_digest] if chosen.index_digest else []
        return self._task.loaded(demo_profile(spec, notes), values, index) | {
            self._tabs: gr.Tabs(selected=TaskTab.title)
        }

    def _open_output(self, values: Values, click: Any) -> Values:
        """The next reply repeats the output. Later ones get fresh seeds."""
        run, _ = self._results.shown(values)
        output = clicked_output(run, click)
        case, chosen = run.cases[output.case_id], run.set_named(output.set)
        for warning in self._on_other_weights(chosen):
            gr.Warning(html.escape(warning))
        defaults = chosen.info.defaults if chosen.info else {}
        shown = self._panel.show(defaults, parameters_of(case, chosen), {"seed": None})
        prompt = case.to_send(chosen.recipe)
        tab: GenerationTab = self._completion
        if not isinstance(prompt, str):  # in Continuation, a constraint would cover the prefill too
            is_constrained = constraints_in(parameters_of(case, chosen))
            tab = self._continuation if prompt.prefill and not is_constrained else self._chat
        loaded = tab.apply(tab.loaded(prompt), values)
        tab.transcript(values).next_seed = output.seed
        return shown | loaded | {self._tabs: gr.Tabs(selected=tab.title), self._panel.open_tab: packed(tab.title)}

    def _on_other_weights(self, chosen: RunSet) -> list[str]:
        if not ((ran := chosen.info) and chosen.uses_model):
            return []
        loaded = self._core.info
        if ran.model != loaded.model:
            return [f"{chosen.name} ran on {ran.model}. Here {loaded.model} answers."]
        weights = {(info.revision, info.precision, info.adapters.get(chosen.adapter)) for info in (ran, loaded)}
        return [f"{chosen.name} ran on other weights of this model than are loaded."] if len(weights) > 1 else []
