"""The order in which replies get their seats: start-time fair queueing.

Each request's replies take every turn from the current one on, so a new request goes beside the first replies of the
others, and not behind their last. A caller's further requests each start one turn later.
"""

from collections.abc import Iterable

from handler_core.engine.sequence import Sequence


def assign_turns(samples: list[Sequence], present: Iterable[Sequence]) -> None:
    first = samples[0]
    rivals = [rival for rival in present if rival.request.background == first.request.background]
    now = min((rival.turn for rival in rivals), default=0)
    siblings = [rival.turn + 1 for rival in rivals if rival.recipient is first.recipient]
    callers_others = {rival.recipient for rival in rivals if rival.recipient.caller == first.recipient.caller}
    for turn, sequence in enumerate(samples, max(siblings, default=now + len(callers_others))):
        sequence.turn = turn


def priority(sequence: Sequence) -> tuple[bool, int]:
    """The lowest goes first."""
    return sequence.request.background, sequence.turn
