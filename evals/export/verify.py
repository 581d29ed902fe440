"""Replays some of a run's outputs through an exported folder, in a new process."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evals.analysis.results import Results
from evals.backends.endpoint import HandlerApi
from evals.export.spec import ExportSpec
from evals.runs.plan import parameters_of
from evals.runs.records import Output
from handler_core.errors import HandlerError, RequestError
from handler_core.prompts import Chat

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


def verify(results: Results, spec: ExportSpec, folder: Path) -> list[Replay]:
    replayable = [
        output
        for output in results.outputs
        if output.set == spec.chosen.name
        and not (output.error or output.repeat or output.earlier_texts or results.cases[output.case_id].tools)
    ]
    if not (outputs := replayable[:_CASES]):
        raise RequestError("This set has no finished output of a single turn to replay.")
    replies = _replay(folder.resolve(), [_request(results, spec, output) for output in outputs])
    strips = spec.profile.get("strip")
    return [
        Replay(output.case_id, output.text.strip() if strips else output.text, HandlerApi().read(reply).text)
        for output, reply in zip(outputs, replies, strict=True)
    ]


def _request(results: Results, spec: ExportSpec, output: Output) -> dict[str, Any]:
    """Only the seed and the row's own parameters are sent. All others must come from the export."""
    case = results.cases[output.case_id]
    merged = parameters_of(case, spec.chosen)
    own = {name: merged[name] for name in case.parameters.keys() - spec.chosen.parameters.keys()}
    shape = {"return_full_text": False, "skip_special_tokens": merged.get("skip_special_tokens", True)}
    prompt = case.to_send(spec.chosen.system)
    inputs = prompt.with_prefill_as_message() if isinstance(prompt, Chat) else prompt
    return {"inputs": inputs, "parameters": own | shape | {"seed": output.seed}}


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
