"""python -m benchmarks.classify FILE: 200 short rows after 24 shared examples, each answered with one of 12 classes.

FILE has JSON lines with `text` and `label`. Every peer is timed as a whole command, or for its requests if a server.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer
from typer import Option

_CLASSES, _EXAMPLES_PER_CLASS, _ROWS, _CLIENTS = 12, 2, 200, 4
_LM_EVAL_ROWS = 4  # it computes the whole prompt again for each class, which takes most of an hour for all rows


class Task:
    def __init__(self, file: Path, folder: Path) -> None:
        by_class = defaultdict(list)
        for row in map(json.loads, file.read_text(encoding="utf-8").splitlines()):
            by_class[row["label"]].append(row)
        self.classes = sorted(by_class, key=lambda name: -len(by_class[name]))[:_CLASSES]
        rows = [row for turn in zip(*(by_class[name] for name in self.classes), strict=False) for row in turn]
        examples, rows = rows[: _CLASSES * _EXAMPLES_PER_CLASS], rows[_CLASSES * _EXAMPLES_PER_CLASS :][:_ROWS]
        shared = "".join(f"Message: {row['text']}\nClass: {row['label']}\n\n" for row in examples)
        self.rows = [{"prompt": f"{shared}Message: {row['text']}\nClass:", "label": row["label"]} for row in rows]
        self.folder, self.file = folder, folder / "rows.jsonl"
        self.file.write_text("".join(json.dumps(row) + "\n" for row in self.rows))

    def accuracy(self, ask: Callable[[str], str]) -> float:
        with ThreadPoolExecutor(_CLIENTS) as clients:
            replies = clients.map(ask, (row["prompt"] for row in self.rows))
        return sum(reply.strip() == row["label"] for reply, row in zip(replies, self.rows, strict=True)) / len(
            self.rows
        )


def _ours(task: Task, model: str, *flags: str) -> float:
    run, choices = tempfile.mkdtemp(dir=task.folder), json.dumps([f" {name}" for name in task.classes])
    command = [sys.executable, "-m", "evals", "run", str(task.file), "--model", model, "--mode", "raw", "--out", run]
    subprocess.run([*command, "--common", f"choices={choices}", *flags], check=True, capture_output=True)
    outputs = [*map(json.loads, Path(run, "results.jsonl").read_text().splitlines())]
    return float(sum(output["scores"]["label"] for output in outputs) / len(outputs))


def _llama_server(task: Task, url: str) -> float:
    grammar = "root ::= " + " | ".join(json.dumps(f" {name}") for name in task.classes)
    body = {"grammar": grammar, "temperature": 0, "n_predict": 32}
    return task.accuracy(lambda prompt: _post(f"{url}/completion", body | {"prompt": prompt})["content"])


def _ollama(task: Task, url_and_name: str) -> float:
    """Ask Ollama for a class. It only gets a stop, since it takes no grammar and its JSON schema would add quotes."""
    url, _, name = url_and_name.partition("#")
    body = {
        "model": name,
        "raw": True,
        "stream": False,
        "options": {"temperature": 0, "num_predict": 32, "stop": ["\n"]},
    }
    return task.accuracy(lambda prompt: _post(f"{url}/api/generate", body | {"prompt": prompt})["response"])


def _lm_eval(task: Task, model: str, program: str) -> float:
    config = {"task": "classify", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(task.file)}}}
    config |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "prompt"}
    choices = {"doc_to_target": "label", "doc_to_choice": task.classes, "metric_list": [{"metric": "acc"}]}
    (task.folder / "classify.yaml").write_text(json.dumps(config | choices))
    flags = ["--model", "hf", "--model_args", f"pretrained={model}", "--device", "cpu", "--batch_size", "8"]
    flags += ["--limit", str(_LM_EVAL_ROWS)]
    flags += ["--tasks", "classify", "--include_path", str(task.folder), "--output_path", str(task.folder / "lm-eval")]
    subprocess.run([program, *flags], check=True, capture_output=True)
    return float(json.loads(next(task.folder.rglob("results_*.json")).read_text())["results"]["classify"]["acc,none"])


def _post(url: str, body: dict[str, Any]) -> Any:
    return httpx.post(url, json=body, timeout=600).raise_for_status().json()


def main(
    file: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    llama_server: Annotated[str | None, Option(help="Its URL, without /v1.")] = None,
    ollama: Annotated[str | None, Option(help="URL#NAME")] = None,
    lm_eval: Annotated[str | None, Option(help="The path of lm-evaluation-harness's command.")] = None,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        task = Task(file, Path(scratch))
        peers = {
            "ours": partial(_ours, task, model),
            "ours, int8": partial(_ours, task, model, "--quantization", "int8"),
        }
        peers |= {"llama-server": partial(_llama_server, task, llama_server)} if llama_server else {}
        peers |= {"Ollama": partial(_ollama, task, ollama)} if ollama else {}
        peers |= (
            {f"lm-evaluation-harness, on {_LM_EVAL_ROWS} rows": partial(_lm_eval, task, model, lm_eval)}
            if lm_eval
            else {}
        )
        print(f"| Peer, on {len(task.rows)} rows | Seconds | Right |\n|---|---|---|")
        for name, run in peers.items():
            started = time.perf_counter()
            accuracy = run()
            print(f"| {name} | {time.perf_counter() - started:.1f} | {accuracy:.0%} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
