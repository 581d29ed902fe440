"""The checks that a set must pass before it is called the one to ship."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from evals.analysis.controls import weakness
from evals.analysis.findings import finding, unasked
from evals.analysis.regressions import field_losses, losses
from evals.analysis.verdicts import LEVEL, pairing
from evals.runs.stored import StoredRun
from evals.scorers.json_records import RECORD
from evals.statistics.intervals import paired
from evals.types.notes import Note
from handler_core.wording import Hint, counted, list_names


def doubts_about(
    run: StoredRun, score: str, name: str, beaten: list[str], baseline: str | None = None, margin: float = 0
) -> list[Note]:
    """`beaten` are the sets that this one is shown to beat. A finding on this set stands against shipping it."""
    return [
        *_weak_scorer(run, score, name, beaten),
        *_regression(run, score, name, baseline or run.set_names[0], margin),
        *_failures(run, score),
        *_unreadable(run, score, name, beaten),
    ]


def regression_between(
    old: StoredRun, new: StoredRun, score: str, baseline: str, name: str, margin: float
) -> Iterator[Note]:
    old_keys, new_keys = pairing(old, new)

    def before(of: str) -> pd.Series:
        return pd.Series(new_keys).map(old.per_case(of)[baseline].groupby(old_keys).mean())

    yield from _lost(new, score, name, old.name, {of: before(of) for of in (score, *old.scores)}, margin)


def _lost(
    run: StoredRun, score: str, name: str, baseline: str, before: dict[str, pd.Series], margin: float
) -> Iterator[Note]:
    """`before` has the baseline's scores. Beside the deciding one, each check of a reply's form counts."""
    sign = run.sign(score)
    if lost := losses(run, sign * run.per_case(score)[name], sign * before[score], margin):
        yield finding(
            "regression", name, f"{name} has lost against {baseline}: {lost}.", _closer_look(run, score, lost)
        )
    if lost := field_losses(run, name, before, margin):
        yield finding("regression", name, f"{name} has lost against {baseline}: {lost}.")
    checks = [other for other, info in run.scores.items() if info.evidence == "check" and other in before]
    for check in (check for check in checks if check != run.of_rows(score)):
        now = run.per_case(check)[name]
        change = paired(now, before[check].reindex(now.index), run.clusters[now.index])
        if change.mean < -margin and change.p * len(checks) < LEVEL:
            claim = (
                f"{name} has lost against {baseline}: {check} fell from {before[check].mean():.3f} to {now.mean():.3f}."
            )
            yield finding("regression", name, claim)


def _weak_scorer(run: StoredRun, score: str, name: str, beaten: list[str]) -> Iterator[Note]:
    is_overlap = run.scores[run.of_rows(score)].evidence == "overlap"
    rescore = ("rescore", str(run.folder.path))
    if weak := weakness(run, score, name):
        stricter = "meaning" if is_overlap else "label" if run.manifest.mapping.classes else "exact"
        stricter = RECORD if run.scores[run.of_rows(score)].aggregate == "fields" else stricter
        hint = Hint("Score it again", "scorers", (stricter,), command=rescore)
        hint = Hint("Have the replies judged", "judge") if score in (stricter, "assert", "regex") else hint
        yield finding("weak_scorer", name, weak, hint)
    elif run.sign(score) < 0 and (other := _with_other_tokens(run, name)):
        claim = f"{name} and {other} split the references into different tokens, so their {score} does not compare."
        yield finding("weak_scorer", name, claim, Hint("Score their replies", "scorers", ("auto",)))
    elif is_overlap and beaten:
        claim = f"{score} counts shared words, so a reply that says the opposite can beat a true paraphrase."
        yield finding("weak_scorer", name, claim, Hint("Check meaning", "scorers", ("meaning",), command=rescore))


def _regression(run: StoredRun, score: str, name: str, baseline: str, margin: float) -> Iterator[Note]:
    if name != baseline:
        yield from _lost(
            run,
            score,
            name,
            baseline,
            {of: run.per_case(of)[baseline] for of in (score, *run.scores)},
            margin,
        )


def _with_other_tokens(run: StoredRun, name: str) -> str:
    """Name a set whose model has another tokenizer, as the lengths of the same texts show."""

    def lengths(of: str) -> dict[tuple[str, str], int]:
        return {
            (output.case_id, key): count for output in run.by_set[of] for key, (_, count) in output.likelihoods.items()
        }

    own, info = lengths(name), run.set_named(name).info
    for other in run.sets:
        differences = {own[text] - count for text, count in lengths(other.name).items() if text in own}
        if info and other.info and info.model != other.info.model and len(differences) > 2:
            return other.name
    return ""


def _closer_look(run: StoredRun, score: str, lost: str) -> Hint | None:
    report = ("report", str(run.folder.path))
    if columns := [column for column in run.slice_columns if f"on {column} = " in lost]:
        return Hint("See each slice", "by", (columns[0],), command=report)
    if "macro_f1" in run.metrics and score != "macro_f1":
        return Hint("Weigh all classes alike", "score", ("macro_f1",), command=report)
    return None


def _failures(run: StoredRun, score: str) -> Iterator[Note]:
    failed = run.failures(score)
    for other in run.set_names:
        if (failed[other].gt(failed.min(axis=1)) if len(failed.columns) > 1 else failed[other] > 0).any():
            count = int((failed[other] > 0).sum())
            first = next(output for output in run.by_set[other] if output.error or output.score_error)
            cause = (first.error or first.score_error or "").rstrip(".")
            claim = (
                f"{other} failed on {counted(count, 'prompt')}, and its score leaves out what failed. "
                f"Case {first.case_id}: {cause}. Mend that, and run again."
            )
            yield finding("failures", other, claim)


def _unreadable(run: StoredRun, score: str, name: str, beaten: list[str]) -> Iterator[Note]:
    """Whether the verdict would change, had another set's unclear replies all meant the right answer."""
    if not run.unclear_count:
        return
    table = run.per_case(score)
    unclear = run.share(lambda output: run.of_rows(score) in output.unclear)
    at_best = (table + unclear).clip(upper=1)

    def would_beat(scores: pd.Series, others: pd.Series) -> bool:
        difference = paired(scores[run.unseen], others[run.unseen], run.clusters[run.unseen])
        return difference.mean > 0 and difference.p < LEVEL

    rivals = [other for other in run.set_names if other != name and unclear[other].any()]
    if run.tuning or run.set_named(name).checkpoint:  # their very aim is to replace a set that names no class
        rivals = [other for other in rivals if not unasked(run, run.set_named(other), run.of_rows(score))]
    changing = [
        other
        for other in rivals
        if (not would_beat(table[name], at_best[other]) if other in beaten else would_beat(at_best[other], table[name]))
    ]
    if not beaten and any(would_beat(at_best[name], table[other]) for other in run.set_names if other != name):
        changing += [name] if unclear[name].any() else []
    if changing:
        count = sum(run.of_rows(score) in output.unclear for other in changing for output in run.by_set[other])
        claim = (
            f"{counted(count, 'reply', 'replies')} of {list_names(changing)} gave no clear answer, and scored 0. "
            "If the right one was meant, the verdict changes."
        )
        by_judge = Hint("Or have them read", "judge", ("MODEL",), command=("rescore", str(run.folder.path)))
        hint = Hint("Prevent unclear replies", "constrain", (True,), by_judge)
        if run.scores[run.of_rows(score)].evidence == "meaning":
            hint = Hint("Have a judge decide", "scorers", ("judge",))
        yield replace(finding("unreadable", name, claim, hint), hinted_sets=tuple(changing))
