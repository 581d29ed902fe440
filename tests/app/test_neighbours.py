"""Requests at the edges of the limits, against the real app: it lives, stays small, and answers the others."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import httpx
import psutil
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from handler_core.serving.http import address_of
from tests.core.test_constraints import chained
from tests.helpers import app_process, user, wait_until
from tests.models import save_tiny, tiny_tokenizer

SPACE = tiny_tokenizer().encode(" ", add_special_tokens=False)[0]
MAX_MEGABYTES, MAX_SECONDS = 700, 10  # far from what a request costs, so that a slow machine passes


def edge(name, values):
    return st.sampled_from(values).map(lambda value: {name: value})


def sized(*sizes):
    return st.sampled_from(sizes)


def nested(depth):
    return '{"items":' * depth + "{}" + "}" * depth


PARAMETERS = st.lists(
    st.one_of(
        edge("n", [8, 64]),
        edge("max_new_tokens", [3000, 16384]),
        edge("ignore_eos", [True]),
        edge("temperature", [1, 100]),
        edge("logprobs", [20]),
        edge("num_beams", [16]),
        edge("no_repeat_ngram_size", [1, 64]),
        edge("stop", [[" " * 999 + chr(65 + n) for n in range(64)]]),
        edge("bad_words_ids", [[[5] * 900] * 2000, [[n % 250 + 3] * 9 for n in range(2000)]]),
        edge("exponential_decay_length_penalty", [[-(10**6), 2], [0, 1e300], [0, -2], [5, 100]]),
        edge("chat_template_kwargs", [{"a": "b" * 99_000}]),
        edge("regex", ["((a{1000}){1000}){1000}", "a?" * 40_000, "a?" * 999, "x(a{140}){140}", "[ab]*a[ab]{200}"]),
        edge("json_schema", [nested(5000), {"items": {"const": "a" * 1000}, "minItems": 10**5, "type": "array"}]),
        edge("choices", [[f"{n:040}" for n in range(2000)], ["a" * 99_000]]),
        sized(300, 1500, 1999).map(lambda count: {"json_schema": chained(count, lambda each: {"allOf": [each]})}),
        st.just({"avoid": [""], "logit_bias": {SPACE: 100}, "max_new_tokens": 5000}),
    ),
    min_size=1,
    max_size=4,
).map(lambda parts: {name: value for part in parts for name, value in part.items()})
BODIES = st.one_of(
    sized(1, 6000).map(lambda size: ("", {"inputs": "a" * size})),
    sized(4, 256, 10**6).map(lambda count: ("v1/completions", {"prompt": [""] * count})),
    sized(1, 1000, 100_000).map(lambda count: ("v1/chat/completions", {"messages": user("") * count})),
)


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    model = save_tiny(tmp_path_factory.mktemp("long"), max_position_embeddings=20000)
    limits = {"HANDLER_PUBLIC": "1", "HANDLER_MAX_VISITOR_BYTES": "1000000", "HANDLER_KV_CACHE_MB": "32"}
    with app_process("--model", model, **limits) as app:
        app.small = httpx.Client(base_url=app.url, headers={"X-Forwarded-For": "10.0.0.2"}, timeout=MAX_SECONDS)
        app.reply = small_reply(app)
        app.megabytes = megabytes(app)
        yield app


def small_reply(app):
    return app.small.post("", json={"inputs": "the fox", "max_new_tokens": 3}).json()


def megabytes(app):
    return psutil.Process(app.pid).memory_info().rss / 2**20


def status_within_a_second(url, body):
    """None where it was still being answered."""
    with suppress(httpx.ReadTimeout):
        return httpx.post(url, content=body, timeout=httpx.Timeout(30, read=1)).status_code


@settings(max_examples=int(os.environ.get("EDGE_REQUESTS", 20)), phases=[Phase.explicit, Phase.generate])
@given(BODIES, PARAMETERS)
@example(("", {"inputs": "a"}), {"n": 64, "max_new_tokens": 16384, "ignore_eos": True, "temperature": 1})
@example(("", {"inputs": "a"}), {"json_schema": chained(3000, lambda each: each)})
@example(("", {"inputs": "a" * 6000}), {"choices": ["a" * 99_000], "n": 64, "temperature": 1})
@example(("", {"inputs": "a"}), {"exponential_decay_length_penalty": [-(10**6), 2]})
def test_no_request_hurts_the_one_beside_it(app, request_, parameters):
    path, body = request_
    with ThreadPoolExecutor(1) as other:
        costly = other.submit(
            status_within_a_second, app.url + path, json.dumps(body | parameters, separators=(",", ":"))
        )
        while not costly.done():
            assert small_reply(app) == app.reply and megabytes(app) < app.megabytes + MAX_MEGABYTES
            time.sleep(0.1)
    assert costly.result() in (None, 200, 400, 413)
    wait_until(lambda: app.small.get("health").json() == {"status": "ok", "queue": 0})
    assert "Traceback" not in app.log() and "raised at" not in app.log(), app.log()[-2000:]


def test_a_search_for_a_prompt_with_long_examples_hurts_no_request(app):
    text = "the quick fox would like to know where the dog has gone with all of the food that they were given " * 2
    # English, and not a frame that all rows share, or the search would load the large multilingual embedder.
    rows = [{"text": f"{n} {text} {n}", "label": f"class {n % 8}"} for n in range(96)]
    options = {"tune": {"budget": 2000, "prompt_budget": 30_000}}
    with ThreadPoolExecutor(1) as other:
        search = other.submit(Client(app.url, verbose=False).predict, rows, None, options, api_name="/evaluate")
        while not search.done():
            assert small_reply(app) == app.reply and megabytes(app) < app.megabytes + MAX_MEGABYTES
            time.sleep(0.1)
    assert "tuned" in search.result()["summary"]


@pytest.mark.parametrize(
    ("rows", "options", "said"),
    [
        (["a"] * 200, {"system": "s" * 600_000}, "MAX_PROMPT_CHARS"),
        (["a"] * 1000, {"system": "s" * 400_000, "mode": "raw"}, "MAX_WEB_CHARS"),
        (["a" * 10_000] * 200, {}, "MAX_VISITOR_BYTES"),
        ("a\n" * 25_000, {}, "MAX_WEB_OUTPUTS"),
        (["a"], {"system": "s" * 100_000, "grid": {"top_k": [*range(900)]}}, "in common"),
        (["a"] * 500, {"scorers": ["judge:" + "r" * 200_000], "judge": "any"}, "MAX_WEB_CHARS"),
        ([{"q": "a" * 9000, "prompt": "a", "assert": [{"type": "equals", "value": "{{q}}" * 99}]}], {}, "assertions"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_costly_eval_is_refused(app, rows, options, said):
    with pytest.raises(AppError, match=said):
        Client(app.url, verbose=False).predict(rows, None, options, api_name="/evaluate")


@pytest.mark.parametrize(
    ("name", "arguments"), [("complete", ["a", {"\ud800": 1}]), ("evaluate", [["a"], None, {"common": {"\ud800": 1}}])]
)
def test_an_error_about_half_a_character_reaches_its_client(app, name, arguments):
    with httpx.Client(base_url=app.url + "gradio_api/", headers={"Content-Type": "application/json"}) as http:
        call = {"data": arguments, "fn_index": Client(app.url, verbose=False)._infer_fn_index(f"/{name}", None)}
        http.post("queue/join", content=json.dumps(call | {"session_hash": name})).raise_for_status()
        assert "unknown parameter" in http.get("queue/data", params={"session_hash": name}).text


@pytest.mark.parametrize(
    ("peer", "forwarded", "address"),
    [
        ("9.9.9.9", "8.8.8.8", "9.9.9.9"),
        ("10.0.0.1", "1.1.1.1, 8.8.8.8, 10.0.0.7", "8.8.8.8"),
        ("10.0.0.1", "x", "10.0.0.1"),
    ],
)
def test_a_caller_cannot_choose_its_address(peer, forwarded, address):
    assert (
        address_of(SimpleNamespace(client=SimpleNamespace(host=peer), headers={"x-forwarded-for": forwarded}))
        == address
    )
