"""What a set gets wrong, and the references that are more likely wrong than it is."""

import json
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from rapidfuzz.distance import Prefix

from evals.runs.stored import StoredRun
from evals.scorers.json_records import FIELDS, MISSING, RECORD, record_in, with_field
from evals.scorers.matching import contains, words
from evals.types.outputs import Output
from handler_core.wording import counted, list_names

_MAX_GROUPS = 12
_AS_GOOD = 0.05  # sets within this of the best are the best sets
GOOD_SCORE = 0.75
_EXAMPLES = 3
_HABIT = 3  # rows with one confusion
_RELIABLE = 2 / 3  # of the times that an answer is given confidently, it is right


@dataclass(frozen=True)
class Group:
    by: str  # "classes", "field" or "reason"
    label: str
    case_ids: list[str]

    examples: list[str]  # the prompts of its first cases, without the lines that all rows start with


@dataclass(frozen=True)
class Suspect:
    case_id: str
    reference: str
    answer: str
    confidence: float
    sets: list[str]
    is_training_row: bool = False


def mistakes_of(run: StoredRun, name: str, score: str) -> list[Output]:
    return [output for output in run.by_set[name] if run.is_failure(output, score)] if run.sign(score) > 0 else []


def groups_of(run: StoredRun, name: str, score: str) -> list[Group]:
    """The largest first. A reply with several wrong fields is in several."""
    ids: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for output in mistakes_of(run, name, score):
        for key in _keys(run, output, run.of_rows(score)):
            ids[key][output.case_id] = None
    headlines = {id: run.headline(id) for id in run.cases} if ids else {"": ""}
    first, last = min(headlines.values()), max(headlines.values())  # what these two share, all do
    start = first.rfind("\n", 0, Prefix.similarity(first, last)) + 1 if first != last else 0
    largest = sorted(ids.items(), key=lambda group: -len(group[1]))[:_MAX_GROUPS]
    return [Group(by, label, [*of], [headlines[id][start:] for id in [*of][:_EXAMPLES]]) for (by, label), of in largest]


def _keys(run: StoredRun, output: Output, score: str) -> list[tuple[str, str]]:
    aggregate, detail = run.scores[score].aggregate, output.details.get(score)
    if output.error:
        return [("reason", "failed to generate")]
    if score in output.unclear:
        return [("reason", "no clear answer")]
    if score == RECORD and FIELDS in run.scores and record_in(output.turns[-1].answer) is not None:
        aggregate, detail = run.scores[FIELDS].aggregate, output.details.get(FIELDS)
    if aggregate in ("classes", "field_classes") and detail:
        return [("classes", f"{detail[0]} taken for {detail[1]}")]
    if aggregate == "several_classes" and detail:
        wanted, named = map(set, detail)
        return [("classes", f"{name} {'missed' if name in wanted else 'added'}") for name in sorted(wanted ^ named)]
    if aggregate == "fields" and (
        wrong := [path for path, is_right in (detail or {}).items() if is_right in (0, False)]
    ):
        return [("field", f"{path} is wrong") for path in wrong]
    if output.faults:
        return [("reason", output.faults[0].replace("_", " "))]
    # The other scorers' reasons quote the row, so they make no groups.
    reasons_repeat = score in ("sql", RECORD) or run.scores[score].evidence in ("check", "unknown")
    reason = output.reasons.get(score) if reasons_repeat else None
    return [("reason", reason or "another answer")]


def answer_of(run: StoredRun, output: Output, score: str) -> str:
    """Return an output's answer in the form of a reference."""
    text = output.turns[-1].answer_with_calls.strip()
    info, record = run.scores[score], record_in(text)
    if info.field and isinstance(record, dict) and (references := run.cases[output.case_id].references):
        return json.dumps(with_field(record_in(references[0]), info.field, record), ensure_ascii=False)
    if score == RECORD or info.aggregate == "fields" or info.field:
        return text if record is None else json.dumps(record, ensure_ascii=False)
    return _named(output, score)


def _named(output: Output, score: str) -> str:
    match output.details.get(score):
        case [_, named] if score not in output.unclear:  # what was wanted, and the class, classes or option it names
            return named if isinstance(named, str) else ", ".join(named)
    return output.turns[-1].answer_with_calls.strip()


