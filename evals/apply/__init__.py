"""Puts a run to work: its sets answer the rows of a new table."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from evals.apply.answers import LARGEST_INTEGER
from evals.apply.application import Application
from evals.apply.choice import Choice, choose
from evals.apply.models import RecordedModels
from evals.apply.writing import Contents, check_fit, check_format, draft_of, write_table
from evals.context import EvalContext
from evals.store.guard import check_target
from evals.types.notes import Note
from handler_core.errors import RequestError

__all__ = ["OPTION_NAMES", "Application", "Choice", "RecordedModels", "apply_to_file", "apply_to_frame", "choose"]

# The options of an eval that apply takes too: how to read the new table, and where the models run.
OPTION_NAMES = ("limit", "prompt_field", "columns", "split", "encoding", "llama_cpp", "concurrency", "ray", "workers")


def apply_to_file(
    application: Application, source: Path, out: Path, context: EvalContext, admit: Callable[[], None] = lambda: None
) -> list[Note]:
    """Write the table with its answers, and return a summary. Until it is complete, `out` stays as it was.

    `admit` is called once the table has been read, and may refuse it.
    """

    def check_out() -> None:
        inputs = [source, *application.choice.run.spec.input_files]
        check_target(out, lambda head: application.store.has_written(out), inputs)

    check_format(out)
    if out.is_dir():
        raise RequestError("is a folder, and should name a file", "out")
    check_out()
    application.read(source)
    admit()
    check_fit(out, application.values)
    with draft_of(out):  # a folder that cannot be written to is found before the work
        pass
    application.answer(context)

    table = application.table
    contents = Contents(
        table.columns | {name: name for name in application.added},
        lambda: (own | added for own, added in zip(application.values, application.results(), strict=True)),
        frozenset(table.columns if table.is_csv else ()),
        table.schema,
        table.separator,
    )
    with draft_of(out.resolve().with_suffix(out.suffix)) as draft:
        notes = write_table(draft, contents)
        check_out()  # hours may have passed
        application.store.add_written(draft)
        draft.replace(out.resolve())
    return notes + application.summary()


def apply_to_frame(application: Application, frame: pd.DataFrame, context: EvalContext) -> pd.DataFrame:
    """Return a copy of the frame, with its own index and types, and with the answers."""
    application.read(frame)
    application.answer(context)
    added = pd.DataFrame(application.results(), columns=[*application.added], dtype=object)
    answered = frame.iloc[: len(added)].copy()
    for name, (key, is_field) in application.added.items():
        column = added[name]
        would_be_rounded = any(isinstance(cell, int) and abs(cell) > LARGEST_INTEGER for cell in column)
        if (key, is_field) == ("confidence", False):
            column = column.astype(float)
        elif not would_be_rounded:
            column = column.infer_objects()
        answered[name] = column.to_numpy()
    return answered
