"""Serves the page, its gradio_client endpoints and the HTTP routes on one port."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import gradio as gr
from starlette.middleware import Middleware

from evals.reports import TEMPLATES
from handler_core.core import Core
from handler_core.errors import LoadError
from handler_core.serving.http import is_key
from handler_core.serving.routes import middleware, routes
from playground.eval.jobs import EvalJobs
from playground.eval.run_store import expiring_runs
from playground.guard import GradioGuard
from playground.hosts import HostGuard
from playground.page import build_page
from playground.widgets import ASSETS, asset

# Longer than clients and proxies keep an idle connection. At uvicorn's 5, one that httpx reuses may be reset.
_KEEP_ALIVE_SECONDS = 75
_MAX_RUNNING_EVENTS = 1024  # Gradio's cap, which one caller's streams must not fill; the engine has its own


@contextmanager
def serving(core: Core) -> Iterator[str]:
    settings = core.settings
    # Or Gradio makes a table of its last 10,000 events after each one, for a page that we switch off.
    os.environ.setdefault("GRADIO_ANALYTICS_CACHE_FREQUENCY", str(2**62))
    jobs = EvalJobs(core)
    page = build_page(core, jobs).queue(max_size=settings.max_queue, default_concurrency_limit=None)
    try:
        _, url, tunnel = page.launch(
            share=settings.share,  # in a hosted notebook, Gradio's default is true
            server_name=settings.address,
            server_port=settings.port,
            app_kwargs={
                "routes": routes(core),
                "middleware": [
                    Middleware(HostGuard, settings),
                    *middleware(core),
                    Middleware(GradioGuard, page, settings),
                ],
            },
            ssr_mode=False,  # its proxy would answer our routes with the page
            auth=(lambda user, password: is_key(settings, password)) if settings.api_key else None,
            auth_message="Enter any user name, and the API key as the password.",
            max_file_size=settings.max_upload_bytes,
            max_threads=_MAX_RUNNING_EVENTS,
            theme=_theme(),
            css_paths=[ASSETS / "page.css", ASSETS / "eval.css", ASSETS / "task.css", TEMPLATES / "results.css"],
            head=f"<script>{asset('page.js')}{asset('connection.js')}</script><style>{asset('widths.css')}</style>",
            footer_links=["api", "settings"],
            run_history=False,
            enable_monitoring=False,
            prevent_thread_lock=True,
            quiet=True,
        )
    except OSError:
        raise LoadError(
            f"Cannot listen on {settings.address}:{settings.port}. Is it in use? Choose another --port."
        ) from None
    page.server.config.timeout_keep_alive = _KEEP_ALIVE_SECONDS
    try:
        with expiring_runs(settings):
            yield tunnel or url
    finally:
        jobs.stop_all()
        core.driver.close()  # first, so that every open request gets an error instead of a cut connection
        page.close(verbose=False)


def _theme() -> gr.Theme:
    # The system's fonts, so that the page needs no network; and darker greys, so that help can be read.
    fonts = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "Menlo", "monospace"]}
    return gr.themes.Default(primary_hue="indigo", neutral_hue="zinc", **fonts).set(
        body_text_color_subdued="*neutral_500",
        block_title_text_color="*neutral_700",
        button_medium_text_weight="500",
        button_secondary_background_fill="*neutral_100",
    )
