"""Where the app keeps runs: all in one place for the owner, or apart for each visitor of a public app."""

import hashlib
import re
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import gradio as gr

from evals.analysis import Report, analyze
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder, StorageError, explained
from handler_core.errors import RequestError
from handler_core.settings import Settings
from playground.widgets import Values

SWEEP_SECONDS = 600
_VISITORS = "visitors"
_reading = threading.Lock()  # several views ask for one run at once


class RunVersion(NamedTuple):
    """A run as it stands now. What is worked out from it can be cached under this."""

    path: Path
    stamp: tuple[object, ...]

    @classmethod
    def of(cls, folder: RunFolder) -> "RunVersion":
        files = (folder.manifest_file, folder.results_file, folder.votes_file, folder.reviews_file, folder.tuning_file)
        return cls(folder.path, tuple(map(_stamp, files)))


def run_of(version: RunVersion) -> StoredRun:
    with _reading:
        return _read(version)


def report_of(version: RunVersion, score: str, baseline: str = "", by: str = "", chosen: str = "") -> Report:
    with _reading:
        return _analyzed(version, score, baseline, by, chosen)


@lru_cache(maxsize=4)
def _read(version: RunVersion) -> StoredRun:
    try:
        (run := StoredRun(RunFolder(version.path))).outputs  # noqa: B018  They belong to this version.
    except OSError:
        raise StorageError("The run is being changed. Try again.") from None
    return run


@lru_cache(maxsize=16)
def _analyzed(version: RunVersion, score: str, baseline: str, by: str, chosen: str) -> Report:
    return analyze(_read(version), score, baseline, by, chosen=chosen)


class RunStore:
    def __init__(self, settings: Settings, visitor: object) -> None:
        """`visitor` is a secret that only their browser holds."""
        self._settings = settings
        self.root = settings.runs_dir
        if settings.is_public:
            if not isinstance(visitor, str) or not re.fullmatch(r"[0-9a-f]{32}", visitor):
                raise RequestError("Your browser has no visitor key yet. Reload the page.")
            self.root = settings.runs_dir / _VISITORS / hashlib.sha256(visitor.encode()).hexdigest()[:32]

    def names(self) -> list[str]:
        """The newest first."""
        changed = {}
        for manifest in (*self.root.glob("*/manifest.json"), *self.root.glob(f"{_VISITORS}/*/*/manifest.json")):
            with suppress(OSError):  # it has just expired
                changed[manifest.parent.relative_to(self.root).as_posix()] = manifest.stat().st_mtime
        return sorted(changed, key=changed.__getitem__, reverse=True)

    def open(self, name: object) -> RunFolder:
        if name not in self.names():
            raise RequestError("There is no such run. It may have been renamed or deleted, or have expired.")
        return RunFolder(self.root / str(name))

    def run(self, name: object) -> StoredRun:
        return run_of(RunVersion.of(self.open(name)))

    def new_folder(self, name: str) -> RunFolder:
        """A name that is taken gets a number, so that no run is ever overwritten."""
        _check_name(name)
        self.check_quota(0)
        with explained(self.root):
            for candidate in chain([name], (f"{name}-{number}" for number in count(2))):
                with suppress(FileExistsError):
                    if candidate != _VISITORS:
                        (self.root / candidate).mkdir(parents=True)
                        break
        return RunFolder(self.root / candidate)

    def on_data(self, source: str) -> Iterator[RunFolder]:
        """The runs on a file of this name, the newest first."""
        for name in self.names():
            with suppress(StorageError, OSError):
                if (folder := RunFolder(self.root / name)).manifest().source == source:
                    yield folder

    def rename(self, name: object, new_name: str) -> str:
        _check_name(new_name)
        folder = self.open(name)
        if (target := folder.path.with_name(new_name)) != folder.path and (target.exists() or new_name == _VISITORS):
            raise RequestError(f"another run is named {new_name}", "Run name")
        with folder.locked(), explained(folder.path):
            folder.path.rename(target)
        return target.relative_to(self.root).as_posix()

    def delete(self, name: object) -> None:
        self.open(name).delete()

    def check_quota(self, more_bytes: int) -> None:
        check_quota(self._settings, self.root, more_bytes)
        if self._settings.is_public:
            everyone = _size(self._settings.runs_dir / _VISITORS)
            self._settings.enforce("max_public_bytes", everyone + more_bytes, "all visitors' runs")


def check_quota(settings: Settings, folder: Path, more_bytes: int) -> None:
    if settings.is_public:
        settings.enforce("max_visitor_bytes", _size(folder) + more_bytes, "bytes in your runs")


class Visitor:
    """The secret in the browser, by which an event finds its runs."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Changing this key or secret would part visitors from their runs.
        self.key = gr.BrowserState("", storage_key="handler-lab-visitor", secret="handler-lab")

    def store(self, values: Values) -> RunStore:
        return RunStore(self._settings, values[self.key])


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
                if max(path.stat().st_mtime for path in (run, *run.iterdir())) < oldest:
                    shutil.rmtree(run)
            visitor.rmdir()  # fails unless it is empty


def _size(folder: Path) -> int:
    total = 0
    for file in folder.rglob("*"):
        with suppress(OSError):
            total += file.stat().st_size
    return total


def _check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w .-]{0,79}(?<![ .])", name) or len(name.encode()) > 200:
        raise RequestError("use up to 80 letters, digits, spaces, dots and dashes", "Run name")


def _stamp(file: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = file.stat()
        return status.st_mtime_ns, status.st_size
    return None
