import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError

from handler_core import EndpointHandler
from tests.helpers import app_process, wait_until


class Scheduler(BaseHTTPRequestHandler):
    """Stands in for the platform's, which lends GPUs. The visitor `spent` has no quota left."""

    def do_POST(self):
        url = httpx.URL(self.path)
        self.server.calls.append((url.path, dict(url.params)))
        spent = url.params.get("token") == "spent"
        lent = {"idle": True, "nvidiaIndex": 0, "nvidiaUUID": "gpu", "allowToken": "token"}
        self.send_response(429 if spent else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"left": 0, "wait": 60} if spent else lent).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def scheduler():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scheduler) as server:
        server.calls = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_app_on_zerogpu(scheduler, tiny_dir, adapter_dirs, tmp_path):
    def calls(path):
        return [parameters for called, parameters in scheduler.calls if called == path]

    elsewhere = EndpointHandler(tiny_dir, adapters=adapter_dirs, dtype="float32")
    variables = {
        "SPACES_ZERO_GPU": "true",
        "SPACES_ZERO_DEVICE_API_URL": f"http://127.0.0.1:{scheduler.server_port}",
        "ZEROGPU_OFFLOAD_DIR": str(tmp_path / "offload"),
        "GRADIO_SSR_MODE": "true",
        "HANDLER_BATCH_SIZE": "4",
        "HANDLER_ADAPTERS": f"a={adapter_dirs['a']}",
    }
    command = [sys.executable, Path(__file__).with_name("on_zerogpu.py")]
    with app_process("--model", tiny_dir, "--dtype", "float32", command=command, **variables) as app:
        assert len(calls("/startup-report")) == 1 and httpx.get(app.url + "health").json()["status"] == "ok"
        for parameters in (
            {"max_new_tokens": 9},
            {"max_new_tokens": 400, "adapter": "a", "top_k": 9, "seed": 1, "n": 2},
        ):
            request = {"inputs": "the red", "parameters": parameters}
            assert httpx.post(app.url, json=request, headers={"x-ip-token": "visitor"}, timeout=60).json() == elsewhere(
                request
            ), app.log()
        short, long = calls("/schedule")
        assert short["token"] == "visitor" and int(short["durationSeconds"]) < int(long["durationSeconds"])

        client = Client(app.url, headers={"x-ip-token": "other"}, verbose=False)
        with pytest.raises(AppError, match="rule out every token"):  # raised in the worker, with its text whole
            client.predict("a", {"choices": ["a"], "suppress_tokens": list(range(320))}, api_name="/complete")
        found = client.predict([f"q{n}" for n in range(10)], {"a": {"max_new_tokens": 5}}, api_name="/evaluate")
        assert len(found["outputs"]) == 10 and [each["token"] for each in calls("/schedule")[2:]] == ["other"] * 4

        refused = httpx.post(app.url, json={"inputs": "a"}, headers={"x-ip-token": "spent"})
        assert refused.status_code == 429 and "ZeroGPU" in refused.text
        wait_until(lambda: len(calls("/release")) == 6)
        assert {each["fail"] for each in calls("/release")} == {"false"}
