"""How much more room a reply gets that was cut off by a token limit which the user never stated."""

from evals.runs.tasks import PlannedOutput, has_stated_limit
from evals.scorers.faults import faults_of
from evals.types.outputs import Output
from evals.types.tasks import ROOMS
from handler_core.params import resolve

TRIALS = 3  # replies of a set that get more room first. If none of them ends, its others stay as they are.


def loops(output: Output) -> bool:
    faults = faults_of(output.turns[-1], output.finish_reason)
    return "looping" in faults and "still_thinking" not in faults


def next_room(planned: PlannedOutput, output: Output) -> int | None:
    """Return the next limit to try, or None where a higher one would not help."""
    if output.finish_reason != "length" or has_stated_limit(planned.case, planned.set):
        return None
    assert planned.set.info
    limit = output.room or resolve(planned.set.info.defaults).max_new_tokens
    if 0 < output.new_tokens < limit // 2:  # the context was full, or a server has a cap of its own
        return None
    # A reply that loops gets only the first, and only one that still thinks gets the last.
    allowed = ROOMS[:1] if loops(output) else ROOMS if output.turns[-1].is_unfinished else ROOMS[:-1]
    return next((room for room in allowed if room > limit), None)
