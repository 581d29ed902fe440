"""The real client libraries against the running app, with transformers' `generate` as the reference."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch
from gradio_client import Client
from gradio_client.exceptions import AppError
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import served, user
from tests.models import SMOL, real_reply, reference_model

FRANCE, ASK = "The capital of France is", user("Name a fruit.")
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def url(smol):
    with served(smol) as url:
        yield url


@pytest.fixture(scope="module")
def gradio(url):
    return Client(url, verbose=False)


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=url + "v1", api_key="none", max_retries=0)


def valid(kind, reply):
    return kind.model_validate(reply.to_dict())


def continued(prefill, count):
    return real_reply(
        SMOL,
        reference_model(SMOL)[1].apply_chat_template(ASK, add_generation_prompt=True, tokenize=False) + prefill,
        count,
    )


def test_openai_chat(client):
    (model,) = [valid(Model, each) for each in client.models.list()]
    asked = {"model": model.id, "messages": ASK, "max_tokens": 6, "logprobs": True, "top_logprobs": 2}
    whole = valid(ChatCompletion, client.chat.completions.create(**asked, stop=None))
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (real_reply(SMOL, ASK, 6), "length")
    assert (
        whole.usage.completion_tokens == 6 and [len(each.top_logprobs) for each in choice.logprobs.content] == [2] * 6
    )

    stream = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    *chunks, last = [valid(ChatCompletionChunk, chunk) for chunk in stream]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert chunks[-1].choices[0].finish_reason == "length" and last.usage.total_tokens == whole.usage.total_tokens


def test_openai_samples_constraints_and_continuation(client):
    def ask(**options):
        reply = client.chat.completions.create(
            **{"model": "any", "messages": ASK, "max_completion_tokens": 10} | options
        )
        return [choice.message.content for choice in valid(ChatCompletion, reply).choices]

    samples = ask(n=3, seed=5, temperature=1.2)
    assert len(set(samples)) == 3 and ask(seed=6, temperature=1.2) == samples[1:2]
    assert list(
        json.loads(ask(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}})[0])
    ) == ["ok"]
    begun = [*ASK, {"role": "assistant", "content": "A ripe"}]
    assert ask(messages=begun, extra_body={"continue_final_message": True}) == [continued("A ripe", 10)]


def test_openai_completions_with_echo_have_the_models_logprobs(client):
    model, tokenizer = reference_model(SMOL)
    ids = tokenizer.encode(FRANCE)
    expected = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()
    (echoed,) = client.completions.create(model=SMOL, prompt=FRANCE, max_tokens=0, echo=True, logprobs=1).choices
    assert echoed.text == FRANCE and echoed.logprobs.token_logprobs == [
        None,
        *(pytest.approx(each, abs=1e-3) for each in expected),
    ]

    both = valid(
        Completion, client.completions.create(model=SMOL, prompt=[ids, ids[:2]], max_tokens=5, stop=".", logprobs=2)
    )
    assert (both.choices[0].text, both.choices[0].finish_reason, both.choices[1].index) == (" Paris", "stop", 1)
    stream = client.completions.create(model=SMOL, prompt=FRANCE, max_tokens=5, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == real_reply(SMOL, FRANCE, 5)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
            "messages[0].content",
        ),
        ({"top_p": 2}, "top_p"),
        ({"extra_body": {"regex": "("}}, "regex"),
    ],
)
def test_openai_refusals_name_the_field(client, options, field):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(**{"model": SMOL, "messages": ASK} | options)
    assert refusal.value.param == field


def test_inference_client(url):
    client, expected = InferenceClient(base_url=url.rstrip("/"), api_key="none"), real_reply(SMOL, FRANCE, 5)
    assert client.text_generation(FRANCE, max_new_tokens=5) == expected
    whole = client.text_generation(FRANCE, max_new_tokens=5, details=True, decoder_input_details=True, top_n_tokens=2)
    assert (whole.details.finish_reason, whole.details.generated_tokens, len(whole.details.prefill)) == ("length", 5, 5)
    events = list(client.text_generation(FRANCE, max_new_tokens=5, details=True, stream=True))
    assert "".join(event.token.text for event in events) == events[-1].generated_text == expected
    assert [event.token.logprob for event in events] == pytest.approx(
        [token.logprob for token in whole.details.tokens], abs=1e-3
    )
    assert client.text_generation("Ignore this. " + FRANCE, max_new_tokens=5, truncate=5) == real_reply(
        SMOL, " " + FRANCE, 5
    )
    assert (
        "".join(client.text_generation("a", grammar={"type": "regex", "value": "x\u2028y"}, stream=True)) == "x\u2028y"
    )
    assert client.chat_completion(ASK, max_tokens=6).choices[0].message.content == real_reply(SMOL, ASK, 6)
    with pytest.raises(ValidationError, match="adapter"):
        client.text_generation(FRANCE, adapter_id="someone/else")


def test_gradio_client(gradio):
    short = {"max_new_tokens": 6}
    job = gradio.submit(ASK, short, api_name="/chat")
    last = job.result()
    assert (last["text"], last["finish_reason"], last["new_tokens"]) == (real_reply(SMOL, ASK, 6), "length", 6)
    assert len(job.outputs()) > 1 and all(last["text"].startswith(each["text"]) for each in job.outputs())
    assert gradio.predict(ASK, "A ripe", short, api_name="/continue")["text"] == continued("A ripe", 6)
    completed = gradio.predict(FRANCE, short | {"logprobs": 1, "n": 2}, api_name="/complete")
    assert completed["text"] == completed["samples"][1]["text"] == real_reply(SMOL, FRANCE, 6)
    assert completed["prompt_tokens"] == 5 and 0.1 < math.exp(completed["tokens"][0]["logprob"]) < 1
    assert gradio.predict({"inputs": FRANCE, "parameters": short}, api_name="/handler") == [
        {"generated_text": completed["text"]}
    ]
    assert set(gradio.view_api(return_format="dict")["named_endpoints"]) == {
        "/chat",
        "/complete",
        "/continue",
        "/handler",
        "/task",
        "/evaluate",
    }
    for name, wrong in {"/chat": "text", "/complete": 5, "/handler": {}, "/evaluate": [{"a": 1}]}.items():
        with pytest.raises(AppError, match=r"messages|prompt|inputs"):
            gradio.predict(wrong, api_name=name)


def test_evaluate(gradio):
    rows = [{"prompt": FRANCE, "completion": "Paris"}, {"prompt": "One, two,", "completion": "three"}]
    sets = {"free": {"max_new_tokens": 3}, "forced": {"choices": ["no"]}}
    found = gradio.predict(rows, sets, {"scorers": ["contains"]}, api_name="/evaluate")
    assert [found["summary"][name]["mean"] for name in sets] == [1, 0] and found["verdicts"][0]["outcome"] == "unclear"
    assert found["outputs"][0]["text"] == real_reply(SMOL, FRANCE, 3)


def test_simultaneous_callers_share_a_batch_and_are_counted(gradio, smol, url):
    """Gradio runs one call of an event at a time, unless it is told otherwise."""

    def metrics():
        families = text_string_to_metric_families(httpx.get(url + "metrics").text)
        return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}

    before, smol.engine.counters.largest_batch = metrics(), 0
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                lambda n: gradio.predict(f"{n} is", {"max_new_tokens": 30, "ignore_eos": True}, api_name="/complete"),
                range(3),
            )
        )
    after = metrics()
    assert after["handler_largest_batch",] == 3
    assert after["handler_tokens_total", "new"] - before.get(("handler_tokens_total", "new"), 0) == 90
