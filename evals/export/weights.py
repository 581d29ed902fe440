"""Where an export's weights come from, and whether they are still those that were evaluated."""

from pathlib import Path
from typing import Any

from evals.export.contents import ExportSpec
from evals.types.notes import Note
from handler_core.errors import RequestError
from handler_core.models.fingerprints import adapter_fingerprint, model_fingerprint
from handler_core.settings import Settings


def folder_of(spec: ExportSpec, source: str) -> Path | None:
    """Return the source's absolute path, or None for a Hub id."""
    return Path(recorded) if (recorded := spec.chosen.origin.folders.get(source)) else None


def full_model(spec: ExportSpec) -> str:
    """Name the model itself, or the base of one that is an adapter."""
    if spec.model.default_adapter and not spec.model.base:
        raise _changed(spec.model.model)
    return spec.model.base or spec.model.model


def check_unchanged(spec: ExportSpec) -> list[Note]:
    """Refuse weights that have changed since the run. Returns notes on those that cannot be checked."""
    model = spec.model
    adapters = [spec.adapter] if spec.adapter else []
    if model.default_adapter and spec.is_the_adapter:
        adapters.append((model.default_adapter, model.model))
    for name, source in adapters:
        if adapter_fingerprint(_adapter_folder(spec, source)) != model.adapters[name]:
            raise _changed(source)
    if spec.hub_revision is not None:  # the export pins a Hub model's commit
        return []
    name = full_model(spec)
    folder = folder_of(spec, name)
    if not (folder and folder.is_dir()):
        return [
            Note(f"{name} is not on this machine, so it could not be checked against the weights that were evaluated.")
        ]
    if model_fingerprint(folder) != model.revision:
        raise _changed(name)
    return []


def _adapter_folder(spec: ExportSpec, source: str) -> Path:
    if folder := folder_of(spec, source):
        return folder
    from handler_core.models.sources import adapter_folder  # it imports torch, which takes seconds

    return adapter_folder(source)


def _changed(source: str) -> RequestError:
    return RequestError(
        f"These weights were not evaluated: {source} has changed or gone since the run. "
        "Evaluate it again first, or export another set."
    )


def settings_of(spec: ExportSpec) -> Settings:
    """Return the settings that load the evaluated weights, and no others."""
    model, full = spec.model, full_model(spec)
    base, revision = str(folder_of(spec, full) or full), spec.hub_revision
    source = model.model if spec.is_the_adapter else spec.adapter[1] if spec.adapter else None
    weights: dict[str, Any] = {"model": base, "revision": revision, "base": None, "base_revision": None}
    if source:
        weights = {
            "model": str(_adapter_folder(spec, source)),
            "revision": None,
            "base": base,
            "base_revision": revision,
        }
    others = {"adapters": {}, "profile": "default", "trust_remote_code": spec.chosen.origin.trust_remote_code}
    return Settings.read(dtype=model.dtype).model_copy(update=weights | others | {"quantization": spec.quantization})
