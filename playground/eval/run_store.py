"""Where the app keeps runs: all in one place for the owner, or apart for each visitor of a public app."""

import hashlib
import re
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from evals.runs.folder import RunFolder
from handler_core.errors import RequestError
from handler_core.settings import Settings

SWEEP_SECONDS = 600
_VISITORS = "visitors"


class RunStore:
    def __init__(self, settings: Settings, visitor: object) -> None:
        """`visitor` is a secret that only their browser holds."""
        self._settings = settings
        self._root = settings.runs_dir
        if settings.is_public:
            if not isinstance(visitor, str) or not re.fullmatch(r"[0-9a-f]{32}", visitor):
                raise RequestError("Your browser has no visitor key yet. Reload the page.")
            self._root = settings.runs_dir / _VISITORS / hashlib.sha256(visitor.encode()).hexdigest()[:32]

    def names(self) -> list[str]:
        """The newest first."""
        changed = {}
        for manifest in (*self._root.glob("*/manifest.json"), *self._root.glob(f"{_VISITORS}/*/*/manifest.json")):
            with suppress(OSError):  # it has just expired
                changed[manifest.parent.relative_to(self._root).as_posix()] = manifest.stat().st_mtime
        return sorted(changed, key=changed.__getitem__, reverse=True)

    def open(self, name: object) -> RunFolder:
        if name not in self.names():
            raise RequestError("There is no such run. It may have expired.")
        return RunFolder(self._root / str(name))

    def new_folder(self, name: str) -> RunFolder:
        if not re.fullmatch(r"\w[\w.-]{0,79}", name) or len(name.encode()) > 200 or name == _VISITORS:
            raise RequestError("use up to 80 letters, digits, dots and dashes", "Run name")
        self.check_quota()
        if self._settings.is_public:
            self._settings.enforce("max_public_bytes", _size(self._settings.runs_dir / _VISITORS), "all visitors' runs")
        return RunFolder(self._root / name)

    def check_quota(self) -> None:
        if self._settings.is_public:
            self._settings.enforce("max_visitor_bytes", _size(self._root), "bytes in your runs")


@contextmanager
def expiring_runs(settings: Settings) -> Iterator[None]:
    over = threading.Event()

    def sweep() -> None:
        while settings.is_public and not over.is_set():
            remove_expired(settings)
            over.wait(SWEEP_SECONDS)

    threading.Thread(target=sweep, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def remove_expired(settings: Settings) -> None:
    oldest = time.time() - settings.max_visitor_hours * 3600
    for visitor in (settings.runs_dir / _VISITORS).glob("*"):
        with suppress(OSError):
            for run in visitor.iterdir():
                if max(each.stat().st_mtime for each in (run, *run.iterdir())) < oldest:
                    shutil.rmtree(run)
            visitor.rmdir()  # fails unless it is empty


def _size(folder: Path) -> int:
    total = 0
    for file in folder.rglob("*"):
        with suppress(OSError):
            total += file.stat().st_size
    return total
