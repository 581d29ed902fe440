"""An Inference Endpoints folder and a Space folder. Both carry this very code."""

import json
import shutil
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from evals.export.card import TEMPLATES, write_file
from evals.export.contents import ExportSpec
from evals.export.demo import demo_profile
from evals.export.examples import example_input, example_reply
from evals.export.weights import folder_of, full_model
from evals.types.notes import Note
from handler_core.prompts.fields import fields_in
from handler_core.retrieval.embedders import NGRAMS
from handler_core.retrieval.index import INDEX_FILE
from handler_core.wording import Hint

_ROOT = Path(__file__).parents[2]  # a checkout, a Space, or site-packages
_ADAPTER_FILES = (
    "adapter_*",
    "chat_template*",
    "tokenizer*",
    "special_tokens_map.json",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
)
_NO_LAYOUT = (
    "The evaluated prompts were put together from several columns. The export does not do that, so a request must "
    "hold the whole prompt, as `cases` prints it."
)


def write_endpoint(spec: ExportSpec, folder: Path) -> list[Note]:
    copy_code(folder, "handler_core")
    requirements = (TEMPLATES / "endpoint-requirements.txt").read_text(encoding="utf-8").splitlines()
    write_requirements(
        folder, requirements + index_libraries(spec) + [name for name in spec.model.libraries if name != "torchao"]
    )
    files = {"handler.py": "handler.py.jinja", "README.md": "endpoint.md.jinja"}
    notes = _write_settings(spec, folder, spec.profile, files)
    known_types = (TEMPLATES / "container-model-types.txt").read_text(encoding="utf-8").partition("\n")[2].split()
    if spec.model.model_type not in ("", *known_types) and not spec.chosen.origin.trust_remote_code:
        lack = f"The stock container's transformers 4.51.3 lacks the architecture {spec.model.model_type}"
        hint = Hint("For a Space or a custom container, export", "to", ("space",))
        notes.append(Note(f"{lack}, so this will not start there.", hint))
    if spec.model.quantization == "int8":
        notes.append(
            Note("On a GPU, the container's transformers is too old for 8-bit weights, so there they stay as they are.")
        )
    if spec.hub_revision is None:
        notes.append(
            Note(f"{full_model(spec)} is a local folder. Upload its files and these into one model repository.")
        )
    return [*notes, Note("Its README.md shows how to upload it, and a request.")]


def write_space(spec: ExportSpec, folder: Path) -> list[Note]:
    copy_code(folder, "handler_core", "evals", "playground")
    shutil.copy(_ROOT / "app.py", folder)
    write_requirements(folder, _own_requirements() + spec.model.libraries)
    files = {"space.py": "space.py.jinja", "README.md": "space.md.jinja", "Dockerfile": "Dockerfile.jinja"}
    notes = _write_settings(spec, folder, demo_profile(spec), files)
    if spec.hub_revision is None:
        variable = "HANDLER_BASE" if spec.is_the_adapter else "HF_MODEL_ID"
        notes.append(
            Note(
                f"{full_model(spec)} is a local folder. Upload it to the Hub, and set the Space's {variable} to its id."
            )
        )
    return [
        *notes,
        Note("Create a Gradio Space, then upload it with `hf upload USER/SPACE FOLDER . --private --repo-type space`."),
        Note("Its Dockerfile runs it anywhere else."),
    ]


def index_libraries(spec: ExportSpec) -> list[str]:
    if not (index := spec.chosen.index):
        return []
    return ["scikit-learn" if index.catalog.embedder == NGRAMS else "sentence-transformers"]


def write_index(spec: ExportSpec, folder: Path) -> list[Note]:
    """Write the set's index, if it has one, without anything of the test rows."""
    if not (index := spec.chosen.index):
        return []
    with (folder / INDEX_FILE).open("wb") as file:
        index.save(file, with_picks=False)
    notes = []
    if rows := len(index.catalog.inputs):
        notes.append(
            Note(f"The export holds {rows:,} training rows as text, in {INDEX_FILE}. Keep it as private as they.")
        )
    if Path(index.catalog.embedder).is_absolute():
        notes.append(Note(f"It loads its embedding model from {index.catalog.embedder}, so it needs that folder."))
    return notes


def example_request(spec: ExportSpec) -> dict[str, Any]:
    """Return what a README needs to show a request and its reply."""
    return {
        "inputs": example_input(spec),
        "request": json.dumps({"inputs": example_input(spec)}, ensure_ascii=False),
        "reply": json.dumps(example_reply(spec), ensure_ascii=False),
        "abstain_below": spec.abstain_below,
        "parts": spec.prompt_parts,
        "fields": fields_in(spec.recipe.template or ""),
        "mode": spec.mode,
        "layout_note": _NO_LAYOUT if spec.lacks_layout else "",
        "indexed_rows": len(spec.chosen.index.catalog.inputs) if spec.chosen.index else 0,
    }


