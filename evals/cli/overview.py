"""A result on one screen: the sets, what changes the decision, a typical failure, the verdict and the next command."""

import math
import shlex
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import pandas as pd
from rich.cells import cell_len, set_cell_size

from evals.analysis import Report
from evals.analysis.recommendation import DOUBTS
from evals.cli.display import say, worded
from evals.reports.columns import readable
from evals.types.notes import Note
from evals.types.records import RunSet
from evals.types.sets import format_values
from handler_core.wording import as_flag, counted, list_names, program, shortened

_WIDTH, _HEIGHT = 100, 30
_WHILE_RUNNING = 5  # lines that are kept for loading and progress
_MAX_SETS = 8
_NAME_WIDTH = 36
_BESIDE_THE_SCORE = ("cut off", "unclear", "errors", "loss", "general set")
_LESSER_FINDINGS = ("pattern", "logged_replies", "judge_unchecked", "budget")


@dataclass(frozen=True)
class Line:
    text: str
    style: str = ""

    @property
    def height(self) -> int:
        return sum(max(1, math.ceil(cell_len(part) / _WIDTH)) for part in self.text.split("\n"))


def show_overview(report: Report, folder: str, said: Sequence[Note] = ()) -> None:
    """Print the overview. `said` are the notes that the command has printed before, which take some of the room."""
    remedies = [note for note in report.notes_of("no_instruction") if report.recommendation.outcome == "unasked"][:1]
    start = [*(Line(worded(note), "bold yellow") for note in remedies), *_table(report)]
    ending = [Line(worded(note), "bold") for note in report.notes_of("conclusion")]
    ending += [Line(report.sentence, "bold"), Line(f"Next: {_next_command(report, folder)}")]
    failure = [] if remedies else [*_typical_failure(report)]
    taken = [*start, *failure, *ending, *(Line(worded(note)) for note in said)]
    room, shown, left_out = _HEIGHT - _WHILE_RUNNING - 1 - sum(line.height for line in taken), list[Line](), 0
    for line in _remarks(report, {*said, *remedies}):
        if line.height <= room or not shown:
            shown.append(line)
            room -= line.height
        else:
            left_out += 1
    more = f"{counted(left_out, 'more note')} and all figures" if left_out else "All figures"
    details = Line(f"{more}: {program()} report {shlex.quote(folder)} --details", "dim")
    for line in [*start, *_slices(report), *shown, *failure, *ending, details]:
        say(line.text, line.style)


def _table(report: Report) -> Iterator[Line]:
    """Yield a row for each set. Of many sets, the baseline, the leader and the best others are shown."""
    summary, info = report.whole.summary, report.manifest.scores.get(report.score)
    best = summary["mean"].sort_values(ascending=bool(info and info.lower_is_better), kind="stable").index
    kept = [*dict.fromkeys([report.baseline, report.recommendation.leader, *best])][:_MAX_SETS]
    sets = [eval_set for eval_set in report.manifest.sets if eval_set.name in kept]
    cells = readable(summary, report.score).loc[[eval_set.name for eval_set in sets]]
    cells = cells[
        [*dict.fromkeys([*cells.columns[:2], *(name for name in cells if name in ("prompts", *_BESIDE_THE_SCORE))])]
    ]
    outcomes = {verdict.set: verdict.outcome.replace("unclear", "cannot tell") for verdict in report.whole.verdicts}
    if outcomes:
        cells["against baseline"] = [outcomes.get(name, "the baseline") for name in cells.index]
    header, *rows = _aligned(cells)
    yield Line(header, "bold")
    for row, values in zip(rows, shortened(_differences(sets), max(_WIDTH - cell_len(header) - 2, 12)), strict=True):
        yield Line(set_cell_size(f"{row}  {values}", max(_WIDTH, cell_len(row))).rstrip())
    if len(sets) < len(summary):
        yield Line(f"and {counted(len(summary) - len(sets), 'more set')}", "dim")


def _differences(sets: list[RunSet]) -> list[str]:
    """Say for each set which of its values the others lack, unless its name says so."""
    stated = {each.name: each.values for each in sets if each.uses_model and not (each.chosen_on or each.checkpoint)}
    own = {
        name: {key: value for key, value in values.items() if any(other.get(key) != value for other in stated.values())}
        for name, values in stated.items()
        if "=" not in name
    }
    return [format_values(own.get(eval_set.name, {})) for eval_set in sets]


