"""The classes and slices on which a set has lost against the baseline, whatever it has won elsewhere."""

from collections import defaultdict
from collections.abc import Iterator

import pandas as pd
import scipy

from evals.runs.stored import StoredRun, slice_labels
from handler_core.prompts.fields import field_name

_CLASSES_LEVEL, _SLICES_LEVEL = 0.03, 0.015  # the chances of a false alarm among all classes, and among all slices
_SHOWN = 3
_LEAST_LOST = 2  # rows

Groups = dict[str, list[str]]  # each one's description, to its cases


def losses(run: StoredRun, scores: pd.Series, baseline_scores: pd.Series, margin: float = 0) -> str:
    """Describe the groups that have lost more than the margin. Scores are by case, and higher is better."""
    both = paired_rows(run, scores, baseline_scores)
    classes, slices, clusters = _classes(run), slices_of(run), run.clusters.to_dict()
    lost = [
        *_lost(classes, dict.fromkeys(classes, both), clusters, _CLASSES_LEVEL, margin),
        *_lost(slices, dict.fromkeys(slices, both), clusters, _SLICES_LEVEL, margin),
    ]
    return _listed(lost)


def field_losses(run: StoredRun, name: str, before: dict[str, pd.Series], margin: float) -> str:
    """Describe the fields of a record that have lost more than the margin, on all rows or on one of their classes."""
    groups, tables = field_groups(run, name, before)
    return _listed([*_lost(groups, tables, run.clusters.to_dict(), _CLASSES_LEVEL, margin)])


def field_groups(run: StoredRun, name: str, before: dict[str, pd.Series]) -> tuple[Groups, dict[str, pd.DataFrame]]:
    """Return the rows of each field and of each of its classes, and the scores by which each group is judged."""
    groups, tables = defaultdict(list), {}
    for score in (score for score in run.field_scores if score in before):
        both, field = paired_rows(run, run.per_case(score)[name], before[score]), run.field_scores[score]
        for output in (output for output in run.by_set[name] if score in output.details and not output.repeat):
            has_classes = run.scores[score].aggregate == "field_classes"
            for label in (
                f"the field {field}",
                *[f"the field {field} where it is {output.details[score][0]}"] * has_classes,
            ):
                groups[label].append(output.case_id)
                tables[label] = both
    return groups, tables


def paired_rows(run: StoredRun, scores: pd.Series, baseline_scores: pd.Series) -> pd.DataFrame:
    both = pd.concat([scores, baseline_scores], axis=1, keys=["now", "before"]).dropna()
    return both.loc[both.index.intersection(run.unseen)]


def shortfalls(run: StoredRun, score: str, name: str, baseline: str, margin: float) -> list[str]:
    """Describe the groups on which a set is seen to be more than the margin behind, whether or not that is certain."""
    both = paired_rows(run, *(run.sign(score) * run.per_case(score)[of] for of in (name, baseline)))
    groups, tables = field_groups(run, name, {of: run.per_case(of)[baseline] for of in run.field_scores})
    others = _classes(run) | slices_of(run)
    found = {}
    for label, ids in (others | groups).items():
        rows = (table := tables.get(label, both)).loc[table.index.intersection(ids)]
        changes = rows["now"] - rows["before"]
        if changes.mean() < -margin and changes.sum() <= -_LEAST_LOST:
            rank = label in groups, changes.sum() / (changes**2).sum() ** 0.5  # a slice often explains a field
            found[f"{label} ({_counts(rows, 'now')} against {_counts(rows, 'before')})"] = rank
    return sorted(found, key=found.__getitem__)


def _counts(rows: pd.DataFrame, side: str) -> str:
    are_passes = rows.abs().isin((0, 1)).all(axis=None)
    return f"{rows[side].abs().sum():.0f} of {len(rows)}" if are_passes else f"{rows[side].abs().mean():.3f}"


def _listed(lost: list[str]) -> str:
    return "; ".join(lost[:_SHOWN]) + (f"; and {len(lost) - _SHOWN} more" if len(lost) > _SHOWN else "")


def _lost(
    groups: Groups, tables: dict[str, pd.DataFrame], clusters: dict[str, str], level: float, margin: float
) -> Iterator[str]:
    """Describe the groups that got worse, by exact sign tests.

    Tarone's correction counts only the groups in which enough rows differ to show anything.
    """
    distinct = {id(table): table for table in tables.values()}
    changes_in = {key: (table["now"] - table["before"]).round(9).to_dict() for key, table in distinct.items()}
    tests = {}
    for name, ids in groups.items():
        changes = changes_in[id(tables[name])]
        by_cluster: dict[str, float] = defaultdict(float)
        for case_id in ids:
            by_cluster[clusters[case_id]] += changes.get(case_id, 0)
        differing = [change for change in by_cluster.values() if abs(change) > 1e-9]
        wins = sum(change > 0 for change in differing)
        p = float(scipy.special.bdtr(wins, len(differing), 0.5)) if sum(differing) < -margin * len(ids) else 1.0
        tests[name] = p, 0.5 ** len(differing)
    count = next(k for k in range(1, len(tests) + 2) if sum(least <= level / k for _, least in tests.values()) <= k)
    for name in sorted((name for name, (p, _) in tests.items() if p <= level / count), key=tests.__getitem__):
        rows = tables[name].loc[tables[name].index.intersection(groups[name])].abs()
        if rows.isin((0, 1)).all(axis=None):
            yield f"on {name}, from {rows['before'].sum():.0f} of {len(rows)} to {rows['now'].sum():.0f}"
        else:
            yield f"on {name}, from {rows['before'].mean():.3f} to {rows['now'].mean():.3f} over {len(rows)} rows"


def _classes(run: StoredRun) -> Groups:
    """Group the rows by their references, where those are short and recur."""
    groups = defaultdict(list)
    for case in run.cases.values():
        for name in () if case.options else case.labels or case.references[:1]:
            if len(name.split()) <= 5:
                groups[f"the class {name.strip()!r}"].append(case.id)
    return {name: ids for name, ids in groups.items() if 1 < len(ids) < len(run.cases)}


def slices_of(run: StoredRun) -> Groups:
    """Group the rows by each column. One of replies would gather the rows that its set has wrong, so it is none."""
    replies = {field_name(eval_set.replies) for eval_set in run.sets if eval_set.replies}
    skipped, groups = replies | {*map(field_name, run.manifest.mapping.answer_paths)}, defaultdict(list)
    for column in (column for column in run.slice_columns if field_name(column) not in skipped):
        for case in run.cases.values():
            for label in slice_labels(case.columns.get(column)):
                groups[f"{column} = {label[:60]}"].append(case.id)
    classes = _classes(run).values()
    return {name: ids for name, ids in groups.items() if ids not in classes}
