"""Blind votes between two sets, for prompts that have no reference."""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from evals.analysis.results import Results
from evals.analysis.statistics import estimate
from evals.runs.records import Vote
from handler_core.errors import RequestError


@dataclass(frozen=True)
class Tally:
    first: str
    second: str
    points: list[float]  # one a prompt, for the first set: a tie is a half

    def __str__(self) -> str:
        rate = estimate(self.points)
        interval = f" (95%: {rate.low:.0%} to {rate.high:.0%})" if rate.count > 1 else ""
        votes = "1 blind vote" if rate.count == 1 else f"{rate.count} blind votes"
        return f"{self.first} wins {rate.mean:.0%}{interval} against {self.second}, in {votes}."


def next_pair(results: Results, first: str, second: str) -> Vote | None:
    """A prompt without a vote, on which the two sets wrote different texts. Its sides are shuffled."""
    if results.set_named(first) == results.set_named(second):
        raise RequestError("Choose two different sets to vote on.")
    voted = {vote.case_id for vote in _current_votes(results) if set(vote.sets) == {first, second}}
    for id in random.sample(list(results.by_case), len(results.by_case)):
        pair = [each for each in results.by_case[id] if each.set in (first, second) and not (each.repeat or each.error)]
        random.shuffle(pair)
        sent = [results.as_sent(id, each.set) for each in pair]
        # Only first turns: after them, the two no longer answer the same conversation.
        texts = [case.prefill + [*each.earlier_texts, each.text][0] for each, case in zip(pair, sent, strict=True)]
        if id not in voted and len(set(texts)) == 2:
            case = results.as_sent(id, first)
            sides = {"sets": [each.set for each in pair], "keys": [each.key for each in pair], "texts": texts}
            return Vote.model_validate(sides | {"case_id": id, "prompt": case.messages or case.prompt, "winner": None})
    return None


def tallies(results: Results) -> list[Tally]:
    points: dict[tuple[str, str], list[float]] = defaultdict(list)
    for vote in _current_votes(results):
        first, second = sorted(vote.sets, key=results.set_names.index)
        points[first, second].append(0.5 if vote.winner is None else float(vote.sets[vote.winner] == first))
    return [Tally(*pair, each) for pair, each in points.items()]


def preference_pairs(results: Results) -> Iterator[dict[str, Any]]:
    """In the shape that TRL's DPO trainer reads."""
    for vote in results.folder.votes():
        if vote.winner is not None:
            texts = {"chosen": vote.texts[vote.winner], "rejected": vote.texts[1 - vote.winner]}
            raw = isinstance(vote.prompt, str)
            yield {"prompt": vote.prompt} | {
                name: text if raw else [{"role": "assistant", "content": text}] for name, text in texts.items()
            }


def _current_votes(results: Results) -> list[Vote]:
    """The last vote on each pair of outputs that the run still has."""
    votes = {(vote.case_id, frozenset(vote.sets)): vote for vote in results.folder.votes()}
    return [
        vote
        for vote in votes.values()
        if {*zip(vote.sets, vote.keys, strict=True)}
        <= {(each.set, each.key) for each in results.by_case.get(vote.case_id, ())}
    ]
