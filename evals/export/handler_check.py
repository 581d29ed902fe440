"""Replays some of a run's outputs through an exported folder, in a new process."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evals.backends.tgi import read_handler_reply
from evals.export.contents import ExportSpec
from evals.runs.stored import StoredRun
from evals.types.cases import Case
from handler_core.errors import HandlerError, RequestError

_CASES = 8
# The handler is loaded by path, as the container does it. A Space's launcher runs up to the start of its app.
_REPLAY = """
import json, runpy, sys, types
from pathlib import Path

folder, exchange = map(Path, sys.argv[1:])
sys.path.insert(0, str(folder))
if (folder / "handler.py").exists():
    handler = runpy.run_path(str(folder / "handler.py"))["EndpointHandler"](str(folder))
else:
    sys.modules["app"] = types.SimpleNamespace(main=lambda: None)
    runpy.run_path(str(folder / "space.py"))
    from handler_core import EndpointHandler
    handler = EndpointHandler()
exchange.write_text(json.dumps([handler(request) for request in json.loads(exchange.read_text())]))
"""


@dataclass(frozen=True)
class Replay:
    case_id: str
    evaluated: str
    exported: str
    was_cut_off: bool

    @property
    def is_same(self) -> bool:
        """The export has the highest limit that any reply got, so one that was cut off may go on."""
        return (
            self.exported.startswith(self.evaluated.rstrip("\ufffd"))
            if self.was_cut_off
            else self.exported == self.evaluated
        )


def verify(run: StoredRun, spec: ExportSpec, folder: Path) -> list[Replay]:
    """Replay rows through the exported handler. Only the first turn of a conversation is replayed."""
    replayable = [
        output for output in run.by_set[spec.chosen.name] if output.has_reply and not (output.error or output.repeat)
    ]
    if not (outputs := replayable[:_CASES]):
        raise RequestError("This set has no generated reply to replay.")
    replies = _replay(folder.resolve(), [_request(spec, run.cases[output.case_id], output.seed) for output in outputs])
    texts = [output.turns[0].text for output in outputs]
    strips = spec.chosen.origin.profile.get("strip")
    return [
        Replay(
            output.case_id,
            text.strip() if strips else text,
            read_handler_reply(reply).text,
            output.finish_reason == "length",
        )
        for output, text, reply in zip(outputs, texts, replies, strict=True)
    ]


def _request(spec: ExportSpec, case: Case, seed: int) -> dict[str, Any]:
    """The row's own input and parameters, and the seed. All else must come from the export."""
    profile, parameters = spec.chosen.origin.profile, spec.parameters_of(case) | {"seed": seed}
    if profile.get("echo") or profile.get("keep_special_tokens"):  # they shape the reply, and not its tokens
        skips = spec.parameters.get("skip_special_tokens", True)
        parameters = {"return_full_text": False, "skip_special_tokens": skips} | parameters
    return {"inputs": spec.inputs_of(case), "parameters": parameters}


def _replay(folder: Path, requests: list[dict[str, Any]]) -> list[Any]:
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("HANDLER_", "HF_MODEL_ID"))
    }
    with tempfile.TemporaryDirectory() as scratch:
        exchange = Path(scratch, "exchange.json")
        exchange.write_text(json.dumps(requests))
        command = [sys.executable, "-B", "-c", _REPLAY, str(folder), str(exchange)]
        done = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            raise HandlerError("The exported handler failed: " + done.stderr.strip().rpartition("\n")[2])
        return list(json.loads(exchange.read_text()))
