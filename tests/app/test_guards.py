"""The key, the limits, and what happens when callers or the model misbehave."""

import json
import select
import signal
import socket
from contextlib import closing, suppress
from http.client import HTTPConnection

import httpx
import openai
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError
from hypothesis import given, settings
from hypothesis import strategies as st

from evals.store.folder import RunFolder
from handler_core.core import Core
from handler_core.errors import RequestError
from handler_core.params import ALIASES, Params
from handler_core.prompts import Chat
from handler_core.serving.handler import HandlerCall
from handler_core.serving.openai_calls import ChatCall, CompletionCall
from handler_core.settings import Settings
from playground.eval.run_store import RunStore, remove_expired
from tests.evals.fakes import Scripted, questions, run_into
from tests.helpers import JSON_VALUES, app_process, assert_drained, reply, served, user, wait_until
from tests.models import save_tiny, tiny_core, tiny_model

ENDLESS = {"max_new_tokens": 16000, "ignore_eos": True, "temperature": 2}


@pytest.fixture(scope="module")
def core():
    return tiny_core(model=tiny_model(max_position_embeddings=20000), max_queue=70, max_body_bytes=1_000_000)


@pytest.fixture(scope="module")
def url(core):
    with served(core) as url:
        yield url


@pytest.fixture(scope="module")
def gradio(url):
    return Client(url, verbose=False)


def test_the_key_guards_everything_that_generates():
    with served(tiny_core(api_key="quince")) as url:
        asked = {"prompt": "a", "max_tokens": 1}
        for path, body in {
            "": asked,
            "v1/completions": asked,
            "v1/chat/completions": {"messages": user("a"), "max_tokens": 1},
        }.items():
            keys = ({}, {"Authorization": "Bearer quinc"}, {"Authorization": "Bearer quince"})
            assert [httpx.post(url + path, json=body, headers=key).status_code for key in keys] == [401, 401, 200]
        for path in ("queue/join", "call/complete", "run/complete", "upload"):
            assert httpx.post(f"{url}gradio_api/{path}", json={"data": ["a", None], "fn_index": 0}).status_code == 401
        assert [httpx.get(url + path).status_code for path in ("v1/models", "config", "health")] == [401, 401, 200]
        assert (
            Client(url, auth=("me", "quince"), verbose=False).predict("a", {"max_tokens": 2}, api_name="/complete")[
                "new_tokens"
            ]
            == 2
        )


def test_adapters_are_models(tiny_dir, adapter_dirs):
    core = Core(Settings(model=tiny_dir, adapters=adapter_dirs, dtype="float32"))
    with served(core) as url:
        client = openai.OpenAI(base_url=url + "v1", api_key="none")
        assert [model.id for model in client.models.list()] == [tiny_dir, "a", "b.v2", "base"]
        for name in ("a", "base"):
            answer = client.chat.completions.create(model=name, messages=user("a"), max_tokens=8)
            assert answer.choices[0].message.content == reply(core, Chat(user("a")), adapter=name, max_tokens=8).text
        with pytest.raises(openai.BadRequestError, match="choose from"):
            client.chat.completions.create(model="someone/else", messages=user("a"))


