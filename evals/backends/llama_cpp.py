"""Finds llama.cpp's programs, and runs a llama-server of our own."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from evals.backends.http import Connection
from handler_core.errors import HandlerError, LoadError
from handler_core.wording import Hint

SERVER, QUANTIZER, CONVERTER = "llama-server", "llama-quantize", "convert_hf_to_gguf.py"
_INSTALLED_CONVERTER = "llama-convert-hf-to-gguf"
_GET_PROGRAMS = "Install llama.cpp: `brew install llama.cpp`, `conda install -c conda-forge llama.cpp`, or a release."
_GET_CONVERTER = "It is in llama.cpp's source: `git clone --depth 1 https://github.com/ggml-org/llama.cpp`."
_START_SECONDS = 600


def find_program(name: str, folder: str | None) -> list[str] | None:
    """Return the command of a program under `folder`, as a checkout or a release holds it, or else on PATH."""
    own = [Path(folder, part).expanduser().resolve() for part in ("", "bin", "build/bin")] if folder else []
    path = os.pathsep.join([*map(str, own), *os.get_exec_path()])
    if name != CONVERTER:
        return [found] if (found := shutil.which(name, path=path)) else None
    script = shutil.which(name, os.R_OK, path)
    return [sys.executable, script] if script else find_program(_INSTALLED_CONVERTER, folder)


def command_of(name: str, folder: str | None) -> list[str]:
    if command := find_program(name, folder):
        return command
    advice = _GET_CONVERTER if name == CONVERTER else _GET_PROGRAMS
    raise LoadError(f"{name} was not found. {advice}", hint=Hint("Put it on PATH, or name its folder", "llama_cpp"))


def call(command: Sequence[object], what: str) -> str:
    """Run a program to its end, and return its output. It is killed if we are interrupted."""
    done = subprocess.run([*map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        raise HandlerError(f"{what} failed: {_last_lines(output)}")
    return output


class LlamaServer:
    """Serves a file on loopback, under a key that only we know. It ends with its `with` block, or with this process."""

    def __init__(self, file: Path, folder: str | None, flags: Sequence[object]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        key = secrets.token_hex(16)
        variables = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
        command = [*command_of(SERVER, folder), "-m", file.resolve(), "--host", "127.0.0.1", "--port", port, *flags]
        self.connection = Connection(f"http://127.0.0.1:{port}/v1", own_key=key)
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                [*map(str, command)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=variables | {"LLAMA_API_KEY": key},
            )
            self.close = weakref.finalize(self, _end, process, self.connection)
            try:
                deadline = time.monotonic() + _START_SECONDS
                while self.connection.status_of("GET", "/health") != 200:
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        said = _last_lines(log.read().decode(errors="replace"))
                        raise LoadError(f"{SERVER} cannot load {file.name}: {said}")
                    time.sleep(0.1)
            except BaseException:
                self.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _end(process: subprocess.Popen[bytes], connection: Connection) -> None:
    process.kill()
    process.wait()
    connection.close()


def _last_lines(output: str) -> str:
    lines = output.strip().splitlines()
    return "\n".join(line[:300] for line in ([line for line in lines if "error" in line.lower()] or lines)[-3:])
