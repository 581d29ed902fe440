"""A handler inside someone else's program: it leaves that alone, and is not disturbed by it."""

import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from handler_core import EndpointHandler
from tests.helpers import ROOT
from tests.models import save_adapter, save_tiny, tiny_model, tiny_tokenizer

REQUEST = {"inputs": "the red fox", "parameters": {"max_new_tokens": 12}}
SAMPLED = {"inputs": "the", "parameters": {"max_new_tokens": 40, "temperature": 1, "seed": 1, "epsilon_cutoff": 1e-4}}


@pytest.fixture(scope="module")
def bfloat16_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bfloat16")
    tiny_model().bfloat16().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def host_state():
    generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    return generators, torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()


@pytest.mark.slow
@pytest.mark.parametrize("config", [{}, {"use_dora": True}, {"target_modules": ["embed_tokens", "q_proj"]}], ids=str)
def test_loading_and_sampling_leave_the_hosts_state_alone(tiny_dir, tmp_path, config):
    adapter = save_adapter(tmp_path, tiny_dir, 1, **config)
    before = host_state()
    EndpointHandler(adapter)(SAMPLED)
    assert host_state() == before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2", "mamba"])
def test_models_that_load_disturb_neither_each_other_nor_one_that_serves(bfloat16_dir, tmp_path, name):
    serving, over = EndpointHandler(save_tiny(tmp_path, name)), threading.Event()
    expected, loaded_alone = serving(REQUEST), EndpointHandler(bfloat16_dir)(REQUEST)

    def serve():
        return [serving(REQUEST) for _ in iter(over.is_set, True)]

    with ThreadPoolExecutor(3) as pool:
        replies = pool.submit(serve)
        try:
            loaded = list(pool.map(lambda _: EndpointHandler(bfloat16_dir)(REQUEST), range(6)))
        finally:
            over.set()
    assert loaded == [loaded_alone] * 6 and torch.get_default_dtype() == torch.float32
    assert replies.result() and all(reply == expected for reply in replies.result())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2"])
def test_the_hosts_default_dtype_changes_nothing(tmp_path, name, dtype):
    early = EndpointHandler(folder := save_tiny(tmp_path, name))
    expected = early(REQUEST), early(SAMPLED)
    torch.set_default_dtype(dtype)
    try:
        assert all((handler(REQUEST), handler(SAMPLED)) == expected for handler in (early, EndpointHandler(folder)))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.slow
def test_seeds_of_generate_repeat_beside_another_handler(tiny_dir):
    handlers = [EndpointHandler(tiny_dir) for _ in range(2)]
    expected = handlers[0](SAMPLED)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda handler: handler(SAMPLED), handlers * 4)) == [expected] * 8


FORKS = """
import os, signal, sys, torch
from handler_core import EndpointHandler, HandlerError
request = {"inputs": "the red fox", "parameters": {"max_new_tokens": 8, "regex": "[a-z ]+"}}
handler = EndpointHandler(sys.argv[1])
expected = handler(request)

def own_work():
    assert (torch.ones(300, 300) @ torch.ones(300, 300)).sum() == 300**3

def inherited():
    try:
        handler(request)
    except HandlerError as error:
        assert "forked" in str(error)
    else:
        raise AssertionError

def new():
    assert EndpointHandler(sys.argv[1])(request) == expected

for child in (own_work, inherited, new):
    if not (pid := os.fork()):
        signal.alarm(60)
        child()
        sys.exit(0)
    assert os.waitpid(pid, 0)[1] == 0, child.__name__
    assert handler(request | {"parameters": {"regex": child.__name__}})[0]["generated_text"] == child.__name__
"""


@pytest.mark.slow
def test_a_forked_child_lives_and_works_or_is_told_why_not(tiny_dir, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    done = subprocess.run([sys.executable, "-c", FORKS, tiny_dir], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
