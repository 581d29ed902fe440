import os
import shutil
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

import evals
from tests.helpers import ROOT


def test_the_notebook_trains_reads_and_exports(tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "examples/train_a_lora.ipynb", as_version=4)
    install, *cells = (cell for cell in notebook.cells if cell.cell_type == "code")
    install.source = install.source.replace("install -q ..", f"install --dry-run {ROOT}")  # this environment stays
    shutil.copy(ROOT / "examples/requests.csv", tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()

    assert "ERROR" not in str(install.outputs)
    scores = evals.load_run(tmp_path / "runs/requests").summary["mean"]
    assert scores.max() > scores["base"] + 0.4
    assert "Ship checkpoint-" in str(cells[1].outputs) and "match the run" in str(cells[-1].outputs)
    assert (tmp_path / "handler/handler.py").exists()
