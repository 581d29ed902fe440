"""Mathematical equality, through math-verify in a process of its own: it times out by signal, and sympy can hang."""

import atexit
import json
import subprocess
import sys
import threading
from pathlib import Path

from evals.scorers.types import Answer, Score
from handler_core.errors import RequestError

_START_SECONDS = 120
_SECONDS = 15
_LAST_CHARACTERS = 4000  # of a reply; its answer stands at the end


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._stop)

    def ask(self, question: object) -> list[object] | None:
        """None when it took too long."""
        with self._lock:
            if self._process is None:
                command = [sys.executable, "-P", str(Path(__file__).with_name("symbolic_worker.py"))]
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
                if not self._read(_START_SECONDS):
                    raise RequestError("math-verify did not start; is it installed?")
            assert self._process.stdin
            print(json.dumps(question), file=self._process.stdin, flush=True)
            return json.loads(self._read(_SECONDS) or "null")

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

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


_worker = _Worker()


def same_expression(answer: Answer) -> Score | None:
    if not answer.references:
        return None
    found = _worker.ask([answer.text[-_LAST_CHARACTERS:], [each[-_LAST_CHARACTERS:] for each in answer.references]])
    if found is None:
        return Score(0, f"its answer could not be compared within {_SECONDS} seconds")
    is_equal, given = found
    if is_equal is None:
        raise RequestError("the reference cannot be read as mathematics")
    return Score(float(bool(is_equal)), f"it gives {given}" if given else "it gives no expression")
