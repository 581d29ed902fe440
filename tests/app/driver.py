"""The page's events, called as a browser would call them. It needs neither a browser nor a server."""

import asyncio
import copy
import inspect
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import gradio as gr

from playground.eval.jobs import EvalJobs
from playground.page import build_page
from playground.widgets import asset, new_download

REQUEST = SimpleNamespace(headers={"origin": "http://127.0.0.1"})


class Driver:
    def __init__(self, core, tab="chat"):
        self.page, self.tab = build_page(core, EvalJobs(core)), tab
        self.values = {block: copy.deepcopy(getattr(block, "value", None)) for block in self.page.blocks.values()}

    def set(self, **values):
        for label, value in values.items():
            self.values[self._labelled(label)] = value

    def __getitem__(self, label):
        return self.values[self._labelled(label)]

    def press(self, label, values=None):
        """`values` are those of an earlier moment, as the second click of two brings them."""
        (button,) = (block for block in self._in_tab() if isinstance(block, gr.Button) and block.value == label)
        self._send(button, "click", values=values)

    def click(self, label, at=-1, **data):
        """Click one of the buttons with this text in our own HTML."""
        view, button = [(view, found) for view, html in self._views() for found in html.buttons if found.text == label][
            at
        ]
        self._send(view, button.data.get("event", "select"), button.data | data)

    def upload(self, file):
        kinds = gr.UploadButton | gr.File
        button = next(block for block in self._in_tab() if isinstance(block, kinds) and block.visible is True)
        self.values[button] = str(shutil.copy(file, new_download(file.name)))  # among the uploads
        self._send(button, "upload")

    def downloaded(self):
        """Return the conversation, as its download has it."""
        self.press("Download")
        return json.loads(self.file.read_text())["messages"]

    def show(self, **selection):
        """Set the controls of the Results view."""
        held = self._scripted("selection.js")
        self.values[held] = json.dumps(json.loads(self.values[held]) | selection)
        self._send(held, "change")

    def fill(self, **texts):
        """Type into the Task tab, which must have just these fields."""
        fields = json.loads(self.values[form := self._scripted("task.js")])
        assert [field["name"] for field in fields] == [*texts]
        self.values[form] = json.dumps([field | {"text": texts[field["name"]]} for field in fields])

    @property
    def sets(self):
        return json.loads(self.values[self._scripted("sets.js")])

    def _scripted(self, name):
        return next(block for block in self.values if getattr(block, "js_on_load", None) == asset(name))

    @property
    def text(self):
        return " ".join(" ".join(html.text for _, html in self._views()).split())

    @property
    def boxes(self):
        return [box.text.removeprefix("\n") for _, html in self._views() for box in html.boxes]

    @property
    def buttons(self):
        return [button.text for _, html in self._views() for button in html.buttons]

    def _views(self):
        views = (block for block in self._in_tab() if isinstance(block, gr.HTML) and block.html_template == "${value}")
        return [(view, _Html(self.values[view] or "")) for view in views]

    def _in_tab(self):
        return [block for block in self.page.blocks.values() if self.tab in _places_of(block)]

    def _labelled(self, label):
        return next(block for block in (*self._in_tab(), *self.values) if getattr(block, "label", None) == label)

    def _send(self, block, event, data=None, values=None):
        """Run the event's handlers, and then those that wait for a change of what they gave."""
        for listener in [each for each in self.page.fns.values() if each.fn and (block._id, event) in each.targets]:
            given = {gr.Request: REQUEST, gr.EventData: gr.EventData(block, data)}
            kinds = [parameter.annotation for parameter in inspect.signature(listener.fn).parameters.values()]
            inputs = {component: (values or self.values)[component] for component in listener.inputs}
            before = dict(self.values)
            for update in _all_of(listener.fn(inputs, *(given[kind] for kind in kinds if kind in given))):
                assert update.keys() <= {*listener.outputs}
                self.values |= {key: new for key, new in update.items() if not isinstance(new, dict | gr.blocks.Block)}
            for carrier in (output for output in listener.outputs if isinstance(output, gr.File)):
                self.file = self.values[carrier] and Path(self.values[carrier])  # the last download
            for changed in [output for output in listener.outputs if self.values[output] != before[output]]:
                self._send(changed, "change")


def _places_of(block):
    return [block.elem_id, *_places_of(block.parent)] if getattr(block, "parent", None) else []


def _all_of(updates):
    async def collected():
        return [update async for update in updates]

    if not inspect.isasyncgen(updates):
        return [updates]
    with ThreadPoolExecutor() as pool:  # Playwright may hold this thread's event loop
        return pool.submit(asyncio.run, collected()).result()


class _Html(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.text, self.buttons, self.boxes, self._open = "", [], [], None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        if tag in ("button", "textarea"):
            data = {name.removeprefix("data-"): value for name, value in attributes if name.startswith("data-")}
            self._open = SimpleNamespace(text="", data=data)
            (self.buttons if tag == "button" else self.boxes).append(self._open)

    def handle_endtag(self, tag):
        self.text += " " if tag in ("td", "th", "p", "div", "button") else ""
        if tag in ("button", "textarea"):
            self._open = None

    def handle_data(self, data):
        self.text += data
        if self._open:
            self._open.text += data
