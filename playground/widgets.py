"""The few building blocks that all tabs use."""

import secrets
import shutil
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import gradio as gr
import jinja2
from gradio.utils import get_upload_folder

from evals.analysis import report
from handler_core.errors import HandlerError

ASSETS = Path(__file__).with_name("assets")
Values = dict[Any, Any]  # component to value: what an event gets, and what it gives back
_SAVE = """file => {
    if (file) Object.assign(document.createElement("a"), {href: file.url, download: file.orig_name}).click()
}"""
_KEPT_DOWNLOADS = 32
_downloads: deque[Path] = deque()

_templates = report.templates.overlay(loader=jinja2.FileSystemLoader(ASSETS))


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(values)


def notice(text: object, kind: str = "error") -> str:
    return render("notice.html", text=str(text), kind=kind)


def view(value: str = "", **options: Any) -> gr.HTML:
    """Our own HTML. A click on an element with `data-action` is its `select` event, with the element's data.

    Gradio's Chatbot and Markdown would dedent code, typeset `$$` and swallow tags, which hides what a model wrote.
    """
    script = (ASSETS / "view.js").read_text(encoding="utf-8")
    return gr.HTML(value, js_on_load=script, apply_default_css=False, **options)


def on(
    triggers: Any, handler: Callable[..., Any], inputs: Iterable[Any], outputs: Iterable[Any], **options: Any
) -> Any:
    """An event of the page, whose handler takes and returns `Values`."""
    options = {"show_progress": "hidden", "trigger_mode": "multiple"} | options
    return gr.on(triggers, handler, set(inputs), list(dict.fromkeys(outputs)), api_visibility="private", **options)


def new_download(name: str) -> Path:
    """A place that Gradio serves, under a name that nobody can guess. Browsers fetch at once, so few are kept."""
    folder = Path(get_upload_folder(), secrets.token_hex(20))
    folder.mkdir(parents=True)
    _downloads.append(folder)
    if len(_downloads) > _KEPT_DOWNLOADS:
        shutil.rmtree(_downloads.popleft(), ignore_errors=True)
    return folder / name


def on_download(
    button: gr.Button, make: Callable[[Values], tuple[Path, str]], inputs: Iterable[Any], message: gr.HTML
) -> None:
    """One click makes a file and saves it. `message` shows what `make` says of the file, or its error."""
    carrier = gr.File(visible="hidden")

    def prepare(values: Values) -> Values:
        try:
            file, said = make(values)
        except HandlerError as error:
            return {carrier: None, message: notice(error)}
        return {carrier: str(file), message: said}

    on(button.click, prepare, inputs, [carrier, message]).success(None, carrier, js=_SAVE, api_visibility="private")
