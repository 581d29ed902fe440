"""Decode steps replayed from CUDA graphs, one for each bucket of batch size and context length."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from handler_core.adapters import Adapter
from handler_core.engine.kv.attention import AttentionGroup, Batch, KVCache
from handler_core.engine.kv.block_pool import PAD_SLOT, SCRATCH_SLOT
from handler_core.engine.runners.tolerance import agrees
from handler_core.engine.scheduler import Span

logger = logging.getLogger(__name__)

_CONTEXT_STEP = 256
_MAX_CELLS = 64 * 2048  # rows times context; beyond it the padding costs more than the launches saved
_MAX_GRAPHS = 64
_HEAD = 3  # a row of the input holds its token, position and write slot, then its context's slots

Replay = Callable[[], Tensor]


class CudaCapture:
    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()

    def __call__(self, run: Replay) -> Replay:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._memory, capture_error_mode="thread_local"):
            output = run()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@dataclass
class _Graph:
    inputs: Tensor
    replay: Replay


class DecodeGraphs:
    def __init__(
        self,
        forward: Callable[[Batch, Adapter | None], Tensor],
        kv_cache: KVCache,
        device: torch.device,
        capture: Callable[[Replay], Replay],
    ) -> None:
        self.working = True
        self._forward = forward
        self._kv_cache = kv_cache
        self._device = device
        self._capture = capture
        self._graphs: dict[tuple[int, int, Adapter | None], _Graph] = {}

    def run(self, spans: list[Span], adapter: Adapter | None) -> Tensor | None:
        """None when this step has no graph and must run eagerly."""
        rows = _power_of_two(len(spans))
        context = _power_of_two(max(_CONTEXT_STEP, *(len(span.slots) for span in spans)))
        decoding = all(len(span.tokens) == span.logit_rows == 1 for span in spans)
        key = (rows, context, adapter)
        if not (self.working and decoding and rows * context <= _MAX_CELLS):
            return None
        inputs = np.full((rows, _HEAD + context), PAD_SLOT)
        inputs[:, 2] = SCRATCH_SLOT
        for row, span in zip(inputs, spans, strict=False):
            row[:_HEAD] = span.tokens[0], span.start, span.slot_mapping[0]
            row[_HEAD : _HEAD + len(span.slots)] = span.slots
        if key not in self._graphs and not self._record(key, torch.from_numpy(inputs).to(self._device)):
            return None
        graph = self._graphs[key]
        graph.inputs.copy_(torch.from_numpy(inputs))
        return graph.replay()[: len(spans)].clone()  # the next replay overwrites it

    def _record(self, key: tuple[int, int, Adapter | None], inputs: Tensor) -> bool:
        def run() -> Tensor:
            tokens, positions, slot_mapping = inputs[:, :_HEAD].T.contiguous()
            group = AttentionGroup(positions[:, None], inputs[:, _HEAD:].contiguous())
            rows = torch.arange(len(inputs), device=inputs.device)
            return self._forward(Batch(self._kv_cache, tokens, positions, slot_mapping, rows, [group]), key[2])

        if len(self._graphs) >= _MAX_GRAPHS:
            return False
        eager = run()  # also the warm-up that a capture needs
        try:
            replay = self._capture(run)
            problem = "" if agrees(replay(), eager, eager.dtype) else "a replay differs from the eager pass"
        except RuntimeError as error:
            problem = str(error).partition("\n")[0]
        if problem:
            logger.warning("Going on without CUDA graphs: %s", problem)
            self.working = False
            self._graphs.clear()
            return False
        self._graphs[key] = _Graph(inputs, replay)
        return True


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
