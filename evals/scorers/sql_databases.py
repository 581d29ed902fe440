"""A row's database: a SQLite file that it names, or one that its own statements build. Queries can only read it."""

import logging
import re
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import sqlglot
from sqlglot import exp

from evals.scorers.types import quoted
from evals.types.cases import Case
from handler_core.errors import RequestError

DIALECTS = ("sqlite", "mysql", "postgres", "tsql")
_SETUP = re.compile(r"\b(?:create\s+table\s[^(;]{1,80}\(|insert\s+into\s+\S+\s*(?:\(|values))", re.IGNORECASE)
_WITHOUT_ROWS = (exp.Transaction, exp.Commit, exp.Use, exp.Set)
_DATABASES = (".sqlite", ".sqlite3", ".db")
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_MAX_PATH = 250
_SECONDS, _MAX_ROWS, _MAX_CELL, _MAX_PAGES = 5, 100_000, 100_000, 25_000

logging.getLogger("sqlglot").addHandler(logging.NullHandler())  # or each text that is no SQL would print a warning


def database_of(case: Case, folder: Path | None, replied: str) -> sqlite3.Connection | None:
    """Return a row's database, which may be empty. Return None where its statements do not all run."""
    values = [item for value in case.columns.values() for item in (value if isinstance(value, list) else [value])]
    texts = [value for value in values if isinstance(value, str) and value.strip() not in (*case.references, replied)]
    database: sqlite3.Connection | None
    if folder and (file := _file_of(texts, case.column("db_id"), folder)):
        database = sqlite3.connect(f"{file.resolve().as_uri()}?mode=ro", uri=True)
    else:
        scripts = [text[found.start() :] for text in texts if (found := _SETUP.search(text))]
        scripts = sorted(dict.fromkeys(scripts), key=lambda script: script[0] not in "cC")
        cut = [*dict.fromkeys(map(_without_prose, scripts))]
        # A second script that makes tables is mostly a copy, in a logged prompt or reply.
        once = [*cut[:1], *(script for script in cut[1:] if script[0] not in "cC")]
        attempts = product(dict.fromkeys(map(tuple, (scripts, cut, once))), (None, *DIALECTS[1:]))
        database = next(filter(None, (_built(*attempt) for attempt in attempts)), None)
    if database:
        database.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY)
    return database


def rows_of(database: sqlite3.Connection, query: Any) -> list[tuple[Any, ...]]:
    """Run a query. A text or a blob is kept as its hash, so that no result outgrows memory."""
    _limit(database)
    database.text_factory = bytes
    rows = []
    for row in database.execute(_for_sqlite(query)):
        rows.append(tuple(hash(cell) if isinstance(cell, bytes) else round(cell, 6) if cell else cell for cell in row))
        if len(rows) * len(row) > 10 * _MAX_ROWS:
            raise sqlite3.DataError("it gives too many rows")
    return rows


def _without_prose(script: str) -> str:
    """Cut a script after its last CREATE TABLE or INSERT."""
    *_, last = _SETUP.finditer(script)
    ends = (at + 1 for at in range(last.end(), len(script)) if script[at] == ";")
    return script[: next((end for end in ends if sqlite3.complete_statement(script[last.start() : end])), None)]


def _built(scripts: Sequence[str], dialect: str | None) -> sqlite3.Connection | None:
    """Run the scripts as they are, or translated from a dialect. Half a database would let wrong queries pass."""
    database = sqlite3.connect(":memory:")
    database.execute(f"PRAGMA max_page_count = {_MAX_PAGES}")
    denied = (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_PRAGMA)
    database.set_authorizer(lambda action, *_: sqlite3.SQLITE_DENY if action in denied else sqlite3.SQLITE_OK)
    _limit(database)
    with suppress(sqlite3.Error, ValueError, sqlglot.errors.SqlglotError, RecursionError):
        for script in scripts:
            database.executescript(_translated(script, dialect) if dialect else script)
        return database
    database.close()
    return None


def _translated(script: str, dialect: str) -> str:
    statements = [each for each in sqlglot.parse(script, dialect) if each and not isinstance(each, _WITHOUT_ROWS)]
    for statement in statements:
        for detail in [*statement.find_all(exp.Properties, exp.CommentColumnConstraint)]:
            (detail.parent if isinstance(detail.parent, exp.ColumnConstraint) else detail).pop()
        for kind in [kind for kind in statement.find_all(exp.DataType) if kind.is_type("enum")]:
            kind.replace(exp.DataType.build("text"))
    return ";".join(map(_for_sqlite, statements))


def _for_sqlite(statement: Any) -> str:
    return str(statement.sql("sqlite", unsupported_level=sqlglot.ErrorLevel.IGNORE))


def _file_of(texts: list[str], db_id: object, folder: Path) -> Path | None:
    for name in (text for text in texts if text.lower().endswith(_DATABASES) and len(text) < _MAX_PATH):
        if file := next((file for file in (folder / name, Path(name)) if file.is_file()), None):
            return file
        if len(name.split()) == 1:  # and no sentence that ends in a file's name
            raise RequestError(f"the row's database {quoted(name)} is not beside the data")
    file = folder / "database" / str(db_id) / f"{db_id}.sqlite"  # as in Spider
    return file if db_id and file.is_file() else None


def _limit(database: sqlite3.Connection) -> None:
    deadline = time.monotonic() + _SECONDS
    database.set_progress_handler(lambda: time.monotonic() > deadline, 100)
    database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_CELL)
