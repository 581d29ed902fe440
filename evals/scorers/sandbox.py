"""Runs a model's code against a case's tests, in a subprocess with limits.

The limits stop accidents such as an endless loop. They do not stop code that means harm.
"""

import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from evals.types.cases import Case

_SECONDS = 10
_LIMITS = f"""\
from contextlib import suppress
for kind, limit in (("CPU", {_SECONDS}), ("DATA", 2**30), ("FSIZE", 2**20), ("NPROC", 0), ("CORE", 0)):
    with suppress(ImportError, ValueError, OSError):  # macOS refuses some, and Windows has none
        import resource
        resource.setrlimit(getattr(resource, "RLIMIT_" + kind), (limit, limit))
exec(compile(open("program.py", encoding="utf-8").read(), "program.py", "exec"), {{"__name__": "program"}})
"""


def passes_tests(text: str, case: Case) -> float:
    """`case` has a raw `prompt` where the text goes on from that code."""
    proof = secrets.token_hex(8)  # an exit code proves nothing: the program may call exit(0)
    check = f"check({case.entry_point})" if case.entry_point else ""
    with tempfile.TemporaryDirectory() as folder:
        program = "\n\n".join([_solution(text, case), case.test, check, f"open({proof!r}, 'w').close()"])
        Path(folder, "program.py").write_text(program, encoding="utf-8")
        quiet = subprocess.DEVNULL
        environment = {name: os.environ[name] for name in ("SYSTEMROOT",) if name in os.environ}  # Windows needs it
        command = [sys.executable, "-I", "-c", _LIMITS]
        with subprocess.Popen(
            command, cwd=folder, env=environment, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
        ) as process:
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS)
            finally:
                with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group that has ended
                    os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
        return float(Path(folder, proof).exists())


def works() -> bool:
    case = Case(id="", prompt="", test="assert double(2) == 4")
    return bool(passes_tests("def double(x): return 2 * x", case))


def _solution(text: str, case: Case) -> str:
    if (
        case.prompt is not None and "test_list" not in case.columns
    ):  # the text goes on with a function's body, and often far past it
        return case.prompt + re.split(r"\n(?=[^\s#])", text, maxsplit=1)[0] if case.entry_point else case.prompt + text
    fenced = re.search(r"```\w*\n(.*?)(?:```|\Z)", text, re.DOTALL)
    imports = re.findall(r"^(?:from \S+ )?import [\w, .]+$", case.headline, re.MULTILINE)
    return "\n".join([*imports, fenced[1] if fenced else text])
