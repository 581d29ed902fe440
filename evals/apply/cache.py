"""Keeps the replies to new rows in the run folder. They are looked up on disk, so memory does not grow with them."""

import hashlib
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from evals.context import EvalContext
from evals.runs.evaluator import OutputCache, Recorder
from evals.store.folder import StorageError
from evals.types.outputs import Output
from evals.types.tasks import ROOMS

_BUSY_SECONDS = 60
_TABLES = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS outputs (key TEXT PRIMARY KEY, room INTEGER, output TEXT);
    CREATE TABLE IF NOT EXISTS files (digest TEXT PRIMARY KEY);
"""


class AppliedStore:
    """The file applied.sqlite. It also knows the tables that were written from it, which may be written again."""

    def __init__(self, file: Path) -> None:
        self._file = file
        try:
            self._database = sqlite3.connect(file, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            self._database.executescript(_TABLES)
        except sqlite3.Error as error:
            raise self._explained(error) from None

    def find(self, key: str) -> Output | None:
        found = self._execute("SELECT output FROM outputs WHERE key = ?", key)
        return Output.model_validate_json(found[0]) if found else None

    def add(self, output: Output) -> None:
        text = output.model_dump_json(exclude_defaults=True)
        self._execute("INSERT OR IGNORE INTO outputs VALUES (?, ?, ?)", output.key, output.room, text)

    def rooms(self) -> set[int]:
        return {room for room in ROOMS if self._execute("SELECT 1 FROM outputs WHERE room = ?", room)}

    def has_written(self, table: Path) -> bool:
        return bool(self._execute("SELECT 1 FROM files WHERE digest = ?", _digest(table)))

    def add_written(self, table: Path) -> None:
        self._execute("INSERT OR IGNORE INTO files VALUES (?)", _digest(table))

    def close(self) -> None:
        self._database.close()

    def _execute(self, statement: str, *values: object) -> Any:
        try:
            return self._database.execute(statement, values).fetchone()
        except sqlite3.Error as error:
            raise self._explained(error) from None

    def _explained(self, error: sqlite3.Error) -> StorageError:
        remedy = (
            "What was finished is kept; run again to go on."
            if isinstance(error, sqlite3.OperationalError)
            else "Remove that file to start afresh."
        )
        return StorageError(f"Cannot keep the replies in {self._file.parent.name}/{self._file.name}: {error}. {remedy}")


class AppliedCache(OutputCache):
    """The run's own outputs, and after them those of earlier applications."""

    def __init__(self, context: EvalContext, store: AppliedStore) -> None:
        super().__init__(context)
        self._store = store
        self.rooms |= store.rooms()

    def find(self, key: str) -> Output | None:
        return super().find(key) or self._store.find(key)

    def keep(self, outputs: Iterable[Output]) -> None:
        for output in outputs:
            if not (output.error or output.key in self.of_folder):
                self._store.add(output)
                self.rooms.update(filter(None, [output.room]))


class RowCounter(Recorder):
    """Counts rows, and leaves the storing to the cache."""

    def add(self, outputs: list[Output]) -> None:
        self.count(outputs, is_new=True)

    def extend(self, outputs: list[Output]) -> None:
        self.context.on_progress(self.progress)  # their rows are counted already


def _digest(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
