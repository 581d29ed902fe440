"""Gumbel noise as a pure function of (seed, position, token id).

The token with the highest score plus noise is an exact draw from the scores' softmax. Since the noise depends on
nothing else, a reply does not depend on its batch, and two parameter sets under one seed write the same text until
their distributions really part.
"""

import torch

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # SplitMix64's finaliser
_BITS = 23  # with the half added below, all that float32 holds exactly


def noise_key(seed: int, position: int, attempt: int = 0) -> int:
    key = 0
    for part in (seed, position, attempt):
        key = (key + part + _GOLDEN) & _MASK
        for shift, factor in _ROUNDS:
            key = ((key ^ key >> shift) * factor) & _MASK
        key ^= key >> 31
    return _signed(key)


def gumbel(keys: list[int], ids: torch.Tensor) -> torch.Tensor:
    """Noise for a [rows, tokens] tensor of ids, with one key a row."""
    bits = ids * _signed(_GOLDEN) + ids.new_tensor(keys)[:, None]
    for shift, factor in _ROUNDS:
        bits = (bits ^ _shift_right(bits, shift)) * _signed(factor)
    uniform = (_shift_right(bits, 64 - _BITS).float() + 0.5) / 2**_BITS
    return -(-uniform.log()).log()


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def _shift_right(bits: torch.Tensor, shift: int) -> torch.Tensor:
    # torch's shift of a signed integer drags the sign bit along.
    return (bits >> shift) & (2 ** (64 - shift) - 1)
