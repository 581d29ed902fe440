"""The engine on a device that is no CPU: on CUDA where there is one, and always on a stand-in."""

import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch

from handler_core.engine.runners.cuda_graphs import CudaCapture
from handler_core.errors import LoadError
from handler_core.models.devices import choose_dtype
from tests.helpers import ROOT
from tests.models import tiny_core, tiny_model


@pytest.mark.slow
@pytest.mark.parametrize("name", ["exactness", "sampling", "constraints", "lifecycle"])
def test_the_engines_tests_pass_on_a_stand_in_device(name):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "--stand-in-device", f"tests/core/test_{name}.py"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTEST_ADDOPTS": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]


@pytest.mark.slow
def test_the_stand_in_refuses_what_cuda_refuses():
    script = """
import pytest, torch
from tests.stand_in_device import DEVICE
there = torch.arange(3, device=DEVICE)
assert (there * torch.tensor(2))[torch.tensor([2])].tolist() == [4] and there.cpu().numpy().sum() == 3
here = torch.arange(3)
for wrong in (there.numpy, lambda: there + here, lambda: here[there], lambda: there.gather(0, here)):
    with pytest.raises((RuntimeError, TypeError)):
        wrong()
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.parametrize(("is_recent", "expected"), [(True, torch.bfloat16), (False, torch.float16)])
def test_a_mac_gets_bfloat16_where_it_has_it(monkeypatch, is_recent, expected):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *version: is_recent)
    assert choose_dtype("auto", "mps") == expected


def test_a_model_that_overflows_in_float16_is_refused():
    model = tiny_model()
    model.model.layers[0].mlp.down_proj.weight.data *= 2e4
    with pytest.raises(LoadError, match=r"overflows in float16.*bfloat16"):
        tiny_core(model=model.half(), kernels=False)


def test_captures_share_one_stream_and_end_after_one_that_fails(monkeypatch):
    streams = []

    @contextmanager
    def graph(graph, pool, stream, **options):
        streams.append(stream)
        yield

    def failing():
        raise RuntimeError("capture_end failed")

    cuda = {"graph": graph, "graph_pool_handle": object, "CUDAGraph": object, "Stream": lambda device: object()}
    cuda |= {"device": nullcontext, "stream": nullcontext, "current_stream": str}
    monkeypatch.setattr(torch, "cuda", SimpleNamespace(**cuda))
    capture = CudaCapture("cuda:0")
    capture(int)
    for run in (failing, int):
        with pytest.raises(RuntimeError):
            capture(run)
    assert len(streams) == 2 and streams[0] is streams[1]
