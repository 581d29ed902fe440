"""Sets that name a model, a template, examples or a prefill, through the Python API and the command line."""

import gc
import json
import os
import weakref

import pandas as pd
import pytest

from evals import evaluate, load_run
from evals.backends import local
from evals.runs.plan import make_plan
from evals.types.spec import Spec
from handler_core.errors import LoadError, RequestError
from handler_core.prompts import Chat
from handler_core.settings import Settings
from tests.evals.fakes import write_rows
from tests.evals.test_cli import cli
from tests.helpers import user
from tests.models import generate, save_tiny, tiny_model, tiny_tokenizer

ROWS = [{"Question": f"q{n}", "tags": [f"t{n}", "all"], "topic": "ab"[n % 2], "answer": f"a{n}"} for n in range(8)]
SHORT = {"dtype": "float32", "common": {"max_tokens": 6}}


def said(text):
    return [{"role": "assistant", "content": text}]


def sent(values, rows=ROWS, **options):
    plan = make_plan(Spec.of({"data": rows, "sets": {"a": values}} | options), Settings())
    return [case.to_send(plan.sets[0].recipe) for case in plan.cases]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"template": '{question} {tags[0]} {"a": 1}'}, Chat(user('q0 t0 {"a": 1}'))),
        ({"shots": 1, "prefill": "A:"}, Chat(user("q0") + said("A: a0") + user("q1"), "A:")),
        (
            {"shots": 2, "template": "Q: {question}\nA:", "mode": "raw", "system": "S"},
            "S\n\nQ: q0\nA: a0\n\nQ: q1\nA: a1\n\nQ: q2\nA:",
        ),
        ({"shots": [{"question": "x", "answer": "y"}]}, Chat(user("x") + said("y") + user("q0"))),
    ],
)
def test_the_prompt_of_a_recipe(values, expected):
    assert sent(values)[0] == expected


def test_rows_that_are_examples_are_left_out_of_every_set(tmp_path):
    plan = make_plan(Spec.of({"data": ROWS, "grid": {"shots": [0, 3]}, "limit": 4}), Settings())
    assert [case.id for case in plan.cases] == ["4", "5", "6", "7"] and "left out: 1, 2, 3" in plan.notes[1].text
    train = write_rows(tmp_path / "train.jsonl", [ROWS[5], {"question": "x", "answer": "y"}, ROWS[6]])
    plan = make_plan(Spec.of({"data": ROWS, "shots": f"{train}:2"}), Settings())
    assert "6" not in [case.id for case in plan.cases] and len(plan.cases) == 7 and "1 row is" in plan.notes[1].text


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"template": "{question} {context}"}, "line 1: has no field 'context'"),
        ({"template": "{tags[2]}"}, r"has no tags\[2\]"),
        ({"template": "{question[0]}"}, r"has no question\[0\]"),
        ({"shots": 8}, "no row"),
        ({"shots": "gone.jsonl"}, "shots: Cannot read gone.jsonl"),
    ],
)
def test_a_recipe_that_does_not_fit_the_rows_names_the_cause(values, cause):
    with pytest.raises(RequestError, match=cause):
        sent(values)


def test_one_run_compares_two_models_and_two_templates_and_holds_one_model(tiny_dir, tmp_path, monkeypatch):
    models, loaded, real = [tiny_dir, save_tiny(tmp_path, seed=1)], [], local.LocalBackend.__init__

    def watching(backend, core):
        assert all(model() is None for model in loaded)
        loaded.append(weakref.ref(core.engine.model))
        real(backend, core)

    monkeypatch.setattr(local.LocalBackend, "__init__", watching)
    gc.disable()
    try:
        run = evaluate(ROWS[:1], grid={"template": ["Q: {question}", "{topic}?"], "model": models}, **SHORT)
    finally:
        gc.enable()
    tokenizer, expected = tiny_tokenizer(), []
    for text in ("Q: q0", "a?"):
        ids = tokenizer.apply_chat_template(user(text), add_generation_prompt=True)["input_ids"]
        expected += [
            tokenizer.decode(generate(tiny_model(seed=seed), ids, 6), skip_special_tokens=True).rstrip("\ufffd")
            for seed in (0, 1)
        ]
    assert run.outputs["text"].tolist() == expected and len(loaded) == 2


