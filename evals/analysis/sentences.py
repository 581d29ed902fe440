"""Words a recommendation. Nothing is decided here."""

from collections.abc import Iterator

from evals.analysis.recommendation import FloorStanding, Recommendation
from evals.analysis.verdicts import sample_size
from evals.statistics.intervals import ALPHA
from evals.types.sets import NO_LLM
from handler_core.wording import counted, list_names

_EXCEPTIONS = 3
_SURE = f"with {1 - ALPHA:.0%} confidence"
_CLAIMS = {
    "unfinished": "Nothing to recommend yet: the run is not finished, and the order of the sets may still change.",
    "unscored": "Nothing to recommend: no prompt is scored in every set.",
    "unasked": "Nothing to recommend yet: the prompt never asks for a class.",
    "unlearned": "Ship none of these yet: {leader} scores best by {score}, but it has not learned the task. "
    "Give it examples, search for a better prompt, or train it.",
    "all_wrong": "Ship none of these yet: all sets are the same, and wrote the very same outputs ({figure}).",
    "only_set": "{leader} is the only set{with_a_score}: {figure}.",
    "same": "Ship any: all sets are the same, and wrote the very same outputs ({figure}).",
    "cut_off": "No set is shown to be the best: {leader} scores highest ({figure}), but",
    "no_best": "No set is shown to be the best. If you must choose now, take {leader} ({figure}).",
    "none_better": "No set is shown to be better than another. If you must choose now, take {leader} ({figure}).",
    "better": "Ship {leader} ({figure}): it is better than {losers}, {sure}.",
    "good_enough": "{leader} is good enough ({figure}): it is within {margin} of {baseline}, {sure}.",
    "doubted_enough": "{leader} is within {margin} of {baseline} overall ({figure}), but {doubts}.",
    "worse": "{leader} is worse ({figure}): it is more than {margin} behind {baseline}.",
    "open": "Cannot tell yet whether {leader} ({figure}) is within {margin} of {baseline}.",
    "doubted": "{leader} scores higher than {losers} ({figure}), but {doubts}.",
    "not_above_floor": "{leader} scores higher than {losers} ({figure}).",
    "floor": "Take {leader} ({figure}).",
    "overlap": "{leader} leads in word overlap ({figure}), ahead of {losers}. Its meaning is not checked.",
}
_CLAIMS_BY_VOTES = {
    "better": "Ship {leader}: by {votes}, it is better than {losers}, {sure}.",
    "few_votes": "Too few votes to name a leader yet. Vote on ten pairs of replies or more.",
    "level": "The sets are level by {votes}.",
    "none_better": "No set is shown to be better than another. "
    "If you must choose now, take {leader}, which leads by {votes}.",
}
_VOTES = {"votes": "your blind votes", "checked_judge": "the judge, corrected by your votes"}
_DOUBTS = {
    "weak_scorer": "the score may not measure what you want",
    "regression": "it has lost a class, a slice, a field or a check",
    "failures": "it failed on prompts that its score leaves out",
    "unreadable": "unclear replies could change that",
}
_FAULTS = {"collapse": "has collapsed", "gone": "is not saved", "overfit": "has overfitted"}
_ENDINGS = {
    "equal": "The sets that were left are equal within {margin:g}.",
    "prompts": "The prompts ran out before more could be told.",
    "budget": "The budget ran out before more could be told.",
    "rescored": "The run stopped by another score. To decide by this one, run it again until it is sure.",
}


def sentence_of(decided: Recommendation) -> str:
    claim: str = decided.outcome
    if claim == "better" and decided.floor and decided.floor.is_rival and not decided.doubts:
        claim = "not_above_floor" if decided.margin is None else claim
    if claim == "better":
        claim = "overlap" if decided.evidence == "overlap" else "doubted" if decided.doubts else claim
    elif claim == "good_enough" and decided.doubts:
        claim = "doubted_enough"
    first = (_CLAIMS | (_CLAIMS_BY_VOTES if decided.evidence in _VOTES else {}))[claim].format(
        leader=decided.leader,
        score=decided.score,
        figure=f"{decided.score} {decided.mean:.3f}",
        losers=list_names(decided.beaten),
        sure=_SURE,
        margin=f"{decided.margin or 0:g}",
        baseline="{} ({:.3f})".format(*decided.baseline),
        votes=_VOTES.get(decided.evidence),
        doubts=", and ".join(_DOUBTS[kind] for kind in decided.doubts),
        with_a_score=" with a score" if decided.unscored else " with a language model" if decided.floor else "",
    )
    later = [] if decided.outcome in ("unfinished", "only_set") else [*_qualifications(decided)]
    return " ".join([first, *later, *([_against_floor(decided.floor)] if decided.floor else [])])


def _against_floor(standing: FloorStanding) -> str:
    method = (
        "a classifier that takes seconds to train" if standing.is_classifier else "copying the nearest training row"
    )
    floor = f"{NO_LLM} ({standing.floor_mean:.3f}), which is {method}"
    if standing.is_ahead and standing.is_shown:
        return f"{standing.model} earns its place: it beats {floor}."
    relation = (
        "not shown to be better than" if standing.is_ahead else "worse than" if standing.is_shown else "no better than"
    )
    return f"{standing.model} ({standing.model_mean:.3f}) is {relation} {floor}."


def _qualifications(decided: Recommendation) -> Iterator[str]:
    if decided.sample and decided.sample.clusters < decided.sample.count:
        yield f"That rests on {sample_size(decided.sample)}."
    yield from decided.limits
    if decided.more_prompts:
        yield f"About {decided.more_prompts:,} more prompts would settle it."
    if exceptions := "; ".join(decided.exceptions[:_EXCEPTIONS]):
        more = f"; and {left} more" if (left := len(decided.exceptions) - _EXCEPTIONS) > 0 else ""
        start = "It is furthest behind on" if decided.outcome == "open" else "That does not hold for"
        yield f"{start} {exceptions}{more}."
    if decided.beaten and decided.close:
        yield f"{list_names(decided.close)} may be as good."
    if decided.unscored and decided.evidence in _VOTES:
        yield f"Too few votes cover {list_names(decided.unscored)}."
    if saving := decided.saving:
        shares = " and ".join(f"{share:.0%} of its {kind}" for kind, share in saving.shares.items())
        within = f"within {saving.margin:g} of {decided.leader}"
        claim = f"{saving.set} is good enough: it is shown to be {within}, at {shares}."
        yield f"Against {decided.baseline[0]}, it takes {shares}." if saving.set == decided.leader else claim
    if decided.shared_prompts and any(note.kind == "failures" for note in decided.findings):
        yield f"The sets are ranked on the {counted(decided.shared_prompts, 'prompt')} on which none failed."
    if decided.passed_over:
        yield f"{decided.passed_over[0]} scores as well or better, but {_FAULTS[decided.passed_over[1]]}."
    elif decided.is_gone:
        yield "Its weights are not saved on this machine."
    if (sequential := decided.sequential) and sequential.ending in _ENDINGS:
        yield _ENDINGS[sequential.ending].format(margin=sequential.margin)
    if decided.evidence == "faults" and decided.shared_prompts:
        yield "This counts only faults. For quality, add references, votes or a judge."
