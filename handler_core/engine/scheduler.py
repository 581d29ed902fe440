"""Decides which tokens of which sequences go into the next forward pass."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

from handler_core.adapters import Adapter
from handler_core.engine.pool import SCRATCH, BlockPool
from handler_core.engine.sequence import Sequence
from handler_core.engine.speculation import guess

_MAX_SPECULATING = 4  # in a larger batch, extra rows are no longer nearly free


@dataclass
class Span:
    """Consecutive tokens of one sequence to run."""

    tokens: list[int]
    slots: "array[int]"  # of every token up to the last of these
    writes: list[int]  # where the KV of these goes
    logit_rows: int  # for how many of its last tokens: none in mid-prompt, and one more for each guessed token
    samplers: list[Sequence] = field(default_factory=list)  # several when their tokens are identical
    adapter: Adapter | None = None

    @property
    def start(self) -> int:
        return len(self.slots) - len(self.tokens)

    @property
    def draft(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.logit_rows + 1 :]


class Scheduler:
    """First come, first served, with background work behind all other. What is last in line is preempted first."""

    def __init__(self, capacity: int, seats: int, step_tokens: int, *, share: bool, speculate: bool) -> None:
        self.pool = BlockPool(capacity)
        self.line: list[Sequence] = []
        self.seats = self._full_seats = seats
        self.step_tokens = self._full_step_tokens = step_tokens
        self.preemptions = 0
        self._share = share
        self._speculate = speculate

    def add(self, sequences: list[Sequence]) -> None:
        self.line += sequences
        self.line.sort(key=lambda each: each.request.background)

    def schedule(self) -> list[Span]:
        for sequence in self.line[self.seats :]:
            self._preempt(sequence)
        seated = self.line[: self.seats]
        spans: list[Span] = []
        ending_in: dict[int, Span] = {}
        budget = self.step_tokens
        for place, sequence in enumerate(seated):
            self._reuse_prefix(sequence)
            if twin := ending_in.get(self._next_slot(sequence) or -1):
                self._claim(sequence, sequence.ids[-1:])
                twin.samplers.append(sequence)
                continue
            missing = len(sequence.ids) - len(sequence.slots)
            count = 1 if missing == 1 else min(missing, max(budget, 0))  # decoding never waits for a prompt
            if not self._make_room(missing, seated[place + 1 :]):
                # Those behind it are preempted by now. It waits for the ones ahead, without holding them up.
                self._preempt(sequence)
                break
            if count:
                spans.append(span := self._span(sequence, count, speculate=len(seated) <= _MAX_SPECULATING))
                budget -= count if missing > 1 else 0
                if span.samplers:
                    ending_in[span.slots[len(sequence.ids) - 1]] = span
        return spans

    def settle(self) -> None:
        """After a step: let go of wrong guesses, of replies that start again, and of sequences that are over."""
        for sequence in self.line:
            over = sequence.finished or sequence.cancelled.is_set()
            self._trim(sequence, 0 if over else len(sequence.ids) - 1)
            sequence.finished = over
        self.line = [sequence for sequence in self.line if not sequence.finished]
        if not self.line:
            self.seats, self.step_tokens = self._full_seats, self._full_step_tokens

    def forget(self) -> None:
        """Drop all KV, when some of it cannot be trusted. Unfinished sequences recompute theirs."""
        self.pool = BlockPool(self.pool.capacity)
        for sequence in self.line:
            del sequence.slots[:]

    def shrink(self) -> bool:
        """Halve the batch until the engine is next idle. False when it cannot get smaller."""
        before = (min(self.seats, len(self.line)), self.step_tokens)
        self.seats, self.step_tokens = max(1, before[0] // 2), max(min(16, before[1]), before[1] // 2)
        return (self.seats, self.step_tokens) != before

    def _span(self, sequence: Sequence, count: int, *, speculate: bool) -> Span:
        start = len(sequence.slots)
        tokens = sequence.ids[start : start + count]
        complete = start + count == len(sequence.ids)
        draft = guess(sequence)[: self.pool.available - count] if complete and speculate and self._speculate else []
        writes = self._claim(sequence, tokens + draft)
        rows, samplers = (1 + len(draft), [sequence]) if complete else (0, [])
        return Span(tokens + draft, sequence.slots[:], writes, rows, samplers, sequence.request.adapter)

    def _parent(self, sequence: Sequence) -> Hashable:
        if sequence.slots:
            return sequence.slots[-1]
        return sequence.request.adapter if self._share else object()

    def _next_slot(self, sequence: Sequence) -> int | None:
        return self.pool.find(self._parent(sequence), sequence.ids[len(sequence.slots)])

    def _reuse_prefix(self, sequence: Sequence) -> None:
        """Also takes blocks that this very step will fill: each layer writes all its KV before it attends."""
        while len(sequence.slots) < len(sequence.ids) - 1 and (slot := self._next_slot(sequence)):
            self.pool.share(slot)
            sequence.slots.append(slot)

    def _claim(self, sequence: Sequence, tokens: list[int]) -> list[int]:
        if sequence.cached_tokens is None:
            sequence.cached_tokens = len(sequence.slots)
        writes = []
        for token in tokens:
            parent = self._parent(sequence)
            if stored := self.pool.find(parent, token):
                self.pool.share(stored)
            sequence.slots.append(stored or self.pool.allocate(parent, token))
            writes.append(SCRATCH if stored else sequence.slots[-1])
        return writes

    def _make_room(self, blocks: int, behind: list[Sequence]) -> bool:
        while self.pool.available < blocks and behind:
            self._preempt(behind.pop())
        return self.pool.available >= blocks

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += bool(sequence.slots) and sequence.cached_tokens is not None
        self._trim(sequence, 0)

    def _trim(self, sequence: Sequence, length: int) -> None:
        if len(sequence.slots) > length:
            self.pool.release(sequence.slots[length:])
            del sequence.slots[length:]
