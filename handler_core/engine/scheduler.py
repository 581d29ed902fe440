"""Decides which tokens of which sequences go into the next forward pass."""

from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from handler_core.engine.fairness import assign_turns, priority
from handler_core.engine.kv.block_pool import SCRATCH_SLOT, BlockPool
from handler_core.engine.sampling.speculation import forced_tokens, propose_draft
from handler_core.engine.sequence import Sequence
from handler_core.models.adapters import Adapter

_MAX_SPECULATING = 4  # in a larger batch, extra rows are no longer nearly free


@dataclass
class Span:
    """Consecutive tokens of one sequence to run: a chunk of its prefill, or a decode with its draft tokens."""

    tokens: list[int]
    slots: "array[int]"  # of every token up to the last of these
    slot_mapping: list[int]  # the slots that their KV is written to
    logit_rows: int  # for how many of its last tokens: those that score a prompt, then those that are sampled from
    sequences: list[Sequence] = field(default_factory=list)  # that sample from it; several if they are identical
    adapter: Adapter | None = None
    draft: list[int] = field(default_factory=list)  # the last of its tokens
    owner: Sequence | None = None
    scoring_rows: int = 0

    @property
    def start(self) -> int:
        return len(self.slots) - len(self.tokens)


class Scheduler:
    """Requests take turns, with background work after all other. The last sequence is preempted first."""

    def __init__(
        self,
        capacity: int,
        max_num_seqs: int,
        max_prefill_tokens: int,
        *,
        share: bool,
        speculate: bool,
        in_waves: bool = False,
        cached_tokens: int | None = None,
    ) -> None:
        """`in_waves` is for a runner whose batches nothing can join: background work then starts many at a time."""
        self.pool = BlockPool(capacity, cached_tokens)
        self._in_waves = in_waves
        self.sequences: list[Sequence] = []  # in order of priority
        self.max_num_seqs = self._full_max_num_seqs = max_num_seqs
        self.max_prefill_tokens = self._full_max_prefill_tokens = max_prefill_tokens
        self.preemptions = 0
        self._share = share
        self._speculate = speculate
        self.draft_alone: Callable[[Sequence], list[int]] = lambda sequence: []  # a draft model's
        self.drop_states: Callable[[], None] = lambda: None  # a runner's, which are not in the pool

    @property
    def running(self) -> list[Sequence]:
        return self.sequences[: self.max_num_seqs]

    @property
    def waiting(self) -> list[Sequence]:
        return self.sequences[self.max_num_seqs :]

    def add(self, sequences: list[Sequence]) -> None:
        assign_turns(sequences, self.sequences)
        self.sequences = sorted(self.sequences + sequences, key=priority)

    def schedule(self) -> list[Span]:
        for sequence in self.waiting:
            self._preempt(sequence)
        running = self.running
        if self._in_waves and sum(bool(other.slots) for other in running) > self.max_num_seqs // 4:
            running = [other for other in running if other.slots or not other.request.background]
        spans: list[Span] = []
        ending_in: dict[int, Span] = {}
        shortest, reserved = self._reserve_for_shortest(running)
        prefill_budget = self.max_prefill_tokens - reserved
        for place, sequence in enumerate(running):
            if sequence is shortest:
                prefill_budget += reserved
            self._reuse_prefix(sequence)
            identical = ending_in.get(self._next_slot(sequence) or -1)
            if identical and sequence.score_position is None:
                self._allocate(sequence, sequence.ids[-1:])
                identical.sequences.append(sequence)
                continue
            missing = len(sequence.ids) - len(sequence.slots)
            is_prefill = missing > 1
            count = min(missing, prefill_budget) if is_prefill else 1  # a decode never waits for a prefill
            if not self._make_room(missing, running[place + 1 :]):
                # Those behind it are preempted by now. It waits for the ones ahead, without holding them up.
                self._preempt(sequence)
                break
            if count:
                spans.append(span := self._span(sequence, count, len(running)))
                if is_prefill:
                    prefill_budget -= count
                if span.sequences:
                    ending_in[span.slots[len(sequence.ids) - 1]] = span
        return spans

    def postprocess(self) -> None:
        """Free the KV of rejected draft tokens, of restarted replies and of finished sequences."""
        for sequence in self.sequences:
            done = sequence.finished or sequence.is_cancelled
            self._trim(sequence, 0 if done else len(sequence.ids) - 1)
            sequence.finished = done
        self.sequences = [sequence for sequence in self.sequences if not sequence.finished]
        if not self.sequences:
            self.max_num_seqs, self.max_prefill_tokens = self._full_max_num_seqs, self._full_max_prefill_tokens

    def reset_cache(self) -> None:
        """Drop all KV, when some of it cannot be trusted. Unfinished sequences recompute theirs."""
        self.pool = BlockPool(self.pool.capacity, self.pool.cached_tokens)
        self.drop_states()
        for sequence in self.sequences:
            del sequence.slots[:]

    def shrink(self) -> bool:
        """Halve the batch until the engine is next idle. False when it cannot get smaller."""
        before = (min(self.max_num_seqs, len(self.sequences)), self.max_prefill_tokens)
        self.max_num_seqs, self.max_prefill_tokens = max(1, before[0] // 2), max(min(16, before[1]), before[1] // 2)
        return (self.max_num_seqs, self.max_prefill_tokens) != before

    def _reserve_for_shortest(self, running: list[Sequence]) -> tuple[Sequence | None, int]:
        """Up to half of a step's prefill, so that a short prompt does not wait for another request's long one."""
        missing = {
            sequence: count
            for sequence in running
            if (count := len(sequence.ids) - len(sequence.slots)) > 1 and not sequence.request.background
        }
        if len({sequence.recipient for sequence in missing}) < 2:
            return None, 0
        shortest = min(missing, key=missing.__getitem__)
        return shortest, min(missing[shortest], self.max_prefill_tokens // 2)

    def _draft(self, sequence: Sequence, running: int) -> list[int]:
        if sequence.constraint and (forced := forced_tokens(sequence)):
            return forced
        of_model = self.draft_alone(sequence) if running == 1 and not sequence.constraint else []
        return of_model or (propose_draft(sequence) if running <= _MAX_SPECULATING else [])

    def _span(self, sequence: Sequence, count: int, running: int) -> Span:
        start = len(sequence.slots)
        tokens = sequence.ids[start : start + count]
        samples = start + count == len(sequence.ids) and sequence.request.generates
        draft = self._draft(sequence, running)[: self.pool.available - count] if samples and self._speculate else []
        slot_mapping = self._allocate(sequence, tokens + draft)
        span = Span(tokens + draft, sequence.slots[:], slot_mapping, 0, [], sequence.request.adapter, draft, sequence)
        if sequence.score_position is not None:
            end = min(start + count, len(sequence.request.prompt_ids) - 1)
            span.logit_rows = span.scoring_rows = max(0, end - sequence.score_position)
        if samples:
            span.sequences.append(sequence)
            span.logit_rows += 1 + len(draft)
        return span

    def _parent(self, sequence: Sequence) -> Hashable:
        if sequence.slots:
            return sequence.slots[-1]
        return sequence.request.adapter if self._share else object()

    def _next_slot(self, sequence: Sequence) -> int | None:
        return self.pool.find(self._parent(sequence), sequence.ids[len(sequence.slots)])

    def _reuse_prefix(self, sequence: Sequence) -> None:
        """Take over the cached blocks of a prefix.

        That includes blocks that this very step will fill, since each layer writes all its KV before it attends.
        """
        first_with_logits = len(sequence.ids) - 1 if sequence.score_position is None else sequence.score_position
        while len(sequence.slots) < first_with_logits and (slot := self._next_slot(sequence)):
            self.pool.share(slot)
            sequence.slots.append(slot)

    def _allocate(self, sequence: Sequence, tokens: list[int]) -> list[int]:
        if sequence.cached_tokens is None:
            sequence.cached_tokens = len(sequence.slots)
        slot_mapping = []
        for token in tokens:
            parent = self._parent(sequence)
            if stored := self.pool.find(parent, token):
                self.pool.share(stored)
            sequence.slots.append(stored or self.pool.allocate(parent, token))
            slot_mapping.append(SCRATCH_SLOT if stored else sequence.slots[-1])
        return slot_mapping

    def _make_room(self, blocks: int, behind: list[Sequence]) -> bool:
        while self.pool.available < blocks and behind:
            self._preempt(behind.pop())
        return self.pool.available >= blocks

    def _preempt(self, sequence: Sequence) -> None:
        if sequence.slots and sequence.cached_tokens is not None:
            self.preemptions += 1
        self._trim(sequence, 0)

    def _trim(self, sequence: Sequence, length: int) -> None:
        if len(sequence.slots) > length:
            self.pool.release(sequence.slots[length:])
            del sequence.slots[length:]
