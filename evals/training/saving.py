"""Once the weights of a set that ran in memory are on disk, its outputs become those of the files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from evals.runs.tasks import planned_outputs
from evals.store.folder import RunFolder
from evals.types.records import RunSet
from handler_core.models.adapter_files import AdapterFiles, is_adapter
from handler_core.models.loading import MODEL_ADAPTER
from handler_core.models.sources import version_of
from handler_core.params import BASE


def record_saved(folder: RunFolder, name: str, source: str, base: str) -> None:
    """`source` is where the set's weights are now, and `base` is the model that the training started from."""
    with folder.locked():
        manifest, cases, outputs = folder.manifest(), folder.cases(), folder.outputs()
        live = next(eval_set for eval_set in manifest.sets if eval_set.name == name)
        saved = _as_saved(live, source, base)
        planned = {
            each.place: each for each in planned_outputs(cases, [saved], manifest.spec.repeats, manifest.spec.seed)
        }
        for output in (output for output in outputs if output.set == name):
            own = planned[output.place]
            output.key = (own.with_room(output.room, manifest.spec.seed) if output.room else own).task.key
        manifest.sets[manifest.sets.index(live)] = saved
        folder.commit(manifest, cases, outputs, folder.spare_outputs())


def _as_saved(live: RunSet, source: str, base: str) -> RunSet:
    """Describe a set that was evaluated in memory as it would be if loaded from its saved checkpoint."""
    assert live.info
    files = AdapterFiles(Path(source)) if is_adapter(Path(source)) and live.name != BASE else None
    is_shared = bool(files and files.is_plain)
    adapter = (live.name if is_shared else MODEL_ADAPTER) if files else BASE
    model = base if is_shared else source
    info = replace(
        live.info,
        model=model,
        revision=version_of(base if files else source, None),
        base=base if files and not is_shared else "",
        adapters={adapter: files.digest} if files else {},
        adapter_templates={adapter: live.has_chat_template} if files else {},
        turn_formats={adapter: live.turn_format},
        default_adapter=adapter if files and not is_shared else None,
    )
    folders = {name: str(Path(name).resolve()) for name in (base, source) if name and Path(name).is_dir()}
    origin = live.origin.model_copy(update={"folders": folders, "adapters": {adapter: source} if is_shared else {}})
    named: dict[str, Any] = {"parameters": live.parameters | {"adapter": adapter}} if is_shared else {"model": model}
    return live.model_copy(update=named | {"info": info, "origin": origin})
