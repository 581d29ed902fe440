"""Finds rows, and a row's fields, by their shape: at any depth, and whatever the keys above them are called."""

from collections.abc import Collection, Iterator
from typing import Any

from evals.datasets.conversations import is_conversation, is_message
from handler_core.prompts.fields import field_name

_DEPTH = 6


def holds_prompt(fields: dict[str, Any], names: Collection[str]) -> bool:
    """Tell whether an object has a conversation, or a text or a list of texts under one of these names."""
    return any(
        is_conversation(value) or (field_name(name) in names and not _has_objects(value))
        for name, value in fields.items()
    )


def objects_in(fields: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Yield the objects inside an object, each with its keys, the outer before the inner."""
    for name, value in fields.items() if len(path) < _DEPTH else ():
        if isinstance(value, dict) and not is_message(value):
            yield (*path, name), value
            yield from objects_in(value, (*path, name))


def lists_of_rows(fields: dict[str, Any], path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the path of each list of objects with its first one, the outer before the inner."""
    for name, value in fields.items() if path.count(".") < _DEPTH else ():
        if isinstance(value, dict):
            yield from lists_of_rows(value, f"{path}{name}.")
        elif _has_objects(value) and isinstance(value[0], dict) and not is_message(value[0]):
            yield f"{path}{name}", value[0]
            yield from lists_of_rows(value[0], f"{path}{name}[].")


def tables_in(whole: dict[str, Any], names: Collection[str], path: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Yield the collections of rows in a file that is one object: lists, columns, and objects whose keys are ids."""
    values = [*whole.values()]
    if rows := _rows_of_columns(whole, names):
        yield path, rows
    elif len(values) > 1 and all(map(is_conversation, values)) and not names_any(whole, names):
        yield path, [{"id": id, "messages": messages} for id, messages in whole.items()]
    elif _are_alike(values) and not names_any(whole, names) and not any(_tables_under(values[0], names, path)):
        yield path, [{"id": id} | row for id, row in whole.items()]
    elif not holds_prompt(whole, names):
        yield from _tables_under(whole, names, path)


def names_any(fields: dict[str, Any], names: Collection[str]) -> bool:
    return any(field_name(name) in names for name in fields)


def leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the values inside a field, each with its path. A turn and a list of plain values are one value."""
    items = value if isinstance(value, list) else [value]
    if path.count(".") >= _DEPTH or not any(isinstance(item, dict) and not is_message(item) for item in items):
        yield path, value
        return
    for item in items:
        for name, inner in item.items() if isinstance(item, dict) else ():
            yield from leaves(f"{path}{'[]' if isinstance(value, list) else ''}.{name}", inner)


def _tables_under(fields: dict[str, Any], names: Collection[str], path: str) -> Iterator[tuple[str, list[Any]]]:
    for name, value in fields.items() if path.count(".") < _DEPTH and not holds_prompt(fields, names) else ():
        inner = f"{path}.{name}".lstrip(".")
        if isinstance(value, dict):
            yield from tables_in(value, names, inner)
        elif _has_objects(value) and not is_message(value[0]):
            yield inner, value


def _rows_of_columns(whole: dict[str, Any], names: Collection[str]) -> list[dict[str, Any]]:
    """Read a table that is saved column by column, as `datasets` and pandas do."""
    columns: dict[str, Any] = {
        name: dict(enumerate(cells)) if isinstance(cells, list) else cells for name, cells in whole.items()
    }
    if len(columns) < 2 or not all(isinstance(cells, dict) and len(cells) > 1 for cells in columns.values()):
        return []
    first, *others = columns.values()
    prompts = [cells for name, cells in columns.items() if field_name(name) in {*names} - {"turns", "tokens"}]
    has_texts = prompts and all(isinstance(cell, str) for cell in prompts[0].values()) and not names_any(first, names)
    is_table = has_texts and all(cells.keys() == first.keys() for cells in others)
    return [{name: cells[key] for name, cells in columns.items()} for key in first] if is_table else []


def _are_alike(values: list[Any]) -> bool:
    are_objects = len(values) > 1 and all(isinstance(value, dict) for value in values)
    return are_objects and bool(set.intersection(*map(set, values)))


def _has_objects(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(item, dict) or is_conversation(item) for item in value)
    return isinstance(value, dict)
