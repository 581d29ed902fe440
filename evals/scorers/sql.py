"""SQL queries, compared as parsed, or by their results where the row has a database."""

import re
import sqlite3
from collections import Counter, defaultdict
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import sqlglot
from sqlglot import exp

from evals.scorers.sql_databases import DIALECTS, database_of, rows_of
from evals.scorers.types import Answer, Score, ScoreFunction, quoted
from handler_core.errors import RequestError

_STATEMENTS = (exp.Query, exp.Insert, exp.Update, exp.Delete, exp.Create, exp.Alter, exp.Drop)
_START = re.compile(r"\b(?:select|with|insert|update|delete|create|alter|drop)\s", re.IGNORECASE)
_FENCED = re.compile(r"```(?:\w*\n)?(.*?)(?:```|\Z)", re.DOTALL)
_END = re.compile(r";|\n\n|`|</|\n[A-Z][a-z]+ [a-z].*[.:]$", re.MULTILINE)  # the last is a line of prose
_MAX_CHARACTERS, _MAX_TRIES = 10_000, 4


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
    if not (database := database_of(answer.case, folder, answer.text.strip())):
        return Score(0, "it is another query, and the row's statements build no database to run it on")
    with closing(database):
        try:
            expected = rows_of(database, wanted)
        except sqlite3.Error:
            expected = []
        if not any(any(row) for row in expected):  # no database, or a result that any wrong query may give too
            return Score(0, "it is another query")
        try:
            rows = rows_of(database, written)
        except sqlite3.Error as error:
            return Score(0, f"it does not run: {error}")
    is_same = rows == expected if wanted.args.get("order") else Counter(rows) == Counter(expected)
    return Score(float(is_same), "it gives the same rows" if is_same else "it gives other rows")


def _unfenced(text: str) -> str:
    """Return the first block of code, or else the text. A block that repeats the schema gives way to a SELECT."""
    blocks = [str(block) for block in _FENCED.findall(text)] or [text]
    selects = (block for block in blocks if block.lstrip().lower().startswith(("select", "with")))
    return next(selects, blocks[0]) if blocks[0].lstrip().lower().startswith("create table") else blocks[0]


@lru_cache(maxsize=1024)
def _query_in(text: str) -> Any:
    """Parse the SQL in a text, which may have words before and after it. Later statements count if they write."""
    text = _unfenced(text[:_MAX_CHARACTERS])
    starts = [
        0,
        *(
            found.start()
            for found in _START.finditer(text)
            if found[0].isupper() or text[: found.start()].endswith(("\n", ": ", "`"))
        ),
    ]
    for start in dict.fromkeys(starts[:_MAX_TRIES]):
        ends = [found.start() for found in _END.finditer(text, start)][:_MAX_TRIES]
        for source in (text[start:end].rstrip(". \n") for end in (len(text), *reversed(ends))):
            for dialect in DIALECTS if _START.match(source.lstrip(" \n(")) else ():
                with suppress(sqlglot.errors.SqlglotError, RecursionError):
                    statements = [*filter(None, sqlglot.parse(source, dialect))]
                    if statements and all(isinstance(statement, _STATEMENTS) for statement in statements):
                        writing = [statement for statement in statements[1:] if not isinstance(statement, exp.Query)]
                        query = exp.Tuple(expressions=[statements[0], *writing]) if writing else statements[0]
                        query.meta["source"] = source
                        return query
    return None


def _canonical(query: Any) -> str:
    """Write a query without what cannot change its rows: case, quotes, aliases, and conditions' order."""
    source, query = query.meta["source"], query.copy()
    for column in query.find_all(exp.Column):  # SQLite reads "France" as a string, and data sets rely on that
        is_compared = isinstance(column.parent, exp.Predicate) and column.arg_key != "this"
        if is_compared and not column.table and f'"{column.name}"' in source:
            column.replace(exp.Literal.string(column.name))
    for identifier in query.find_all(exp.Identifier):
        identifier.set("this", identifier.name.lower())
        identifier.set("quoted", False)
    _drop_table_aliases(query)
    read = {column.name for column in query.find_all(exp.Column)}
    for alias in [*query.expressions] if isinstance(query, exp.Select) else ():
        if isinstance(alias, exp.Alias) and alias.alias not in read:
            alias.replace(alias.this)
    for parentheses in [*query.find_all(exp.Paren)]:
        if isinstance(parentheses.this, exp.Predicate) and isinstance(parentheses.parent, exp.Connector | exp.Where):
            parentheses.replace(parentheses.this)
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


def _drop_table_aliases(query: Any) -> None:
    """Name each use of a table by its number among that table's uses. A SELECT's only table needs no name."""
    uses, names = Counter[str](), defaultdict[int, dict[str, str]](dict)  # the names of each SELECT, by alias
    for table in query.find_all(exp.Table, bfs=False):
        uses[table.name] += 1
        names[id(table.parent_select)][table.alias_or_name] = f"{table.name}_{uses[table.name]}"
        table.set("alias", None)
    for column in query.find_all(exp.Column):
        select = column.parent_select
        while select and column.table not in names[id(select)]:
            select = select.parent_select
        if name := names[id(select)].get(column.table):
            is_sole = select is column.parent_select and len(names[id(select)]) == 1
            column.set(
                "table", None if is_sole and not (select and select.args.get("joins")) else exp.to_identifier(name)
            )
