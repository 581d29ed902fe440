"""Ollama and llama-server, on loopback and in a scratch folder."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from evals.export import is_installed
from tests.helpers import free_port, require, wait_until


@contextmanager
def _running(command, url, folder=None, **environment):
    def answers():
        assert process.poll() is None, command
        with suppress(httpx.TransportError):
            return httpx.get(url).is_success

    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    require(program := shutil.which(command[0], path=path), command[0])
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        [program, *map(str, command[1:])], cwd=folder, env=os.environ | environment, stdout=quiet, stderr=quiet
    ) as process:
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
        # From 0.34.1 on, Ollama refuses what the older one that CI has still takes.
        lines = (modelfile or (folder / "Modelfile").read_text()).splitlines()
        assert lines[0].startswith("FROM ") and lines[0].endswith(".gguf")
        assert not any(line.startswith(("ADAPTER", "PARAMETER typical_p")) or line.endswith(" -1") for line in lines)
        self._call("create", name, *(["-f", name] if modelfile else []), cwd=folder)

    def _call(self, *arguments, cwd=None):
        done = subprocess.run(
            ["ollama", *arguments], cwd=cwd, env=os.environ | self._variables, capture_output=True, text=True
        )
        assert not done.returncode, done.stderr[-500:]
        return done.stdout


@contextmanager
def serving(command, folder):
    """Run a README's command for a server, on a free port."""
    port = free_port()
    with _running([*command, "--port", port], f"http://127.0.0.1:{port}/health", folder):
        yield f"http://127.0.0.1:{port}/v1"


def require_llama_cpp():
    require(is_installed(None), "llama.cpp with its converter")
