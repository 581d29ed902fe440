"""The plain run: every set answers every prompt."""

from evals.runs.writer import RunWriter


def run_everything(run: RunWriter, *, keep_other_sets: bool) -> None:
    with run.opened(keep_other_sets=keep_other_sets):
        run.evaluate_all()
