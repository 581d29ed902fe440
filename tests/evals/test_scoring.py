import json
import os
import socket
from pathlib import Path

import pytest
import sacrebleu

from evals import load_run
from evals.datasets import ReadOptions, read_cases
from evals.scorers import Scoring, sandbox, symbolic
from evals.scorers.faults import faults_of
from evals.types.cases import Case, FollowUp
from evals.types.outputs import Turn
from handler_core.errors import RequestError
from handler_core.settings import Limits
from handler_core.worker import Worker
from tests.evals.fakes import Scripted, output_of, questions, run_into, scored_by
from tests.helpers import PROMPTSETS, needs_promptsets


def scored(spec, text, reference="x", earlier=(), **fields):
    case = Case(**{"id": "1", "prompt": "p", "references": [reference]} | fields)
    scoring = Scoring.choose([spec], [case], run_tests=spec == "tests", own_code=True)
    return scored_by(scoring, output_of(*earlier, text), case)


@pytest.mark.parametrize(
    ("scorer", "text", "reference", "expected"),
    [
        ("exact", " yes\n", "yes", 1),
        ("exact", "Yes", "yes", 0),
        ("contains", "It is  PARIS.", "is Paris", 1),
        ("contains", "Lincoln", "N", 0),
        ("contains", "4.5 or 14", "4", 0),
        ("contains", "It is 4.", "4", 1),
        ("contains", "首都は東京です", "東京", 1),
        ("regex", "on 2024-05", r"\d{4}-\d\d$", 1),
        ("regex:^a+$", "aab", "x", 0),
        ("number", "So 3 + 4 makes $1,234.00.", "first 7\n#### 1234", 1),
        ("number", "#### 18 in 2 days", "#### 18", 1),
        ("number", "#### Step one\nWe get 18", "18", 1),
        ("number", r"\boxed{-5}, not 3", "#### -5", 1),
        ("number", "pages 10-12", "12", 1),
        ("number", "1,2,3", "3", 1),
        ("number", "about .5", "0.50", 1),
        ("number", "none", "#### 0", 0),
        ("number", "It is 2.5", "2,5", 1),
        ("number", "Es ist 0,125", "0,125", 1),
        ("number", "It is 5", "2,5", 0),
        ("number", "It is 1234", "1,234", 1),
        ("f1", "The cat, the hat", "the cat sat", 4 / 7),
        ("chrf", "a red fox", "the red fox", sacrebleu.sentence_chrf("a red fox", ["the red fox"]).score / 100),
        ("json", '```json\n{"a": 1}\n```', "x", 1),
        ("json", "null", "x", 1),
        ("json", '{"a": NaN}', "x", 0),
        ("json_schema", '{"a": "xy"}', '{"properties": {"a": {"pattern": "^x"}}, "required": ["a"]}', 1),
        ("json_schema", '{"a": "yx"}', '{"properties": {"a": {"pattern": "^x"}}}', 0),
    ],
)
def test_scorer(scorer, text, reference, expected):
    assert scored(scorer, text, reference).scores[scorer.partition(":")[0]] == pytest.approx(expected)


def test_a_prefill_counts_as_part_of_the_answer_and_turns_are_averaged():
    assert scored("exact", " 1}", '{"a": 1}', prefill='{"a":').scores["exact"] == 1
    assert scored("exact", "b", "b", prefill="a").scores["exact"] == 1
    assert (
        scored("exact", "no", "A", ["A"], follow_ups=[FollowUp(content="then?", references=["B"])]).scores["exact"]
        == 0.5
    )


def test_a_strangers_pattern_or_schema_cannot_stall_or_fetch():
    assert scored("regex", "a" * 5000 + "!", "^(a+)+$").scores["regex"] == 0
    nested = {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": "^(a+)+$"}
    assert (
        scored("json_schema", json.dumps(["a" * 5000 + "!"]), answer_schema={"items": nested}).scores["json_schema"]
        == 0
    )
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {}}
    assert "too long" in scored("json_schema", "1", answer_schema={"$defs": doubling, "$ref": "#/$defs/d0"}).score_error
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        assert scored(
            "json_schema", "1", answer_schema={"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/"}
        ).score_error
        with pytest.raises(BlockingIOError):
            server.accept()


def test_an_own_function_scores_and_its_failure_costs_only_that_score(tmp_path):
    (tmp_path / "own.py").write_text("def ratio(text, case):\n    return len(case['references'][0]) / len(text)")
    spec = f"{tmp_path}/own.py:ratio"
    assert scored(spec, "abcd", "ab").scores == {"ratio": 0.5, "clean": 1}
    failed = scored(spec, "")
    assert "ZeroDivisionError" in failed.score_error and failed.scores == {"clean": 0}


