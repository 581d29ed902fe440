"""One row of figures for each set, and the scorers' own tables."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import numpy as np
import pandas as pd
from rapidfuzz.distance import Indel

from evals.runs.stored import StoredRun
from evals.scorers.aggregates import AGGREGATES, Aggregate, Breakdown
from evals.scorers.faults import FAULTS
from evals.scorers.matching import words
from evals.scorers.types import Score
from evals.statistics.intervals import estimate, pass_at
from evals.types.records import Checkpoint


def summary_of(run: StoredRun, score: str) -> pd.DataFrame:
    """Build the table with one row for each set. `mean`, `low` and `high` belong to `score`."""
    intervals = {
        name: run.counts(score, name).estimate()
        if score in run.metrics
        else estimate(values.dropna(), run.clusters[values.dropna().index], is_share=run.sign(score) > 0)
        for name, values in run.per_case(score).items()
    }
    summary = pd.DataFrame([vars(interval) for interval in intervals.values()], index=run.set_names)
    if summary["clusters"].equals(summary["count"]):
        del summary["clusters"]
    summary = summary.rename(columns={"count": "prompts"}).join(_pass_rates(run, score))
    for other, info in run.scores.items():
        if other != score and info.evidence != "faults":
            summary[other if other not in summary else f"{other} score"] = run.per_case(other).mean()
    summary = _joined(
        summary, pd.DataFrame({name: run.means(name) for name in run.metrics if name != score}).to_dict("index")
    )
    for of, aggregate, by_set in _aggregates(run):
        prefix = f"{of}." if of in run.field_scores else ""
        metrics = {name: aggregate.metrics(scores) for name, scores in by_set.items() if scores}
        summary = _joined(summary, {name: {prefix + key: own[key] for key in own} for name, own in metrics.items()})
    checkpoints = {eval_set.name: eval_set.checkpoint for eval_set in run.sets}
    summary = _joined(summary, {name: _measures(checkpoint) for name, checkpoint in checkpoints.items() if checkpoint})
    return _joined(summary, _health(run, score))


def breakdowns_of(run: StoredRun) -> list[Breakdown]:
    return [
        replace(table, title=f"{run.field_scores[of]}: {table.title}") if of in run.field_scores else table
        for of, aggregate, by_set in _aggregates(run)
        for table in aggregate.breakdowns(by_set)
    ]


def _aggregates(run: StoredRun) -> Iterator[tuple[str, Aggregate, dict[str, list[Score]]]]:
    """Yield each aggregate metric that the scorers declare, with its scores by set."""
    for score, info in run.scores.items():
        if info.aggregate:
            by_set = {
                name: [
                    Score(output.scores[score], detail=output.details.get(score))
                    for output in outputs
                    if score in output.scores
                ]
                for name, outputs in run.by_set.items()
            }
            yield score, AGGREGATES[info.aggregate], by_set


def _scores(run: StoredRun, score: str) -> pd.DataFrame:
    rows = [(output.case_id, output.set, output.scores[score]) for output in run.outputs if score in output.scores]
    return pd.DataFrame(rows, columns=["case_id", "set", "value"])


def _pass_rates(run: StoredRun, score: str) -> pd.DataFrame:
    repeats, scores = run.spec.repeats, _scores(run, score)
    rates = pd.DataFrame(index=run.set_names)
    if repeats > 1 and len(scores) and scores["value"].isin((0, 1)).all():
        counts = scores.groupby(["set", "case_id"])["value"].agg(["count", "sum"]).astype(int)
        for k in sorted({k for k in (5, 10, 100) if k < repeats} | {repeats}):
            by_case = pd.Series([pass_at(k, tries, passes) for tries, passes in counts.to_numpy()], counts.index)
            rates[f"pass@{k}"] = by_case.groupby("set").mean()
    return rates


def _health(run: StoredRun, score: str) -> dict[str, dict[str, float]]:
    has_thinking = any("still_thinking" in output.faults for output in run.outputs)
    faults = [name for name in FAULTS if name != "still_thinking" or has_thinking]
    rows = {}
    for name, all_outputs in run.by_set.items():
        outputs = [output for output in all_outputs if output.case_id not in run.searched]  # as the scores count them
        done, row = [output for output in outputs if not output.error], {}
        if run.score_by("faults"):  # otherwise no reply was wanted
            row = {fault: _mean([fault in output.faults for output in done]) for fault in faults}
            if run.spec.repeats > 1:
                repeats = [(one, other) for one, other in pairwise(done) if one.case_id == other.case_id]
                row["diversity"] = _mean([Indel.normalized_distance(words(a.text), words(b.text)) for a, b in repeats])
            row["seconds"] = _mean(
                [output.new_tokens / output.tokens_per_second for output in done if output.tokens_per_second]
            )
            for field in ("mean_logprob", "prompt_tokens", "new_tokens", "tokens_per_second"):
                row[field] = _mean([getattr(output, field) for output in done])
        eval_set = run.set_named(name)
        if eval_set.info and eval_set.info.weight_bytes:
            row["weights_mb"] = eval_set.info.weight_bytes / 1e6
        if seconds := eval_set.seconds_alone:
            row |= {"median_seconds": float(np.median(seconds)), "p95_seconds": float(np.quantile(seconds, 0.95))}
        if run.unclear_count:
            row["unclear"] = _mean([run.of_rows(score) in output.unclear for output in done])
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
