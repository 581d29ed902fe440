"""Which KV slot holds which token. The tensors themselves are in `attention.KVCache`.

A block is one token, and blocks form a tree: a block's key is its parent and its token. So any two sequences share
the KV of their whole common prefix, and nothing is ever copied or overwritten.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

PAD_SLOT = 0  # stays zero; pads rows of unequal length
SCRATCH_SLOT = 1  # takes the KV of a token that is stored already and runs again only for its logits
RESERVED_SLOTS = 2

Key = tuple[Hashable, int]


class BlockPool:
    def __init__(self, capacity: int, cached_tokens: int | None = None) -> None:
        """A slot takes memory once it is written. Past `cached_tokens` of them, idle ones are reused first."""
        self.capacity = capacity
        self.cached_tokens = min(capacity, cached_tokens or capacity)
        self._slot_of: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}
        self._users: dict[int, int] = {}
        # Unused but still cached, oldest first. Children come before their parents, so eviction takes leaves.
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return self.capacity - self.used

    def find(self, parent: Hashable, token: int) -> int | None:
        return self._slot_of.get((parent, token))

    def share(self, slot: int) -> None:
        self._idle.pop(slot, None)
        self._users[slot] = self._users.get(slot, 0) + 1

    def allocate(self, parent: Hashable, token: int) -> int:
        if len(self._key_of) < self.cached_tokens or not self._idle:
            slot = RESERVED_SLOTS + len(self._key_of)
        else:
            slot, _ = self._idle.popitem(last=False)
            del self._slot_of[self._key_of[slot]]
        self._key_of[slot] = key = (parent, token)
        self._slot_of[key] = slot
        self._users[slot] = 1
        return slot

    def release(self, slots: Sequence[int]) -> None:
        for slot in reversed(slots):
            self._users[slot] -= 1
            if not self._users[slot]:
                del self._users[slot]
                self._idle[slot] = None
