"""The command that has a run answer new rows."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from evals.apply import OPTION_NAMES, Application, RecordedModels, apply_to_file, choose
from evals.cli.display import note, progress_line, say
from evals.cli.flags import Accuracy, Chosen, Fallback, Folder, Score, with_flags
from evals.context import EvalContext
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from evals.types.notes import Note
from evals.types.spec import Spec


@with_flags(*OPTION_NAMES)
def apply(
    folder: Folder,
    file: Annotated[Path, Argument(help="The new rows. They need no references.", show_default=False)],
    out: Annotated[Path, Option(metavar="FILE", help="The table with its answers: .csv, .xlsx, .jsonl or .parquet.")],
    chosen: Chosen = None,
    accuracy: Accuracy = None,
    fallback: Fallback = None,
    score: Score = None,
    **flags: Any,
) -> None:
    """Have a run's set answer the rows of a file. Run again, it goes on where it was stopped."""
    spec = Spec.of({name: value for name, value in flags.items() if value != []})
    choice = choose(StoredRun(RunFolder(folder)), chosen, accuracy, fallback, score)
    for line in choice.notes:
        _show(line)
    with (
        Application(choice, spec, spec.settings(), _show) as application,
        RecordedModels(choice.run, spec, note) as models,
        progress_line() as show,
    ):
        notes = apply_to_file(application, file, out, EvalContext(models, choice.run.folder, on_progress=show))
    for line in notes:
        say(line, "bold" if line.kind == "conclusion" else "yellow")
    note(f"Wrote {out}")


def _show(line: Note) -> None:
    if line.is_finding or line.kind == "conclusion":
        say(line, "yellow" if line.is_finding else "bold")
    else:
        note(line)
