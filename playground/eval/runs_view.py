"""The Runs view: one line a run, and the state of the run that is open."""

from dataclasses import dataclass, replace
from functools import lru_cache

from evals.analysis import headline
from evals.store.folder import RunFolder
from evals.types import Progress
from handler_core.errors import HandlerError
from playground.eval.jobs import EvalJobs
from playground.eval.run_store import RunStore, RunVersion, run_of
from playground.eval.wording import as_control
from playground.widgets import render

_RUNS_PER_PAGE = 20


@dataclass(frozen=True)
class RunLine:
    state: str
    date: str = ""
    data: str = ""
    sets: tuple[str, ...] = ()
    result: str = ""
    progress: Progress | None = None  # while it runs
    budget: int | None = None  # that would do, where it failed for the lack of one


def runs_html(store: RunStore, jobs: EvalJobs, page: int) -> str:
    names = store.names()
    page = min(max(page, 0), max(0, len(names) - 1) // _RUNS_PER_PAGE)
    shown = names[page * _RUNS_PER_PAGE :][:_RUNS_PER_PAGE]
    lines = {name: _line(RunFolder(store.root / name), jobs) for name in shown}
    return render("runs.html", lines=lines, page=page, has_more=len(names) > (page + 1) * _RUNS_PER_PAGE)


def status_html(store: RunStore, jobs: EvalJobs, name: str) -> str:
    return render("status.html", name=name, line=_line(store.open(name), jobs)) if name in store.names() else ""


def _line(folder: RunFolder, jobs: EvalJobs) -> RunLine:
    try:
        if job := jobs.running().get(folder.path):
            return replace(
                _described(folder), state="Stopping" if job.stop.is_set() else "Running", progress=job.progress
            )
        return _ended(RunVersion.of(folder))
    except (HandlerError, OSError) as damage:
        return RunLine("Cannot be read", result=str(damage) if isinstance(damage, HandlerError) else "")


def _described(folder: RunFolder) -> RunLine:
    manifest = folder.manifest()
    date = manifest.updated[:16].replace("T", " ")
    return RunLine("", f"{date} UTC", manifest.source, tuple(eval_set.name for eval_set in manifest.sets))


@lru_cache(maxsize=1024)
def _ended(version: RunVersion) -> RunLine:
    run = run_of(version)
    line = _described(run.folder)
    if run.is_finished:
        return replace(line, state="Done", result=headline(run))
    if reason := run.state.reason:
        budget = reason.hint.values[0] if reason.hint and reason.hint.option == "budget" else None
        return replace(line, state="Failed", result=reason.text if budget else reason.worded(as_control), budget=budget)
    if run.state.ending == "stopped":
        return replace(line, state="Stopped", result=run.what_is_left)
    return replace(line, state="Unfinished", result=f"It is running elsewhere, or was killed. {run.what_is_left}")