@pytest.mark.parametrize(
    ("limit", "messages", "parameters"),
    [
        ("MESSAGES", user("a") * 1001, {}),
        ("PROMPT_CHARS", user("a" * 500_001), {}),
        ("NEW_TOKENS", user("a"), {"max_new_tokens": 10**9}),
        ("N", user("a"), {"n": 65}),
        ("BEAMS", user("a"), {"num_beams": 17}),
        ("STOP_STRINGS", user("a"), {"stop": list(map(str, range(65)))}),
        ("STOP_CHARS", user("a"), {"stop": "a" * 1001}),
        ("LIST_ITEMS", user("a"), {"avoid": ["a"] * 2001}),
        ("GRAMMAR_CHARS", user("a"), {"regex": "a" * 100_001}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_way_in_has_the_same_limits(core, url, gradio, limit, messages, parameters):
    steps, named = core.engine.counters.steps, f"(HANDLER_MAX_{limit})"
    for path, body in {
        "": {"inputs": messages, "parameters": parameters},
        "v1/chat/completions": {"messages": messages} | parameters,
    }.items():
        response = httpx.post(url + path, json=body)
        assert response.status_code == 400 and named in response.text
    with pytest.raises(AppError) as refusal:
        gradio.predict(messages, parameters, api_name="/chat")
    assert named in str(refusal.value) and core.engine.counters.steps == steps


@pytest.mark.parametrize("path", ["", "v1/completions", "gradio_api/queue/join"])
def test_a_body_that_is_too_large_too_deep_or_no_json(url, path):
    large = b" " * 1_000_001
    for body, status, cause in [
        (large, 413, "BODY_BYTES"),
        (iter([large]), 413, "BODY_BYTES"),
        (b"[" * 100_000, 400, "JSON_DEPTH"),
        (b"\xff{", 400, "JSON"),
    ]:
        response = httpx.post(url + path, content=body)
        assert response.status_code == status and cause in response.text


def test_batches_and_evals_are_limited(url, gradio):
    assert "HANDLER_MAX_BATCH_ITEMS" in httpx.post(url, json={"inputs": ["a"] * 200, "parameters": {"n": 2}}).text
    with pytest.raises(AppError, match="HANDLER_MAX_WEB_OUTPUTS"):
        gradio.predict(["a"], None, {"repeats": 10**9}, api_name="/evaluate")
    for scorer in ("tests", "app.py:main"):
        with pytest.raises(AppError, match="scorer"):
            gradio.predict(["a"], None, {"scorers": [scorer]}, api_name="/evaluate")


def test_no_request_makes_the_server_fetch(url):
    with socket.create_server(("127.0.0.1", 0)) as own:
        own.setblocking(False)
        address = f"http://127.0.0.1:{own.getsockname()[1]}/a"
        file = {"path": address, "meta": {"_type": "gradio.FileData"}}
        assert "not fetched" in httpx.post(url + "gradio_api/call/handler", json={"data": [{"inputs": file}]}).text
        assert (
            httpx.post(url, json={"inputs": "a", "parameters": {"json_schema": {"$ref": address}}}).status_code == 400
        )
        with pytest.raises(BlockingIOError):
            own.accept()


def test_a_full_queue_gives_429_and_a_dropped_connection_frees_it(core, url):
    with httpx.stream("POST", url + "v1/completions", json={"prompt": "a", "n": 64, "stream": True} | ENDLESS):
        refused = httpx.post(url, json={"inputs": ["a"] * 7})
        assert (refused.status_code, refused.json()["error_type"]) == (429, "overloaded")
        # That client reads nothing, and holds up nobody.
        assert httpx.get(url + "health").json() == {"status": "ok", "queue": 64}
    assert_drained(core)


@pytest.mark.parametrize("way", ["whole", "gradio cancel", "gradio handler", "gradio drop", "eval"])
def test_giving_up_frees_the_engine(core, url, gradio, way):
    """A Stop that only ends the display would leave the work running."""
    steps, request = core.engine.counters.steps, {"inputs": "a", "parameters": ENDLESS}
    if way == "whole":
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(url, json=request, timeout=httpx.Timeout(5, read=0.5))
    elif way == "gradio drop":
        event = httpx.post(url + "gradio_api/call/complete", json={"data": ["a", ENDLESS]}).json()["event_id"]
        with httpx.stream("GET", f"{url}gradio_api/call/complete/{event}") as response:
            next(response.iter_lines())
    else:
        calls = {
            "gradio cancel": ("/complete", "a", ENDLESS),
            "gradio handler": ("/handler", request),
            "eval": ("/evaluate", ["a"], {"a": ENDLESS}),
        }
        job = gradio.submit(*calls[way][1:], api_name=calls[way][0])
        wait_until(job.outputs)
        job.cancel()
    wait_until(lambda: core.engine.counters.steps > steps)
    assert_drained(core)
    assert core.engine.counters.steps - steps < 5000


def test_health_tells_of_a_model_that_keeps_failing(core, url, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(core.engine.runner, "run", lambda *_: int("quince"))
        assert [httpx.post(url, json={"inputs": "quince"}).status_code for _ in range(2)] == [500, 500]
        streamed = httpx.post(url + "v1/completions", json={"prompt": "quince", "stream": True}).text
        assert "ValueError" in streamed and "quince" not in streamed and "'quince'" not in caplog.text
        assert (httpx.get(url + "health").status_code, httpx.get(url + "health").json()["status"]) == (503, "failing")
    assert httpx.post(url, json={"inputs": "a", "max_tokens": 2}).is_success and httpx.get(url + "health").is_success


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_open_requests_with_an_error(tmp_path, ending):
    with app_process("--model", save_tiny(tmp_path, max_position_embeddings=20000)) as app:
        with httpx.stream(
            "POST", app.url, json={"inputs": "quince", "stream": True, "parameters": ENDLESS}
        ) as response:
            lines = response.iter_lines()
            next(lines)
            app.send_signal(ending)
            *_, last = filter(None, lines)
        assert "shutting down" in json.loads(last.removeprefix("data:"))["error"]
        assert app.wait(20) == 0 and "Traceback" not in app.log() and "quince" not in app.log()


def test_visitors_have_their_own_runs_with_a_quota_that_expire(tmp_path):
    public = Settings(host="0.0.0.0", runs_dir=tmp_path, max_visitor_bytes=2000)
    mine, theirs = RunStore(public, "a" * 32), RunStore(public, "b" * 32)
    run_into(mine.new_folder("first").path, Scripted(), questions(9), "a")
    run_into(tmp_path / "owners", Scripted(), questions(1), "a")
    (path,) = [name for name in RunStore(Settings(runs_dir=tmp_path), None).names() if name != "owners"]
    assert (mine.names(), theirs.names()) == (["first"], [])
    for name in ("first", path, f"../../{path}", "../../owners"):
        with pytest.raises(RequestError):
            theirs.open(name)
    for name in ("..", "../x", "/x", "a/b"):
        with pytest.raises(RequestError, match="Run name"):
            theirs.new_folder(name)
    with pytest.raises(RequestError, match="HANDLER_MAX_VISITOR_BYTES"):
        mine.new_folder("second")
    remove_expired(public)
    assert mine.names() == ["first"]
    remove_expired(public.model_copy(update={"max_visitor_hours": 1e-9}))
    assert mine.names() == [] and RunFolder(tmp_path / "owners").exists


OPTIONS = (
    "inputs prompt messages parameters stream details grammar response_format echo suffix top_logprobs model tools"
)
NAMES = st.sampled_from(
    [*Params.model_fields, *ALIASES, *OPTIONS.split() * 3, "continue_final_message", "generate_kwargs"]
)
FIELDS = st.dictionaries(NAMES, JSON_VALUES, max_size=2)


@settings(max_examples=1200)
@given(
    st.sampled_from(
        [(HandlerCall, {"inputs": "a"}), (ChatCall, {"messages": user("a")}), (CompletionCall, {"prompt": "a"})]
    ),
    FIELDS | FIELDS.map(lambda fields: {"parameters": fields}),
)
def test_any_request_is_accepted_or_gets_our_error(core, way, fields):
    read, valid = way
    with suppress(RequestError):
        assert read(core, valid | fields).requests


def test_an_idle_connection_outlives_the_five_seconds_for_which_clients_reuse_it(core):
    with served(core) as url, closing(HTTPConnection(url.split("/")[2])) as connection:
        connection.request("GET", "/health")
        connection.getresponse().read()
        assert not select.select([connection.sock], [], [], 6)[0]
