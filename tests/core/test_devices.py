"""The engine on a device that is no CPU: on CUDA where there is one, and always on a stand-in."""

import os
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from handler_core.engine.kv.attention import KVCache
from handler_core.engine.runners import selection
from handler_core.engine.runners.cuda_graphs import CudaCapture
from handler_core.errors import LoadError
from handler_core.models.devices import choose_dtype, placement_of
from handler_core.settings import Settings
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


def test_the_pool_is_written_without_an_operation_that_mps_may_lack():
    class WithoutIndexCopy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert "index_copy" not in str(function)
            return function(*args, **kwargs or {})

    entries = torch.randn(2, 3, 4)
    with WithoutIndexCopy():
        pool = KVCache(8).write(0, torch.tensor([7, 3]), entries)
    assert torch.equal(pool[7], entries[0]) and torch.equal(pool[3], entries[1])


def pretend_gpus(monkeypatch, *free_bytes):
    def memory_of(device):
        return free_bytes[getattr(device, "index", device)], max(free_bytes)

    cuda = {"is_available": lambda: True, "device_count": lambda: len(free_bytes), "mem_get_info": memory_of}
    for name, function in (cuda | {"empty_cache": int, "get_device_capability": lambda device: (7, 5)}).items():
        monkeypatch.setattr(torch.cuda, name, function)


@pytest.mark.parametrize(("free_bytes", "tokens"), [((3e8, 9e8), 6000), ((9e8, 1e8), 6000), ((9e8, 9e8), 18000)])
def test_the_pool_fits_the_tightest_card(monkeypatch, free_bytes, tokens):
    model, per_token = tiny_model(), Counter({torch.device("cuda:0"): 30_000, torch.device("cuda:1"): 10_000})
    pretend_gpus(monkeypatch, *free_bytes)
    assert selection._pool_tokens(model, per_token, Settings())[0] == tokens


@pytest.mark.parametrize(
    ("cards", "weights", "spread"), [(2, 3e9, "sequential"), (2, 7e9, "balanced"), (1, 7e9, "sequential")]
)
def test_a_model_that_would_fill_one_card_is_spread_evenly(monkeypatch, cards, weights, spread):
    config = tiny_model().config
    pretend_gpus(monkeypatch, *[15e9] * cards)
    assert placement_of(Settings(), config, torch.bfloat16, weights)["device_map"] == spread


@pytest.mark.parametrize(("place", "is_told"), [("cpu", True), ("disk", True), (1, False)])
def test_layers_that_do_not_fit_the_gpu_are_told_of(caplog, place, is_told):
    model = tiny_model()
    model.hf_device_map = {"model": 0, "lm_head": place}
    tiny_core(model=model, kernels=False)
    assert ("no room for 1 part" in caplog.text and "--quantization 4bit" in caplog.text) == is_told
