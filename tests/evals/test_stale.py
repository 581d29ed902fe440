"""What is reused is what would be made again."""

import secrets
import subprocess
import sys

import pytest

import evals
from evals.runs.rescoring import review
from evals.store.folder import RunFolder
from handler_core import HandlerError
from tests.evals.fakes import Scripted, context_of, write_rows
from tests.evals.mock_server import mock_server, question_of
from tests.evals.test_cli import cli
from tests.helpers import ROOT

ROWS = [{"question": f"q{n}", "answer": f"q{n}"} for n in range(40)]


def evaluated(server, out, sets=None, **options):
    server.bodies.clear()
    options = {"endpoint": server.url, "scorers": "exact", "common": {"temperature": 0}} | options
    return evals.evaluate(ROWS, sets, out=out, progress=False, **options)


@pytest.mark.slow
def test_a_server_that_has_learned_one_row_is_asked_again_and_nothing_is_lost(tmp_path):
    with mock_server(lambda body: question_of(body).replace("q17", "wrong")) as server:
        evaluated(server, tmp_path, {"v1": {}})
        evaluated(server, tmp_path, {"v1": {}})
        assert 0 < len(server.bodies) <= 6
        server.answer = question_of
        assert evaluated(server, tmp_path, {"v2": {}}).summary["mean"].to_dict() == {"v1": 0.975, "v2": 1}
        assert evaluated(server, tmp_path, {"v1": {}}).summary["mean"].to_dict() == {"v1": 1, "v2": 1}
        assert len(server.bodies) <= 6
    assert "wrong" in (tmp_path / "spare.jsonl").read_text()


@pytest.mark.slow
def test_a_server_that_never_repeats_itself_resumes_and_is_otherwise_not_trusted(tmp_path):
    with mock_server(lambda body: secrets.token_hex() if len(server.bodies) <= 30 else (402, {})) as server:
        with pytest.raises(HandlerError, match="no credit"):
            evaluated(server, tmp_path, concurrency=1)
        first = {output.text for output in RunFolder(tmp_path).outputs()}
        server.answer = lambda body: secrets.token_hex()
        assert len(first) == 30 and first < {*evaluated(server, tmp_path).outputs["text"]}
        assert not first & {*evaluated(server, tmp_path).outputs["text"]}

        server.answer = lambda body: (503, {}) if question_of(body) == "q7" else secrets.token_hex()
        first = {*evaluated(server, tmp_path).outputs.query("error.isna()")["text"]}
        server.answer = lambda body: secrets.token_hex()
        assert len(first) == 39 and first < {*evaluated(server, tmp_path).outputs["text"]}


@pytest.mark.slow
@pytest.mark.parametrize("start", ["Let me see. " * 20, f"<think>{'Let me see. ' * 20}</think>", ""])
def test_neither_a_long_start_nor_a_failed_row_hides_another_model(tmp_path, start):
    def answering(write):
        noise = (lambda: "") if start else secrets.token_hex
        return lambda body: (400, {}) if question_of(body) == "q7" else f"{start}{write(body)} {noise()}"

    with mock_server(answering(question_of)) as server:
        assert evaluated(server, tmp_path, scorers="contains").summary["mean"].item() == 1
        server.answer = answering(lambda body: "wrong")
        assert evaluated(server, tmp_path, scorers="contains").summary["mean"].item() == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending", [{"error": {"code": 502}}, {"finish_reason": "abort"}, {"finish_reason": "content_filter"}]
)
def test_a_reply_that_its_server_broke_off_is_a_failure(tmp_path, ending):
    broken = {"choices": [{"message": {"content": "q"}} | ending]}
    with mock_server(lambda body: broken if question_of(body) == "q7" else question_of(body)) as server:
        run = evaluated(server, tmp_path)
    assert run.summary["mean"].item() == 1 and run.outputs["error"].count() == 1


@pytest.mark.slow
def test_ollamas_digest_decides_without_a_request(tmp_path):
    model = {"name": "mine:latest", "digest": "1"}
    routes = {"/api/version": {"version": "0.24"}, "/api/tags": {"models": [model]}}
    with mock_server(lambda body: {"message": {"content": model["digest"]}}, routes) as server:
        for digest, requests in (("1", 40), ("1", 0), ("2", 40)):
            model["digest"] = digest
            assert {*evaluated(server, tmp_path, endpoint=server.root).outputs["text"]} == {digest}
            assert len(server.bodies) == requests


@pytest.mark.slow
def test_a_judge_on_a_server_that_has_changed_is_asked_again(tmp_path):
    options = {"sets": {"log": {"replies": "answer"}}, "scorers": "judge:Good", "out": tmp_path, "progress": False}
    with mock_server(None) as server:
        for verdict, mean in (("Yes", 1), ("No", 0)):
            server.answer = lambda body, verdict=verdict: verdict
            assert evals.evaluate(ROWS, judge=server.url, **options).summary["mean"].item() == mean


@pytest.mark.slow
def test_an_own_scorer_runs_again_after_a_module_that_it_imports_has_changed(tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "mine.py").write_text("import rule\n\ndef score(text, case):\n    return rule.VALUE\n")
    scorer = ["--scorer", "own/mine.py:score"]
    run = ["run", write_rows(tmp_path / "data.jsonl", ROWS), "--set", "log:replies=answer", "--out", "run", *scorer]
    for value, command in ((0.25, run), (0.5, ["rescore", "run", *scorer])):
        (own / "rule.py").write_text(f"VALUE = {value}")
        subprocess.run([sys.executable, "-Bm", "evals", *command], cwd=tmp_path, env={"PYTHONPATH": ROOT}, check=True)
        assert evals.load_run(tmp_path / "run").summary["mean"].item() == value
    with pytest.raises(HandlerError, match="Name it again"):
        cli("rescore", tmp_path / "run")


def test_the_chosen_scorer_stands_through_a_review_and_a_rescoring(tmp_path):
    rows = [{"question": f"q{n}", "answer": f"{n}" if n < 5 else f"word{n}", "said": f"{n}, or 99"} for n in range(20)]
    evals.evaluate(rows, {"log": {"replies": "said"}}, limit=5, out=tmp_path, progress=False)
    review(context_of(tmp_path, Scripted()), "1", ["0", "zero"])
    cli("rescore", tmp_path)
    found = evals.load_run(tmp_path).to_dict()
    assert (found["score"], found["summary"]["log"]["mean"]) == ("contains", 1)
    cli("rescore", tmp_path, "--scorer", "auto")
    assert evals.load_run(tmp_path).to_dict()["score"] == "number"
