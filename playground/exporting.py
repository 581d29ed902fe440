"""An export as one file to download."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import gradio as gr

from evals.export import GGUF_TARGETS, ExportSpec, GgufOptions, export, is_installed
from evals.store.folder import explained
from handler_core.errors import RequestError
from handler_core.settings import Settings
from playground.eval.wording import as_control
from playground.widgets import new_download

_TITLES = {
    "endpoint": "a handler for Inference Endpoints",
    "space": "this app, as a Space",
    "generation-config": "a generation config",
    "gguf": "the smallest GGUF that holds the score",
    "ollama": "that GGUF, for Ollama",
}


def targets_on_offer(settings: Settings) -> dict[str, str]:
    """Return each target's title. A GGUF holds the weights, so a visitor gets none."""
    has_gguf = not settings.is_public and is_installed(settings.llama_cpp)
    return {target: title for target, title in _TITLES.items() if has_gguf or target not in GGUF_TARGETS}


def exported(spec: ExportSpec, target: str, settings: Settings) -> tuple[Path, str]:
    """Return the file, and what its reader should know."""
    if target not in targets_on_offer(settings):
        raise RequestError("This app does not offer that export.")
    options = GgufOptions(llama_cpp=settings.llama_cpp, say=gr.Info)
    with tempfile.TemporaryDirectory() as scratch, explained(Path("the downloads")):
        notes = export(replace(spec, with_weights=not settings.is_public, gguf=options), target, Path(scratch))
        if (only := Path(scratch, "generation_config.json")).exists():
            file = shutil.copy(only, new_download(only.name))
        else:
            file = shutil.make_archive(str(new_download(target)), "tar" if target in GGUF_TARGETS else "zip", scratch)
    return Path(file), "\n".join(note.worded(as_control) for note in notes)
