"""The tutorial's commands work as they are written."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.real_servers import require_llama_cpp
from tests.helpers import ROOT

# Fewer steps, rows and types, which saves minutes. Fewer rows can show only a lower accuracy.
SHORTCUTS = {
    "train_tickets tickets": "train_tickets tickets 40",
    "--out runs/tickets": "--out runs/tickets --limit 40",
    "--to gguf": "--to gguf --quant Q8_0",
    "--accuracy 0.95": "--accuracy 0.6",
}


@pytest.mark.slow
def test_the_tutorial_ends_in_a_verified_gguf_and_a_labelled_file(tmp_path):
    require_llama_cpp()
    steps = (ROOT / "docs/tutorial.md").read_text().partition("## 1.")[2].partition("## Next")[0]
    script = "".join(re.findall(r"(?s)```sh\n(.*?)```", steps))
    for written, shorter in SHORTCUTS.items():
        assert script.count(written) == 1
        script = script.replace(written, shorter)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "replayed outputs match the run" in done.stdout and "no_llm" in done.stdout
    assert len([*tmp_path.glob("tickets/gguf/*.gguf")]) == 1
    with (tmp_path / "tickets/labelled.csv").open(encoding="utf-8-sig") as file:
        first, second, *_ = csv.DictReader(file)
    assert (first["id"], first["answer"], second["answer"]) == ("000123", "billing", "shipping")
