"""A run folder as tables."""

import copy
import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import Any, Literal

import numpy as np
import pandas as pd
from rapidfuzz.distance import Indel

from evals.analysis.breakdowns import label_measures
from evals.analysis.statistics import estimate, pass_at
from evals.datasets.text import display_name
from evals.scorers import CLEAN
from evals.scorers.faults import FAULTS
from evals.scorers.matching import words
from evals.store.folder import RunFolder
from evals.types.cases import Case
from evals.types.records import TUNED, Output, RunSet, scores_digest
from handler_core.errors import HandlerError, RequestError
from handler_core.prompts.fields import as_text
from handler_core.wording import list_names

_MAX_SLICES = 100
_MAX_WARNINGS = 10

Show = Literal["all", "disagreements", "failures", "worse"]


class Results:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.name = display_name(folder.path.resolve())
        self.manifest = folder.manifest()
        self.cases = {case.id: case for case in folder.cases()}
        self.set_names = [each.name for each in self.manifest.sets]
        case_places = {id: at for at, id in enumerate(self.cases)}
        set_places = {name: at for at, name in enumerate(self.set_names)}
        keys = {id: case.key for id, case in self.cases.items()}
        self.outputs = sorted(
            (each for each in folder.outputs() if each.set in set_places and each.belongs_to(keys.get(each.case_id))),
            key=lambda each: (case_places[each.case_id], set_places[each.set], each.repeat),
        )
        self._is_slice = False
        self._tables: dict[str, pd.DataFrame] = {}

    def set_named(self, name: str | None) -> RunSet:
        if name and name not in self.set_names:
            raise RequestError(f"{self.name} has no set {name!r}; it has {', '.join(self.set_names)}")
        return self.manifest.sets[self.set_names.index(name) if name else 0]

    def score_named(self, name: str | None) -> str:
        if name and name not in self.manifest.scorers:
            raise RequestError(f"{self.name} has no score {name!r}; it has {', '.join(self.manifest.scorers)}")
        return name or self.manifest.scorers[0]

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
            for label in {as_text(each).strip() for each in (value if isinstance(value, list) and value else [value])}:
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
        return -1 if score in self.manifest.lower_is_better else 1

    @property
    def notes(self) -> list[str]:
        return [*filter(None, [self.tuning_conclusion]), *self.manifest.notes, *self.problems, *self.warnings]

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
        return self.manifest.sequential.looks if self.manifest.sequential else 1

    def planned(self, name: str) -> int:
        sequential = self.manifest.sequential
        if sequential and self._is_slice:
            return len(self.by_set[name])
        return (sequential.prompts.get(name, 0) if sequential else len(self.cases)) * self.manifest.repeats

    @cached_property
    def is_finished(self) -> bool:
        manifest = self.manifest
        is_judged = not manifest.judged or all(
            each.error or each.score_error or manifest.judged[0] in each.scores or self._lacks_baseline(each)
            for each in self.outputs
        )
        has_ended = not manifest.sequential or bool(manifest.sequential.ending)
        is_tuned = not manifest.spec.get("tune") or TUNED in self.set_names
        return is_judged and has_ended and is_tuned and len(self.outputs) >= sum(map(self.planned, self.set_names))

    def _lacks_baseline(self, output: Output) -> bool:
        return any(each.error and each.set == self.set_names[0] for each in self.by_case[output.case_id])

    @cached_property
    def texts(self) -> pd.DataFrame:
        """Prompts by sets: a hash of all that was written."""
        written: dict[str, dict[str, str]] = {name: {} for name in self.set_names}
        for each in self.outputs:
            if not each.error:
                own = written[each.set]
                own[each.case_id] = str(hash((own.get(each.case_id), each.text, *each.earlier_texts)))
        return pd.DataFrame(written, index=list(self.cases), dtype=object)

    @cached_property
    def warnings(self) -> list[str]:
        counts = Counter(warning for output in self.outputs for warning in set(output.warnings))
        return [
            f"{count:,} of {len(self.outputs):,} outputs: {text}" for text, count in counts.most_common(_MAX_WARNINGS)
        ]

    @cached_property
    def problems(self) -> list[str]:
        planned, notes = sum(map(self.planned, self.set_names)), []
        if not self.is_finished:
            notes.append(
                f"The run is not finished: {len(self.outputs):,} of {planned:,} outputs are done. Short replies finish "
                "first, so these scores are biased, and the order of the sets may still change."
            )
        problems = {"failed, and count in no score": "error", "could not be scored": "score_error"}
        for wording, field in problems.items():
            if failed := [each for each in self.outputs if getattr(each, field)]:
                notes.append(
                    f"{len(failed):,} outputs {wording}. Case {failed[0].case_id}: {getattr(failed[0], field)}"
                )
        deciding = self.score_named(None)
        unscored = [
            each.case_id for each in self.outputs if not (each.error or each.score_error or deciding in each.scores)
        ]
        if unscored and deciding not in self.manifest.judged:
            notes.append(
                f"{len(set(unscored)):,} of {len(self.cases):,} prompts count in no mean of {deciding}, since it has "
                f"nothing to check them against. The first is case {unscored[0]}."
            )
        if thinking := sum("still_thinking" in each.faults for each in self.outputs):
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
                each.case_id
                for each in self.outputs
                if each.error or each.faults or (self.sign(score) > 0 and each.scores.get(score) == 0)
            }
            return table[table.index.isin(failed)]
        return table

    def summary(self, score: str) -> pd.DataFrame:
        """One row a set. `mean`, `low` and `high` are of `score`."""
        intervals = {
            name: estimate(values.dropna(), is_share=self.sign(score) > 0)
            for name, values in self.per_case(score).items()
        }
        summary = pd.DataFrame([vars(each) for each in intervals.values()], index=self.set_names)
        summary = summary.rename(columns={"count": "prompts"}).join(self._pass_rates(score))
        for other in self.manifest.scorers:
            if other not in (score, CLEAN):
                summary[other if other not in summary else f"{other} score"] = self.per_case(other).mean()
        if "loss" in self.manifest.lower_is_better:
            summary["perplexity"] = np.exp(self.per_case("loss").mean().clip(upper=80))
        if measured := {each.name: each.checkpoint for each in self.manifest.sets if each.checkpoint}:
            rows = {
                name: {
                    "step": each.step,
                    "training_loss": each.training_loss,
                    "general": _mean(each.general),
                    "drift": each.drift,
                }
                for name, each in measured.items()
            }
            summary = _joined(summary, pd.DataFrame.from_dict(rows, orient="index", dtype=float))
        return _joined(summary, self._health)

    def _scores(self, score: str) -> pd.DataFrame:
        rows = [(each.case_id, each.set, each.scores[score]) for each in self.outputs if score in each.scores]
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
    def _health(self) -> pd.DataFrame:
        rows: list[dict[str, Any]] = []
        faults = [
            name for name in FAULTS if name != "still_thinking" or any(name in each.faults for each in self.outputs)
        ]
        for outputs in self.by_set.values():
            done = [each for each in outputs if not each.error]
            if CLEAN not in self.manifest.scorers:  # no reply was wanted
                rows.append({"errors": len(outputs) - len(done)})
                continue
            row = label_measures(done) | {fault: _mean([fault in each.faults for each in done]) for fault in faults}
            if self.manifest.repeats > 1:
                repeats = [(one, other) for one, other in pairwise(done) if one.case_id == other.case_id]
                row["diversity"] = _mean([Indel.normalized_distance(words(a.text), words(b.text)) for a, b in repeats])
            for field in ("mean_logprob", "new_tokens", "tokens_per_second"):
                row[field] = _mean([getattr(each, field) for each in done])
            rows.append(row | {"errors": len(outputs) - len(done)})
        return pd.DataFrame(rows, index=self.set_names)


