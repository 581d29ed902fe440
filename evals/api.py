"""The Python API."""

import inspect
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ParamSpec, Protocol

import pandas as pd
from tqdm.auto import tqdm

from evals.analysis import Report, analyze
from evals.apply import Application, RecordedModels, apply_to_frame, choose
from evals.backends.loader import BackendLoader
from evals.context import EvalContext
from evals.datasets.frames import path_or_rows
from evals.execution import execute
from evals.reports import formats, html
from evals.reports.columns import readable
from evals.reports.downloads import output_rows
from evals.runs.rerun import plan_in_folder
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from evals.types.notes import Note
from evals.types.options import OPTIONS, Options
from evals.types.progress import Progress
from evals.types.spec import Spec
from handler_core.errors import RequestError
from handler_core.wording import as_key

StrPath = str | os.PathLike[str]
Scorer = str | Callable[[str, dict[str, Any]], Any]
Data = StrPath | Iterable[Any]  # a DataFrame is one
Sets = Mapping[str, Mapping[str, Any]] | None
_Keywords = ParamSpec("_Keywords")


class Run:
    """The results of an eval. Get one from `evaluate` or `load_run`."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = Path(folder)
        self._run = StoredRun(RunFolder(self.folder))
        self._run.outputs  # noqa: B018  It is read now, since a later run may change the folder.
        self._scratch: object = None  # a temporary folder, which lives as long as this run

    @cached_property
    def outputs(self) -> pd.DataFrame:
        """Return one row for each output, with its scores and the data's columns."""
        return pd.DataFrame(output_rows(self._run))

    @property
    def summary(self) -> pd.DataFrame:
        """Return one row for each set. `mean`, `low` and `high` are the deciding score and its 95% interval."""
        return self._report.whole.summary.rename_axis("set")

    def by(self, column: str) -> pd.DataFrame:
        """Return the summary for each value of one of the data's columns."""
        slices = analyze(self._run, by=column).slices
        return pd.concat({label: part.summary for label, part in slices.items()}, names=[column, "set"])

    def apply(
        self,
        rows: pd.DataFrame,
        *,
        set: str | None = None,
        accuracy: float | None = None,
        fallback: str | None = None,
        score: str | None = None,
        prompt_field: str | None = None,
        concurrency: int | None = None,
        ray: str | None = None,
        workers: int | None = None,
        progress: bool = True,
    ) -> pd.DataFrame:
        """Return a copy of `rows` with the answers of the recommended set, or of `set`.

        With `accuracy`, unsure rows are marked for review, or go to the set `fallback`. What the command prints is in
        the result's `attrs["notes"]`, and a reason to doubt the answers is also a warning.
        """
        if not isinstance(rows, pd.DataFrame):
            raise RequestError("should be a DataFrame. For a file, use the command `apply`.", "rows")
        spec = Spec.of({"prompt_field": prompt_field, "concurrency": concurrency, "ray": ray, "workers": workers})
        choice, notes = choose(self._run, set, accuracy, fallback, score), list[str]()

        def say(note: Note) -> None:
            notes.append(str(note))
            if note.is_finding:
                warnings.warn(str(note), stacklevel=2)
            elif progress:
                tqdm.write(str(note))

        for note in choice.notes:
            say(note)
        with (
            Application(choice, spec, spec.settings(), say) as application,
            RecordedModels(self._run, spec) as models,
            _progress_bar(len(rows), is_shown=progress) as show,
        ):
            answered = apply_to_frame(application, rows, EvalContext(models, self._run.folder, on_progress=show))
            for note in application.summary():
                say(note)
        answered.attrs["notes"] = notes
        return answered

    def to_dict(self) -> dict[str, Any]:
        """Return what `report --format json` prints: the recommendation, findings, summary, verdicts and notes."""
        return formats.as_dict(self._report)

    @cached_property
    def _report(self) -> Report:
        return analyze(self._run)

    def __repr__(self) -> str:
        report = self._report
        table = readable(report.whole.summary, report.score).to_string()
        return "\n".join(map(str, [report.sentence, *report.findings, table, *self.to_dict()["notes"]]))

    def _repr_html_(self) -> str:
        style = (html.TEMPLATES / "results.css").read_text(encoding="utf-8")
        return f"<style>{style}</style>{html.all_parts(self._report, as_key)}"


