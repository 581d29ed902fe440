import pytest

from evals.backends import http


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(http, "_WAITS", (0.01,) * 3)
