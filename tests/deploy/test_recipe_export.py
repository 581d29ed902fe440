"""What was evaluated is what the export writes, given only a row's own input."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from evals import evaluate
from evals.datasets import ReadOptions, read_cases
from handler_core.errors import RequestError
from handler_core.prompts.recipe import Recipe
from handler_core.settings import Limits
from tests.evals.fakes import Scripted, run_into
from tests.evals.test_cli import cli
from tests.helpers import user
from tests.models import save_adapter, save_tiny

ROWS = [{"question": f"the {animal}", "hint": ["red", animal], "answer": "a"} for animal in ("fox", "dog", "user")]
RAW = [{"prompt": row["question"], "completion": " a"} for row in ROWS]
SYSTEM = [{"role": "system", "content": "Own."}]
TURNS = [*user("a"), {"role": "assistant", "content": "b"}, *user("c")]
# The rows, the set, and what a client sends for the last row.
RECIPES = {
    "chat": (ROWS, {}, "the user"),
    "raw": (RAW, {}, "the user"),
    "system": (ROWS, {"system": "Classify."}, "the user"),
    "one field": (ROWS, {"template": "Q: {question}\nA:"}, "the user"),
    "two fields": (ROWS, {"template": "{question} {hint[1]}?"}, {"question": "the user", "hint": ["red", "user"]}),
    "shots": (ROWS, {"shots": 2, "template": "Q: {question}"}, "the user"),
    "prefill": (ROWS, {"prefill": "It is"}, "the user"),
    "all raw": (RAW, {"shots": 1, "system": "S", "template": "{prompt}:", "prefill": " x"}, "the user"),
    "shared": ([row | {"system": "Own.", "prefill": "x", "repetition_penalty": 1.5} for row in ROWS], {}, "the user"),
    "instruction": ([{"instruction": "a {b", "input": row["question"]} for row in ROWS], {}, "the user"),
    "conversation": ([{"messages": user("a")}, {"messages": SYSTEM + TURNS}], {"system": "New."}, SYSTEM + TURNS),
}
CLIENT = """
import json, sys
sys.path.insert(0, sys.argv[1])
import handler_core, runpy
assert handler_core.__file__.startswith(sys.argv[1])
answers = []
for folder, requests in json.load(sys.stdin):
    handler = runpy.run_path(folder + "/handler.py")["EndpointHandler"](folder)
    answers.append([handler(request)[0] for request in requests])
print(json.dumps(answers))
"""


def answers_of(exchanges):
    """From a new process, which has only the first folder's copy of our code."""
    command = [sys.executable, "-P", "-c", CLIENT, exchanges[0][0]]
    return json.loads(subprocess.run(command, input=json.dumps(exchanges), capture_output=True, text=True).stdout)


def exported(folder, rows, values, model, **options):
    run = evaluate(
        rows, {"a": values}, model=model, dtype="float32", common={"max_tokens": 10}, out=folder / "run", **options
    )
    assert cli("export", run.folder, "--out", folder / "out").exit_code == 0
    return str(folder / "out"), run.outputs["text"].iloc[-1]


def test_the_handler_writes_the_evaluated_reply_and_its_readmes_request_works(tiny_dir, tmp_path):
    exchanges, expected = [], []
    for name, (rows, values, inputs) in RECIPES.items():
        folder, text = exported(tmp_path / name, rows, values, tiny_dir)
        shown = re.search(r"```json\n(.*)\n```", (tmp_path / name / "out/README.md").read_text())[1]
        exchanges.append([folder, [{"inputs": inputs}, json.loads(shown)]])
        expected.append(text)
    answers = answers_of(exchanges)
    assert [own["generated_text"] for own, _ in answers] == expected and len(set(expected)) == len(RECIPES)
    assert "system prompt was replaced" in answers[-1][0]["warning"] and "warning" not in answers[2][0]


@pytest.mark.parametrize(
    ("rows", "is_said"),
    [([row | {"choices": ["a", row["hint"][1]]} for row in ROWS], True), (ROWS, False), ([{"messages": TURNS}], False)],
    ids=["multiple choice", "questions", "conversations"],
)
def test_a_layout_that_is_not_shipped_is_said(tmp_path, rows, is_said):
    run_into(tmp_path / "run", Scripted(), read_cases(rows, ReadOptions(), Limits()).cases, "a")
    said = " ".join(cli("export", tmp_path / "run", "--out", tmp_path / "out").stdout.split())
    assert {"hold the whole prompt" in each for each in (said, (tmp_path / "out/README.md").read_text())} == {is_said}


def test_verify_notices_a_recipe_that_is_not_applied(tiny_dir, tmp_path, monkeypatch):
    exported(tmp_path, ROWS, {"system": "Classify.", "template": "{question} {hint}"}, tiny_dir)
    assert "3 of 3" in cli("export", tmp_path / "run", "--out", tmp_path / "right", "--verify").stdout
    monkeypatch.setattr("evals.export.contents.ExportSpec.system", None)
    monkeypatch.setattr("evals.types.records.RunSet.recipe", property(lambda own: Recipe(template=own.template)))
    done = cli("export", tmp_path / "run", "--out", tmp_path / "wrong", "--verify")
    assert done.exit_code == 1 and "0 of 3" in done.stdout


@pytest.mark.parametrize("given_as", ["model", "named", "full"])
def test_weights_that_changed_after_the_run_are_refused_and_an_export_keeps_its_own(
    tiny_dir, tmp_path, monkeypatch, given_as
):
    def train(seed):
        return (
            save_tiny(tmp_path / "w", seed=seed) if given_as == "full" else save_adapter(tmp_path / "w", tiny_dir, seed)
        )

    train(1)
    monkeypatch.chdir(tmp_path)
    named = {"adapters": {"x": "w"}} if given_as == "named" else {}
    folder, text = exported(tmp_path, ROWS, {"adapter": "x"} if named else {}, tiny_dir if named else "w", **named)
    train(2)
    monkeypatch.chdir(tmp_path / "run")
    with pytest.raises(RequestError, match="These weights were not evaluated"):
        cli("export", ".", "--out", tmp_path / "again")
    if given_as != "full":
        shutil.rmtree(tmp_path / "w")
        assert answers_of([[folder, [{"inputs": "the user"}]]]) == [[{"generated_text": text}]]
