"""An export answers as the eval did, by every way in, or says that it does not."""

import httpx
import pytest
from gradio_client import Client
from openai import OpenAI

import evals
from handler_core import EndpointHandler, HandlerError
from handler_core.core import Core
from handler_core.settings import Settings
from tests.evals.mock_server import mock_server
from tests.evals.test_cli import cli
from tests.helpers import served, user
from tests.models import save_adapter, save_tiny

ROWS = [{"question": f"What is zebra {n}?", "answer": "yes"} for n in range(4)]
RECIPE = {"template": "Q: {question}", "shots": [{"question": "Why?", "answer": "So."}], "prefill": "A:"}


def evaluated(home, model, values, rows=ROWS, **options):
    sets = {"s": {"max_new_tokens": 8} | values}
    return evals.evaluate(rows, sets, model=model, dtype="float32", out=home / "run", progress=False, **options)


def export(home, to, *flags):
    return cli("export", home / "run", "--set", "s", "--to", to, "--out", home / to, *flags)


@pytest.mark.parametrize(
    "config",
    [{"target_modules": ["lm_head"]}, {"target_modules": ["embed_tokens"]}, {"modules_to_save": ["lm_head"]}, {}],
)
def test_an_adapter_on_tied_embeddings_is_merged_into_its_own_layer(tmp_path, config):
    base = save_tiny(tmp_path / "base", tie_word_embeddings=True)
    evaluated(tmp_path, save_adapter(tmp_path / "adapter", base, 1, **config), {})
    assert "4 of 4 replayed" in export(tmp_path, "model", "--verify").stdout
    assert ('"tie_word_embeddings": true' in (tmp_path / "model/config.json").read_text()) == (not config)


def test_verify_sends_only_the_message_and_reads_an_error_by_its_code(tmp_path, tiny_dir):
    texts = dict(evaluated(tmp_path, tiny_dir, {}).outputs[["prompt", "text"]].to_numpy())
    with mock_server(lambda body: texts[body["messages"][0]["content"]]) as server:
        verify = ["verify", tmp_path / "run", "--endpoint", server.url]
        assert cli(*verify).exit_code == 0 and {name for body in server.bodies for name in body} == {
            "model",
            "messages",
        }
        server.answer = lambda body: (400, {"error": {"message": "Your context is not allowed", "code": "policy"}})
        with pytest.raises(HandlerError, match="Every request failed"):
            cli(*verify)
        server.answer = lambda body: (400, {"error": {"message": "Zu lang", "code": "context_length_exceeded"}})
        assert "The cause: truncated" in cli(*verify).stdout


def test_export_refuses_where_the_run_says_to_ship_none(tmp_path, tiny_dir):
    evaluated(tmp_path, tiny_dir, {"choices": ["a"]}, [{"text": f"t{n}", "label": "ab"[n % 2]} for n in range(12)])
    with pytest.raises(HandlerError, match="Ship none"):
        cli("export", tmp_path / "run", "--out", tmp_path / "endpoint")
    assert export(tmp_path, "endpoint").exit_code == 0 and "--private" in (tmp_path / "endpoint/README.md").read_text()


def test_a_reply_that_did_not_end_abstains(tmp_path, tiny_dir):
    (tmp_path / "profile.json").write_text('{"abstain_below": 0.5}')
    handler = EndpointHandler(tiny_dir, profile=tmp_path / "profile.json")
    cut_off, whole = (
        handler({"inputs": "a", "choices": ["the red fox"], "max_new_tokens": limit})[0] for limit in (2, 40)
    )
    assert cut_off["abstain"] and not whole["abstain"]


@pytest.mark.parametrize("values", [RECIPE | {"system": "Be brief."}, RECIPE | {"mode": "raw"}, {}])
def test_a_space_applies_the_recipe_on_every_way_in(tmp_path, tiny_dir, values):
    wanted = evaluated(tmp_path, tiny_dir, values, [row | {"system": "Own."} for row in ROWS]).outputs["text"][0]
    export(tmp_path, "space")
    question = ROWS[0]["question"]
    with served(Core(Settings(model=str(tiny_dir), profile=str(tmp_path / "space/profile.json")))) as url:
        openai, client = OpenAI(base_url=url + "v1", api_key="none"), Client(url, verbose=False)
        assert {
            httpx.post(url, json={"inputs": question}).json()[0]["generated_text"],
            httpx.post(url, json={"inputs": user(question)}).json()[0]["generated_text"],
            openai.chat.completions.create(model="m", messages=user(question)).choices[0].message.content,
            openai.completions.create(model="m", prompt=question).choices[0].text,
            openai.responses.create(model="m", input=question).output_text,
            client.predict(user(question), api_name="/chat")["text"],
            client.predict(question, api_name="/complete")["text"],
        } == {wanted}
