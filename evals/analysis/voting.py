"""Blind votes between two sets, for prompts that have no reference."""

import json
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import pandas as pd

from evals.runs.stored import StoredRun
from evals.statistics.intervals import Difference, Estimate, corrected_rate, estimate, sign_test
from evals.types.records import Vote
from handler_core.errors import RequestError
from handler_core.wording import counted

_MIN_VOTES_TO_CORRECT = 5


@dataclass(frozen=True)
class Tally:
    first: str
    second: str
    points: list[float]  # one a cluster, for the first set: a tie is a half
    judged: list[tuple[float, float]]  # the vote's and the judge's points, where there are both
    all_judged: list[float]  # the judge's points on every prompt with two different replies
    votes: int

    @property
    def checks_judge(self) -> bool:
        return len(self.judged) >= _MIN_VOTES_TO_CORRECT

    @cached_property
    def corrected(self) -> Difference | None:
        """Return the judge's win rate as the votes correct it, unless the votes alone say more."""
        if not self.checks_judge:
            return None
        votes, judged = zip(*self.judged, strict=True)
        rate, alone = corrected_rate(votes, judged, self.all_judged), estimate(self.points)
        return None if rate.high - rate.low > alone.high - alone.low else rate

    @property
    def rate(self) -> Estimate:
        return self.corrected or estimate(self.points)

    @property
    def p(self) -> float:
        return self.corrected.p if self.corrected else sign_test(self.points)

    @property
    def ranking(self) -> tuple[str, str]:
        return (self.first, self.second) if self.rate.mean > 0.5 else (self.second, self.first)

    def __str__(self) -> str:
        votes = counted(self.votes, "blind vote")
        votes += f" on {counted(len(self.points), 'cluster')}" if len(self.points) < self.votes else ""
        text = f"{self.first} wins {_share(estimate(self.points))} against {self.second}, in {votes}."
        if self.judged:
            agreeing = sum(vote == judged for vote, judged in self.judged)
            text += f" The judge agrees with {agreeing} of {len(self.judged)}."
        if self.checks_judge:
            prompts = counted(len(self.all_judged), "prompt")
            text += f" By the judge alone, it wins {fmean(self.all_judged):.0%} of the {prompts} whose replies differ"
            text += (
                f"; corrected by the votes, {_share(self.corrected)}." if self.corrected else ". The votes count alone."
            )
        return text


def next_pair(run: StoredRun, first: str, second: str) -> Vote | None:
    """A prompt without a vote, on which the two sets wrote different texts. It stays the next until it has one."""
    if run.set_named(first) == run.set_named(second):
        raise RequestError("Choose two different sets to vote on.")
    voted = {vote.case_id for vote in _current_votes(run) if set(vote.sets) == {first, second}}
    ids = random.Random(run.spec.seed).sample(list(run.by_case), len(run.by_case))
    return next(filter(None, (_pair(run, id, first, second) for id in ids if id not in voted)), None)


def _pair(run: StoredRun, id: str, first: str, second: str) -> Vote | None:
    outputs = [
        output for output in run.by_case[id] if output.set in (first, second) and not (output.repeat or output.error)
    ]
    outputs.sort(key=lambda output: output.key)  # a hash, so the sides are as good as shuffled
    # Only first turns: after them, the two no longer answer the same conversation.
    texts = [run.as_sent(id, output.set).prefill + output.turns[0].text for output in outputs]
    if len(set(texts)) < 2:
        return None
    prompts = [_prompt(run, id, output.set) for output in outputs]
    sides = {"sets": [output.set for output in outputs], "keys": [output.key for output in outputs], "texts": texts}
    return Vote.model_validate(sides | {"case_id": id, "winner": None} | _shared(run.headline(id), *prompts))


def _prompt(run: StoredRun, id: str, name: str) -> Any:
    case = run.as_sent(id, name)
    return case.messages or case.prompt


def _shared(headline: str, one: Any, other: Any) -> dict[str, Any]:
    """Return the part of the prompt that both sets were sent, or else the row's own text."""
    if one == other:
        return {"prompt": one, "is_one_prompt": True}
    are_chats = isinstance(one, list) and isinstance(other, list)
    turns = [turn for turn in one[:-1] if turn in other] if are_chats else []
    last = one[-1] if are_chats and one[-1] == other[-1] else {"role": "user", "content": headline}
    return {"prompt": [*turns, last], "is_one_prompt": False}


