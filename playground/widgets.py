"""The few building blocks that all tabs use."""

import functools
import json
import secrets
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradio as gr
import jinja2
from gradio.context import LocalContext
from gradio.utils import get_upload_folder

from evals.reports import templates
from handler_core.errors import HandlerError
from handler_core.serving.http import address_of
from playground.eval.wording import error_text

ASSETS = Path(__file__).with_name("assets")
Values = dict[Any, Any]  # component to value: what an event gets, and what it gives back
_SAVE = """file => {
    if (file) Object.assign(document.createElement("a"), {href: file.url, download: file.orig_name}).click()
}"""
_KEPT_DOWNLOADS = 32
_downloads: deque[Path] = deque()

_templates = templates.overlay(loader=jinja2.FileSystemLoader(ASSETS))


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(values)


def notice(text: object, kind: str = "error") -> str:
    return render("notice.html", text=str(text), kind=kind)


def asset(name: str) -> str:
    return (ASSETS / name).read_text(encoding="utf-8")


def view(value: str = "", **options: Any) -> gr.HTML:
    """Our own HTML. A click on an element with `data-action` is an event with the element's data: see view.js.

    Gradio's Chatbot and Markdown would dedent code, typeset `$$` and swallow tags, which hides what a model wrote.
    """
    return gr.HTML(value, js_on_load=asset("view.js"), apply_default_css=False, **options)


def stored(start: object, script_name: str | None = None) -> gr.HTML:
    """A hidden value that the browser holds, so that it outlives the server. Use `packed` and `unpacked` on it."""
    return gr.HTML(
        packed(start), html_template="", js_on_load=script_name and asset(script_name), elem_classes="stored"
    )


def packed(value: object) -> str:
    """Pack a value as JSON text, since a browser rounds large numbers."""
    return json.dumps(value).replace("<", "\\u003c")


def unpacked(text: object, default: object) -> Any:
    """The default, where the browser sent another kind of value."""
    with suppress(TypeError, ValueError, RecursionError):
        if isinstance(value := json.loads(text), type(default)):  # type: ignore[arg-type]
            return value
    return default


def keep_across_reloads(page: gr.Blocks, fields: Mapping[str, Any]) -> Any:
    """The browser tab saves each field as it changes. Returns the trigger for when all are back."""
    for name, field in fields.items():
        field.change(None, field, js=f"value => handlerLab.keep({packed(name)}, value)", api_visibility="private")
    restore, is_restored = f"(...values) => [...handlerLab.restore({packed([*fields])}, values), 'true']", stored(False)
    page.load(None, [*fields.values()], [*fields.values(), is_restored], js=restore, api_visibility="private")
    return is_restored.change


def show_errors_in(
    place: Any, handler: Callable[..., Any], wording: Callable[[HandlerError], str] = str
) -> Callable[..., Any]:
    """The handler, with its errors shown in `place`."""

    @functools.wraps(handler)
    def guarded(*arguments: Any) -> Values | Any:
        try:
            return {place: ""} | handler(*arguments)
        except HandlerError as error:
            return {place: notice(wording(error))}

    return guarded


def on(
    triggers: Any, handler: Callable[..., Any], inputs: Iterable[Any], outputs: Iterable[Any], **options: Any
) -> Any:
    """An event of the page, whose handler takes and returns `Values`."""
    options = {"show_progress": "hidden", "trigger_mode": "multiple"} | options
    return gr.on(triggers, handler, set(inputs), list(dict.fromkeys(outputs)), api_visibility="private", **options)


def caller() -> str:
    """The address that the running event came from."""
    request = LocalContext.request.get(None)
    return address_of(request) if request else ""


def new_download(name: str) -> Path:
    """A place that Gradio serves, under a name that nobody can guess. Browsers fetch at once, so few are kept."""
    folder = Path(get_upload_folder(), secrets.token_hex(20))
    folder.mkdir(parents=True)
    _downloads.append(folder)
    if len(_downloads) > _KEPT_DOWNLOADS:
        shutil.rmtree(_downloads.popleft(), ignore_errors=True)
    return folder / name


def on_download(
    trigger: Any, make: Callable[[Values, Any], tuple[Path, str]], inputs: Iterable[Any], message: gr.HTML
) -> None:
    """One click makes a file and saves it. `make` gets the click's data, and `message` shows what it says."""
    carrier = gr.File(visible="hidden")

    def prepare(values: Values, click: gr.EventData) -> Values:
        try:
            file, said = make(values, click._data)
        except HandlerError as error:
            return {carrier: None, message: notice(error_text(error))}
        return {carrier: str(file), message: notice(said, "info") if said else ""}

    on(trigger, prepare, inputs, [carrier, message]).success(None, carrier, js=_SAVE, api_visibility="private")
