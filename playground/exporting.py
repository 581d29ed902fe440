"""An export as one file to download."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from evals.export import ExportSpec, export
from evals.store.folder import explained
from handler_core.settings import Settings
from playground.eval.wording import as_control
from playground.widgets import new_download


def exported(spec: ExportSpec, target: str, settings: Settings) -> tuple[Path, str]:
    """With what its reader should know. A visitor gets no weights."""
    with tempfile.TemporaryDirectory() as scratch, explained(Path("the downloads")):
        notes = export(replace(spec, with_weights=not settings.is_public), target, Path(scratch))
        if (only := Path(scratch, "generation_config.json")).exists():
            file = shutil.copy(only, new_download(only.name))
        else:
            file = shutil.make_archive(str(new_download(target)), "zip", scratch)
    return Path(file), "\n".join(note.worded(as_control) for note in notes)