def _joined(summary: pd.DataFrame, measures: pd.DataFrame) -> pd.DataFrame:
    """A user's scorer may have the name of one of our measures."""
    return summary.join(measures.rename(columns=lambda name: f"{name} (built in)" if name in summary else name))


def _mean(values: Sequence[float | None]) -> float:
    known = [value for value in values if value is not None]
    return fmean(known) if known else math.nan


def readable(summary: pd.DataFrame, score: str) -> pd.DataFrame:
    """The summary as text, with the interval beside its mean."""
    styles = dict.fromkeys(FAULTS, "{:.0%}") | {"prompts": "{:,}", "errors": "{:,}", "mean_logprob": "{:.2f}"}
    styles |= {"step": "{:.0f}", "new_tokens": "{:.0f}", "tokens_per_second": "{:.1f}"}
    text = pd.DataFrame(
        {
            name: ["n/a" if pd.isna(value) else styles.get(name, "{:.3f}").format(value) for value in column]
            for name, column in summary.items()
        },
        index=summary.index,
    )
    text.insert(1, "95% interval", (text.pop("low") + " to " + text.pop("high")).replace("n/a to n/a", "n/a"))
    titles = {
        "mean": score,
        "training_loss": "training loss",
        "general": "general set",
        "cut_off": "cut off",
        "still_thinking": "cut off while thinking",
        "macro_f1": "macro-F1",
        "majority": "majority baseline",
        "mean_logprob": "logprob",
        "new_tokens": "tokens",
        "tokens_per_second": "tokens/s",
    }
    return text.drop(columns=[] if summary["errors"].any() else ["errors"]).rename(columns=titles)
