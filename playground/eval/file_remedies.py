"""What a button has put into the sets for one file, such as a template with its columns. It goes with that file."""

from collections.abc import Mapping
from typing import Any

from evals.types import RECIPE_KEYS
from playground.eval.sets_editor import SetsEditor, as_row
from playground.widgets import Values, packed, stored, unpacked


class FileRemedies:
    def __init__(self, sets: SetsEditor) -> None:
        self._sets = sets
        self.applied = stored([])  # each a cell's name, its text, and what it held before or null for a new set

    def recorded(self, before: Mapping[str, Any], after: Mapping[str, Any], values: Values | None = None) -> Values:
        """Note how a set's values were changed, or that it was added. With `values`, the earlier notes stay."""
        old, new = (as_row("", {key: own[key] for key in own if key in RECIPE_KEYS}) for own in (before, after))
        notes: list[list[Any]] = [
            [cell, text, old.get(cell, "")] for cell, text in new.items() if text != old.get(cell, "")
        ]
        if "replies" in after.keys() - before.keys():
            notes.append(["parameters", as_row("", after)["parameters"], None])
        return {self.applied: packed([*(self._notes(values) if values else []), *notes])}

    def taken_back(self, values: Values) -> Values:
        """Return the sets without the remedies, as far as nobody has edited those since."""
        rows = self._sets.rows_in(values)
        for cell, text, before in reversed(self._notes(values)):
            if before is None:
                rows[1:] = [row for row in rows[1:] if row.get(cell) != text]
            else:
                rows = [row | {cell: str(before)} if row.get(cell) == text else row for row in rows]
        return {self.applied: packed([]), self._sets.rows: packed(rows)}

    def _notes(self, values: Values) -> list[list[Any]]:
        notes = unpacked(values[self.applied], [])
        return [note for note in notes if isinstance(note, list) and len(note) == 3 and isinstance(note[0], str)]