def suspect_references(run: StoredRun, score: str) -> tuple[list[Suspect], list[str]]:
    """Find the rows on which all of the best sets confidently give one other answer.

    The notes name the listed rows, and those that are more likely the model's own mistakes.
    """
    score = run.of_rows(score)
    if score in (RECORD, FIELDS) and run.field_scores:
        by_case = {found.case_id: found for field in run.field_scores for found in suspect_references(run, field)[0]}
        return (listed := sorted(by_case.values(), key=lambda found: -found.confidence)), _suspect_notes(listed, [])
    means = run.means(score).dropna()
    if run.scores[score].evidence not in ("class", "match") or not len(means):
        return [], []
    least = 0.75 if len(run.manifest.mapping.classes) == 2 else 0.5  # well above chance
    if means.max() < least:
        return [], [f"No reference is listed as suspect, since no set gets {least:.0%} of the rows right."]
    best = [name for name in means.index if means[name] >= means.max() - _AS_GOOD]
    good = [name for name in means.index if means[name] >= GOOD_SCORE]
    bars = _bars(run, best, score) or _bars(run, good, score)  # logged replies have no confidence
    if not bars:
        return [], ["No reference is listed as suspect, since the outputs of the best sets have no confidence."]
    suspects = []
    for id, case in run.cases.items():
        # A record's confidence is that of all its fields, so there a second model that agrees says more.
        agreeing = (
            [output for output in run.by_case.get(id, ()) if output.set in good] if run.scores[score].field else []
        )
        has_witness = (
            len({_model_of(run, output) for output in agreeing})
            > 1
            == len({_named(output, score) for output in agreeing})
        )
        outputs = [output for output in run.by_case.get(id, ()) if output.set in bars]
        is_against = all(
            output.scores.get(score) == 0
            and score not in output.unclear
            and _named(output, score) != MISSING
            and not _is_miscopied(run, output, score)
            and (has_witness or (output.confidence or 0) >= bars[output.set])
            for output in outputs
        )
        is_cleared = any(output.set in best and output.scores.get(score) == 1 for output in run.by_case.get(id, ()))
        if outputs and is_against and not is_cleared and case.references and id not in run.reviewed:
            answers = [answer_of(run, output, score) for output in outputs]
            if len({tuple(words(answer)) for answer in answers}) == 1:
                confidence = min(output.confidence or 0 for output in outputs)
                suspects.append(Suspect(id, case.references[0], answers[0], confidence, [*bars]))
    habits = {id for name, bar in bars.items() for id in _habits(run, name, score, bar)}
    listed = sorted((found for found in suspects if found.case_id not in habits), key=lambda found: -found.confidence)
    return listed, _suspect_notes(listed, [found for found in suspects if found.case_id in habits])


def _is_miscopied(run: StoredRun, output: Output, score: str) -> bool:
    """Tell whether the prompt holds the reference, and not the answer. Then the mistake is the model's."""
    case = run.cases[output.case_id]
    wanted = output.details[score][0] if run.scores[score].field else next(iter(case.references), "")
    return bool(contains(case.headline, wanted) and not contains(case.headline, _named(output, score)))


def _model_of(run: StoredRun, output: Output) -> tuple[str, str]:
    eval_set = run.set_named(output.set)
    return (eval_set.info.model, eval_set.adapter) if eval_set.info else ("", "")


def _suspect_notes(listed: list[Suspect], habitual: list[Suspect]) -> list[str]:
    endings = {"which may be wrong and worth a review": listed, "but that looks like the model's habit": habitual}
    return [
        f"The best sets confidently disagree with {counted(len(rows), 'reference')}, {ending}. "
        f"Cases: {list_names(row.case_id for row in rows)}."
        for ending, rows in endings.items()
        if rows
    ]


def _habits(run: StoredRun, name: str, score: str, bar: float) -> list[str]:
    """The rows of each confusion that recurs, where its answer is often wrong however confident. It is the model's."""
    are_right: dict[str, list[bool]] = defaultdict(list)
    confusions: dict[tuple[str, str], set[str]] = defaultdict(set)
    for output in run.by_set[name]:
        if score in output.scores and (references := run.cases[output.case_id].references):
            answer = _named(output, score)
            wanted = output.details[score][0] if run.scores[score].field else references[0]
            if (output.confidence or 0) >= bar:
                are_right[answer].append(output.scores[score] == 1)
            if not output.scores[score]:
                confusions[wanted, answer].add(output.case_id)
    doubtful = {answer for answer, outcomes in are_right.items() if np.mean(outcomes) < _RELIABLE}
    return [id for (_, answer), ids in confusions.items() if len(ids) >= _HABIT and answer in doubtful for id in ids]


def _bars(run: StoredRun, names: list[str], score: str) -> dict[str, float]:
    """Return the confidence from which each set counts as sure. A set without confidences is left out."""
    return {name: bar for name in names if (bar := _confident(run.by_set[name], score)) is not None}


def _confident(outputs: list[Output], score: str) -> float | None:
    right = [output.confidence for output in outputs if output.scores.get(score) == 1 and output.confidence is not None]
    return max(0.5, float(np.quantile(right, 0.25))) if right else None
