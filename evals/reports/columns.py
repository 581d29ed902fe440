"""The summary table as people read it."""

from typing import Any, NamedTuple

import pandas as pd

from evals.scorers.json_records import FIELDS
from evals.types.records import Manifest


class Column(NamedTuple):
    title: str
    meaning: str
    style: str = "{:.3f}"
    is_detail: bool = False  # the short table leaves it out


_SHARE = "{:.0%}"
_INTERVAL = "95% interval"
_COLUMNS = {
    "interval": Column(_INTERVAL, "Where the score on more prompts of this kind would probably lie"),
    "prompts": Column("prompts", "How many have a score", "{:,}"),
    "clusters": Column("clusters", "Groups of prompts with one input, passage or parent. Each counts once.", "{:,}"),
    "macro_f1": Column("macro-F1", "The score with all classes weighed alike, however rare"),
    "majority": Column("majority baseline", "The score of always naming the most common class", is_detail=True),
    "list_precision": Column(
        "list_precision", "Of the items that replies list, the share that is wanted", is_detail=True
    ),
    "list_recall": Column("list_recall", "Of the items that are wanted, the share that replies list", is_detail=True),
    "list_f1": Column("list_f1", "The balance of listing all wanted items and no others"),
    "made_up_fields": Column("made-up fields", "Replies with a field that their reference lacks", _SHARE),
    "mean_absolute_error": Column("mean error", "How far a reply's number is from the reference's, on average"),
    "spearman": Column("Spearman", "How alike the replies and the references rank the rows, from -1 to 1"),
    "nulls_missed": Column(
        "nulls missed", "Replies with a value where the reference has null", "{:.0f}", is_detail=True
    ),
    "nulls_made_up": Column(
        "nulls made up", "Replies with null where the reference has a value", "{:.0f}", is_detail=True
    ),
    "seconds": Column("seconds", "That a reply took, while others shared the machine", "{:.2f}", is_detail=True),
    "perplexity": Column("perplexity", "The loss as a number of equally likely tokens", is_detail=True),
    "step": Column("step", "Of the training", "{:.0f}", is_detail=True),
    "training_loss": Column("training loss", "The last that the trainer logged"),
    "general": Column("general set", "The share of 200 general questions that it still answers rightly"),
    "drift": Column("drift", "How far its token probabilities are from the base's, in nats a token"),
    "cut_off": Column("cut off", "Replies that hit the token limit", _SHARE),
    "still_thinking": Column("cut off while thinking", "Replies that hit the limit before their answer", _SHARE),
    "empty": Column("empty", "Replies without any text", _SHARE),
    "looping": Column("looping", "Replies that repeat themselves", _SHARE),
    "leaking": Column("leaking", "Replies that write the marks of another turn", _SHARE),
    "unclear": Column("unclear", "Replies whose answer could not be read. They score 0.", _SHARE),
    "errors": Column("errors", "Outputs that failed, which no score counts", "{:,}"),
    "diversity": Column("diversity", "How much the repeats of one prompt differ, from 0 to 1", is_detail=True),
    "mean_logprob": Column("logprob", "The mean log-probability of a reply's tokens", "{:.2f}", is_detail=True),
    "prompt_tokens": Column("prompt tokens", "In a prompt, on average", "{:.0f}", is_detail=True),
    "new_tokens": Column("tokens", "In a reply, on average", "{:.0f}", is_detail=True),
    "tokens_per_second": Column("tokens/s", "Of one reply, while others shared the machine", "{:.1f}", is_detail=True),
    "weights_mb": Column("weights, MB", "The memory that the weights take", "{:,.0f}", is_detail=True),
    "median_seconds": Column("median seconds", "Of a request that is sent alone"),
    "p95_seconds": Column("95th percentile", "Of the seconds of a request that is sent alone", is_detail=True),
}
_OF_FIELDS = ("mean_absolute_error", "nulls_missed", "nulls_made_up")
_SCORES = {
    "class": "The share of replies that pick the right class or option",
    "match": "The share of replies that give the reference's answer",
    "distance": "How near a reply's number is to the reference's: 1 is exact, and 0 is off by the whole scale",
    "meaning": "The share of replies in which a model finds the same meaning",
    "overlap": "How many words a reply shares with its reference, from 0 to 1",
    "check": "The share of replies that pass this check",
    "faults": "The share of replies that are not cut off, empty, looping or leaking",
    "likelihood": "How unlikely the model finds the references. Lower is better.",
    "judgement": "How sure a judge is that a reply meets the rubric",
    "preference": "How often a judge prefers a reply to the first set's",
    "unknown": "The mean of your own scorer",
}