def _aligned(cells: pd.DataFrame) -> list[str]:
    names = [" ".join(name.split()) for name in shortened([*map(str, cells.index)], _NAME_WIDTH)]
    rows = [
        ["", *shortened([*map(str, cells.columns)], _NAME_WIDTH)],
        *([name, *row] for name, row in zip(names, cells.to_numpy(), strict=True)),
    ]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(set_cell_size, row, widths)) for row in rows]


def _slices(report: Report) -> Iterator[Line]:
    """Yield the table that `by` asks for: each set's score in each slice, and of records each field's."""
    fields = {name: info.field for name, info in report.manifest.scores.items() if info.field and name != report.score}
    for name in report.whole.summary.index if fields and report.by else ():
        means = {f"{report.by}: {label}": part.summary.loc[name] for label, part in report.slices.items()}
        table = pd.DataFrame(means).T[["mean", *fields]].rename(columns={"mean": report.score} | fields)
        yield from (Line(name, "bold"), *map(Line, _aligned(table.map("{:.3f}".format))))
    if report.by and not fields:
        means = {f"{report.by}: {label}": part.summary["mean"] for label, part in report.slices.items()}
        yield from map(Line, _aligned(pd.DataFrame(means).T.map("{:.3f}".format)))


def _remarks(report: Report, said: Collection[Note]) -> Iterator[Line]:
    """Yield the notes that bear on the decision, the weightiest first."""
    decided = report.recommendation

    def weight(note: Note) -> tuple[bool, ...]:
        return note.kind in _LESSER_FINDINGS, note.set not in (decided.leader, None), note.kind not in DOUBTS

    findings = sorted((note for note in report.findings if note not in said), key=weight)
    others = report.notes_of("outputs", "votes", "usage") + report.notes_of("setup") + report.notes_of("scoring")
    suspects = report.notes_of("suspects") if report.suspects or report.other_suspects else []
    for note in (*report.notes_of("incomplete"), *findings[:2], *suspects, *findings[2:], *others):
        if note not in said:
            yield Line(worded(note), "yellow" if note.is_finding or note.kind == "incomplete" else "")


def _typical_failure(report: Report) -> Iterator[Line]:
    for example in [example for example in report.examples if example.is_failure][:1]:
        yield Line(_one_line(f"A typical failure of {list_names([report.set])}: {example.prompt}"))
        yield Line(_one_line(f"  It wrote: {example.reply}"))
        yield Line(_one_line(f"  Expected: {example.reference}" if example.reference else f"  {example.reason}"))


def _one_line(text: str) -> str:
    flat = text[: 2 * _WIDTH].replace("\n", "⏎").replace("\t", " ")
    return flat if cell_len(flat) <= _WIDTH else f"{set_cell_size(flat, _WIDTH - 1)}…"


def _next_command(report: Report, folder: str) -> str:
    decided, spec = report.recommendation, report.manifest.spec
    leader = next(eval_set for eval_set in report.manifest.sets if eval_set.name == decided.leader)
    if decided.outcome == "unfinished":
        return "give the same command again, which goes on from here."
    if (
        decided.outcome in ("unasked", "unlearned")
        and not (spec.tune or spec.checkpoints)
        and spec.data
        and leader.uses_model
    ):
        stated = spec.model_dump(
            include={"model", "endpoint", "prompt_field", "encoding", "split", "train"}, exclude_none=True
        )
        flags = "".join(f" {as_flag(name, value)}" for name, value in stated.items())
        data, out = shlex.quote(str(spec.data)), shlex.quote(f"{folder}-tuned")
        return f"let a search find the prompt: {program()} tune {data}{flags} --out {out}"
    if (
        decided.may_ship
        and decided.mean != 0
        and not (decided.doubts or decided.is_gone or leader.replies or leader.server)
    ):
        return f"{program()} export {shlex.quote(folder)} --out exported --verify"
    return f"read the replies side by side: {program()} report {shlex.quote(folder)}"