@pytest.mark.parametrize("spec", ["tests", "own.py:ratio"])
def test_code_runs_only_where_it_is_allowed(spec):
    with pytest.raises(RequestError, match="scorer"):
        Scoring.choose([spec], [Case(id="1", prompt="p", test="assert True")])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("    return 2 * x\n\nprint(undefined)", 1),
        ("    return x", 0),
        ("    raise SystemExit(0)", 0),
        ("    while True: pass", 0),
        ("    return len(bytearray(2**33)) and 4", 0),
    ],
)
def test_code_against_its_tests(body, expected, monkeypatch):
    monkeypatch.setattr(sandbox, "_SECONDS", 10 if expected else 1.5)
    case = {"prompt": "def double(x):\n", "test": "def check(f):\n    assert f(2) == 4", "entry_point": "double"}
    assert scored("tests", body, **case).scores["tests"] == expected


@needs_promptsets
def test_humanevals_own_solutions_pass():
    for case in read_cases(PROMPTSETS / "humaneval.jsonl", ReadOptions(limit=12), Limits()).cases:
        assert sandbox.passes_tests(case.references[0], case) == 1


@needs_promptsets
@pytest.mark.parametrize(
    ("name", "scorer"),
    [
        ("gsm8k_full.jsonl", "number"),
        ("openai_evals.jsonl", "label"),
        ("dolly.jsonl", "f1"),
        ("ifeval.jsonl", "clean"),
    ],
)
def test_the_scorer_is_chosen_from_the_file_and_peoples_answers_have_no_faults(name, scorer):
    cases = read_cases(PROMPTSETS / name, ReadOptions(), Limits()).cases
    scoring = Scoring.choose([], cases)
    assert scoring.deciding == scorer and scorer in scoring.notes[0].text
    assert (
        sum(bool(faults_of(Turn.parse(each), "stop")) for case in cases for each in case.references) <= len(cases) / 100
    )


@pytest.mark.parametrize(
    ("text", "reason", "faults"),
    [
        ("A fine answer.", "length", ["cut_off"]),
        (" \n", "stop", ["empty"]),
        ("Well, let me see. " + "I am not sure what you mean. " * 6, "stop", ["looping"]),
        ("Paris.<|im_start|>user", "stop", ["leaking"]),
        ("Paris.\nUser: and Spain?", "stop", ["leaking"]),
        ("The user: a person.", "stop", []),
    ],
)
def test_faults(text, reason, faults):
    assert faults_of(Turn.parse(text), reason) == faults


@pytest.mark.parametrize("name", ["clean", "loss", "label", "pairwise"])
def test_an_own_scorer_is_not_taken_for_ours_of_the_same_name(tmp_path, name):
    def function(text, row):
        return 0.25

    function.__name__ = name
    folder = run_into(tmp_path, Scripted(), questions(10), "a", "b:top_k=2", scorers=[function])
    run = load_run(folder.path)
    assert set(run.outputs[name]) == {0.25} and not {"perplexity", "macro_f1"} & set(run.summary)
    assert "only faults" not in run.to_dict()["recommendation"]


OTHER_SYSTEMS = {
    "macOS": "import resource\ndef refuse(*limit): raise ValueError\nresource.setrlimit = refuse\n",
    "Windows": "import sys, signal\nsys.modules['resource'] = None\ndel signal.SIGALRM, signal.alarm\n",
}


@pytest.mark.parametrize("system", OTHER_SYSTEMS)
def test_scorers_that_start_a_process_work_without_linuxs_calls(monkeypatch, tmp_path, system):
    monkeypatch.delattr(os, "killpg")
    monkeypatch.setattr(sandbox, "_LIMITS", OTHER_SYSTEMS[system] + sandbox._LIMITS)
    script = tmp_path / "worker.py"
    script.write_text(OTHER_SYSTEMS[system] + Path(symbolic.__file__).with_name("symbolic_worker.py").read_text())
    monkeypatch.setattr(symbolic, "_worker", Worker(script, 15))
    assert scored("tests", "x = 1", prompt="y = 2\n", test="assert x == 1").scores["tests"] == 1
    assert scored("math", r"$\frac{2}{4}$", "0.5").scores["math"] == 1


def test_a_scorer_that_cannot_work_is_an_error_and_no_zero(monkeypatch, tmp_path):
    monkeypatch.setattr(sandbox, "_LIMITS", "raise OSError")
    (tmp_path / "worker.py").write_text("print(flush=True)\nwhile input(): print('[false, \"\"]', flush=True)")
    monkeypatch.setattr(symbolic, "_worker", Worker(tmp_path / "worker.py", 15))
    for name in ("tests", "math"):
        with pytest.raises(RequestError, match=f"{name} cannot work on this machine"):
            scored(name, "1", "1", test="pass")