def test_a_later_model_that_does_not_exist_is_found_before_any_work(tiny_dir, tmp_path):
    with pytest.raises(LoadError, match="typo"):
        evaluate(ROWS, {"a": {}, "b": {"model": tmp_path / "typo"}}, model=tiny_dir, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_python_api(tiny_dir, tmp_path):
    table = pd.DataFrame(ROWS).assign(answer=[4, None, *range(6)])
    sets = {"yes": {"choices": ["4"]}, "<b>": {"choices": ["no"]}}
    run = evaluate(
        table, sets, model=tiny_dir, scorers=["exact", lambda text, row: row["topic"] == "a"], out=tmp_path, **SHORT
    )
    assert run.outputs.loc[0, ["set", "prompt", "reference", "text", "exact", "lambda", "topic"]].tolist() == [
        "yes",
        "q0",
        "4",
        "4",
        1,
        1,
        "a",
    ]
    assert run.summary["mean"].to_dict() == {"yes": pytest.approx(2 / 7), "<b>": 0}
    assert run.by("Topic")["mean"]["a", "yes"] == 0.5 and run.by("tags")["prompts"]["all", "yes"] == 7
    assert "&lt;b&gt;" in run._repr_html_() and "95% interval" in repr(run)
    assert load_run(tmp_path).outputs.equals(run.outputs)
    with pytest.raises(RequestError, match="did you mean repeats"):
        evaluate(ROWS, repeat=2)


def test_a_data_frame_gives_the_cases_that_its_rows_give(tiny_dir):
    rows = [{"question": "q0", "answer": True, "level": 4}, {"question": "q1", "answer": False, "level": 0}]
    listed, framed = (
        evaluate(data, {"a": {"template": "{question} {answer} {level}"}}, model=tiny_dir, **SHORT).outputs
        for data in (rows, pd.DataFrame(rows))
    )
    assert framed["reference"].tolist() == listed["reference"].tolist()
    assert framed["reference"].str.lower().tolist() == ["true", "false"]
    assert framed["text"].tolist() == listed["text"].tolist()


def test_a_config_is_relative_to_its_file_and_flags_win(tiny_dir, tmp_path, monkeypatch):
    (home := tmp_path / "project").mkdir()
    (home / "tiny").symlink_to(tiny_dir)
    write_rows(home / "rows.jsonl", ROWS)
    (home / "own.py").write_text("def topic(text, row):\n    return row['topic'] == 'a'")
    (home / "eval.toml").write_text(
        'data = "rows.jsonl"\nout = "run"\nmodel = "tiny"\nlimit = 2\nscorers = ["own.py:topic"]\n'
        '[common]\nmax_tokens = 2\nsystem = "Old"\n[sets.few]\nshots = "rows.jsonl:1"'
    )
    monkeypatch.chdir(tmp_path)
    assert cli("run", "--config", "project/eval.toml", "--limit", 3, "--system", "New").exit_code == 0
    spec = json.loads((home / "run/manifest.json").read_text())["spec"]
    assert (spec["limit"], spec["common"]) == (3, {"max_tokens": 2, "system": "New"})
    assert load_run(home / "run").outputs["topic"].tolist() == [0, 1]


def test_a_scorer_keeps_its_argument_when_the_run_goes_on(tiny_dir, tmp_path):
    command = ["run", write_rows(tmp_path / "p.jsonl", ROWS), "--model", tiny_dir, "--out", tmp_path / "run"]
    cli(*command, "--set", 'a:choices=["a0 a1 a2 a3"]', "--scorer", r"regex:^\w+$")
    cli(*command, "--set", 'b:choices=["x"]')
    cli("rescore", tmp_path / "run")
    assert load_run(tmp_path / "run").summary["mean"].to_dict() == {"a": 0, "b": 1}


def test_tuning_searches_recipes(tiny_dir):
    def prefers_topic(text, row):
        return row["messages"][-1]["content"].startswith("Topic")

    space = {"template": ["{question}", "Topic {topic}: {question}"], "shots": [0, 1]}
    run = evaluate(ROWS * 3, model=tiny_dir, scorers=prefers_topic, tune={"budget": 900, "space": space}, **SHORT)
    assert run.summary["mean"].to_dict() == {"default": 0, "tuned": 1, "no_llm": 0}


def test_a_file_whose_name_is_not_utf8_runs_and_warnings_reach_the_terminal(tiny_dir, tmp_path):
    file = write_rows(tmp_path / os.fsdecode(b"caf\xe9.jsonl"), [{"question": "a", "tools": [{"name": "f"}]}])
    out = tmp_path / os.fsdecode(b"r\xe9sultat")
    assert (
        "1 of 1 outputs: The chat template ignores tool" in cli("run", file, "--model", tiny_dir, "--out", out).stdout
    )
    for options in ([], ["--format", "md"], ["--format", "junit"]):
        assert cli("report", out, *options).exit_code == 0
