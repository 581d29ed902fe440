"""When two ways of computing the same logits count as equal."""

import torch

# The largest squared error of a row, relative to its variance. Rounding stays well below; a wrong mask is near 1.
_TOLERANCE = {torch.float32: 1e-7, torch.float16: 1e-3, torch.bfloat16: 2e-2}


def agrees(logits: torch.Tensor, reference: torch.Tensor, dtype: torch.dtype) -> bool:
    logits, reference = logits.float().cpu(), reference.float().cpu()
    error = (logits - reference).var(-1) / reference.var(-1)
    return bool(error.max() <= _TOLERANCE[dtype])