def write_requirements(folder: Path, lines: list[str]) -> None:
    (folder / "requirements.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")


def copy_code(folder: Path, *packages: str) -> None:
    for package in packages:
        shutil.copytree(_ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))


def _own_requirements() -> list[str]:
    for installed in metadata.distributions(name="handler-lab", path=[str(_ROOT)]):
        if installed.read_text("RECORD"):  # and not what an editable install leaves in a checkout
            needed = [
                line
                for line in map(Requirement, installed.requires or ())
                if not line.marker or line.marker.evaluate({"extra": "all"})
            ]
            return [f"{line.name}{line.specifier}" for line in needed]
    return (_ROOT / "requirements.txt").read_text(encoding="utf-8").splitlines()


def _gradio_version() -> str:
    """Return the oldest that the app runs on. This environment may have another, or none."""
    gradio = Requirement(next(line for line in _own_requirements() if line.startswith("gradio")))
    return next(f"{bound.version}.0" for bound in gradio.specifier if bound.operator == ">=")


def _write_settings(spec: ExportSpec, folder: Path, profile: dict[str, Any], files: dict[str, str]) -> list[Note]:
    model, notes = spec.model, _request_notes(spec) + write_index(spec, folder)
    (folder / "profile.json").write_text(json.dumps(profile, indent=2) + "\n", encoding="utf-8")
    full = full_model(spec)
    local = folder_of(spec, full)
    values = {
        "model": str(local) if local and spec.with_weights else full,
        "revision": spec.hub_revision or "",
        "dtype": model.dtype,
        "quantization": spec.quantization,
        "trust_remote_code": spec.chosen.origin.trust_remote_code,
        # Python expressions: the adapter that is the model, and the one that the set picks by name.
        "tuned": _shipped(spec, model.model, folder / "tuned", notes) if spec.is_the_adapter else None,
        "adapter": spec.adapter
        and {"name": spec.adapter[0], "source": _shipped(spec, spec.adapter[1], folder / "adapter", notes)},
        **example_request(spec),
        "gradio": _gradio_version(),
    }
    for written, template in files.items():
        write_file(folder / written, template, spec, **values)
    return notes


def _shipped(spec: ExportSpec, source: str, target: Path, notes: list[Note]) -> str:
    """Copy an adapter that is a folder. Returns the Python expression by which the export finds it."""
    local = folder_of(spec, source)
    if local is None:
        return repr(source)
    if spec.with_weights:
        target.mkdir()
        for file in {file for pattern in _ADAPTER_FILES for file in local.glob(pattern)}:
            shutil.copy(file, target)
    else:
        notes.append(Note(f"Put the files of the adapter into the folder `{target.name}`."))
    return f"str(HERE / {target.name!r})"


def _request_notes(spec: ExportSpec) -> list[Note]:
    notes, profile, carried = [], spec.chosen.origin.profile, ", ".join(spec.prompt_parts)
    sent = "a user's message" if spec.mode == "chat" else "raw text"
    notes.append(
        Note(
            f"A string is sent as {sent}{', as it was evaluated' if spec.run else ''}"
            + (f", with the {carried}." if carried else ".")
        )
    )
    if spec.recipe.template and not spec.chosen.template:
        (field,) = fields_in(spec.recipe.template)
        notes.append(Note(f"The text that all rows share is shipped as a template, so send only the {field}."))
    if spec.lacks_layout:
        notes.append(Note(_NO_LAYOUT, Hint("To ship the layout, evaluate", "template")))
    if profile and profile.get("string_input", "raw") != spec.profile["string_input"]:
        mode = "raw" if spec.mode == "chat" else "chat"
        notes.append(
            Note("The run's profile would have sent it otherwise.", Hint("To keep that, evaluate", "mode", (mode,)))
        )
    if profile.get("system_prompt") not in (None, spec.system):
        notes.append(
            Note("The profile's system prompt was not evaluated, so it is not shipped.", Hint("Give it", "system"))
        )
    if of_rows := {name for case in spec.cases for name in spec.parameters_of(case)} - {"seed"}:
        notes.append(Note(f"The rows differ in {', '.join(sorted(of_rows))}, so a request must give its own."))
    if any(
        isinstance(inputs, list) or "messages" in inputs
        for inputs in map(spec.inputs_of, spec.cases)
        if not isinstance(inputs, str)
    ):
        notes.append(
            Note("Some rows have a system prompt, earlier turns, a prefill or tools: send those as a conversation.")
        )
    return notes
