import pytest

from evals.backends import http


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(http, "_RETRIES", 3)
    monkeypatch.setattr(http, "_BACKOFF", lambda state: 0.01)
