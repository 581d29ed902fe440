"""Downloads of the open run, and exports of one of its sets or of the panel's values."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

import gradio as gr

from evals.analysis.downloads import DOWNLOADS
from evals.backends import Backend
from evals.export import TARGETS, ExportSpec, export
from evals.runs.folder import explained
from evals.runs.records import RunSet
from playground.panel.panel import Panel
from playground.widgets import Values, new_download, notice, on_download, view

PANEL = "the panel's values"


class ExportPanel:
    def __init__(self, state: gr.State, panel: Panel, backend: Backend, *, is_public: bool) -> None:
        self._state, self._panel, self._backend, self._is_public = state, panel, backend, is_public
        with gr.Accordion("Download and export", open=False):
            with gr.Row(elem_classes="buttons"):
                buttons = {name: gr.Button(name, size="md", min_width=150) for name in DOWNLOADS}
            with gr.Row():
                self.chosen = gr.Dropdown([PANEL], label="Parameters to ship", allow_custom_value=True)
                self._target = gr.Radio(list(TARGETS), value="endpoint", label="Export as", scale=2)
            ship = gr.Button("Export", size="md")
            self._message = view()
        for name, button in buttons.items():
            on_download(button, partial(self._download, name), [state], self._message)
        on_download(ship, self._export, [state, self.chosen, self._target, *panel.inputs], self._message)

    def _download(self, name: str, values: Values) -> tuple[Path, str]:
        results = values[self._state].shown_results()
        with explained(Path("the downloads")):
            DOWNLOADS[name](results, file := new_download(name))
        return file, ""

    def _export(self, values: Values) -> tuple[Path, str]:
        if values[self.chosen] == PANEL:
            parameters = {name: value for name, value in self._panel.parameters(values).items() if name != "n"}
            model = {"info": self._backend.info, "origin": self._backend.origin}
            chosen, cases = RunSet.of("panel", parameters).model_copy(update=model), []
        else:
            results = values[self._state].shown_results()
            chosen, cases = results.set_named(values[self.chosen]), list(results.cases.values())
        target = values[self._target]
        with tempfile.TemporaryDirectory() as scratch, explained(Path("the downloads")):
            notes = export(ExportSpec(chosen, cases, with_weights=not self._is_public), target, Path(scratch))
            files = list(Path(scratch).iterdir())
            if len(files) == 1:
                file = shutil.copy(files[0], new_download(files[0].name))
            else:
                file = shutil.make_archive(str(new_download(target)), "zip", scratch)
        return Path(file), notice("\n".join(notes), "info") if notes else ""
