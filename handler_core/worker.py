"""A process for work that may hang or crash. It answers one line of JSON with another."""

import atexit
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from handler_core.errors import HandlerError

_START_SECONDS = 120


class Worker:
    def __init__(self, script: Path, seconds: float) -> None:
        """The script prints a line once it is ready. It is started when it is needed, and again after it has died."""
        self._script, self._seconds = script, seconds
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._leave_to_parent)

    def ask(self, question: object) -> Any:
        """Return the worker's answer, or None if it died or took too long."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                command, pipe = [sys.executable, "-P", str(self._script)], subprocess.PIPE
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
                if not self._read(_START_SECONDS):
                    raise HandlerError(f"{self._script.name} did not start; are its libraries installed?")
            print(json.dumps(question), file=self._process.stdin, flush=True)
            return json.loads(self._read(self._seconds) or "null")

    def _read(self, seconds: float) -> str:
        assert self._process and self._process.stdout
        timer = threading.Timer(seconds, self._process.kill)
        timer.start()
        line = ""
        try:
            line = self._process.stdout.readline()
        finally:
            timer.cancel()
            if not line:
                self._stop()
        return line

    def _leave_to_parent(self) -> None:
        self._lock, self._process = threading.Lock(), None

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None
