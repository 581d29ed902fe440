"""SQL queries, compared as parsed, or by their results where the row has a database."""

import re
import sqlite3
import time
from collections import Counter
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import sqlglot
from sqlglot import exp

from evals.scorers.types import Answer, Score, ScoreFunction, quoted
from evals.types.cases import Case
from handler_core.errors import RequestError

_DIALECTS = ("sqlite", "mysql", "postgres", "tsql")
_STATEMENTS = (exp.Query, exp.Insert, exp.Update, exp.Delete, exp.Create, exp.Alter, exp.Drop)
_START = re.compile(r"\b(?:select|with|insert|update|delete|create|alter|drop)\s", re.IGNORECASE)
_FENCED = re.compile(r"```(?:\w*\n)?(.*?)(?:```|\Z)", re.DOTALL)
_SETUP = re.compile(r"\s*(?:create\s+table|insert\s+into)\b", re.IGNORECASE)
_DATABASES = (".sqlite", ".sqlite3", ".db")
_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_MAX_PATH = 250
_SECONDS, _MAX_ROWS, _MAX_CHARACTERS, _MAX_CELL, _MAX_PAGES = 5, 100_000, 10_000, 100_000, 25_000


def is_query(text: str) -> bool:
    """Tell whether a text is SQL and nothing else. "Select one" parses too, so it must name a table."""
    query = _query_in(text) if _START.match(_unfenced(text).lstrip(" \n(")) else None
    return bool(query and query.find(exp.Table))


def query_text(text: str) -> str | None:
    """Return the query in a reply, as it was written."""
    query = _query_in(text)
    return query.meta["source"].strip() if query else None


def same_query(folder: Path | None) -> ScoreFunction:
    """`folder` is where a row's database file is looked for. Without one, no file is opened."""

    def score(answer: Answer) -> Score | None:
        scores = [_against(answer, reference, folder) for reference in answer.references]
        return max(scores, key=lambda score: score.value, default=None)

    return score


def _against(answer: Answer, reference: str, folder: Path | None) -> Score:
    wanted, written = _query_in(reference), _query_in(answer.text)
    if not wanted:
        raise RequestError(f"the reference {quoted(reference)} is no SQL")
    if not written:
        return Score(0, "it holds no SQL that parses")
    if _canonical(written) == _canonical(wanted):
        return Score(1, "it is the same query")
    with closing(_database_of(answer.case, folder)) as database:
        try:
            expected = _rows(database, wanted)
        except sqlite3.Error:
            expected = []
        if not any(any(row) for row in expected):  # no database, or a result that any wrong query may give too
            return Score(0, "it is another query")
        try:
            rows = _rows(database, written)
        except sqlite3.Error as error:
            return Score(0, f"it does not run: {error}")
    is_same = rows == expected if wanted.args.get("order") else Counter(rows) == Counter(expected)
    return Score(float(is_same), "it gives the same rows" if is_same else "it gives other rows")


def _unfenced(text: str) -> str:
    return fenced[1] if (fenced := _FENCED.search(text)) else text


@lru_cache(maxsize=1024)
def _query_in(text: str) -> Any:
    """Parse the first statement in a text, which may have words before it and paragraphs after it."""
    text = _unfenced(text[:_MAX_CHARACTERS])
    starts = [
        0,
        *(
            found.start()
            for found in _START.finditer(text)
            if found[0].isupper() or text[: found.start()].endswith(("\n", ": ", "`"))
        ),
    ]
    for start in dict.fromkeys(starts[:4]):
        for source in dict.fromkeys([text[start:], *(text[start:].partition(end)[0] for end in (";", "\n\n", "`"))]):
            for dialect in _DIALECTS if _START.match(source.lstrip(" \n(")) else ():
                with suppress(sqlglot.errors.SqlglotError, RecursionError):
                    statements = [*filter(None, sqlglot.parse(source, dialect))]
                    if len(statements) == 1 and isinstance(statements[0], _STATEMENTS):
                        statements[0].meta["source"] = source
                        return statements[0]
    return None


def _canonical(query: Any) -> str:
    """Write a query without what cannot change its result: case, quotes, tables' aliases, and conditions' order."""
    query = query.copy()
    for column in query.find_all(exp.Column):  # SQLite reads "France" as a string, and data sets rely on that
        is_compared = isinstance(column.parent, exp.Predicate) and column.arg_key != "this"
        if is_compared and not column.table and column.this.args.get("quoted"):
            column.replace(exp.Literal.string(column.name))
    for identifier in query.find_all(exp.Identifier):
        identifier.set("this", identifier.name.lower())
        identifier.set("quoted", False)
    tables = [*query.find_all(exp.Table)]
    if len({table.name for table in tables}) == len({table.alias_or_name for table in tables}) == len(tables):
        names = {table.alias_or_name: table.name for table in tables}
        for column in (column for column in query.find_all(exp.Column) if column.table in names):
            column.set("table", exp.to_identifier(names[column.table]) if len(tables) > 1 else None)
        for table in tables:
            table.set("alias", None)
    for node in reversed([*query.walk()]):
        if isinstance(node, exp.Ordered):
            node.set("desc", node.args.get("desc") or None)
        elif isinstance(node, exp.Join) and node.kind in ("INNER", "OUTER"):
            node.set("kind", None)
        elif isinstance(node, exp.And | exp.Or | exp.EQ | exp.NEQ) and not isinstance(node.parent, exp.Update):
            parts = sorted(
                node.flatten(unnest=False) if isinstance(node, exp.Connector) else (node.this, node.expression), key=str
            )
            for part in parts[2:]:
                parts[:2] = [type(node)(this=parts[0], expression=parts[1]), part]
            node.set("this", parts[0])
            node.set("expression", parts[1])
    return str(query.sql(comments=False))


def _database_of(case: Case, folder: Path | None) -> sqlite3.Connection:
    """Open the file that the row names, or build a database from its own statements. It may well be empty."""
    texts = [value for value in case.columns.values() if isinstance(value, str) and value not in case.references]
    if folder and (file := _file_of(texts, case.column("db_id"), folder)):
        database = sqlite3.connect(f"{file.resolve().as_uri()}?mode=ro", uri=True)
    else:
        database = sqlite3.connect(":memory:")
        database.execute(f"PRAGMA max_page_count = {_MAX_PAGES}")
        denied = (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_PRAGMA)
        database.set_authorizer(lambda action, *_: sqlite3.SQLITE_DENY if action in denied else sqlite3.SQLITE_OK)
        _limit(database)
        for script in sorted(filter(_SETUP.match, texts), key=lambda text: text.lstrip()[:1] not in "cC"):
            with suppress(sqlite3.Error, ValueError):
                database.executescript(script)
    database.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY)
    return database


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


def _rows(database: sqlite3.Connection, query: Any) -> list[tuple[Any, ...]]:
    """Run a query. A text or a blob is kept as its hash, so that no result outgrows memory."""
    _limit(database)
    database.text_factory = bytes
    rows = []
    for row in database.execute(query.sql("sqlite", unsupported_level=sqlglot.ErrorLevel.IGNORE)):
        rows.append(tuple(hash(cell) if isinstance(cell, bytes) else round(cell, 6) if cell else cell for cell in row))
        if len(rows) * len(row) > 10 * _MAX_ROWS:
            raise sqlite3.DataError("it gives too many rows")
    return rows
