"""Starts the app under the real `spaces` package, on a torch without CUDA.

Only the device is stood in for: where a worker would copy the weights to its GPU, it gets them back on the CPU.
"""

import runpy
import sys
from pathlib import Path

import torch

torch.version.cuda = "12.8"
torch._C._cuda_init = lambda: None
torch.cuda._is_in_bad_fork = bool  # False, and unlike a lambda it can be pickled

sys.modules["bitsandbytes"] = None  # peft would import it, and it would take the pretence for a CUDA build

from spaces import zero  # noqa: E402

weights = {}
pack = zero.torch.pack


def pack_keeping_copies():
    weights.update({fake: real.clone() for fake, real in zero.torch.patching.cuda_aliases.items() if real is not None})
    return pack()


def move(callback=None):
    for fake, real in weights.items():
        fake.data = real


zero.torch.pack, zero.torch.move, zero.torch.init = pack_keeping_copies, move, lambda uuid: None
sys.path.insert(0, str(root := Path(__file__).parents[2]))
runpy.run_path(str(root / "app.py"), run_name="__main__")
