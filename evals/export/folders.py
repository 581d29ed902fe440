"""An Inference Endpoints folder and a Space folder. Both carry this very code."""

import json
import shutil
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2

from evals.export.spec import ExportSpec

_ROOT = Path(__file__).parents[2]  # a checkout, a Space, or site-packages
_TEMPLATES = Path(__file__).with_name("templates")
_ADAPTER_FILES = ("adapter_*", "chat_template*", "tokenizer*", "special_tokens_map.json", "vocab.*", "merges.txt")


def write_endpoint(spec: ExportSpec, folder: Path) -> list[str]:
    _copy_code(folder, "handler_core")
    shutil.copy(_TEMPLATES / "endpoint-requirements.txt", folder / "requirements.txt")
    notes = _write_settings(spec, folder, {"handler.py": "handler.py.jinja"})
    if spec.model.dtype.endswith("+int8"):
        notes.append("The container's transformers is too old for our 8-bit weights, so they stay in 16 or 32 bits.")
    if Path(spec.model.model).is_dir():
        return [*notes, "The model is a local folder. Upload its files and these into one model repository."]
    return [*notes, "Upload it with `hf upload USER/REPO FOLDER .`, then deploy that repository as an endpoint."]


def write_space(spec: ExportSpec, folder: Path) -> list[str]:
    _copy_code(folder, "handler_core", "evals", "playground")
    shutil.copy(_ROOT / "app.py", folder)
    extras = ["torchao"] if spec.model.dtype.endswith("+int8") else []
    (folder / "requirements.txt").write_text("\n".join([*_own_requirements(), *extras]) + "\n", encoding="utf-8")
    notes = _write_settings(spec, folder, {"space.py": "space.py.jinja", "README.md": "README.md.jinja"})
    if Path(spec.model.model).is_dir():
        notes.append("The model is a local folder. Upload it to the Hub, and set the Space's HF_MODEL_ID to its id.")
    return [*notes, "Create a Gradio Space, then upload it with `hf upload USER/SPACE FOLDER . --repo-type space`."]


def _copy_code(folder: Path, *packages: str) -> None:
    for package in packages:
        shutil.copytree(_ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))


def _own_requirements() -> list[str]:
    for installed in metadata.distributions(name="handler-lab", path=[str(_ROOT)]):
        return [line for line in installed.requires or () if "extra ==" not in line]
    return (_ROOT / "requirements.txt").read_text(encoding="utf-8").splitlines()


def _write_settings(spec: ExportSpec, folder: Path, files: dict[str, str]) -> list[str]:
    model, notes = spec.model, []
    (folder / "profile.json").write_text(json.dumps(spec.profile, indent=2) + "\n", encoding="utf-8")
    adapter: dict[str, Any] | None = None
    if spec.adapter:
        name, source = spec.adapter
        adapter = {"name": name, "source": source, "copied": Path(source).is_dir()}
        if adapter["copied"] and spec.with_weights:
            (folder / "adapter").mkdir()
            for file in {file for pattern in _ADAPTER_FILES for file in Path(source).glob(pattern)}:
                shutil.copy(file, folder / "adapter")
        elif adapter["copied"]:
            notes.append(f"Put the files of the adapter {name} into the folder `adapter`.")
    if spec.chosen.system:
        notes.append("The system prompt goes before a string input. A conversation brings its own.")
    is_local = Path(model.model).is_dir()
    values = {
        "model": str(Path(model.model).resolve()) if is_local and spec.with_weights else model.model,
        # An adapter's recorded revision is its base's.
        "revision": "" if is_local or model.default_adapter else model.revision,
        "dtype": model.dtype.removesuffix("+int8"),
        "int8": model.dtype.endswith("+int8"),
        "trust_remote_code": spec.origin.trust_remote_code,
        "adapter": adapter,
        "gradio": metadata.version("gradio"),
    }
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES), trim_blocks=True, keep_trailing_newline=True
    )
    templates.filters["python"] = repr
    for written, template in files.items():
        (folder / written).write_text(templates.get_template(template).render(values), encoding="utf-8")
    return notes
