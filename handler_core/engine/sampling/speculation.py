"""Drafts that need no model: what a constraint forces, and what followed where the last tokens appeared before.

A draft token is kept only where it equals the token that sampling chose anyway, so the reply does not change.
"""

from array import array

from handler_core.engine.sequence import Sequence

_MATCH_LENGTHS = (4, 2)
_LOOK_BACK = 4096
_MAX_FORCED = 32  # in one step, which every other request waits for
_WIDTH = array("i").itemsize


def forced_tokens(sequence: Sequence) -> list[int]:
    """Return the tokens that the grammar forces next, without the last, which the row before it gives."""
    room = sequence.params.max_new_tokens - sequence.new_count
    return sequence.constraint.forced_tokens(min(room, _MAX_FORCED))[:-1] if sequence.constraint else []


def propose_draft(sequence: Sequence) -> list[int]:
    ids = sequence.ids[-_LOOK_BACK:]
    room = sequence.params.max_new_tokens - sequence.new_count - 1
    text = array("i", ids).tobytes()
    for length in _MATCH_LENGTHS:
        at = text.rfind(text[-length * _WIDTH :], 0, len(text) - _WIDTH)
        if at >= 0 and at % _WIDTH == 0:
            # A longer match gets a longer draft.
            return ids[at // _WIDTH + length :][: min(room, 2 * length - 1)]
    return []
