"""One spec through Python, the command line, a config file, gradio_client and the tab."""

import json

import pytest
import yaml
from gradio_client import Client
from gradio_client.exceptions import AppError
from playwright.sync_api import expect

from evals import evaluate, load_run
from evals.types.sets import format_values
from handler_core.core import Core
from handler_core.settings import Settings
from tests.app.test_eval_tab import lines, run
from tests.evals.fakes import write_rows
from tests.evals.test_cli import cli
from tests.helpers import served

ROWS = [{"text": f"the fox {n}", "hints": ["red", n], "answer": "a"} for n in range(5)]
COMMON = {"max_new_tokens": 8, "temperature": 0.9, "system": "Be brief, please.", "prefill": "A:"}
GRID = {"template": ["Q: {text}", "{hints[1]}, {text}"]}
SETS = {"greedy": {"temperature": 0}, "warm": {"temperature": 0.7, "top_p": 0.9}}
OPTIONS = {"common": COMMON, "grid": GRID, "shots": 1, "repeats": 2, "seed": 3, "scorers": [r"regex:^\w+$"]}


@pytest.fixture(scope="module")
def url(tiny_dir):
    with served(Core(Settings(model=tiny_dir, dtype="float32"))) as url:
        yield url


def essence(outputs):
    return [(each["case_id"], each["set"], each["repeat"], each["seed"], each["text"]) for each in outputs]


def test_all_five_give_the_same_outputs(tiny_dir, tmp_path, url, visit):
    def stored(folder):
        return essence(load_run(folder).outputs.to_dict("records"))

    file, model = write_rows(tmp_path / "p.jsonl", ROWS), {"model": tiny_dir, "dtype": "float32"}
    expected = stored(evaluate(ROWS, SETS, out=tmp_path / "python", **model, **OPTIONS).folder)
    assert len(expected) == 32 and len({each[-1] for each in expected}) > 16

    axis = "template=" + ",".join(map(json.dumps, GRID["template"]))
    flags = [part for name, values in SETS.items() for part in ("--set", f"{name}:{format_values(values)}")]
    flags += ["--common", format_values(COMMON), "--grid", axis, "--shots", 1, "--repeats", 2, "--seed", 3]
    cli("run", file, *flags, "--model", tiny_dir, "--dtype", "float32", "--out", tmp_path / "flags")
    assert stored(tmp_path / "flags") == expected

    (tmp_path / "eval.yaml").write_text(yaml.dump({"data": "p.jsonl", "out": "config", "sets": SETS} | model | OPTIONS))
    cli("run", "--config", tmp_path / "eval.yaml")
    assert stored(tmp_path / "config") == expected

    assert essence(Client(url, verbose=False).predict(ROWS, SETS, OPTIONS, api_name="/evaluate")["outputs"]) == expected

    me = visit(url).open("Eval")
    me.upload(file.read_text(), "p.jsonl")
    expect(me.tab).to_contain_text("5 prompts")
    me.cell(0, "parameters").fill(format_values(COMMON))
    me.cell(0, "shots").fill("1")
    me.unfold("More options")
    me.set(Grid=axis, Repeats=2, **{"Run seed": 3})
    me.field("Scorers").fill(OPTIONS["scorers"][0])
    me.field("Scorers").press("Enter")
    me.field("Scorers").blur()
    expect(me.tab.locator("#size")).to_contain_text("32 outputs")
    run(me, "p")
    first = lines(me.download("results.jsonl"))
    assert essence(first) == expected and "regex" in first[0]["scores"]

    me.press("Edit and run again")
    expect(me.tab.locator("#form-message")).to_contain_text("Run makes a new run")
    run(me, "p-2")
    again = lines(me.download("results.jsonl"))
    assert essence(again) == expected and [each["scores"] for each in again] == [each["scores"] for each in first]


@pytest.mark.parametrize(
    ("sets", "options"),
    [
        ({"a": {"model": "other/model"}}, {}),
        ({"a": {"endpoint": "http://127.0.0.1:9/v1"}}, {}),
        ({"a": {"shots": "requirements.txt"}}, {}),
        (None, {"grid": {"model": ["other/model"]}}),
        (None, {"tune": {"space": {"endpoint": ["http://127.0.0.1:9/v1"]}}}),
        *((None, {name: "x"}) for name in ("model", "data", "profile", "adapters", "ray", "run_tests")),
    ],
    ids=str,
)
def test_the_web_uses_only_what_the_owner_loaded(url, sets, options):
    with pytest.raises(AppError, match=r"owner|from the web"):
        Client(url, verbose=False).predict([row["text"] for row in ROWS] * 2, sets, options, api_name="/evaluate")