class Keywords(Options):
    """The keywords of `evaluate`: the options, some of which take more in Python than they can in a file."""

    model: Any = None
    tokenizer: Any = None
    progress: bool = True
    dtype: Any = None
    out: StrPath | None = None  # type: ignore[assignment]
    train: StrPath | None = None  # type: ignore[assignment]
    adapters: Mapping[str, StrPath] = {}  # type: ignore[assignment]
    mapping: Mapping[str, Any] = {}  # type: ignore[assignment]
    scorers: Scorer | Sequence[Scorer] = ()  # type: ignore[assignment]
    tune: bool | Mapping[str, Any] = False  # type: ignore[assignment]
    model_config = Options.model_config | {"arbitrary_types_allowed": True, "defer_build": True}


class _Evaluate(Protocol[_Keywords]):
    def __call__(self, data: Data, sets: Sets = None, *_: _Keywords.args, **options: _Keywords.kwargs) -> Run: ...


def _with_keywords(keywords: Callable[_Keywords, Any]) -> Callable[[Any], _Evaluate[_Keywords]]:
    """Show a function's `**options` one by one: to an editor through the types, and to `help` through the signature."""

    def declared(function: Any) -> Any:
        *own, _ = (signature := inspect.signature(function)).parameters.values()
        options = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.annotation)
            for name, field in Keywords.model_fields.items()
        ]
        function.__signature__ = signature.replace(parameters=[*own, *options])
        lines = [f"{name}: {option.help}" for name, option in OPTIONS.items()]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *lines])
        return function

    return declared


@_with_keywords(Keywords)
def evaluate(data: Data, sets: Sets = None, **options: Any) -> Run:
    """Replay `data` under each of the `sets`, and compare them with the first.

    `data` is a file, a list of rows or a DataFrame. A set maps names to values: any decoding parameter, and `model`,
    `endpoint`, `system`, `template`, `shots`, `prefill` and `mode`. A scorer is a name, or a function of the reply and
    its row. Without `out`, nothing is kept. `model` may be a model of transformers or peft in memory, which is left as
    it was and takes a `tokenizer`. `progress=False` hides the bar.
    """
    model, tokenizer, progress = options.get("model"), options.pop("tokenizer", None), options.pop("progress", True)
    options["dtype"] = options.get("dtype") and str(options["dtype"]).removeprefix("torch.")
    host: AbstractContextManager[None] = nullcontext()
    borrow = None
    if model is not None and not isinstance(model, str | os.PathLike):
        from evals.training.host import refuse_loading_keys, unnoticed  # these import torch, which takes seconds
        from handler_core.models.live import LiveModel

        refuse_loading_keys(options)
        live = LiveModel(model, tokenizer)
        options["model"], host = live.name, unnoticed()
        borrow = partial(live.borrow, version=live.digest() if options.get("out") else "")
    elif tokenizer is not None:
        raise RequestError("goes with a model in memory; one that is loaded by name has its own", "tokenizer")
    spec = Spec.of(options | {"data": path_or_rows(data), "sets": sets})

    scratch = tempfile.TemporaryDirectory(prefix="eval-")
    folder = RunFolder(Path(spec.out or scratch.name))
    plan = plan_in_folder(spec, folder)
    with (
        host,
        BackendLoader(plan.spec, borrow=borrow) as backends,
        _progress_bar(plan.size, is_shown=progress) as show,
    ):
        execute(plan, EvalContext(backends, folder, on_progress=show), keep_other_sets=True)
    run = Run(folder.path)
    run._run.raise_if_all_failed()
    run._scratch = scratch
    return run


@contextmanager
def _progress_bar(total: int, *, is_shown: bool) -> Iterator[Callable[[Progress], None]]:
    with tqdm(total=total, disable=not is_shown, leave=False) as bar:

        def show(now: Progress) -> None:
            bar.total, bar.unit = now.total, f" {now.unit}"
            bar.update(now.done - bar.n)

        yield show


def load_run(folder: StrPath) -> Run:
    """Open a run folder, of any format. Nothing in it is changed."""
    return Run(folder)
