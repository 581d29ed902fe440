import json
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from evals.cli import app
from evals.cli.config import read_config
from evals.store.folder import RunFolder
from handler_core.errors import RequestError
from tests.evals.fakes import Scripted, questions, run_into, texts, write_rows
from tests.helpers import ROOT, user, wait_until


def cli(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def saved(folder, config):
    (folder / "eval.yaml").write_text(config)
    return folder / "eval.yaml"


def process(*arguments):
    command = [sys.executable, "-m", "evals", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_resumes_to_the_results_of_an_unbroken_one(tiny_dir, tmp_path, monkeypatch, ending):
    monkeypatch.setenv("HANDLER_BATCH_SIZE", "2")
    file = write_rows(tmp_path / "p.jsonl", [{"question": f"q{n}", "answer": "a"} for n in range(20)])
    command = ["run", file, "--model", tiny_dir, "--dtype", "float32", "--grid", "temperature=0,1", "--repeats", 2]
    command += ["--common", "max_new_tokens=30,ignore_eos=true", "--out"]
    assert cli(*command, tmp_path / "whole").exit_code == 0

    results = tmp_path / "broken" / "results.jsonl"
    with process(*command, results.parent) as running:
        wait_until(lambda: results.exists() and results.read_text().count("\n") > 5, 120)
        running.send_signal(ending)
        said = running.communicate()[1]
    if ending == signal.SIGKILL:
        results.write_bytes(results.read_bytes()[:-40])
    else:
        assert running.returncode == 130 and "What was finished is kept" in said and "Traceback" not in said
    finished = len(texts(results.parent))
    resumed = cli(*command, results.parent)
    assert 0 < finished < 80 and "reused" in resumed.stderr
    assert texts(results.parent) == texts(tmp_path / "whole") and len(results.read_text().splitlines()) == 80


@pytest.mark.slow
def test_cases_prints_a_line_each_and_a_bad_row_ends_a_run_before_the_model_loads(tmp_path):
    file = write_rows(tmp_path / "p.jsonl", [{"question": "a", "answer": 1}, {"name": "b"}])
    assert json.loads(cli("cases", file, "--skip-bad-rows").stdout) == {
        "id": "1",
        "messages": user("a"),
        "references": ["1"],
    }
    with process("run", file, "--model", tmp_path / "none", "--out", tmp_path / "out") as running:
        said = running.communicate()[1]
    assert running.returncode == 2 and said.startswith("Error: p.jsonl") and "line 2" in said


def test_compare_gates_by_its_exit_code_and_pairs_prompts_by_content(tmp_path):
    def answers(share):
        return Scripted(lambda task: "yes" if int(task.prompt.messages[0]["content"][1:]) < share else "no")

    renumbered = [case.model_copy(update={"id": str(n)}) for n, case in enumerate(reversed(questions(30)))]
    old = run_into(tmp_path / "old", answers(20), questions(30), "a").path
    same = run_into(tmp_path / "same", answers(20), renumbered, "a").path
    worse = run_into(tmp_path / "worse", answers(5), questions(30), "b").path
    assert cli("compare", old, same).exit_code == 0 and "+0.000 (95%: -0.069" in cli("compare", old, same).stdout
    assert cli("compare", old, same, "--fail-on", "not-better").exit_code == 1
    assert (
        cli("compare", old, worse).exit_code == 1 and "worse/b is worse than old/a" in cli("compare", old, worse).stdout
    )
    assert cli("compare", worse, old, "--fail-on", "not-better").exit_code == 0


def test_report_and_rescore(tmp_path):
    run_into(tmp_path, Scripted(lambda task: "yes sir"), questions(3), "[red]a\x1b[2J", "b:top_k=2")
    printed = cli("rescore", tmp_path, "--scorer", "f1").stdout
    assert "0.667" in printed and "[red]a" in printed and "\x1b" not in printed
    assert cli("report", tmp_path).exit_code == 0 and "very same outputs" in (tmp_path / "report.html").read_text()


def test_nothing_that_was_typed_is_lost_in_silence(tmp_path):
    with pytest.raises(RequestError, match="the key 'a' stands twice"):
        cli("run", "example", "--config", saved(tmp_path, "sets:\n  a: {}\n  a: {top_k: 1}"))
    with pytest.raises(RequestError, match="tune: Input should be a valid boolean"):
        cli("run", "example", "--config", saved(tmp_path, "tune: 5"))
    (tmp_path / "ad").mkdir()
    config = saved(tmp_path, "out: 2024\nadapters: [mine=ad]")
    assert read_config(config) == {"out": str(tmp_path / "2024"), "adapters": [f"mine={tmp_path / 'ad'}"]}
    assert "No set picks the adapter mine" in cli("cases", "example", "--config", config).stderr


def test_common_values_add_up(tiny_dir, tmp_path):
    flags = ["--common", "temperature=0", "--common", "max_new_tokens=2", "--limit", 1, "--model", tiny_dir]
    cli("run", "example", *flags, "--out", tmp_path)
    assert RunFolder(tmp_path).manifest().sets[0].parameters == {"temperature": 0, "max_new_tokens": 2}


@pytest.mark.slow
def test_a_run_without_a_terminal_prints_each_line_once_and_names_the_command_as_it_was_typed(tiny_dir, tmp_path):
    file = write_rows(tmp_path / "p.jsonl", [{"question": "q", "answer": "a"}])
    printed = "".join(process("run", file, "--model", tiny_dir, "--out", tmp_path / "run").communicate())
    assert printed.count("question → prompt") == 1 and "python -m evals report" in printed
    assert not any(words in printed for words in ("handler-eval", "Loading weights", "1 prompts"))
