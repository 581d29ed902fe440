"""Finds the few blocks of a model that 8 bits cannot hold. A block is the matrices of one attention or one MLP.

At a text's first token, an early block adds values above 10,000 and a late one takes them away again. What is left of
their rounding would be as large as the rest of the signal.
"""

import re
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from handler_core.engine.kernels.weights import PackedWeight

_HUGE = 1000
_MAX_SHARE = 1 / 8  # of the blocks, for a model whose values are large everywhere
_TOKENS = 8
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save)\b.*")  # peft's


def sensitive_weights(model: Any) -> list[Tensor]:
    """Return the weights of the blocks that write huge values, and of the first, whose error those magnify."""
    blocks: dict[str, list[Tensor]] = defaultdict(list)
    peaks: dict[str, float] = {}  # in the order in which they run

    def record(block: str, module: Any, inputs: Any, output: Tensor) -> None:
        peaks[block] = max(peaks.get(block, 0), output.abs().max().item())

    with ExitStack() as hooks:
        for path, module in model.base_model.named_modules():
            weight = module._parameters.get("weight")
            if isinstance(weight, PackedWeight) and not isinstance(module, nn.Embedding):
                blocks[block := _WRAPPER.sub("", path).rpartition(".")[0]].append(weight)
                hooks.enter_context(module.register_forward_hook(partial(record, block)))
        last = min(model.get_input_embeddings().weight.shape[0] - 1, 1000)
        model.base_model(input_ids=torch.linspace(0, last, _TOKENS).long()[:, None], use_cache=False)
    largest = sorted(peaks, key=peaks.__getitem__, reverse=True)[: int(_MAX_SHARE * len(peaks))]
    chosen = [*peaks][:1] + [block for block in largest if peaks[block] > _HUGE]
    return [weight for block in chosen for weight in blocks[block]]
