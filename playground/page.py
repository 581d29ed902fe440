"""The page: three tabs beside one parameter panel, the Eval tab and the Task tab."""

from collections.abc import Sequence

import gradio as gr

from handler_core.core import Core
from handler_core.prompts.recipe import Recipe
from playground.api import add_endpoints
from playground.eval.jobs import EvalJobs
from playground.eval.links import Links
from playground.eval.run_store import SWEEP_SECONDS, Visitor
from playground.eval.tab import EvalTab
from playground.panel.panel import Panel
from playground.panel.presets import Presets
from playground.tabs.base import GenerationTab
from playground.tabs.chat import ChatTab
from playground.tabs.completion import CompletionTab
from playground.tabs.continuation import ContinuationTab
from playground.task.tab import TaskTab
from playground.widgets import Values, keep_across_reloads, packed, render


def build_page(core: Core, jobs: EvalJobs) -> gr.Blocks:
    expiry = (SWEEP_SECONDS, round(core.settings.max_visitor_hours * 3600))
    with gr.Blocks(title="Handler Lab", analytics_enabled=False, fill_width=True, delete_cache=expiry) as page:
        gr.HTML(render("header.html", core=core), apply_default_css=False)
        visitor, presets = Visitor(core.settings), Presets(core)  # inside a tab, they would be read too late
        timer = gr.Timer(1, active=False)  # inside a tab it would tick too late, and among the tabs it counts as one
        with gr.Row(elem_id="layout"):
            main = gr.Column(scale=4, min_width=320)
            with gr.Column(scale=1, min_width=340, elem_id="panel"):
                panel = Panel(core, jobs.backend, presets)
        with main, gr.Tabs() as tabs:
            demo = TaskTab(core, visitor) if core.profile.demo else None  # the page opens on its first tab
            playground = ChatTab(core, panel), CompletionTab(core, panel), ContinuationTab(core, panel)
            evaluation = EvalTab(core, panel, jobs, visitor, timer)
            task = demo or TaskTab(core, visitor)
        Links(core, evaluation, panel, tabs, task, *playground)

        _export_the_open_tab(core, panel, playground)
        parts = (panel, evaluation, task, *playground)
        kept = {name: field for part in parts for name, field in part.kept_fields.items()}
        restored = keep_across_reloads(page, kept)
        panel.follow_presets(restored)
        evaluation.draw_after(restored)
        task.draw_after(restored)
        for tab in playground:
            tab.wire(restored, lambda transcript, values: None)
        add_endpoints(core, jobs)
    return page


def _export_the_open_tab(core: Core, panel: Panel, tabs: Sequence[GenerationTab]) -> None:

    def recipe_of(values: Values) -> tuple[Recipe, str]:
        if core.profile.has_recipe:
            return core.profile.recipe, "Exported with this app's own recipe."
        tab = next((tab for tab in tabs if packed(tab.title) == values[panel.open_tab]), tabs[0])
        tools = " A request must give the tools." if tab.setup(values).tools else ""
        return tab.recipe(values), f"Exported as {tab.title} is set up.{tools}"

    for tab in tabs:
        tab.tab.select(None, None, panel.open_tab, js=f"() => '{packed(tab.title)}'", api_visibility="private")
    panel.export_with(recipe_of, [panel.open_tab, *(field for tab in tabs for field in tab.inputs)])