_OWN_MEANINGS = {
    "json_record": "The share of records with every field right",
    "json_fields": "The share of a record's fields that are right, on average",
    "json": "The share of replies that are valid JSON",
    "labels": "The balance of naming all wanted classes and no others, from 0 to 1",
    "sql": "The share of queries that are the reference's, or give its rows",
    "chrf": "How many runs of letters a reply shares with its reference, from 0 to 1",
    "grounded": "The share of a reply's sentences that follow from its context",
    "meaning": "How much of the reference a model finds in a reply, from 0 to 1",
}


def meaning_of(score: str, manifest: Manifest) -> str:
    if not (info := manifest.scores.get(score)):
        return _column(score).meaning
    if info.field:
        return f"The share of records with the field {info.field} right"
    return _SCORES[info.evidence] if info.evidence == "unknown" else _OWN_MEANINGS.get(score, _SCORES[info.evidence])


def _column(name: str) -> Column:
    """Describe a column. A measure of one field has that field's score before its name."""
    score, _, measure = name.rpartition(".")
    if measure in _OF_FIELDS and score:
        return _COLUMNS[measure]._replace(title=f"{score.partition('.')[2]}: {_COLUMNS[measure].title}", is_detail=True)
    return _COLUMNS.get(name, Column(name, "", is_detail=name.startswith(f"{FIELDS}.")))


def readable(summary: pd.DataFrame, score: str, *, is_short: bool = False) -> pd.DataFrame:
    """The summary as text, with the interval beside its mean. A column that is all 0 or n/a is left out."""
    columns = {
        name: _column(name)
        for name, values in summary.items()
        if name in ("mean", "low", "high") or values.fillna(0).any()
    }
    text = pd.DataFrame(
        {
            name: ["n/a" if pd.isna(value) else column.style.format(value) for value in summary[name]]
            for name, column in columns.items()
            if not (is_short and column.is_detail)
        },
        index=summary.index,
    )
    text.insert(1, _INTERVAL, (text.pop("low") + " to " + text.pop("high")).replace("n/a to n/a", "n/a"))
    return text.rename(columns={name: column.title for name, column in columns.items()} | {"mean": score})


def meanings(manifest: Manifest) -> dict[str, str]:
    """Explain the columns of `readable`, by their titles."""
    known = {key: column.meaning for name, column in _COLUMNS.items() for key in (name, column.title)}
    known |= {f"pass@{k}": f"The chance that one of {k} tries passes" for k in (5, 10, 100, manifest.spec.repeats)}
    of_fields = (
        _column(f"{name}.{measure}") for name, info in manifest.scores.items() if info.field for measure in _OF_FIELDS
    )
    known |= {column.title: column.meaning for column in of_fields}
    return known | {name: meaning_of(name, manifest) for name in manifest.scores}


def tuned_parts(parts: list[dict[str, Any]]) -> pd.DataFrame:
    """Show what each part of a search's prompt adds to the score on the searched rows."""
    rows = [(f"{part['without']:.3f}", f"{part['with'] - part['without']:+.3f}") for part in parts]
    return pd.DataFrame(rows, [part["part"] for part in parts], ["score without it", "it adds"])
