"""The page: three tabs beside one parameter panel, and the Eval tab."""

import gradio as gr

from handler_core.core import Core
from playground.api import add_endpoints
from playground.eval.jobs import EvalJobs
from playground.eval.links import Links
from playground.eval.run_store import SWEEP_SECONDS, Visitor
from playground.eval.tab import EvalTab
from playground.panel.panel import Panel
from playground.panel.presets import Presets
from playground.tabs.chat import ChatTab
from playground.tabs.completion import CompletionTab
from playground.tabs.continuation import ContinuationTab
from playground.widgets import keep_across_reloads, render


def build_page(core: Core, jobs: EvalJobs) -> gr.Blocks:
    expiry = (SWEEP_SECONDS, round(core.settings.max_visitor_hours * 3600))
    with gr.Blocks(title="Handler Lab", analytics_enabled=False, fill_width=True, delete_cache=expiry) as page:
        gr.HTML(render("header.html", core=core), apply_default_css=False)
        visitor, presets = Visitor(core.settings), Presets(core)  # inside a tab, they would be read too late
        with gr.Row(elem_id="layout"):
            main = gr.Column(scale=4, min_width=320)
            with gr.Column(scale=1, min_width=340, elem_id="panel"):
                panel = Panel(core, jobs.backend, presets)
        with main, gr.Tabs() as tabs:
            playground = ChatTab(core, panel), CompletionTab(core, panel), ContinuationTab(core, panel)
            evaluation = EvalTab(core, panel, jobs, visitor)
        Links(core, evaluation, panel, tabs, *playground)

        kept = {name: field for part in (panel, evaluation, *playground) for name, field in part.kept_fields.items()}
        restored = keep_across_reloads(page, kept)
        panel.follow_presets(restored)
        evaluation.draw_after(restored)
        for tab in playground:
            tab.wire(restored, lambda transcript, values: None)
        add_endpoints(core, jobs)
    return page