def tallies(run: StoredRun) -> list[Tally]:
    points: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    keys: dict[tuple[str, str], set[tuple[str, str]]] = defaultdict(set)  # equal rows share a vote
    for vote in _current_votes(run):
        first, second = sorted(vote.sets, key=run.set_names.index)
        keys[first, second].add(vote.keys)
        points[first, second][vote.case_id] = 0.5 if vote.winner is None else float(vote.sets[vote.winner] == first)
    found = []
    for (first, second), by_case in points.items():
        judged = _judges_points(run, second) if first == run.set_names[0] else {}
        shared = [id for id in by_case if id in judged]
        both = zip(*(_by_cluster(run, {id: side[id] for id in shared}) for side in (by_case, judged)), strict=True)
        found.append(
            Tally(first, second, _by_cluster(run, by_case), [*both], _by_cluster(run, judged), len(keys[first, second]))
        )
    return found


def _by_cluster(run: StoredRun, points: dict[str, float]) -> list[float]:
    return pd.Series(points, dtype=float).groupby(run.clusters, sort=False).mean().tolist()


def vote_notes(run: StoredRun) -> list[str]:
    """The tallies, and why preferences.jsonl has another number of rows."""
    votes, current = _last_votes(run), _current_votes(run)
    notes = [*map(str, tallies(run))]
    if outdated := len(votes) - len({(vote.sets, vote.keys) for vote in current}):
        notes.append(
            f"{counted(outdated, 'more vote is', 'more votes are')} on replies that the run no longer has. "
            "They count in no win rate, but preferences.jsonl has them, with their texts."
        )
    if ties := sum(vote.winner is None for vote in votes):
        notes.append(f"{counted(ties, 'tie')}: each counts as a half, and makes no row of preferences.jsonl.")
    if apart := sum(vote.winner is not None and not vote.is_one_prompt for vote in votes):
        notes.append(f"preferences.jsonl leaves out {counted(apart, 'vote')} on replies to two different prompts.")
    if repeated := len(run.folder.votes()) - len({*map(_pair_of_texts, votes)}):
        notes.append(
            f"{counted(repeated, 'vote was', 'votes were')} on texts that got a later vote. Only the last counts."
        )
    return notes


def preference_pairs(run: StoredRun) -> Iterator[dict[str, Any]]:
    """Yield the votes as rows for TRL's DPO trainer."""
    for vote in {_pair_of_texts(vote): vote for vote in _last_votes(run)}.values():
        if vote.winner is not None and vote.is_one_prompt:
            texts = {"chosen": vote.texts[vote.winner], "rejected": vote.texts[1 - vote.winner]}
            raw = isinstance(vote.prompt, str)
            yield {"prompt": vote.prompt} | {
                name: text if raw else [{"role": "assistant", "content": text}] for name, text in texts.items()
            }


def _share(rate: Estimate) -> str:
    return f"{rate.mean:.0%}" + (f" (95%: {rate.low:.0%} to {rate.high:.0%})" if rate.count > 1 else "")


def _judges_points(run: StoredRun, other: str) -> dict[str, float]:
    """Return the judge's points for the first set, on the pairs that votes are drawn from."""
    score = run.score_by("preference") or ""
    first = {output.case_id: output.text for output in run.by_set[run.set_names[0]] if not output.repeat}
    return {
        output.case_id: 1 - output.scores[score]
        for output in run.by_set[other]
        if not output.repeat and score in output.scores and output.text != first.get(output.case_id)
    }


def _pair_of_texts(vote: Vote) -> tuple[str, frozenset[str]]:
    return json.dumps(vote.prompt), frozenset(vote.texts)


def _last_votes(run: StoredRun) -> list[Vote]:
    """Return one vote for each pair of outputs, with the latest decision on its two texts."""
    votes = run.folder.votes()
    winners = {_pair_of_texts(vote): None if vote.winner is None else vote.texts[vote.winner] for vote in votes}
    last = {frozenset(zip(vote.sets, vote.keys, strict=True)): vote for vote in votes}

    def with_last_word(vote: Vote) -> Vote:
        text = winners[_pair_of_texts(vote)]
        return vote.model_copy(update={"winner": None if text is None else vote.texts.index(text)})

    return [*map(with_last_word, last.values())]


def _current_votes(run: StoredRun) -> list[Vote]:
    """Return the votes on outputs that the run still has, each under the id that its case has now."""
    ids: dict[tuple[str, str], list[str]] = defaultdict(list)
    for output in run.outputs if (votes := _last_votes(run)) else ():
        ids[output.set, output.key].append(output.case_id)
    return [
        vote.model_copy(update={"case_id": id})
        for vote in votes
        for id in ids[vote.sets[0], vote.keys[0]]
        if id in ids[vote.sets[1], vote.keys[1]]
    ]
