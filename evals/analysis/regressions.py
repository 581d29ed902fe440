"""The classes and slices on which a set has lost against the baseline, whatever it has won elsewhere."""

from collections import defaultdict
from collections.abc import Iterator

import pandas as pd
from scipy import special

from evals.runs.stored import StoredRun, slice_labels
from handler_core.prompts.fields import field_name

_CLASSES_LEVEL, _SLICES_LEVEL = 0.03, 0.015  # the chances of a false alarm among all classes, and among all slices
_SHOWN = 3

Groups = dict[str, list[str]]  # each one's description, to its cases


def losses(run: StoredRun, scores: pd.Series, baseline_scores: pd.Series, margin: float = 0) -> str:
    """Describe the groups that have lost more than the margin. Scores are by case, and higher is better."""
    both = pd.concat([scores, baseline_scores], axis=1, keys=["now", "before"]).dropna()
    both = both.loc[both.index.intersection(run.unseen)]
    classes = _classes(run)
    slices = {name: ids for name, ids in _slices(run).items() if ids not in classes.values()}
    clusters = run.clusters.to_dict()
    lost = [
        *_lost(classes, both, clusters, _CLASSES_LEVEL, margin),
        *_lost(slices, both, clusters, _SLICES_LEVEL, margin),
    ]
    return "; ".join(lost[:_SHOWN]) + (f"; and {len(lost) - _SHOWN} more" if len(lost) > _SHOWN else "")


def _lost(groups: Groups, both: pd.DataFrame, clusters: dict[str, str], level: float, margin: float) -> Iterator[str]:
    """Describe the groups that got worse, by exact sign tests.

    Tarone's correction counts only the groups in which enough rows differ to show anything.
    """
    changes = (both["now"] - both["before"]).round(9).to_dict()
    tests = {}
    for name, ids in groups.items():
        by_cluster: dict[str, float] = defaultdict(float)
        for id in ids:
            by_cluster[clusters[id]] += changes.get(id, 0)
        differing = [change for change in by_cluster.values() if abs(change) > 1e-9]
        wins = sum(change > 0 for change in differing)
        p = float(special.bdtr(wins, len(differing), 0.5)) if sum(differing) < -margin * len(ids) else 1.0
        tests[name] = p, 0.5 ** len(differing)
    count = next(k for k in range(1, len(tests) + 2) if sum(least <= level / k for _, least in tests.values()) <= k)
    for name in sorted((name for name, (p, _) in tests.items() if p <= level / count), key=tests.__getitem__):
        rows = both.loc[both.index.intersection(groups[name])].abs()
        if rows.isin((0, 1)).all(axis=None):
            yield f"on {name}, from {rows['before'].sum():.0f} of {len(rows)} to {rows['now'].sum():.0f}"
        else:
            yield f"on {name}, from {rows['before'].mean():.3f} to {rows['now'].mean():.3f} over {len(rows)} rows"


def _classes(run: StoredRun) -> Groups:
    """Short references that recur."""
    groups = defaultdict(list)
    for case in run.cases.values():
        for name in () if case.options else case.labels or case.references[:1]:
            if len(name.split()) <= 5:
                groups[f"the class {name.strip()!r}"].append(case.id)
    return {name: ids for name, ids in groups.items() if 1 < len(ids) < len(run.cases)}


def _slices(run: StoredRun) -> Groups:
    """A column of replies is no slice: it would gather the rows that its set has wrong."""
    replies = {field_name(eval_set.replies) for eval_set in run.sets if eval_set.replies}
    groups = defaultdict(list)
    for column in (column for column in run.slice_columns if field_name(column) not in replies):
        for case in run.cases.values():
            for label in slice_labels(case.columns.get(column)):
                groups[f"{column} = {label[:60]!r}"].append(case.id)
    return groups
