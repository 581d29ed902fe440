import threading
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROMPTSETS = ROOT.parent / "shared" / "promptsets"
needs_promptsets = pytest.mark.skipif(
    not PROMPTSETS.is_dir(), reason="the public prompt sets are not beside the checkout"
)


def user(text):
    return [{"role": "user", "content": text}]


def reply(core, prompt, **parameters):
    return core.generate([core.prepare(prompt, parameters)])[0]


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def assert_drained(core):
    wait_until(lambda: core.driver.unfinished == 0)
    assert core.engine.scheduler.pool.used == 0


class Stepped:
    """A request handed straight to the engine, so that a test decides when each step happens."""

    def __init__(self, core, prompt, background=False, **parameters):
        self.chunks = []
        self.cancelled = threading.Event()
        core.engine.add(core.prepare(prompt, parameters, background=background), 0, self.chunks.append, self.cancelled)

    @property
    def ids(self):
        return [token.id for chunk in self.chunks for token in chunk.tokens]

    @property
    def finish(self):
        return self.chunks[-1].finish if self.chunks else None


def run_out(core, limit=5000):
    for _ in range(limit):
        if not core.engine.unfinished:
            return
        core.engine.step()
    raise AssertionError("the engine never finished")
