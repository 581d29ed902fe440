"""Measures GGUF files on a run's rows, to find the smallest that holds the score."""

import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from evals.analysis.server_differences import is_same
from evals.backends.gguf import GgufBackend
from evals.export.carried import IN_THE_FOLDER, CarriedRecipe
from evals.export.contents import ExportSpec
from evals.export.server_check import replayable, served_scores
from evals.runs.shared_sampling import takes
from evals.statistics.intervals import ALPHA, Difference, paired, prompts_needed_within, worst_plausible
from evals.types.outputs import Generated
from evals.types.progress import Progress
from evals.types.tasks import Task
from handler_core.errors import HandlerError
from handler_core.wording import counted

_SAME_REPLY = "same reply"  # the score where no scorer can be run again: a changed reply counts as lost
_TIMED = Task("", "", "1, 2, 3,", {"max_new_tokens": 48, "ignore_eos": True})


@dataclass(frozen=True)
class Rung:
    type: str
    size: int
    score: str
    mean: float
    difference: Difference  # against the evaluated set
    worst_loss: float
    changed: int
    tokens_per_second: float


class Ladder:
    """`tried` is how many types may be chosen among, which every interval is corrected for."""

    def __init__(self, spec: ExportSpec, tried: int, may_send: Callable[[str], bool]) -> None:
        assert spec.run
        self._spec, self._run, self._may_send, self._alpha = spec, spec.run, may_send, ALPHA / tried
        outputs = replayable(spec, with_repeats=True)
        self._outputs = [output for output in outputs if output.case_id in self._run.unseen] or outputs
        self.rungs: list[Rung] = []

    def measure(self, file: Path, type: str) -> Rung:
        """Ask the file for each row as a plain client would, so that its template is tested too."""
        with closing(GgufBackend(file, self._spec.gguf.llama_cpp)) as backend:
            replies = self._replies(backend, type)
            *_, (_, timed) = (next(backend.generate([_TIMED], threading.Event())) for _ in range(2))
        if all(reply.error for reply in replies):
            raise HandlerError(f"llama-server answers no row with {type}: {replies[0].error}")
        same = [float(is_same(*pair)) for pair in zip(self._outputs, replies, strict=True)]
        score, ours, theirs = served_scores(self._spec, self._outputs, replies) or (
            _SAME_REPLY,
            [1.0] * len(same),
            same,
        )
        rows = pd.DataFrame({"ours": ours, "theirs": theirs}, [output.case_id for output in self._outputs], dtype=float)
        rows = rows.dropna().groupby(level=0).mean()
        difference = paired(
            rows["theirs"], rows["ours"], self._run.clusters[rows.index], is_share=True, alpha=self._alpha
        )
        loss = -worst_plausible(difference, 1, self._alpha)
        speed = timed.tokens_per_second or 0
        self.rungs.append(
            Rung(type, file.stat().st_size, score, rows["theirs"].mean(), difference, loss, same.count(0), speed)
        )
        return self.rungs[-1]

    def holds(self, rung: Rung) -> bool:
        return rung.worst_loss <= self._spec.gguf.margin

    def table(self, kept: Rung) -> str:
        first = self.rungs[0]
        lines = [("evaluated", "", f"{first.mean - first.difference.mean:.3f}", "", "", "")] + [
            (
                f"{rung.type} (kept)" if rung is kept else rung.type,
                f"{rung.size / 1e6:,.0f} MB",
                f"{rung.mean:.3f}",
                f"{rung.difference.mean:+.3f} ({-rung.worst_loss:+.3f} to {rung.difference.high:+.3f})",
                f"{rung.changed:,} of {len(self._outputs):,}",
                f"{rung.tokens_per_second:,.0f}",
            )
            for rung in sorted(self.rungs, key=lambda rung: -rung.size)
        ]
        titles = ("type", "size", first.score, "difference (95%)", "replies changed", "tokens/s")
        return str(tabulate(lines, titles, "github", disable_numparse=True))

    def conclusion(self, kept: Rung) -> str:
        margin, rows = self._spec.gguf.margin, counted(kept.difference.count, "row")
        basis = " No scorer of this run can judge new replies here, so each changed one counts as lost."
        basis = basis if kept.score == _SAME_REPLY else ""
        if self.holds(kept) and (self._spec.gguf.quant or kept is not self.rungs[0]):
            smallest = "" if self._spec.gguf.quant else "the smallest type that is "
            return f"{kept.type} is {smallest}shown to be within {margin:g} of the evaluated set, on {rows}.{basis}"
        open_rungs = [kept] if self._spec.gguf.quant else self.rungs[1:]
        needs = {rung.type: prompts_needed_within(rung.difference, 1, margin, self._alpha) for rung in open_rungs}
        nearest = min((name for name in needs if needs[name]), key=lambda name: needs[name] or 0, default=None)
        outlook = f"About {needs[nearest]:,} more rows would settle it for {nearest}." if nearest else "It loses more."
        claim = f"{kept.type} is not" if self._spec.gguf.quant else f"{kept.type} is kept, since no smaller type is"
        return f"{claim} shown to be within {margin:g} of the evaluated set, on {rows}. {outlook}{basis}"

    def _replies(self, backend: GgufBackend, type: str) -> list[Generated]:
        spec, carried, tasks = self._spec, CarriedRecipe(self._spec), []
        for at, output in enumerate(self._outputs):
            case = self._run.cases[output.case_id]
            wanted = spec.parameters | spec.parameters_of(case) | {"seed": output.seed}
            parameters = {
                name: value
                for name, value in wanted.items()
                if name not in IN_THE_FOLDER and self._may_send(name) and takes(backend, {name: value})
            }
            tasks.append(Task(str(at), case.id, carried.sent_by_client(case), parameters))
        replies, progress = {}, Progress(total=len(tasks), unit=f"rows in {type}")
        for task, reply in backend.generate(tasks, threading.Event()):
            replies[task.key], progress.made = reply, progress.made + 1
            spec.gguf.on_progress(progress)
        return [replies[task.key] for task in tasks]
