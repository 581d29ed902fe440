"""Decode steps replayed from CUDA graphs, one for each bucket of batch size and context length."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from handler_core.engine.kv.attention import AttentionGroup, Batch, KVCache
from handler_core.engine.kv.block_pool import PAD_SLOT, SCRATCH_SLOT
from handler_core.engine.runners.tolerance import agrees
from handler_core.engine.scheduler import Span
from handler_core.models.adapters import Adapter

logger = logging.getLogger(__name__)

_WARM_CONTEXTS = (256, 512, 1024)
_MAX_CELLS = 64 * 2048  # rows times context; beyond it the padding costs more than the launches saved
_MAX_GRAPHS = 64
_HEAD = 3  # a row of the input holds its token, position and write slot, then its context's slots

Replay = Callable[[], Tensor]


class CudaCapture:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # graphs share their pool's memory only if they share their stream
        self._has_failed = False

    def __call__(self, run: Replay) -> Replay:
        """Capture a graph on the model's device. A capture on another one records nothing."""
        if self._has_failed:  # the allocator may still be capturing
            raise RuntimeError("an earlier capture failed")
        graph, self._has_failed = torch.cuda.CUDAGraph(), True
        with (
            torch.cuda.device(self._device),
            torch.cuda.stream(torch.cuda.current_stream(self._device)),  # restores it, which a failed capture does not
            torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"),
        ):
            output = run()
        self._has_failed = False

        def replay() -> Tensor:
            with torch.cuda.device(self._device):
                graph.replay()
            return output

        return replay


class _Bucket(NamedTuple):
    rows: int
    context: int
    adapter: Adapter | None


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
        self.graphs: OrderedDict[_Bucket, _Graph] = OrderedDict()  # the least recently used first
        self._failed: set[_Bucket] = set()
        self._forward = forward
        self._kv_cache = kv_cache
        self._device = device
        self._capture = capture

    def warm_up(self, max_num_seqs: int) -> bool:
        """Capture the usual buckets now, and not in the middle of a request. False if not even the first works."""
        sizes = sorted({_power_of_two(rows) for rows in range(1, max_num_seqs + 1)})
        buckets = [_Bucket(rows, context, None) for context in _WARM_CONTEXTS for rows in sizes]
        if not self._graph(buckets[0]):
            return False
        for bucket in buckets:
            self._graph(bucket)
        return True

    def run(self, spans: list[Span], adapter: Adapter | None) -> Tensor | None:
        """Replay this step's graph, or return None if it has none. Each draft token is a row of its own."""
        is_decode = all(len(span.tokens) == span.logit_rows == 1 + len(span.draft) for span in spans)
        if not is_decode or (adapter and adapter.scale != 1):  # a graph holds the scale as a constant
            return None
        tokens = [(span, at) for span in spans for at in range(len(span.tokens))]
        context = _power_of_two(max(_WARM_CONTEXTS[0], *(len(span.slots) for span in spans)))
        bucket = _Bucket(_power_of_two(len(tokens)), context, adapter)
        if not (graph := self._graph(bucket)):
            return None
        inputs = _blank_inputs(bucket)
        for row, (span, at) in zip(inputs, tokens, strict=False):
            row[:_HEAD] = span.tokens[at], span.start + at, span.slot_mapping[at]
            row[_HEAD : _HEAD + len(span.slots)] = span.slots
        graph.inputs.copy_(torch.from_numpy(inputs))
        return graph.replay()[: len(tokens)].clone()  # the next replay overwrites it

    def _graph(self, bucket: _Bucket) -> _Graph | None:
        if bucket in self._failed or bucket.rows * bucket.context > _MAX_CELLS:
            return None
        if bucket not in self.graphs:
            try:
                self.graphs[bucket] = self._record(bucket)
            except RuntimeError as error:
                logger.warning(
                    "Going on without the CUDA graph for %d rows of %d tokens: %s", *bucket[:2], str(error)[:200]
                )
                self._failed.add(bucket)
                return None
            if len(self.graphs) > _MAX_GRAPHS:
                self.graphs.popitem(last=False)
        self.graphs.move_to_end(bucket)
        return self.graphs[bucket]

    def _record(self, bucket: _Bucket) -> _Graph:
        """Capture a graph, and check it on other inputs. A graph that recorded nothing would pass on the same."""
        inputs = torch.from_numpy(_blank_inputs(bucket)).to(self._device)

        def run() -> Tensor:
            tokens, positions, slot_mapping = inputs[:, :_HEAD].T.contiguous()
            group = AttentionGroup(positions[:, None], inputs[:, _HEAD:].contiguous())
            rows = torch.arange(len(inputs), device=inputs.device)
            return self._forward(Batch(self._kv_cache, tokens, positions, slot_mapping, rows, [group]), bucket.adapter)

        run()  # the warm-up that a capture needs
        replay = self._capture(run)
        inputs[:, 0], inputs[:, 1], inputs[:, _HEAD + 1] = 7, 1, SCRATCH_SLOT
        replayed = replay().clone()
        if not agrees(replayed, run(), replayed.dtype):
            raise RuntimeError("a replay differs from the eager pass")
        return _Graph(inputs, replay)


def _blank_inputs(bucket: _Bucket) -> Any:
    inputs = np.full((bucket.rows, _HEAD + bucket.context), PAD_SLOT)
    inputs[:, 2] = SCRATCH_SLOT
    return inputs


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
