"""Each option is declared once, and every hint names one that its reader can give."""

import ast
import csv
import inspect
import json
import shlex
import subprocess
import sys

import pytest
from typer.main import get_command

import evals
from evals.cli import app
from evals.types.options import CONFIG_ONLY, OPTIONS
from evals.types.spec import WEB_OPTIONS, Spec
from handler_core.wording import Hint, as_flag, as_key, flag_of
from playground.eval.wording import as_control
from tests.evals.fakes import write_rows
from tests.evals.test_cli import cli
from tests.evals.test_evidence import SETS, fraud_rows
from tests.helpers import ROOT

FLAGS = {
    name: {flag for each in command.params for flag in each.opts} for name, command in get_command(app).commands.items()
}
# Only these commands raise these hints.
OF_OTHER_COMMANDS = {"set": "export", "to": "export", "baseline": "compare", "accuracy": "apply"}


def hinted_options():
    files = [*(ROOT / "evals").rglob("*.py"), *(ROOT / "handler_core").rglob("*.py")]
    calls = (node for file in files for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Call))
    options = (call.args[1] for call in calls if getattr(call.func, "id", "") == "Hint")
    return sorted({getattr(option, "value", "prompt_budget") for option in options})  # one names either budget


@pytest.mark.parametrize("option", hinted_options())
def test_every_hint_can_be_followed_in_every_way_in(option):
    if option in OF_OTHER_COMMANDS:
        assert flag_of(option) in FLAGS[OF_OTHER_COMMANDS[option]]
        return
    assert option in inspect.signature(evals.evaluate).parameters
    if option != "tokenizer":  # which only a model in memory needs
        assert flag_of(option) in FLAGS["tune"] and (
            flag_of(option) in FLAGS["run"] or OPTIONS[option].group == "The search"
        )
        assert option in WEB_OPTIONS or as_control(option, None) == "the command line"


@pytest.mark.parametrize(
    ("hint", "options"),
    [
        (Hint("", "common", ({"max_new_tokens": 512},)), {}),
        (Hint("", "mapping", ({"context": "passage"},)), {}),
        (Hint("", "template", ("Q: {text}\nA:",)), {}),
        (Hint("", "budget", (600,)), {"tune": True}),
        (Hint("", "prompt_budget", (600,)), {"tune": True}),
        (Hint("", "score", ("macro_f1",)), {}),
    ],
)
def test_a_hint_means_the_same_as_a_flag_and_as_a_keyword(monkeypatch, hint, options):
    specs = []
    monkeypatch.setattr("evals.cli.generating._evaluate", specs.append)
    cli("tune" if options else "run", "example", *shlex.split(as_flag(hint.option, hint.values[0])))
    keyword = eval(f"dict({as_key(hint.option, hint.values[0])})")
    assert (
        specs[0].model_copy(update={"sets": {}})
        == Spec.of({"data": "example"}, options, keyword)
        != Spec.of({"data": "example"}, options)
    )


def test_a_findings_hint_works_as_it_is_written(tmp_path):
    found = evals.evaluate(fraud_rows(), SETS, progress=False).to_dict()["findings"]
    assert any(finding["message"].endswith("with score='macro_f1'.") for finding in found)
    assert evals.evaluate(fraud_rows(), SETS, score="macro_f1", progress=False).to_dict()["score"] == "macro_f1"
    data = write_rows(tmp_path / "rows.jsonl", fraud_rows())
    cli("run", data, "--set", "old:replies=a", "--by", "label", "--out", tmp_path / "run")
    assert len(json.loads(cli("report", tmp_path / "run", "--format", "json").stdout)["slices"]) == 3


def test_every_option_has_its_flag_and_its_help():
    flagged = {flag_of(name) for name, option in OPTIONS.items() if option.group != CONFIG_ONLY}
    assert flagged <= FLAGS["run"] | FLAGS["tune"]
    assert all(f"{name}: {option.help}" in evals.evaluate.__doc__ for name, option in OPTIONS.items())


@pytest.mark.slow
def test_importing_leaves_the_hosts_csv_limit(tmp_path):
    check = "import csv; before = csv.field_size_limit(); import evals; assert csv.field_size_limit() == before"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)
    (tmp_path / "long.csv").write_text("question,said\n" + "a" * (csv.field_size_limit() + 1) + ",b\n")
    assert len(evals.evaluate(tmp_path / "long.csv", {"log": {"replies": "said"}}, progress=False).outputs) == 1
