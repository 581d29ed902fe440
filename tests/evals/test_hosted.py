"""Hosted models as sets, judges and proposers."""

import json
import signal
import subprocess
import sys
import threading
import time
from email.utils import formatdate

import httpx
import pytest

import evals
from evals.backends import http
from evals.backends.keys import key_for
from handler_core.errors import HandlerError
from tests.evals.fakes import write_rows
from tests.evals.hosted import PROVIDERS, Anthropic, Azure, Gemini, Hosted, OpenRouter, online
from tests.evals.mock_server import completion, mock_server
from tests.helpers import ROOT, heed_ctrl_c, wait_until

ROWS = [{"question": f"Is {n} even?", "answer": "no" if n % 2 else "yes", "log": "yes"} for n in range(24)]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"], "additionalProperties": False}


def parity(question):
    return "no" if question.rpartition(" even?")[0][-1:] in {*"13579"} else "yes"


def run_on(mock, sets=None, rows=ROWS, **options):
    return evals.evaluate(rows, sets, **{"endpoint": mock.url, "model": mock.model, "progress": False} | options)


def notes(run):
    return "\n".join(run.to_dict()["notes"])


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_hosted_set_answers_on_fair_terms_beside_another(monkeypatch, provider, tmp_path):
    mock = online(monkeypatch, provider(parity))
    with mock_server(lambda body: "yes") as other:
        run = run_on(mock, {"hosted": {}, "other": {"endpoint": other.url}}, out=tmp_path)
    assert run.summary["mean"].tolist() == [1, 0.5]
    refusals = [status for status in mock.statuses if status == 400]
    assert len(refusals) <= 4  # each of our own fields once, and not once a row
    assert ("refuses seed" in notes(run)) == (provider in (Gemini, Anthropic))
    assert b"quince" not in b"".join(file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize("provider", [Hosted, Gemini])
def test_thinking_is_set_given_room_and_counted(monkeypatch, provider):
    mock = online(monkeypatch, provider(parity))
    run = run_on(mock, {"low": {"reasoning_effort": "low"}, "high": {"reasoning_effort": "high"}}, ROWS[:4])
    assert run.summary["mean"].tolist() == [1, 1]
    assert "low used 40 prompt tokens and 164 reply tokens, 160 of them for thinking." in notes(run)
    tries = 256 + 1024 + 2000
    assert f"high used 120 prompt tokens and {4 * tries + 4:,} reply tokens, {4 * tries:,} of them" in notes(run)


def test_thinking_is_refused_where_it_would_be_ignored(monkeypatch, tiny_dir):
    with pytest.raises(HandlerError, match="reasoning_effort: this server's API cannot carry it"):
        run_on(online(monkeypatch, Anthropic(parity)), common={"reasoning_effort": "low"})
    with pytest.raises(HandlerError, match="think is for a server"):
        evals.evaluate(ROWS, model=tiny_dir, common={"think": False})


@pytest.mark.parametrize(
    ("values", "sent"), [("think=false", False), ("reasoning_effort=none", False), ("think=low", "low")]
)
def test_ollama_is_told_to_think_in_its_own_word(values, sent):
    routes = {"/api/version": {"version": "0.40.0"}, "/api/tags": {"models": [{"name": "m:latest", "digest": "d"}]}}
    with mock_server(lambda body: {"message": {"content": "yes"}}, routes) as server:
        evals.evaluate(ROWS[:1], endpoint=server.root, common=values, progress=False)
    assert server.bodies[-1]["think"] == sent


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_hosted_judge_decides_from_its_text(monkeypatch, provider):
    mock = online(monkeypatch, provider(lambda text: "Yes." if "answer>\nyes" in text else "No, it does not."))
    options = {"judge": f"{mock.url}#{mock.model}", "scorers": "judge:It is right.", "progress": False}
    run = evals.evaluate(ROWS, {"log": {"replies": "log"}}, **options)
    assert run.outputs["judge"].tolist() == [1, 0] * 12
    assert mock.statuses.count(200) <= 36  # it is not asked everything under a limit that it thinks through
    assert ("refuses temperature" in notes(run).replace("seed, ", "")) == (provider in (Hosted, Anthropic))


@pytest.mark.parametrize("scorer", ["judge:It is right.", "pairwise"])
def test_a_run_without_scores_fails(monkeypatch, scorer):
    mock = online(monkeypatch, Azure(lambda text: "Perhaps."))
    sets = {"log": {"replies": "log"}, "older": {"replies": "older"}}
    rows = [row | {"older": "no"} for row in ROWS]
    with pytest.raises(HandlerError, match="no verdict, but 'Perhaps"):
        evals.evaluate(rows, sets, judge=mock.url, scorers=scorer, progress=False)
    with pytest.raises(HandlerError, match="No output could be scored"):
        evals.evaluate(rows, sets, scorers=lambda reply, row: 1 / 0, progress=False)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_tuning_searches_what_the_server_can_do(monkeypatch, provider):
    def write(text):
        if "Write a better instruction" in text:
            return "Say yes for an even number."
        is_told = "Say yes for" in json.dumps(mock.bodies[-1])
        return parity(text) if is_told and "Is " in text else "yes"

    mock = online(monkeypatch, provider(write))
    rows = [{"question": f"Is {n} even?", "answer": "no" if n % 2 else "yes"} for n in range(48)]
    run = run_on(mock, rows=rows, tune=True, proposer=f"{mock.url}#{mock.model}", concurrency=1, budget=10**6)
    assert run.summary["mean"]["tuned"] == 1 and "only chat" in notes(run)


def test_what_the_user_stated_stays_an_error(monkeypatch):
    with pytest.raises(HandlerError, match=r"Every output failed.*seed"):
        run_on(online(monkeypatch, Gemini(parity)), common={"seed": 1})
    with pytest.raises(HandlerError, match=r"Every output failed.*temperature"):
        run_on(online(monkeypatch, Hosted(parity)), common={"temperature": 0})


def test_a_refusal_that_quotes_one_request_changes_no_other():
    def answer(body):
        return (422, {"detail": [{"input": body}]}) if "Is 0 " in json.dumps(body) else "yes"

    with mock_server(answer) as server, mock_server(lambda body: "no") as other:
        evals.evaluate(ROWS, {"a": {"endpoint": server.url}, "b": {"endpoint": other.url}}, progress=False)
    assert server.bodies[-1].keys() >= {"temperature", "seed", "logprobs"}


def test_a_model_is_asked_for_where_several_are_listed_or_none(monkeypatch):
    with pytest.raises(HandlerError, match=r"has 100 models.*Name one"):
        run_on(online(monkeypatch, Hosted(parity)), model=None)
    with pytest.raises(HandlerError, match=r"does not list its models.*Name one"):
        run_on(online(monkeypatch, Anthropic(parity)), model=None)
    mock = online(monkeypatch, Azure(parity))
    whole_url = mock.url.replace("?", "/chat/completions?")
    assert run_on(mock, model=None, endpoint=whole_url).summary["mean"].item() == 1


def test_raw_text_for_a_chat_model_names_the_remedy(monkeypatch):
    with pytest.raises(HandlerError, match="send chat with mode='chat'"):
        run_on(online(monkeypatch, Hosted(parity)), mode="raw")


def test_moderation_costs_one_row(monkeypatch):
    run = run_on(online(monkeypatch, OpenRouter(parity)), rows=[{"question": "forbidden", "answer": "no"}, *ROWS])
    assert run.summary[["mean", "errors"]].to_numpy().tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("provider", "schema", "is_enforced"),
    [(Hosted, SCHEMA, True), (Hosted, SCHEMA | {"required": []}, False), (Anthropic, SCHEMA, False)],
)
def test_a_schema_is_enforced_or_reported(monkeypatch, provider, schema, is_enforced):
    run = run_on(online(monkeypatch, provider(lambda text: 'Sure: {"a": 1}')), common={"json_schema": schema})
    assert (run.outputs["text"] == '{"a": 1}').all() == is_enforced
    assert ("does not enforce this" in notes(run)) == ("24 replies break it" in notes(run)) == (not is_enforced)


