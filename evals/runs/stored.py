"""A run as its folder holds it. Every question about a run is answered here."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

import pandas as pd

from evals.datasets.clusters import clusters_of
from evals.datasets.paths import value_at
from evals.datasets.text import display_name
from evals.scorers import registry, runs_code
from evals.scorers.aggregates import AGGREGATES, Counts
from evals.scorers.types import Score, TurnScorer
from evals.statistics.bootstrap import RowCounts
from evals.store.folder import RunFolder
from evals.types.cases import Case
from evals.types.outputs import Output
from evals.types.records import TUNED, Evidence, RunSet, RunState, Tuning, decisions
from handler_core.errors import HandlerError, RequestError
from handler_core.prompts.fields import as_text, fields_in
from handler_core.wording import list_names

_MAX_SLICES = 100
_OPEN_PHASES = {
    "search": "Its search has not ended.",
    "forgetting": "The general set is not done.",
    "scoring": "Its replies are not all scored.",
}

Show = Literal["all", "disagreements", "failures", "worse", "unclear", "untrained"]


class StoredRun:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.name = folder, display_name(folder.path.resolve())
        self.manifest = folder.manifest()
        self.spec, self.sets, self.scores = self.manifest.spec, self.manifest.sets, self.manifest.scores
        self.set_names = [eval_set.name for eval_set in self.sets]
        self.cases = {case.id: case for case in folder.cases()}
        self._is_slice = False
        self._tables: dict[str, pd.DataFrame] = {}

    @cached_property
    def outputs(self) -> list[Output]:
        """Return the outputs of the run's current sets and cases, in their order."""
        places = {id: (at, case.fingerprint) for at, (id, case) in enumerate(self.cases.items())}
        set_places = {name: at for at, name in enumerate(self.set_names)}
        current = (
            output
            for output in self.folder.outputs()
            if output.set in set_places
            and output.case_id in places
            and output.case_key in ("", places[output.case_id][1])
        )
        return sorted(current, key=lambda output: (places[output.case_id], set_places[output.set], output.repeat))

    @cached_property
    def all_cases(self) -> list[Case]:
        """The cases, with those that a tuning searched on."""
        return self.folder.cases(with_searched=True) if self.spec.tune else [*self.cases.values()]

    @property
    def all_cases_file(self) -> Path:
        has_searched = self.spec.tune and self.folder.tuning_cases_file.exists()
        return self.folder.tuning_cases_file if has_searched else self.folder.cases_file

    @cached_property
    def reviewed(self) -> list[str]:
        """The cases that a person has decided on, the newest last."""
        return [*decisions([*self.cases.values()], self.folder.reviews())]

    @cached_property
    def clusters(self) -> pd.Series:
        return pd.Series(clusters_of([*self.cases.values()], self.sets, self.spec.cluster))

    @property
    def is_from_training(self) -> bool:
        """Whether the callback made it."""
        return any(eval_set.checkpoint and eval_set.checkpoint.in_training for eval_set in self.sets)

    @property
    def scorer_specs(self) -> list[str]:
        """The scorers as they were named. A folder may come from anyone, so one that runs code is left incomplete."""
        return [f"{spec}:" if runs_code(spec) else spec for spec in map(str, self.spec.scorers)]

    def plain_scorer(self, score: str, *, may_be_slow: bool = False) -> TurnScorer | None:
        """Rebuild a score's scorer, unless it needs a model or runs code. A slow one starts a process."""
        is_plain = self.scores[score].evidence in ("class", "match", "distance", "overlap", "check")
        if not is_plain or (score in registry.START_PROCESSES and not may_be_slow):
            return None
        spec = next((spec for spec in self.scorer_specs if spec.partition(":")[0] == score), score)
        with suppress(HandlerError):
            scorer = registry.load(spec, [*self.cases.values()], self.manifest.mapping.classes)
            return scorer if isinstance(scorer, TurnScorer) and not scorer.continuations else None
        return None

    def set_named(self, name: str | None) -> RunSet:
        if name and name not in self.set_names:
            raise RequestError(f"{self.name} has no set {name!r}; it has {', '.join(self.set_names)}")
        return self.manifest.sets[self.set_names.index(name) if name else 0]

    def score_named(self, name: str | None) -> str:
        if name and name not in (known := [*self.scores, *self.metrics]):
            raise RequestError(f"{self.name} has no score {name!r}; it has {', '.join(known)}")
        return name or (self.spec.score if self.spec.score in (*self.scores, *self.metrics) else None) or self.deciding

    @property
    def deciding(self) -> str:
        """The first scorer's score, by which the run stopped or searched."""
        return next(iter(self.scores))

    @cached_property
    def metrics(self) -> dict[str, str]:
        """The metrics of all rows that can decide too, each to the score that it is made of."""
        found: dict[str, str] = {}
        for score, info in reversed(self.scores.items()):
            aggregate = AGGREGATES.get(info.aggregate)
            details = (Score(0, detail=output.details.get(score)) for output in self.outputs)
            if aggregate and aggregate.deciding and any(map(aggregate.counts, details)):
                found |= {name: score for name in aggregate.deciding if name not in self.scores}
        return found

    def of_rows(self, score: str) -> str:
        """The score that each row has: this one, or the one that this metric is made of."""
        return self.metrics.get(score, score)

    @cached_property
    def unclear_count(self) -> int:
        return sum(bool(output.unclear) for output in self.outputs)

    def score_by(self, evidence: Evidence) -> str | None:
        """The first score that is evidence of this kind."""
        return next((name for name, info in self.scores.items() if info.evidence == evidence), None)

    def raise_if_all_failed(self) -> None:
        if self.outputs and all(output.error for output in self.outputs):
            raise HandlerError(f"Every output failed. The first: {self.outputs[0].error}")
        errors = [output.score_error for output in self.outputs if output.score_error]
        if errors and not any(self.deciding in output.scores for output in self.outputs):
            raise HandlerError(f"No output could be scored, and the replies are kept. The first: {errors[0]}")

    def as_sent(self, case_id: str, set_name: str | None = None) -> Case:
        return self.cases[case_id].under(self.set_named(set_name).recipe)

    def headline(self, case_id: str) -> str:
        """The row's own text. Where every set sent other columns in its place, those."""
        case = self.cases[case_id]
        sent = [as_text(value) for name in self._sent_columns if (value := case.column(name)) is not None]
        return " · ".join(sent) if sent and case.question not in sent else case.headline

    @cached_property
    def _sent_columns(self) -> list[str]:
        templates = [eval_set.template or "" for eval_set in self.manifest.sets]
        return fields_in("\n".join(templates)) if all(templates) else []

    def slices(self, column: str) -> dict[str, "StoredRun"]:
        """The run for each value of a column."""
        if not any(value_at(case.columns, column) is not None for case in self.cases.values()):
            names = list_names({name: None for case in self.cases.values() for name in case.columns})
            advice = "Run it again to add them: nothing is generated twice" if names == "none" else f"It has {names}"
            raise RequestError(f"{self.name} has no column {column!r}. {advice}.")
        ids: dict[str, list[str]] = defaultdict(list)
        for case in self.cases.values():
            for label in slice_labels(value_at(case.columns, column)):
                ids[label].append(case.id)
        if len(ids) > _MAX_SLICES:
            raise RequestError(f"has {len(ids):,} different values, and at most {_MAX_SLICES} make slices", column)
        return {label: self.only(ids[label]) for label in sorted(ids, key=lambda label: (-len(ids[label]), label))}

    @cached_property
    def slice_columns(self) -> list[str]:
        """The columns in which rows share values."""
        values: dict[str, set[str]] = defaultdict(set)
        for case in self.cases.values():
            for name, value in case.columns.items():
                if len(values[name]) <= _MAX_SLICES:
                    values[name] |= slice_labels(value)
        return [name for name, seen in values.items() if 1 < len(seen) < min(_MAX_SLICES, len(self.cases))]

    def only(self, case_ids: list[str]) -> "StoredRun":
        part = copy.copy(self)
        for name in ("by_case", "by_set", "unseen", "texts"):
            vars(part).pop(name, None)
        part.cases = {id: self.cases[id] for id in case_ids}
        part.outputs = [output for id in case_ids for output in self.by_case.get(id, ())]
        part.metrics, part.clusters = self.metrics, self.clusters
        part._tables, part._is_slice = {}, True
        return part

    @property
    def floor(self) -> RunSet | None:
        return next((eval_set for eval_set in self.sets if eval_set.is_floor), None)

    def without_floor(self) -> "StoredRun":
        """Return the run with only the sets that the user compares. A floor that is the baseline is one of them."""
        if not self.floor or self.floor is self.sets[0]:
            return self
        part = self.only([*self.cases])
        part.sets = [eval_set for eval_set in self.sets if not eval_set.is_floor]
        part.manifest = self.manifest.model_copy(update={"sets": part.sets})
        part.set_names = [eval_set.name for eval_set in part.sets]
        part.outputs = [output for output in self.outputs if output.set != self.floor.name]
        part._is_slice = self._is_slice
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
        """Return the factor that makes a higher score the better one."""
        return self.scores[self.of_rows(score)].sign

    @cached_property
    def tuning(self) -> Tuning | None:
        """The record of the search that found the set `tuned`, once that is confirmed."""
        return self.folder.tuning() if self.spec.tune and TUNED in self.set_names and self.is_finished else None

    @property
    def max_looks(self) -> int:
        """Count how often the run may have looked at its scores before it stopped."""
        return self.manifest.sequential.max_looks if self.manifest.sequential else 1

    def planned(self, name: str) -> int:
        sequential = self.manifest.sequential
        if sequential and self._is_slice:
            return len(self.by_set[name])
        return (sequential.prompts.get(name, 0) if sequential else len(self.cases)) * self.spec.repeats

    @cached_property
    def state(self) -> RunState:
        """Return the recorded state, with generation open again if outputs have gone since."""
        state = self.manifest.state
        if len(self.outputs) < sum(map(self.planned, self.set_names)):
            return state.model_copy(update={"phases": state.phases | {"generation": False}})
        return state

    @property
    def is_finished(self) -> bool:
        return not self.state.open_phases

    @property
    def what_is_left(self) -> str:
        """Say what an unfinished run still has to do."""
        outputs = f"{len(self.outputs):,} of {sum(map(self.planned, self.set_names)):,} outputs are done."
        return _OPEN_PHASES.get(self.state.open_phases[0], outputs)

    @cached_property
    def texts(self) -> pd.DataFrame:
        """Return a hash of what each set wrote for each prompt."""
        written: dict[str, dict[str, str]] = {name: {} for name in self.set_names}
        for output in self.outputs:
            if not output.error:
                hashes = written[output.set]
                hashes[output.case_id] = str(hash((hashes.get(output.case_id), *(turn.text for turn in output.turns))))
        return pd.DataFrame(written, index=list(self.cases), dtype=object)

    def per_case(self, score: str) -> pd.DataFrame:
        """Return each prompt's mean score by set. It is NaN where there is none, or a search saw the row."""
        table = self.all_scores(score)
        return table.mask(pd.Series(table.index.isin(self.searched), table.index), axis=0) if self.searched else table

    @cached_property
    def searched(self) -> frozenset[str]:
        return frozenset(id for id, how in self.manifest.train_overlap.items() if how == "searched")

    @cached_property
    def unseen(self) -> pd.Index:
        """The cases that no model was trained on and no search saw. Only they can show anything."""
        return pd.Index([id for id in self.cases if id not in self.manifest.train_overlap])

    def all_scores(self, score: str) -> pd.DataFrame:
        if (score := self.of_rows(score)) not in self._tables:
            scored = (output for output in self.outputs if score in output.scores)
            self._tables[score] = self._table([(output.case_id, output.set, output.scores[score]) for output in scored])
        return self._tables[score]

    @property
    def asked(self) -> list[str]:
        """The cases, without those that a run until sure never needed, or that wait for a search to end."""
        needs_all = not (self.manifest.sequential or "search" in self.state.open_phases)
        return [id for id in self.cases if id in self.by_case or needs_all]

    def matrix(self, score: str, show: Show = "all", baseline: str | None = None) -> pd.DataFrame:
        table, score = self.all_scores(score).loc[self.asked], self.of_rows(score)
        if show == "unclear":
            return table[self.share(lambda output: score in output.unclear).loc[table.index].max(axis=1) > 0]
        if show == "untrained":
            return table.drop(index=[*self.manifest.train_overlap], errors="ignore")
        if show == "worse":
            losses = -self.sign(score) * table.sub(table[self.set_named(baseline).name], axis=0)
            return table[losses.max(axis=1) > 1e-9]
        if show == "disagreements":
            return table[table.max(axis=1) - table.min(axis=1) > 1e-9]
        if show == "failures":
            wrong = self.share(lambda output: self.is_failure(output, score))
            return table[wrong.loc[table.index].max(axis=1) > 0]
        return table

    def is_failure(self, output: Output, score: str) -> bool:
        info = self.scores[score := self.of_rows(score)]
        return bool(output.error) or (info.sign > 0 and output.scores.get(score, 1) < info.passing)

    @cached_property
    def field_scores(self) -> dict[str, str]:
        """Map the score of each field of a JSON record to that field."""
        return {name: info.field for name, info in self.scores.items() if info.field}

    def means(self, score: str, ids: pd.Index | None = None) -> pd.Series:
        """Return each set's score, on all prompts or on these."""
        if score in self.metrics:
            return pd.Series({name: self.counts(score, name).value(ids) for name in self.set_names})
        return self.per_case(score).loc[slice(None) if ids is None else ids].mean()

    def counts(self, metric: str, name: str) -> RowCounts:
        score = self.metrics[metric]
        aggregate, rows = AGGREGATES[self.scores[score].aggregate], defaultdict[str, Counts](Counter)
        for output in self.by_set[name]:
            if score in output.scores and output.case_id not in self.searched:
                rows[output.case_id].update(aggregate.counts(Score(0, detail=output.details.get(score))))
        return RowCounts(aggregate.deciding[metric], dict(rows), self.clusters)

    def share(self, holds: Callable[[Output], object]) -> pd.DataFrame:
        """Return the share of repeats of which this holds, by prompt and set. It is NaN without an output."""
        return self._table([(output.case_id, output.set, float(bool(holds(output)))) for output in self.outputs])

    def failures(self, score: str) -> pd.DataFrame:
        """The `share` of outputs that lack this score because something failed."""
        score = self.of_rows(score)
        return self.share(lambda output: output.error or (output.score_error and score not in output.scores))

    def _table(self, values: list[tuple[str, str, float]]) -> pd.DataFrame:
        means = pd.DataFrame(values, columns=["case_id", "set", "value"]).groupby(["case_id", "set"])["value"].mean()
        return means.unstack().reindex(index=list(self.cases), columns=self.set_names).astype(float)


def slice_labels(value: object) -> set[str]:
    """A row with a list counts for each of its items."""
    return {as_text(entry).strip() or "(none)" for entry in (value if isinstance(value, list) and value else [value])}
