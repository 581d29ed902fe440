"""A run folder as tables."""

import copy
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import Literal

import pandas as pd
from rapidfuzz.distance import Indel

from evals.analysis.statistics import estimate, pass_at
from evals.datasets.text import display_name
from evals.scorers.aggregates import AGGREGATES, Aggregate, Breakdown
from evals.scorers.faults import FAULTS
from evals.scorers.matching import words
from evals.scorers.types import Score
from evals.store.folder import RunFolder
from evals.store.migration import inferred_state
from evals.types.cases import Case
from evals.types.outputs import Output, scores_digest
from evals.types.records import TUNED, Checkpoint, Evidence, RunSet, RunState
from handler_core.errors import HandlerError, RequestError
from handler_core.prompts.fields import as_text
from handler_core.wording import Wording, as_key, list_names

_MAX_SLICES = 100
_MAX_WARNINGS = 10
_OPEN_PHASES = {
    "search": "Its search has not ended.",
    "forgetting": "The general set is not done.",
    "scoring": "Its replies are not all scored.",
}

Show = Literal["all", "disagreements", "failures", "worse"]


class Results:
    def __init__(self, folder: RunFolder, wording: Wording = as_key) -> None:
        """`wording` is how the reader would give an option, which hints follow."""
        self.folder, self.wording = folder, wording
        self.name = display_name(folder.path.resolve())
        self.manifest = folder.manifest()
        self.cases = {case.id: case for case in folder.cases()}
        self.set_names = [eval_set.name for eval_set in self.manifest.sets]
        self.scores = self.manifest.scores
        case_places = {id: at for at, id in enumerate(self.cases)}
        set_places = {name: at for at, name in enumerate(self.set_names)}
        keys = {id: case.key for id, case in self.cases.items()}
        current = (
            output
            for output in folder.outputs()
            if output.set in set_places and output.belongs_to(keys.get(output.case_id))
        )
        self.outputs = sorted(
            current, key=lambda output: (case_places[output.case_id], set_places[output.set], output.repeat)
        )
        self._is_slice = False
        self._tables: dict[str, pd.DataFrame] = {}

    def set_named(self, name: str | None) -> RunSet:
        if name and name not in self.set_names:
            raise RequestError(f"{self.name} has no set {name!r}; it has {', '.join(self.set_names)}")
        return self.manifest.sets[self.set_names.index(name) if name else 0]

    def score_named(self, name: str | None) -> str:
        if name and name not in self.scores:
            raise RequestError(f"{self.name} has no score {name!r}; it has {', '.join(self.scores)}")
        return name or next(iter(self.scores))

    def score_by(self, evidence: Evidence) -> str | None:
        """The first score that is evidence of this kind."""
        return next((name for name, info in self.scores.items() if info.evidence == evidence), None)

    def raise_if_all_failed(self) -> None:
        if self.outputs and all(output.error for output in self.outputs):
            raise HandlerError(f"Every output failed. The first: {self.outputs[0].error}")

    def as_sent(self, case_id: str, set_name: str | None = None) -> Case:
        return self.cases[case_id].under(self.set_named(set_name).recipe)

    def slices(self, column: str) -> dict[str, "Results"]:
        """The run for each value of a column. A row with a list there counts for each of its items."""
        if not any(case.column(column) is not None for case in self.cases.values()):
            names = list_names({name: None for case in self.cases.values() for name in case.columns})
            advice = "Run it again to add them: nothing is generated twice" if names == "none" else f"It has {names}"
            raise RequestError(f"{self.name} has no column {column!r}. {advice}.")
        ids: dict[str, list[str]] = defaultdict(list)
        for case in self.cases.values():
            value = case.column(column)
            for label in {
                as_text(entry).strip() for entry in (value if isinstance(value, list) and value else [value])
            }:
                ids[label or "(none)"].append(case.id)
        if len(ids) > _MAX_SLICES:
            raise RequestError(f"has {len(ids):,} different values, and at most {_MAX_SLICES} make slices", column)
        return {label: self.only(ids[label]) for label in sorted(ids, key=lambda label: (-len(ids[label]), label))}

    def only(self, case_ids: list[str]) -> "Results":
        part = copy.copy(self)
        for name in ("by_case", "by_set", "problems", "warnings", "texts", "_health"):
            vars(part).pop(name, None)
        part.cases = {id: self.cases[id] for id in case_ids}
        part.outputs = [output for id in case_ids for output in self.by_case.get(id, ())]
        part._tables, part._is_slice = {}, True
        return part

    @cached_property
    def by_case(self) -> dict[str, list[Output]]:
        grouped = defaultdict(list)
        for output in self.outputs:
            grouped[output.case_id].append(output)
        return dict(grouped)

    @cached_property
    def by_set(self) -> dict[str, list[Output]]:
        grouped: dict[str, list[Output]] = {name: [] for name in self.set_names}
        for output in self.outputs:
            grouped[output.set].append(output)
        return grouped

    def sign(self, score: str) -> int:
        """Times this, a higher score is better."""
        return self.scores[score].sign

    @property
    def notes(self) -> list[str]:
        return [*filter(None, [self.tuning_conclusion]), *self.remarks]

    @property
    def remarks(self) -> list[str]:
        notes = [note.worded(self.wording) for note in self.manifest.notes if not note.is_finding]
        return [*notes, *self.problems, *self.warnings]

    @cached_property
    def tuning_conclusion(self) -> str:
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            if TUNED in self.set_names and self.is_finished:
                record, scores = json.loads(self.folder.tuning_file.read_bytes()), self.scores_digest
                return str(record["conclusion"]) if record.get("scores_digest", scores) == scores else ""
        return ""

    @property
    def scores_digest(self) -> str:
        return scores_digest(self.outputs, self.score_named(None))

    @property
    def looks(self) -> int:
        """How often the run may have looked at its scores before it stopped."""
        return self.manifest.sequential.max_looks if self.manifest.sequential else 1

    def planned(self, name: str) -> int:
        sequential = self.manifest.sequential
        if sequential and self._is_slice:
            return len(self.by_set[name])
        return (sequential.prompts.get(name, 0) if sequential else len(self.cases)) * self.manifest.repeats

    @cached_property
    def state(self) -> RunState:
        """As the folder records it. Generation is open again if outputs have gone since."""
        state = self.manifest.state or inferred_state(self.manifest, self.outputs)
        if len(self.outputs) < sum(map(self.planned, self.set_names)):
            return state.model_copy(update={"phases": state.phases | {"generation": False}})
        return state

    @property
    def is_finished(self) -> bool:
        return not self.state.open_phases

    @property
    def what_is_left(self) -> str:
        """Of a run that is not finished."""
        outputs = f"{len(self.outputs):,} of {sum(map(self.planned, self.set_names)):,} outputs are done."
        return _OPEN_PHASES.get(self.state.open_phases[0], outputs)

    @cached_property
    def texts(self) -> pd.DataFrame:
        """Prompts by sets: a hash of all that was written."""
        written: dict[str, dict[str, str]] = {name: {} for name in self.set_names}
        for output in self.outputs:
            if not output.error:
                hashes = written[output.set]
                hashes[output.case_id] = str(hash((hashes.get(output.case_id), *(turn.text for turn in output.turns))))
        return pd.DataFrame(written, index=list(self.cases), dtype=object)

    @cached_property
    def warnings(self) -> list[str]:
        counts = Counter(warning for output in self.outputs for warning in set(output.warnings))
        return [
            f"{count:,} of {len(self.outputs):,} outputs: {text}" for text, count in counts.most_common(_MAX_WARNINGS)
        ]

    @cached_property
    def problems(self) -> list[str]:
        notes = []
        if self.state.reason:
            notes.append(f"The run failed. {self.state.reason.worded(self.wording)}")
        if not self.is_finished:
            bias = (
                " Short replies finish first, so these scores are biased, and the order of the sets may still change."
            )
            is_biased = self.state.open_phases[0] == "generation"
            notes.append(f"The run is not finished. {self.what_is_left}{bias if is_biased else ''}")
        for outcome, field in {"failed, and count in no score": "error", "could not be scored": "score_error"}.items():
            if failed := [output for output in self.outputs if getattr(output, field)]:
                notes.append(
                    f"{len(failed):,} outputs {outcome}. Case {failed[0].case_id}: {getattr(failed[0], field)}"
                )
        deciding = self.score_named(None)
        scorable = (output for output in self.outputs if not (output.error or output.score_error))
        unscored = [output.case_id for output in scorable if deciding not in output.scores]
        if unscored and not self.scores[deciding].loads_model:
            notes.append(
                f"{len(set(unscored)):,} of {len(self.cases):,} prompts count in no mean of {deciding}, since it has "
                f"nothing to check them against. The first is case {unscored[0]}."
            )
        if thinking := sum(output.turns[-1].is_unfinished for output in self.outputs):
            notes.append(f"{thinking:,} replies were cut off while thinking, and score 0. Raise max_new_tokens.")
        return notes

    def per_case(self, score: str) -> pd.DataFrame:
        """Prompts by sets: the mean over repeats, or NaN where there is no score."""
        if score not in self._tables:
            means = self._scores(score).groupby(["case_id", "set"])["value"].mean().unstack()
            self._tables[score] = means.reindex(index=list(self.cases), columns=self.set_names).astype(float)
        return self._tables[score]

    def matrix(self, score: str, show: Show = "all", baseline: str | None = None) -> pd.DataFrame:
        table = self.per_case(score)
        if show == "worse":
            losses = -self.sign(score) * table.sub(table[self.set_named(baseline).name], axis=0)
            return table[losses.max(axis=1) > 1e-9]
        if show == "disagreements":
            return table[table.max(axis=1) - table.min(axis=1) > 1e-9]
        if show == "failures":
            failed = {
                output.case_id
                for output in self.outputs
                if output.error or output.faults or (self.sign(score) > 0 and output.scores.get(score) == 0)
            }
            return table[table.index.isin(failed)]
        return table

    def summary(self, score: str) -> pd.DataFrame:
        """One row a set. `mean`, `low` and `high` are of `score`."""
        intervals = {
            name: estimate(values.dropna(), is_share=self.sign(score) > 0)
            for name, values in self.per_case(score).items()
        }
        summary = pd.DataFrame([vars(interval) for interval in intervals.values()], index=self.set_names)
        summary = summary.rename(columns={"count": "prompts"}).join(self._pass_rates(score))
        for other, info in self.scores.items():
            if other != score and info.evidence != "faults":
                summary[other if other not in summary else f"{other} score"] = self.per_case(other).mean()
        for aggregate, by_set in self._aggregates():
            summary = _joined(summary, {name: aggregate.metrics(scores) for name, scores in by_set.items() if scores})
        checkpoints = {eval_set.name: eval_set.checkpoint for eval_set in self.manifest.sets}
        summary = _joined(
            summary, {name: _measures(checkpoint) for name, checkpoint in checkpoints.items() if checkpoint}
        )
        return _joined(summary, self._health)

    def breakdowns(self) -> list[Breakdown]:
        return [table for aggregate, by_set in self._aggregates() for table in aggregate.breakdowns(by_set)]

    def _aggregates(self) -> Iterator[tuple[Aggregate, dict[str, list[Score]]]]:
        """Those that the run's scorers declare, each with its scores by set."""
        for score, info in self.scores.items():
            if info.aggregate:
                by_set = {
                    name: [
                        Score(output.scores[score], detail=output.details.get(score))
                        for output in outputs
                        if score in output.scores
                    ]
                    for name, outputs in self.by_set.items()
                }
                yield AGGREGATES[info.aggregate], by_set

    def _scores(self, score: str) -> pd.DataFrame:
        rows = [(output.case_id, output.set, output.scores[score]) for output in self.outputs if score in output.scores]
        return pd.DataFrame(rows, columns=["case_id", "set", "value"])

    def _pass_rates(self, score: str) -> pd.DataFrame:
        repeats, scores = self.manifest.repeats, self._scores(score)
        rates = pd.DataFrame(index=self.set_names)
        if repeats > 1 and len(scores) and scores["value"].isin((0, 1)).all():
            counts = scores.groupby(["set", "case_id"])["value"].agg(["count", "sum"]).astype(int)
            for k in sorted({k for k in (5, 10, 100) if k < repeats} | {repeats}):
                by_case = pd.Series([pass_at(k, tries, passes) for tries, passes in counts.to_numpy()], counts.index)
                rates[f"pass@{k}"] = by_case.groupby("set").mean()
        return rates

    @cached_property
    def _health(self) -> dict[str, dict[str, float]]:
        has_thinking = any("still_thinking" in output.faults for output in self.outputs)
        faults = [name for name in FAULTS if name != "still_thinking" or has_thinking]
        rows = {}
        for name, outputs in self.by_set.items():
            done, row = [output for output in outputs if not output.error], {}
            if self.score_by("faults"):  # otherwise no reply was wanted
                row = {fault: _mean([fault in output.faults for output in done]) for fault in faults}
                if self.manifest.repeats > 1:
                    repeats = [(one, other) for one, other in pairwise(done) if one.case_id == other.case_id]
                    row["diversity"] = _mean(
                        [Indel.normalized_distance(words(a.text), words(b.text)) for a, b in repeats]
                    )
                for field in ("mean_logprob", "new_tokens", "tokens_per_second"):
                    row[field] = _mean([getattr(output, field) for output in done])
            rows[name] = row | {"errors": len(outputs) - len(done)}
        return rows


def _measures(checkpoint: Checkpoint) -> dict[str, float]:
    measures = {"step": checkpoint.step, "training_loss": checkpoint.training_loss}
    if checkpoint.general:
        measures |= {"general": fmean(checkpoint.general), "drift": checkpoint.drift}
    return {name: math.nan if value is None else float(value) for name, value in measures.items()}


def _joined(summary: pd.DataFrame, by_set: dict[str, dict[str, float]]) -> pd.DataFrame:
    """A user's scorer may have the name of one of our measures."""
    measures = pd.DataFrame(by_set.values(), index=list(by_set))
    return summary.join(measures.rename(columns=lambda name: f"{name} (built in)" if name in summary else name))


def _mean(values: Sequence[float | None]) -> float:
    known = [value for value in values if value is not None]
    return fmean(known) if known else math.nan
