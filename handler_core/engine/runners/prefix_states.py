"""Keeps the model's own cache at the end of shared prefixes.

A recurrent state cannot be cut back to fewer tokens. So it is kept where prompts were seen to part.
"""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np

from handler_core.engine.runners import model_caches
from handler_core.models.adapters import Adapter

Ids = tuple[int, ...]

_MAX_STATES = 256
_MAX_PROMPTS = 128


@dataclass(frozen=True, eq=False)
class State:
    """The cache of one row after so many tokens. A pass may only run on a copy of it."""

    length: int
    cache: dict[str, Any]


class PrefixStates:
    def __init__(self, max_bytes: int, min_tokens: int = 16) -> None:
        """A state that spares fewer than `min_tokens` is not worth the pass that makes it."""
        self.min_tokens = min_tokens
        self.used_bytes = 0
        self._max_bytes = max_bytes
        # Both have the least recently used first.
        self._states: OrderedDict[tuple[Adapter | None, Ids], State] = OrderedDict()
        self._prompts: OrderedDict[tuple[Adapter | None, Ids], Any] = OrderedDict()

    def note(self, adapter: Adapter | None, prompt: Ids) -> None:
        """Remember a prompt, so that others can be compared with it."""
        self._prompts[adapter, prompt] = np.array(prompt, np.int32)
        self._prompts.move_to_end((adapter, prompt))
        if len(self._prompts) > _MAX_PROMPTS:
            self._prompts.popitem(last=False)

    def shared_lengths(self, adapter: Adapter | None, prompt: Ids) -> set[int]:
        """Return how many tokens the prompt shares with each of the other recent ones."""
        ids = np.array(prompt, np.int32)
        others = (other for key, other in self._prompts.items() if key[0] == adapter and key[1] != prompt)
        return {int(np.append(ids[: len(other)] == other[: len(ids)], False).argmin()) for other in others}

    def longest(self, adapter: Adapter | None, ids: Ids) -> State | None:
        """Return the state after the longest prefix of these tokens that has one."""
        keys = [key for key in self._states if key[0] == adapter and key[1] == ids[: len(key[1])]]
        if not keys:
            return None
        self._states.move_to_end(key := max(keys, key=lambda key: len(key[1])))
        return self._states[key]

    def keep(self, adapter: Adapter | None, ids: Ids, state: State) -> None:
        size = model_caches.bytes_of(state.cache)
        if size <= self._max_bytes:
            self._states[adapter, ids] = state
            self.used_bytes += size
        while self.used_bytes > self._max_bytes or len(self._states) > _MAX_STATES:
            self.used_bytes -= model_caches.bytes_of(self._states.popitem(last=False)[1].cache)

    def clear(self) -> None:
        self._states.clear()
        self._prompts.clear()
        self.used_bytes = 0
