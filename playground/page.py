"""The page: four tabs beside one parameter panel."""

import gradio as gr

from handler_core.core import Core
from playground.api import add_endpoints
from playground.eval.jobs import EvalJobs
from playground.eval.run_store import SWEEP_SECONDS
from playground.eval.tab import EvalTab
from playground.panel.panel import Panel
from playground.tabs.chat import ChatTab
from playground.tabs.completion import CompletionTab
from playground.tabs.continuation import ContinuationTab
from playground.widgets import render


def build_page(core: Core) -> gr.Blocks:
    expiry = (SWEEP_SECONDS, round(core.settings.max_visitor_hours * 3600))
    jobs = EvalJobs(core)
    with gr.Blocks(title="Handler Lab", analytics_enabled=False, fill_width=True, delete_cache=expiry) as page:
        gr.HTML(render("header.html", core=core), apply_default_css=False)
        # Inside a tab it would be read too late. Changing its key or secret would part visitors from their runs.
        visitor = gr.BrowserState("", storage_key="handler-lab-visitor", secret="handler-lab")
        with gr.Row(elem_id="layout"):
            main = gr.Column(scale=4, min_width=320)
            with gr.Column(scale=1, min_width=340, elem_id="panel"):
                panel = Panel(core, page)
        with main, gr.Tabs() as tabs:
            chat, completion, continuation = (tab(core, panel) for tab in (ChatTab, CompletionTab, ContinuationTab))
            evaluation = EvalTab(core, panel, jobs, page, visitor)
        evaluation.link(tabs, chat, completion, continuation)
        add_endpoints(core, jobs)
    return page
