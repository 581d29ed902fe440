"""The editor of a new run's sets. Its value is rows of text: what all sets start from, and then each set."""

import json
import re
from collections.abc import Mapping
from typing import Any

import gradio as gr

from evals.types import by_name, format_values, parse_values
from handler_core.errors import RequestError
from playground.eval.wording import LABELS
from playground.widgets import Values, asset, packed, render, unpacked

_OWN_COLUMNS = ("system", "template", "prefill", "shots", "mode", "constrain")
_NEW_LINE = re.compile(r",? ?\n(?= *\w+ *=)")  # separates parameters, as a comma does
_STARTING_SETS: dict[str, Any] = {"greedy": {"temperature": 0}, "warm": {"temperature": 0.7, "top_p": 0.9}}

Sets = Mapping[str, Mapping[str, Any]]


class SetsEditor:
    def __init__(self) -> None:
        self.rows = gr.HTML(
            as_rows({}, _STARTING_SETS),
            html_template=render("sets.html", labels=LABELS),
            js_on_load=asset("sets.js"),
            apply_default_css=False,
            elem_id="sets",
        )

    def common(self, values: Values) -> dict[str, Any]:
        return _values(self.rows_in(values)[0], "All sets")

    def sets(self, values: Values) -> dict[str, Any]:
        rows = enumerate(self.rows_in(values)[1:], 1)
        named = [(row.get("name", "").strip() or f"set {number}", row) for number, row in rows]
        return by_name([(name, _values(row, f"Set {name!r}")) for name, row in named])

    def with_template(self, values: Values, template: str) -> Values:
        common, *rows = self.rows_in(values)
        return {self.rows: packed([common | {"template": template}, *rows])}

    def with_set(self, values: Values, stem: str, parameters: Mapping[str, Any]) -> Values:
        rows = self.rows_in(values)
        taken = {row.get("name") for row in rows}
        names = [stem, *(f"{stem} {number}" for number in range(2, len(rows) + 2))]
        name = next(name for name in names if name not in taken)
        return {self.rows: packed([*rows, as_row(name, parameters)])}

    def rows_in(self, values: Values) -> list[dict[str, str]]:
        rows = [row for row in unpacked(values[self.rows], []) if isinstance(row, dict)]
        return [{name: str(text) for name, text in row.items()} for row in rows] or [{}]


def as_rows(common: Mapping[str, Any], sets: Sets) -> str:
    return packed([as_row("", common), *(as_row(name, values) for name, values in sets.items())])


def factored(sets: Sets) -> tuple[dict[str, Any], Sets]:
    """What all sets share is taken out of each, so that a change of it reaches them all."""
    first, *others = sets.values()
    common = {
        name: value for name, value in first.items() if all(name in other and other[name] == value for other in others)
    }
    return common, {
        name: {key: value for key, value in values.items() if key not in common} for name, values in sets.items()
    }


def as_row(name: str, values: Mapping[str, Any]) -> dict[str, str]:
    """An empty cell gives nothing, so an empty text is written among the parameters, as `system=""`."""
    in_columns = {key: value for key, value in values.items() if key in _OWN_COLUMNS and value != ""}
    cells = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in in_columns.items()
    }
    return cells | {
        "name": name,
        "parameters": format_values({key: values[key] for key in values if key not in in_columns}),
    }


def _values(row: dict[str, str], label: str) -> dict[str, Any]:
    try:
        values = parse_values(_NEW_LINE.sub(",", row.get("parameters", "")))
        in_columns = {name: row[name] for name in _OWN_COLUMNS if row.get(name)}
        if twice := sorted(in_columns.keys() & values.keys()):
            raise RequestError("is also given among the parameters; keep one", LABELS[twice[0]])
    except RequestError as error:
        raise error.within(label) from None
    as_typed = [parse_values(f"{name}={in_columns[name]}") for name in ("shots", "constrain") if name in in_columns]
    return values | in_columns | {name: value for parsed in as_typed for name, value in parsed.items()}
