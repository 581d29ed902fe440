import gc
import os
from importlib.util import find_spec

import pytest
import torch
from hypothesis import HealthCheck, settings

from evals.floor import indexer
from evals.floor.embedding import ENGLISH, choose_embedder
from handler_core.core import Core
from handler_core.settings import Settings
from tests import models
from tests.models import GPT2, SMOL, save_adapter, save_tiny, tiny_core

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for variable in [name for name in os.environ if name.startswith("HANDLER_") or name in ("HF_MODEL_ID", "SPACE_ID")]:
    del os.environ[variable]
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"

_REAL_MODELS = {"smol", "gpt2", "minilm"}
_DEV_EXTRA = ("nbclient", "playwright", "openai", "spaces", "build")
_MISSING = [] if os.environ.get("REQUIRE_ALL_TESTS") else [name for name in _DEV_EXTRA if not find_spec(name)]
collect_ignore = ["app", "deploy"] if _MISSING else []


def pytest_addoption(parser):
    parser.addoption("--stand-in-device", action="store_true", help="Put the tiny models on tests/stand_in_device.py.")


def pytest_configure(config):
    if config.getoption("--stand-in-device"):
        from tests.stand_in_device import DEVICE

        models.DEVICE = DEVICE


def pytest_terminal_summary(terminalreporter):
    if _MISSING:
        terminalreporter.line("SKIPPED tests/app and tests/deploy: pip install -r requirements/dev.txt")


def pytest_itemcollected(item):
    if _REAL_MODELS & set(item.fixturenames):
        item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # as the app does, so that no collection walks the libraries


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if models.DEVICE and (item.get_closest_marker("cpu") or _REAL_MODELS & set(item.fixturenames)):
        pytest.skip("would run on the CPU")


@pytest.fixture(autouse=True)
def quick_floor(request, monkeypatch):
    """Compare rows by n-grams, unless the test asks for `minilm`."""
    if "minilm" not in request.fixturenames:
        monkeypatch.setattr(
            indexer,
            "choose_embedder",
            lambda stated, *rows, **options: choose_embedder(stated or "ngrams", *rows, **options),
        )


@pytest.fixture
def minilm():
    return ENGLISH


@pytest.fixture(scope="session")
def smol():
    return Core(Settings(model=SMOL, dtype="float32", device="cpu"))


@pytest.fixture(scope="session")
def gpt2():
    return Core(Settings(model=GPT2, dtype="float32", device="cpu"))


@pytest.fixture
def core():
    return tiny_core()


@pytest.fixture(scope="session")
def tiny_dir(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def adapter_dirs(tmp_path_factory, tiny_dir):
    folder = tmp_path_factory.mktemp("adapters")
    return {
        "a": save_adapter(folder / "a", tiny_dir, 1),
        "b.v2": save_adapter(folder / "b", tiny_dir, 2, r=2, use_rslora=True, target_modules="all-linear"),
    }
