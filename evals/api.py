"""The Python API."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from evals.analysis.results import Results
from evals.analysis.summary import summary_of
from evals.backends.loader import BackendLoader
from evals.context import EvalContext
from evals.datasets.frames import path_or_rows
from evals.execution import execute, plan_for_folder
from evals.reports import formats, report
from evals.reports.downloads import output_rows
from evals.reports.summary import readable
from evals.store.folder import RunFolder
from evals.types.progress import Progress
from evals.types.spec import Spec
from handler_core.errors import RequestError

StrPath = str | os.PathLike[str]
Scorer = str | Callable[[str, dict[str, Any]], Any]


class Run:
    """The results of an eval. Get one from `evaluate` or `load_run`."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder)
        self._results = Results(RunFolder(self.folder))
        self._scratch: object = None  # a temporary folder, which lives as long as this run

    @cached_property
    def outputs(self) -> pd.DataFrame:
        """One row an output, with its scores, and then those of the data's columns whose names are free."""
        cases = self._results.cases
        rows = output_rows(self._results)
        return pd.DataFrame([row | cases[row["case_id"]].columns | row for row in rows])

    @cached_property
    def summary(self) -> pd.DataFrame:
        """One row a set. `mean`, `low` and `high` are the deciding score and its 95% interval."""
        return summary_of(self._results, self._results.score_named(None)).rename_axis("set")

    def by(self, column: str) -> pd.DataFrame:
        """The summary for each value of one of the data's columns."""
        score, slices = self._results.score_named(None), self._results.slices(column)
        return pd.concat({label: summary_of(part, score) for label, part in slices.items()}, names=[column, "set"])

    def to_dict(self) -> dict[str, Any]:
        """What `report --format json` prints: the recommendation, findings, summary, verdicts and notes."""
        return formats.as_dict(self._results)

    def __repr__(self) -> str:
        found, score = self.to_dict(), self._results.score_named(None)
        messages = [finding["message"] for finding in found["findings"]]
        table = readable(summary_of(self._results, score), score).to_string()
        return "\n".join([found["recommendation"], *messages, table, *found["notes"]])

    def _repr_html_(self) -> str:
        style = (report.TEMPLATES / "results.css").read_text(encoding="utf-8")
        return f"<style>{style}</style>{report.summary_page(self._results)}"


def evaluate(
    data: StrPath | Iterable[Any] | pd.DataFrame,
    sets: Mapping[str, Mapping[str, Any]] | None = None,
    *,
    model: Any = None,
    tokenizer: Any = None,
    dtype: str | None = None,
    common: Mapping[str, Any] | None = None,
    scorers: Scorer | Sequence[Scorer] | None = None,
    out: StrPath | None = None,
    progress: bool = True,
    **options: Any,
) -> Run:
    """Replay `data` under each of the `sets`, and compare them with the first.

    `data` is a file, a list of rows or a DataFrame. A set maps names to values: any decoding parameter, and `model`,
    `endpoint`, `system`, `template`, `shots`, `prefill` and `mode`. `common` goes under every set. A scorer is a name,
    or a function of the reply and its row. With `out` the run is stored, and a later call generates only what is new.

    `model` is a Hub id, a folder, or a model of transformers or peft in memory, which is left as it was. That one
    takes a `tokenizer`.

    `options` are the other flags of `handler-eval run`, such as `grid={"temperature": [0, 1]}`, `repeats`, `seed`,
    `limit`, `until_sure`, `judge`, `train`, `adapters` or `endpoint`, and `tune={"budget": ..., "space": ...}`.
    """
    keys = {"sets": sets, "model": model, "dtype": dtype and str(dtype).removeprefix("torch."), "common": common}
    host: AbstractContextManager[None] = nullcontext()
    borrow = None
    if model is not None and not isinstance(model, str | os.PathLike):
        from evals.training.host import refuse_loading_keys, unnoticed  # these import torch, which takes seconds
        from handler_core.models.live import LiveModel

        refuse_loading_keys(options | keys)
        live = LiveModel(model, tokenizer)
        keys["model"], host = live.name, unnoticed()
        borrow = partial(live.borrow, version=live.digest() if out else "")
    elif tokenizer is not None:
        raise RequestError("goes with a model in memory; one that is loaded by name has its own", "tokenizer")
    spec = Spec.of(options | keys | {"data": path_or_rows(data), "scorers": scorers})
    scratch = tempfile.TemporaryDirectory(prefix="eval-")
    folder = RunFolder(Path(out or scratch.name))
    plan = plan_for_folder(spec, folder)
    with (
        host,
        BackendLoader(plan.spec, borrow=borrow) as backends,
        tqdm(total=plan.size, disable=not progress, leave=False) as bar,
    ):

        def show(now: Progress) -> None:
            bar.total, bar.unit = now.total, f" {now.unit}"
            bar.update(now.done - bar.n)

        execute(plan, EvalContext(backends, folder, on_progress=show), keep_other_sets=True)
    run = Run(folder.path)
    run._results.raise_if_all_failed()
    run._scratch = scratch
    return run


def load_run(folder: StrPath) -> Run:
    """Open a run folder, of any format. Nothing in it is changed."""
    return Run(folder)
