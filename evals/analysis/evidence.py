"""The checks that a set must pass before it is called the one to ship."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from evals.analysis.controls import weakness
from evals.analysis.findings import Finding, finding, unasked
from evals.analysis.regressions import losses
from evals.analysis.results import Results
from evals.analysis.statistics import paired
from evals.analysis.verdicts import LEVEL, pairing
from handler_core.wording import Hint, counted, list_names

WEAK_SCORER, REGRESSION, FAILURES, UNREADABLE = "weak_scorer", "regression", "failures", "unreadable"


def doubts_about(
    results: Results, score: str, name: str, beaten: list[str], baseline: str | None = None
) -> list[Finding]:
    """`beaten` are the sets that this one is shown to beat. A finding on this set stands against shipping it."""
    return [
        *_weak_scorer(results, score, name, beaten),
        *_regression(results, score, name, baseline or results.set_names[0]),
        *_failures(results, score),
        *_unreadable(results, score, name, beaten),
    ]


def regression_between(old: Results, new: Results, score: str, baseline: str, name: str) -> Iterator[Finding]:
    old_keys, new_keys = pairing(old, new)
    before = old.per_case(score)[baseline].groupby(old_keys).mean()
    scores = new.per_case(score)[name]
    if lost := losses(
        new, new.sign(score) * scores, new.sign(score) * scores.index.to_series().map(new_keys).map(before)
    ):
        yield finding(
            new, REGRESSION, name, f"{name} has lost against {old.name}: {lost}.", _by_all_classes(new, score)
        )


def _weak_scorer(results: Results, score: str, name: str, beaten: list[str]) -> Iterator[Finding]:
    is_overlap = results.scores[results.of_rows(score)].evidence == "overlap"
    rescore = ("rescore", str(results.folder.path))
    if weak := weakness(results, score, name):
        stricter = "meaning" if is_overlap else "label" if results.manifest.mapping.classes else "exact"
        hint = Hint("Score it again", "scorers", (stricter,), command=rescore)
        hint = Hint("Have the replies judged", "judge") if score in (stricter, "assert", "regex") else hint
        yield finding(results, WEAK_SCORER, name, weak, hint)
    elif is_overlap and beaten:
        claim = f"{score} counts shared words, so a reply that says the opposite can beat a true paraphrase."
        yield finding(
            results, WEAK_SCORER, name, claim, Hint("Check meaning", "scorers", ("meaning",), command=rescore)
        )


def _regression(results: Results, score: str, name: str, baseline: str) -> Iterator[Finding]:
    table = results.sign(score) * results.per_case(score)
    if name != baseline and (lost := losses(results, table[name], table[baseline])):
        yield finding(
            results, REGRESSION, name, f"{name} has lost against {baseline}: {lost}.", _by_all_classes(results, score)
        )


def _by_all_classes(results: Results, score: str) -> Hint:
    report = ("report", str(results.folder.path))
    if "macro_f1" in results.metrics and score != "macro_f1":
        return Hint("Weigh all classes alike", "score", ("macro_f1",), command=report)
    return Hint("See each slice", "by", tuple(results.slice_columns[:1]) or (None,), command=report)


def _failures(results: Results, score: str) -> Iterator[Finding]:
    failed = results.failures(score)
    for other in results.set_names:
        if count := int((failed[other].gt(failed.min(axis=1)) if len(failed.columns) > 1 else failed[other] > 0).sum()):
            first = next(output for output in results.by_set[other] if output.error or output.score_error)
            cause = (first.error or first.score_error or "").rstrip(".")
            claim = (
                f"{other} failed on {counted(count, 'prompt')}, and its score leaves out what failed. "
                f"Case {first.case_id}: {cause}. Mend that, and run again."
            )
            yield finding(results, FAILURES, other, claim)


def _unreadable(results: Results, score: str, name: str, beaten: list[str]) -> Iterator[Finding]:
    """Whether the verdict would change, had another set's unclear replies all meant the right answer."""
    if not results.unclear_count:
        return
    table = results.per_case(score)
    unclear = results.share(lambda output: results.of_rows(score) in output.unclear)
    at_best = (table + unclear).clip(upper=1)

    def would_beat(scores: pd.Series, others: pd.Series) -> bool:
        known = scores.notna() & others.notna()
        difference = paired(scores[known], others[known])
        return difference.mean > 0 and difference.p < LEVEL

    rivals = [other for other in results.set_names if other != name and unclear[other].any()]
    if results.tuning or results.set_named(name).checkpoint:  # their very aim is to replace a set that names no class
        rivals = [other for other in rivals if not unasked(results, results.set_named(other), results.of_rows(score))]
    changing = [
        other
        for other in rivals
        if (not would_beat(table[name], at_best[other]) if other in beaten else would_beat(at_best[other], table[name]))
    ]
    if not beaten and any(would_beat(at_best[name], table[other]) for other in results.set_names if other != name):
        changing += [name] if unclear[name].any() else []
    if changing:
        count = sum(results.of_rows(score) in output.unclear for other in changing for output in results.by_set[other])
        claim = (
            f"{counted(count, 'reply', 'replies')} of {list_names(changing)} gave no clear answer, and scored 0. "
            "If the right one was meant, the verdict changes."
        )
        by_judge = Hint("Or have them read", "judge", command=("rescore", str(results.folder.path)))
        hint = Hint("Prevent unclear replies", "constrain", (True,), by_judge)
        if results.scores[results.of_rows(score)].evidence == "meaning":
            hint = Hint("Have a judge decide", "scorers", ("judge",))
        yield replace(finding(results, UNREADABLE, name, claim, hint), faulty_sets=tuple(changing))
