"""Starts a new run in a folder of its own, or goes on with one that was stopped."""

import re
import shutil
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from evals.analysis.results import Results
from evals.runs.plan import Plan, make_plan
from evals.store.folder import RunFolder
from evals.types.spec import Spec
from handler_core.core import Core
from handler_core.errors import RequestError
from playground.eval.jobs import EvalJob, EvalJobs
from playground.eval.run_store import RunStore

_EARLIER_RUNS = 4  # on the same data, in which outputs are looked for
_KEPT_OF_A_SPEC = ("scorers", "tune", "until_sure", "margin", "budget", "judge", "checkpoints", "forgetting", "cluster")


def start_new(jobs: EvalJobs, store: RunStore, plan: Plan, name: str, edited: RunFolder | None) -> EvalJob:
    """A run that fails before it has written anything leaves no folder."""
    stem = re.sub(r"[^\w.-]+", "-", Path(plan.source).stem)[:40].strip(".-") or "run"
    folder = store.new_folder(name or (f"{stem}-tuned" if plan.spec.tune else stem))
    try:
        return _start(jobs, store, plan, folder, edited)
    finally:
        if not folder.exists:
            shutil.rmtree(folder.path, ignore_errors=True)


def resume(core: Core, jobs: EvalJobs, store: RunStore, results: Results, budget: object = None) -> EvalJob:
    manifest, loaded = results.manifest, core.info
    for info in filter(None, (eval_set.info for eval_set in manifest.sets if not eval_set.replies)):
        same_adapters = info.adapters.items() <= loaded.adapters.items()
        if (info.model, info.revision, info.precision) != (
            loaded.model,
            loaded.revision,
            loaded.precision,
        ) or not same_adapters:
            raise RequestError(
                f"It ran on other weights ({info.model}, {info.precision}) than are loaded. Use “Edit and run again”."
            )
    keys: dict[str, Any] = {name: manifest.spec.get(name) for name in _KEPT_OF_A_SPEC} | {
        "repeats": manifest.repeats,
        "seed": manifest.seed,
        "mapping": {"classes": manifest.mapping.classes},
    }
    if budget:
        keys |= {"tune": {**keys["tune"], "budget": budget}} if keys["tune"] else {"budget": budget}
    keys["sets"] = {eval_set.name: eval_set.values_on(loaded.model) for eval_set in manifest.sets}
    spec = Spec.from_web(str(results.folder.all_cases_file), keys)
    plan = make_plan(spec, core.settings, from_web=True, source=manifest.source, earlier=manifest)
    return _start(
        jobs,
        store,
        replace(plan, notes=manifest.notes, mapping=manifest.mapping, train_overlap=manifest.train_overlap),
        results.folder,
        None,
    )


def _start(jobs: EvalJobs, store: RunStore, plan: Plan, folder: RunFolder, edited: RunFolder | None) -> EvalJob:
    earlier = {
        other.path: other for other in filter(None, [edited, *islice(store.on_data(plan.source), _EARLIER_RUNS)])
    }
    busy = jobs.running()
    job = EvalJob(
        folder, store.check_quota, [other for path, other in earlier.items() if path not in (folder.path, *busy)]
    )
    jobs.start(plan, job)
    job.started.result()
    return job
