"""The rows of one split, in a file that names each row's split in a column."""

from collections import defaultdict
from collections.abc import Sequence

from evals.datasets.text import Rows
from evals.types.notes import Note
from handler_core.errors import RequestError
from handler_core.prompts.fields import field_name
from handler_core.wording import Hint, list_names

_MAX_SPLITS = 20
_TRAINING, _TESTING = {"train", "training"}, ("test", "validation", "valid", "val", "dev", "eval")


def rows_of_split(rows: Rows, split: str | None, notes: list[Note], parts: Sequence[str] = ()) -> Rows:
    """Yield the split's rows, or all of them. `parts` are the file's sheets or lists, of which none is the split."""
    values: dict[str, set[str]] = defaultdict(set)
    kept = []
    for line, row in rows:
        for name, value in row.items() if isinstance(row, dict) else ():
            if isinstance(value, str | int) and len(values[name]) <= _MAX_SPLITS:
                values[name].add(_folded(value)[:100])
        if split:
            kept.append((line, row))
        else:
            yield line, row
    few = {name: found for name, found in values.items() if len(found) <= _MAX_SPLITS}
    if not split:
        for name, found in few.items():
            if found & _TRAINING and (tested := tuple(part for part in _TESTING if part in found)):
                hint = Hint("Take one split", "split", tested)
                notes.append(Note(f"All rows were read, also those whose {name} is train.", hint, "train_overlap"))
        return
    named = [name for name in few if field_name(name) == "split"]
    columns = [name for name in named or few if _folded(split) in few[name]]
    if len(columns) != 1:
        known = [*parts, *sorted(value for name in named for value in few[name])]
        cause = f"{list_names(columns)} both have it" if columns else f"the file has {list_names(known)}"
        raise RequestError(f"{split[:40]!r} cannot be found: {cause}", "split")
    notes.append(Note(f"Read the rows whose {columns[0]} is {split}."))
    yield from (
        each for each in kept if not isinstance(each[1], dict) or _folded(each[1].get(columns[0])) == _folded(split)
    )


def _folded(value: object) -> str:
    return str(value).strip().casefold()
