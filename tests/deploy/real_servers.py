"""Ollama and llama-server, on loopback and in a scratch folder."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx
import psutil

from tests.helpers import free_port, require, wait_until


@contextmanager
def _running(command, url, **environment):
    def answers():
        assert process.poll() is None, command
        with suppress(httpx.TransportError):
            return httpx.get(url).is_success

    require(shutil.which(command[0]), command[0])
    quiet = subprocess.DEVNULL
    with subprocess.Popen([*map(str, command)], env=os.environ | environment, stdout=quiet, stderr=quiet) as process:
        try:
            wait_until(answers, 120)
            yield
        finally:
            for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                member.kill()


class Ollama:
    def __init__(self, home):
        self.url = f"http://127.0.0.1:{free_port()}"
        self._variables = {
            "OLLAMA_HOST": self.url,
            "OLLAMA_MODELS": str(home),
            "OLLAMA_NO_CLOUD": "1",
            "HOME": str(home),
        }
        self._variables["OLLAMA_MAX_LOADED_MODELS"] = "1"

    def running(self):
        return _running(["ollama", "serve"], self.url, **self._variables)

    def create(self, name, folder, modelfile=None):
        if modelfile:
            (folder / name).write_text(modelfile)
        self._call("create", name, *(["-f", name] if modelfile else []), cwd=folder)

    def gguf_of(self, name):
        return next(
            line[5:] for line in self._call("show", name, "--modelfile").splitlines() if line.startswith("FROM ")
        )

    def _call(self, *arguments, cwd=None):
        done = subprocess.run(
            ["ollama", *arguments], cwd=cwd, env=os.environ | self._variables, capture_output=True, text=True
        )
        assert not done.returncode, done.stderr[-500:]
        return done.stdout


@contextmanager
def llama_server(gguf, *flags):
    port = free_port()
    with _running(
        ["llama-server", "-m", gguf, "--port", port, "--threads", 1, *flags], f"http://127.0.0.1:{port}/health"
    ):
        yield f"http://127.0.0.1:{port}/v1"
