import copy
import json
from dataclasses import replace

import pytest

from handler_core import EndpointHandler, RequestError
from handler_core.errors import LoadError
from handler_core.profiles import PROFILES, load_profile
from handler_core.serving.handler import handle
from tests.helpers import ROOT, user
from tests.models import SMOL, real_reply, tiny_core

CASES = [json.loads(line) for line in (ROOT / "tests" / "handler-cases.jsonl").read_text().splitlines()]
FRANCE = "The capital of France is"


def as_profile(core, name):
    """The same loaded model behind another profile."""
    core = copy.copy(core)
    core.profile = PROFILES[name]
    core.info = replace(core.info, defaults=core.defaults(core.profile))
    return core


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_recorded_case(case, smol, gpt2):
    core, request = as_profile(smol if case["model"] == SMOL else gpt2, case["profile"]), copy.deepcopy(case["request"])
    if case.get("error") == "raise":
        with pytest.raises(RequestError):
            handle(core, request)
    elif "error" in case:
        answer = handle(core, request)
        (error,) = answer if case["error"] == "list" else [answer]
        assert list(error) == ["error"] and error["error"]
    else:
        assert handle(core, request) == case["reply"]
    assert request == case["request"]


@pytest.mark.parametrize(
    "body",
    [
        {"inputs": FRANCE, "max_tokens": "5", "parameters": None, "options": {"wait_for_model": True}},
        {"prompt": FRANCE, "parameters": {"max_new_tokens": 5, "top_k": 0, "temperature": "0", "pad_token_id": 2}},
        {"inputs": [FRANCE], "max_new_tokens": 9, "parameters": {"max_new_tokens": 5, "seed": None}},
        {"inputs": FRANCE, "parameters": {"generate_kwargs": {"max_length": 10}}},
    ],
)
def test_the_ways_that_clients_spell_a_request(smol, body):
    assert handle(smol, body) == [{"generated_text": real_reply(SMOL, FRANCE, 5)}]


@pytest.mark.parametrize("name", ["custom_generate", "trust_remote_code", "assistant_model", "cache_implementation"])
def test_generate_arguments_are_an_allowlist(core, name):
    with pytest.raises(RequestError, match=name):
        handle(core, {"inputs": "a", "parameters": {name: "org/repo"}})


def test_all_items_are_checked_before_any_is_generated(core):
    with pytest.raises(RequestError, match="top_p"):
        handle(core, [{"inputs": "a"}, {"inputs": "b", "parameters": {"top_p": 7}}])
    assert core.engine.counters.steps == 0


def test_a_long_prompt_keeps_its_end_only_for_code(gpt2):
    prompt = "x = 1\n" * 400 + "def add(a, b):"
    request = {"inputs": prompt, "parameters": {"max_new_tokens": 2, "details": True}}
    answer = handle(as_profile(gpt2, "code"), request)
    assert answer["generated_text"].startswith(prompt) and "dropped" in answer["warning"]
    assert answer["details"]["input_length"] == 1022
    with pytest.raises(RequestError, match="context"):
        handle(gpt2, request)


def test_an_ignored_parameter_is_logged_and_the_prompt_is_not(caplog):
    with caplog.at_level("DEBUG"):
        handle(tiny_core(profile="continuation"), {"inputs": "quince", "parameters": {"temprature": 1}})
    assert "temprature" in caplog.text and "quince" not in caplog.text


def test_a_handler_refuses_to_stream(core):
    with pytest.raises(RequestError, match="stream"):
        handle(core, {"inputs": user("a"), "stream": True})


def test_a_profile_from_a_file_and_a_model_from_the_environment(tiny_dir, tmp_path, monkeypatch):
    profile = tmp_path / "mine.toml"
    profile.write_text('\ufeffextends = "instruct"\r\nreply = "object"\r\n[parameters]\r\nchoices = ["yes"]\r\n')
    monkeypatch.setenv("HF_MODEL_ID", tiny_dir)
    assert EndpointHandler(profile=profile, dtype="float32")({"inputs": "Well?"}) == {"generated_text": "yes"}
    assert load_profile(str(profile)).parameters["top_k"] == 64


@pytest.mark.parametrize(
    ("text", "cause"), [("replies = 1", "replies"), ("[parameters]\ntop_p = 4", "top_p"), ("a = ", "Invalid")]
)
def test_a_bad_profile_file_names_the_cause(tmp_path, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(LoadError, match=cause):
        load_profile(str(tmp_path / "bad.toml"))
