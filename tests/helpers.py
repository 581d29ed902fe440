import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import strategies as st

from handler_core.engine.drivers import ThreadDriver
from handler_core.engine.sequence import Recipient, Sequence
from tests.models import generate

ROOT = Path(__file__).parent.parent
PROMPTSETS = ROOT.parent / "shared" / "promptsets"
needs_promptsets = pytest.mark.skipif(
    not PROMPTSETS.is_dir(), reason="the public prompt sets are not beside the checkout"
)
_WORDS = st.sampled_from(
    ["", "a", "user", "assistant", "role", "content", "type", "text", "value", "json", "[", "\ud83d"]
)
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 40)
    | st.sampled_from([10**30, 0.5, -1e300])
    | _WORDS
    | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(_WORDS, inner, max_size=3)
        | st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant", "system"]), "content": inner})
    ),
    max_leaves=6,
)


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("REQUIRE_ALL_TESTS") else pytest.skip)(f"needs {what}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def served(core, **settings):
    """The whole app around a core, in this process. The core outlives it."""
    from playground.server import serving

    with tempfile.TemporaryDirectory() as runs, pytest.MonkeyPatch.context() as patch:
        changed = {"port": free_port(), "runs_dir": Path(runs)} | settings
        patch.setattr(core, "settings", core.settings.model_copy(update=changed))
        patch.setattr(core.driver, "close", lambda: None)
        with serving(core) as url:
            yield url


@contextmanager
def app_process(*arguments, command=(sys.executable, ROOT / "app.py"), cwd=ROOT, **variables):
    """The app as a user starts it. Yields the process, with its `url` and its `log` so far."""
    port = free_port()
    with tempfile.TemporaryDirectory() as scratch, (log := Path(scratch, "log")).open("w") as file:
        environment = os.environ | {"HANDLER_PORT": str(port), "HANDLER_RUNS_DIR": f"{scratch}/runs"} | variables
        options = {"cwd": cwd, "env": environment, "stdout": file, "stderr": file, "preexec_fn": heed_ctrl_c}
        with subprocess.Popen([*command, *arguments], **options) as process:
            try:
                wait_until(lambda: "Serving on" in log.read_text() or process.poll() is not None, 180)
                assert process.poll() is None, log.read_text()
                process.url, process.log = f"http://127.0.0.1:{port}/", log.read_text
                yield process
            finally:
                with suppress(psutil.NoSuchProcess):
                    for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                        each.kill()


def heed_ctrl_c():
    # Tests that a shell runs in the background inherit an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def user(text):
    return [{"role": "user", "content": text}]


def reply(core, prompt, **parameters):
    return core.generate([core.prepare(prompt, parameters)])[0]


def always_write(core, text, prompts=None):
    """Make the engine answer every request with this text. `prompts` collects what the model was shown."""
    ids = core.vocabulary.encode(text)

    def submit(submission):
        for index, request in enumerate(submission.requests, submission.first_index):
            if prompts is not None:
                prompts.append(core.vocabulary.decode(request.prompt_ids))
            sequence = Sequence(request, 0, index, core.vocabulary, submission.recipient)
            for id in ids:
                if not sequence.finished:
                    sequence.append(id)

    core.driver.submit = submit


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
        core.driver.close()  # the thread of an earlier reply would step the engine too
        core.driver = ThreadDriver(core.engine)
        core.engine.add(
            core.prepare(prompt, parameters, background=background),
            0,
            Recipient(self.chunks.append, cancelled=self.cancelled),
        )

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


def assert_exact(core, model, prompts, count=14, **options):
    expected = [generate(model, ids, count, **options) for ids in prompts]
    requests = [core.prepare(ids, {"max_new_tokens": count}) for ids in prompts]
    for warm in (False, True):
        assert [each.ids for each in core.generate(requests)] == expected, f"in a batch, {warm=}"
    assert_drained(core)
    core.engine.scheduler.reset_cache()
    for warm in (False, True):
        assert [core.generate([request])[0].ids for request in requests] == expected, f"alone, {warm=}"
