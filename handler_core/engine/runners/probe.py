"""Compares a runner with the model's own forward pass.

No flag of transformers tells whether a model can run on our attention function, or with padding, and those that cannot
are silently wrong. So we try.
"""

from array import array
from dataclasses import dataclass
from typing import Any

import torch

from handler_core.engine.kv.block_pool import RESERVED_SLOTS
from handler_core.engine.runners.batched import BatchedRunner, UnsupportedAttentionError
from handler_core.engine.runners.lockstep import LockstepRunner
from handler_core.engine.runners.tolerance import agrees
from handler_core.engine.scheduler import Span
from handler_core.models.adapters import Adapter, Adapters

_LENGTH = 12
_MAX_ADAPTERS = 3  # a training folder may bring dozens of plain ones, all of one shape
CAPACITY = 2 * _LENGTH
# Where two sequences are cut into passes: packed prompts, a prompt's second chunk beside a decode, two decodes.
_CUTS = ((0, 5, 11, 12), (0, 10, 11, 12))


@dataclass(eq=False)
class _Sequence:
    """The part of a sequence that the lockstep runner reads."""

    ids: list[int]
    new_count: int = 0
    finished: bool = False
    cached_tokens: int = 0


class Probe:
    def __init__(self, model: Any, adapters: Adapters, dtype: torch.dtype) -> None:
        """`dtype` is what the model's products are rounded to."""
        self._dtype = dtype
        size = model.get_input_embeddings().weight.shape[0]
        # Low ids are common tokens, on which a trained model is far from chaotic.
        self._ids = torch.randint(min(size, 1000), (2, _LENGTH), generator=torch.Generator().manual_seed(0))
        self._expected: dict[Adapter | None, torch.Tensor] = {}
        for adapter in (*list(adapters.loaded.values())[: _MAX_ADAPTERS if adapters.plain else None], None):
            adapters.activate(adapter)
            self._expected[adapter] = model(input_ids=self._ids.to(model.device), use_cache=False).logits

    @property
    def overflows(self) -> bool:
        return not all(logits.isfinite().all() for logits in self._expected.values())

    def agrees_with(self, other: "Probe") -> bool:
        return all(agrees(other._expected[adapter], logits, self._dtype) for adapter, logits in self._expected.items())

    def mismatch(self, runner: BatchedRunner) -> str:
        """Empty where the runner is right."""
        for adapter, expected in self._expected.items():
            try:
                logits = torch.cat([runner.run(self._spans(step), adapter) for step in (1, 2, 3)])
            except UnsupportedAttentionError as error:
                return str(error)
            except Exception as error:
                return f"a batched pass raised {type(error).__name__}: {' '.join(str(error).split())[:200]}"
            if not runner.kv_cache.layers:
                return "the model does not use transformers' attention interface"
            wanted = [expected[row, cuts[step] - 1] for step in (1, 2, 3) for row, cuts in enumerate(_CUTS)]
            if not agrees(logits, torch.stack(wanted), self._dtype):
                return "a batched pass differs from the model's own"
        return ""

    def passes(self, runner: LockstepRunner) -> bool:
        """Check two prompts, one of them twice."""
        return self._follows(runner, [0, 1, 1], [4 if runner.pads else 9, 9, 9], steps=4)

    def resumes(self, runner: LockstepRunner) -> bool:
        """Check a lone prompt, then two that go on from its state beside one that does not."""
        ends = [10, 7, 8] if runner.pads else [10, 10, 10]
        return self._follows(runner, [1], [5], steps=1) and self._follows(runner, [1, 0, 1], ends, steps=3)

    def _follows(self, runner: LockstepRunner, rows: list[int], ends: list[int], steps: int) -> bool:
        """Compare the starts of these rows over steps in which sequences leave."""
        sequences: list[Any] = [_Sequence([]) for _ in rows]
        everyone = range(len(rows))
        try:
            for step, present in enumerate([everyone, everyone, (0, 2), (0,)][:steps]):
                spans = []
                for at in present:
                    sequences[at].ids, sequences[at].new_count = self._ids[rows[at], : ends[at] + step].tolist(), step
                    spans.append(Span([], array("q", sequences[at].ids), [], 1, owner=sequences[at]))
                wanted = torch.stack([self._expected[None][rows[at], ends[at] + step - 1] for at in present])
                if not agrees(runner.run(spans, None), wanted, self._dtype):
                    return False
        except Exception:
            return False
        return True

    def _spans(self, step: int) -> list[Span]:
        spans = []
        for row, cuts in enumerate(_CUTS):
            start, end = cuts[step - 1], cuts[step]
            slots = array("q", range(RESERVED_SLOTS + row, RESERVED_SLOTS + row + 2 * end, 2))
            spans.append(Span(self._ids[row, start:end].tolist(), slots, list(slots[start:]), logit_rows=1))
        return spans
