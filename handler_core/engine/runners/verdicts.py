"""Remembers that the compiled pass agreed with a model's own, so that the next start need not probe it again."""

import hashlib
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from handler_core.cpu import FEATURES
from handler_core.engine.kernels.cache import cache_folder, source_digest
from handler_core.models.adapters import Adapters
from handler_core.settings import Settings


class Verdict:
    """An empty file, named after all that decides it. Without `weights`, which names them, nothing is remembered."""

    def __init__(self, weights: str, adapters: Adapters, settings: Settings) -> None:
        options = settings.model_dump(include={"dtype", "quantization", "runner", "lean_layers"})
        digests = [adapter.digest for adapter in adapters.loaded.values()]
        key = repr((weights, digests, options, _code_digest(), sorted(FEATURES)))
        self._file: Path | None = None
        with suppress(RuntimeError):  # a user without a home folder
            self._file = cache_folder() / "probes" / hashlib.sha256(key.encode()).hexdigest() if weights else None

    @property
    def has_passed(self) -> bool:
        with suppress(OSError):
            return bool(self._file and self._file.exists())
        return False

    def record_pass(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.touch()


@cache
def _code_digest() -> str:
    digest = hashlib.sha256(repr([source_digest(), *map(metadata.version, ("torch", "transformers", "peft"))]).encode())
    for file in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
