from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _shared_kernel_cache(monkeypatch):
    """Each export, install and Ray worker is a copy of the code, which would compile for half a minute."""
    importable = Path(__file__).with_name("importable")
    monkeypatch.syspath_prepend(importable)
    monkeypatch.setenv("PYTHONPATH", str(importable))
    monkeypatch.setenv("NUMBA_CACHE_LOCATOR_CLASSES", "kernel_cache.CheckoutLocator")
