"""Starts a new run in a folder of its own, or goes on with one that was stopped."""

import re
import shutil
from dataclasses import replace
from itertools import islice
from pathlib import Path

from evals.runs.plan import Plan
from evals.runs.rerun import options_of, plan_on_rows_of
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from handler_core.core import Core
from handler_core.errors import RequestError
from playground.eval.jobs import EvalJob, EvalJobs
from playground.eval.run_store import RunStore

_EARLIER_RUNS = 4  # on the same data, in which outputs are looked for


def start_new(jobs: EvalJobs, store: RunStore, plan: Plan, name: str) -> EvalJob:
    """A run that fails before it has written anything leaves no folder."""
    stem = re.sub(r"[^\w.-]+", "-", Path(plan.source).stem)[:40].strip(".-") or "run"
    folder = store.new_folder(name or (f"{stem}-tuned" if plan.spec.tune else stem))
    try:
        return _start(jobs, store, plan, folder)
    finally:
        if not folder.exists:
            shutil.rmtree(folder.path, ignore_errors=True)


def resume(core: Core, jobs: EvalJobs, store: RunStore, run: StoredRun, budget: object = None) -> EvalJob:
    manifest, loaded = run.manifest, core.info
    for info in filter(None, (eval_set.info for eval_set in manifest.sets if eval_set.uses_model)):
        same_adapters = info.adapters.items() <= loaded.adapters.items()
        if (info.model, info.revision, info.precision) != (
            loaded.model,
            loaded.revision,
            loaded.precision,
        ) or not same_adapters:
            raise RequestError(
                f"It ran on other weights ({info.model}, {info.precision}) than are loaded. Use “Edit and run again”."
            )
    plan = plan_on_rows_of(run, options_of(run, loaded.model) | ({"budget": budget} if budget else {}), core.settings)
    return _start(jobs, store, replace(plan, notes=manifest.notes), run.folder)


def _start(jobs: EvalJobs, store: RunStore, plan: Plan, folder: RunFolder) -> EvalJob:
    earlier = {
        other.path: other for other in filter(None, [plan.earlier, *islice(store.on_data(plan.source), _EARLIER_RUNS)])
    }
    busy = jobs.running()
    job = EvalJob(
        folder, store.check_quota, [other for path, other in earlier.items() if path not in (folder.path, *busy)]
    )
    jobs.start(plan, job)
    job.started.result()
    return job
