import time

import httpx
import pytest

from benchmarks.peers import Server
from benchmarks.workloads import BenchmarkRequest, Workload
from tests.helpers import served


@pytest.mark.slow
def test_a_ping_is_not_a_servers_first_token(core, monkeypatch):
    def events():
        yield b":\n\n"
        time.sleep(0.2)
        yield b'data: {"usage": {"completion_tokens": 1}}\n\n'

    with served(core) as url:
        server = Server(url + "v1")
    slow = httpx.MockTransport(lambda request: httpx.Response(200, content=events()))
    monkeypatch.setattr(server, "_client", httpx.Client(base_url=url, transport=slow))
    (measurement,) = server.run(Workload([BenchmarkRequest([1], 1, {}, 0)], clients=1))
    assert measurement.first_token_seconds >= 0.2
