import time

import pytest

from evals.backends.endpoint import EndpointBackend
from evals.backends.local import LocalBackend
from evals.types.cases import Case, FollowUp
from handler_core.errors import HandlerError, RequestError
from tests.evals.fakes import questions, run_into, texts
from tests.evals.mock_server import mock_server
from tests.helpers import served, user
from tests.models import tiny_core


@pytest.mark.slow
def test_our_own_server_gives_what_the_local_model_gives_by_both_apis(tmp_path, monkeypatch):
    cases = [
        Case(id="raw", prompt="the red"),
        Case(id="prefill", messages=user("a"), prefill="the "),
        Case(id="turns", messages=user("a"), follow_ups=[FollowUp(content="b")]),
    ]
    sets = "a:max_tokens=9,do_sample=false", "b:max_tokens=9,min_p=0.1,no_repeat_ngram_size=2,system=Hi"
    run_into(tmp_path / "local", LocalBackend(tiny_core()), cases, *sets)
    with served(tiny_core(api_key="quince")) as url:
        with pytest.raises(HandlerError, match="HANDLER_ENDPOINT_KEY"):
            EndpointBackend(url + "v1")
        monkeypatch.setenv("HANDLER_ENDPOINT_KEY", "quince")
        for path in ("", "v1"):
            folder = run_into(tmp_path / f"by-{path}", EndpointBackend(url + path), cases, *sets)
            assert texts(folder.path) == texts(tmp_path / "local")
            assert all(each.mean_logprob < 0 for each in folder.outputs())
            assert "quince" not in folder.manifest_file.read_text()


def test_concurrency_is_bounded_and_failures_are_retried(tmp_path):
    tries, active, peak = {}, [], []

    def answer(body):
        prompt = body["messages"][0]["content"]
        tries[prompt] = tries.get(prompt, 0) + 1
        active.append(prompt)
        peak.append(len(active))
        time.sleep(0.02)
        active.remove(prompt)
        return (400, {}) if prompt == "q0" else ((429, {}), (503, {}), "yes")[tries[prompt] - 1]

    with mock_server(answer) as server:
        outputs = run_into(tmp_path, EndpointBackend(server.url, concurrency=3), questions(9), "a").outputs()
    assert 1 < max(peak) <= 3 and tries["q0"] == 1
    assert sorted(each.text for each in outputs) == ["", *["yes"] * 8] and "400" in "".join(
        each.error or "" for each in outputs
    )


def test_a_parameter_that_the_api_cannot_carry_is_an_error_and_a_server_that_is_down_ends_the_run(tmp_path):
    with mock_server(lambda body: (503, {})) as server:
        url = server.url
        with pytest.raises(RequestError, match="top_k: this server's API cannot carry it"):
            run_into(tmp_path, EndpointBackend(url), questions(2), "a:top_k=5")
        with pytest.raises(HandlerError, match="503, also after 3 more tries"):
            run_into(tmp_path, EndpointBackend(url), questions(2), "a:top_k=0")
