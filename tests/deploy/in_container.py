"""Runs in the second environment: loads an exported folder as Inference Endpoints does, and reports what it answers."""

import importlib.util
import json
import sys
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

folder, cases = map(Path, sys.argv[1:])
sys.path.insert(0, str(folder))
spec = importlib.util.spec_from_file_location("handler.EndpointHandler", folder / "handler.py")
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
handler = module.EndpointHandler(str(folder))
package = module.handler_core
assert Path(package.__file__).is_relative_to(folder)

handlers, wrong = {}, []
for case in map(json.loads, cases.read_text().splitlines()):
    if case["model"] not in handlers:
        handlers[case["model"]] = package.EndpointHandler(case["model"], dtype="float32")
    core = handlers[case["model"]]._core  # one load serves all profiles
    core.profile = package.profiles.PROFILES[case["profile"]]
    core.info = replace(core.info, defaults=core.defaults(core.profile))
    try:
        answer = handlers[case["model"]](case["request"])
    except package.RequestError:
        outcome = "raise"
    else:
        failed = "error" in (answer[0] if isinstance(answer, list) else answer)
        outcome = ("list" if isinstance(answer, list) else "object") if failed else answer
    if outcome != case.get("error", case.get("reply")):
        wrong.append(case["id"])

(adapted,) = handler({"inputs": "the red fox", "parameters": {"details": True}})
found = {
    "versions": [version("transformers"), version("peft")],
    "has_gradio": bool(importlib.util.find_spec("gradio")),
    "wrong_cases": wrong,
    "runners": {name: each._core.runner_name for name, each in handlers.items()},
    "adapter_ids": [token["id"] for token in adapted["details"]["tokens"]],
    "constrained": handler({"inputs": "a", "parameters": {"choices": ["yes"]}}),
}
print(json.dumps(found))
