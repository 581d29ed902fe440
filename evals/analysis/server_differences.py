"""Why two servers of one model answer otherwise, as far as their replies and token counts show it."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import PurePath
from typing import Literal, NamedTuple

from evals.runs.stored import StoredRun
from evals.types.outputs import Generated
from evals.types.records import RunSet
from evals.types.sets import MODEL_KEYS

Cause = Literal["prompt", "truncated", "stop", "sampling", "weights", "precision"]
Pairs = Sequence[tuple[Generated, Generated]]  # what was evaluated, and what was served
_SURE = 0.8
_SLACK = 3  # tokens by which two tokenizers of one model may differ on a row


class Diagnosis(NamedTuple):
    cause: Cause
    evidence: str


def is_same(evaluated: Generated, served: Generated) -> bool:
    """Servers trim white space, and a reply that was cut off may go on."""
    ours, theirs = evaluated.turns[0], served.turns[0]
    if evaluated.finish_reason == "length":
        return not served.error and (served.text.strip().startswith(ours.text.strip()))
    calls = [[call["function"] for call in turn.tool_calls] for turn in (ours, theirs)]
    return not served.error and ours.answer.strip() == theirs.answer.strip() and calls[0] == calls[1]


def by_lengths(pairs: Pairs) -> Diagnosis | None:
    counts = sorted((ours.prompt_tokens, theirs.prompt_tokens) for ours, theirs in pairs if theirs.prompt_tokens)
    if not counts:
        return None
    (shortest, served_shortest), (longest, served_longest) = counts[0], counts[-1]
    if longest - served_longest > max(0, shortest - served_shortest) + _SLACK:
        claim = f"The longest prompt has {longest:,} tokens, and the server read {served_longest:,}."
        return Diagnosis("truncated", f"{claim} Raise its context length.")
    if 2 * sum(ours != theirs for ours, theirs in counts) > len(counts):
        ours, theirs = next(pair for pair in counts if pair[0] != pair[1])
        guess = " It may add a second BOS." if theirs == ours + 1 else ""
        return Diagnosis("prompt", f"A prompt of {ours:,} tokens has {theirs:,} on the server.{guess}")
    return None


def by_endings(pairs: Pairs) -> Diagnosis | None:
    texts = [
        (ours.text.strip(), theirs.text.strip())
        for ours, theirs in pairs
        if not (theirs.error or is_same(ours, theirs))
    ]
    longer = [theirs.removeprefix(ours) for ours, theirs in texts if theirs.startswith(ours)]
    shorter = [theirs for ours, theirs in texts if ours.startswith(theirs)]
    if 2 * len(longer) > len(texts):
        return Diagnosis(
            "stop", f"{len(longer)} replies go on past our end, one with {longer[0][:60]!r}. The server lacks a stop."
        )
    if 2 * len(shorter) > len(texts):
        return Diagnosis("stop", f"{len(shorter)} replies end early. The server has another stop, or a lower limit.")
    return None


def _by_sure_replies(pairs: Pairs) -> Diagnosis | None:
    """Rounding changes only replies that were nearly tied."""
    sure = [pair for pair in pairs if (pair[0].confidence or 0) > _SURE]
    changed = sum(not is_same(*pair) for pair in sure)
    if changed < 2 or 10 * changed <= len(sure):
        return None
    claim = f"It changes {changed} of the {len(sure)} replies that were over {_SURE:.0%} sure."
    return Diagnosis("weights", f"{claim} The file has other weights, or too few bits.")


def between_servers(run: StoredRun) -> Iterator[tuple[str, str]]:
    """A set's name and a diagnosis, for each pair of sets that differ in nothing but the server."""
    for one, other in combinations(run.sets, 2):
        if one.server == other.server or _recipe(one) != _recipe(other) or not (one.uses_model and other.uses_model):
            continue
        ours, served = (other, one) if one.server and not other.server else (one, other)
        by_case = {output.case_id: output for output in run.by_set[ours.name] if not (output.error or output.repeat)}
        pairs = [
            (by_case[output.case_id], output)
            for output in run.by_set[served.name]
            if output.case_id in by_case and not (output.error or output.repeat)
        ]
        # Counts that differ by one number come from one tokenizer. Otherwise these may be two models.
        gaps = {mine.prompt_tokens - theirs.prompt_tokens for mine, theirs in pairs}
        exact = sum(mine.prompt_tokens == theirs.prompt_tokens for mine, theirs in pairs)
        is_one_model = len(gaps) == 1 or 2 * exact > len(pairs) or _short_name(ours) == _short_name(served)
        of_weights = None if served.origin.endpoint else _by_sure_replies(pairs)  # a server may well have another model
        if pairs and is_one_model and (diagnosis := by_lengths(pairs) or by_endings(pairs) or of_weights):
            same = sum(is_same(*pair) for pair in pairs)
            yield (
                served.name,
                (
                    f"{served.name} gives the reply of {ours.name} on {same:,} of {len(pairs):,} prompts. "
                    f"The cause is `{diagnosis.cause}`: {diagnosis.evidence}"
                ),
            )


def _recipe(eval_set: RunSet) -> dict[str, object]:
    return {name: value for name, value in eval_set.values.items() if name not in (*MODEL_KEYS, "adapter")}


def _short_name(eval_set: RunSet) -> str:
    return PurePath(eval_set.info.model.partition(" at ")[0]).name.casefold() if eval_set.info else ""