def test_a_providers_key_goes_to_its_own_host_alone(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "a")
    monkeypatch.setenv("HF_TOKEN", "b")
    urls = {"https://api.openai.com/v1": "a", "https://router.huggingface.co/v1": "b"}
    others = ["http://api.openai.com/v1", "https://api.openai.com.example.org/v1", "https://someone.hf.space/v1"]
    for url, value in (urls | dict.fromkeys(others, "")).items():
        assert key_for(httpx.URL(url), only_host=True).value == value
    monkeypatch.setenv("OPENAI_API_KEY", "first\nsecond")
    with pytest.raises(HandlerError, match="OPENAI_API_KEY holds a line break"):
        key_for(httpx.URL("https://api.openai.com/v1"), only_host=True)


FAILURES = [
    lambda: httpx.Response(529),
    lambda: httpx.Response(200, json={"choices": []}),
    lambda: httpx.Response(200, text="<html>Just a moment</html>"),
    lambda: httpx.Response(200, headers={"content-encoding": "gzip"}, stream=httpx.ByteStream(b"no gzip")),
]


def failing_once(monkeypatch, failure):
    """Return a mock whose first completion fails, and the waits that were slept."""
    mock, failures, waits = Azure(parity), [failure], []
    answer, sleep = type(mock).__call__, http._seconds_to_wait
    monkeypatch.setattr(http, "_seconds_to_wait", lambda state: waits.append(sleep(state)) or 0)
    monkeypatch.setattr(
        Azure,
        "__call__",
        lambda _, request: failures.pop()() if failures and b"Is" in request.content else answer(mock, request),
    )
    return online(monkeypatch, mock), waits


@pytest.mark.parametrize("failure", FAILURES)
def test_a_passing_failure_is_tried_again(monkeypatch, failure):
    mock, waits = failing_once(monkeypatch, failure)
    assert run_on(mock).summary[["mean", "errors"]].to_numpy().tolist() == [[1, 0]] and len(waits) == 1


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        (lambda: "2.5", 2.5),
        (lambda: formatdate(time.time() + 30, usegmt=True), 30),
        (lambda: "soon", 0),
        (lambda: "9999", 60),
    ],
)
def test_retry_after_is_heeded(monkeypatch, header, seconds):
    mock, waits = failing_once(monkeypatch, lambda: httpx.Response(429, headers={"retry-after": header()}))
    run_on(mock)
    assert waits == [pytest.approx(seconds, abs=1.1)]


def test_null_counts_cost_no_reply():
    counts = {"prompt_tokens": None, "completion_tokens": None, "total_tokens": None}
    with mock_server(lambda body: completion("yes") | {"usage": counts}) as server:
        assert evals.evaluate(ROWS, endpoint=server.url, progress=False).summary["mean"].item() == 0.5


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_slow_reply(tmp_path):
    released = threading.Event()
    with mock_server(lambda body: released.wait(120) and "yes") as server:
        flags = [write_rows(tmp_path / "rows.jsonl", ROWS), "--endpoint", server.url, "--out", tmp_path / "run"]
        with subprocess.Popen(
            [sys.executable, "-m", "evals", "run", *flags], cwd=ROOT, preexec_fn=heed_ctrl_c
        ) as process:
            try:
                wait_until(lambda: server.bodies)
                process.send_signal(signal.SIGINT)
                assert process.wait(30) == 130
            finally:
                released.set()
