"""Tools, reasoning and the routes that clients probe, with the real clients."""

import json

import httpx
import jsonschema
import openai
import pytest
import transformers
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from handler_core.serving.handler import handle
from tests.helpers import served, user
from tests.models import TEMPLATE, tiny_core, tiny_model, tiny_tokenizer

PLACE = {
    "$defs": {"City": {"enum": ["Bern", "Oslo"]}},
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PLACE}},
    {"type": "function", "function": {"name": "time"}},
]
CALL = {"name": "weather", "arguments": {"city": "Bern"}}
SHOWS_TOOLS = (
    "{{ tools | map(attribute='function.name') | join(',') if tools }}"
    + TEMPLATE.replace(
        "{{ m.content | trim }}",
        "{{ m.content }}{% for call in m.tool_calls %}CALL {{ call.function.arguments.city }}{% endfor %}",
    )
    + "{{ '<think>' if enable_thinking }}"
)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def core():
    return tiny_core(tokenizer=tiny_tokenizer(SHOWS_TOOLS))


@pytest.fixture(scope="module")
def url(core):
    with served(core) as url:
        yield url


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=url + "v1", api_key="none", max_retries=0)


def writes(text):
    return {"extra_body": {"choices": [text]}}


def chat(client, streams, **options):
    options = {"model": "any", "messages": user("Weather?")} | options
    if not streams:
        return ChatCompletion.model_validate(client.chat.completions.create(**options).to_dict()).choices[0]
    with client.chat.completions.stream(**options) as stream:
        return stream.get_final_completion().choices[0]


@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_round_trip(client, core, streams, monkeypatch):
    tagged = f"<tool_call>{json.dumps(CALL)}</tool_call>"
    choice = chat(client, streams, tools=TOOLS, **writes(f"<think>Hm.</think>Looking. {tagged}{tagged}"))
    call, other = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, choice.message.reasoning_content) == (
        "tool_calls",
        "Looking.",
        "Hm.",
    )
    assert (call.function.name, json.loads(call.function.arguments)) == tuple(CALL.values()) and call.id != other.id
    assert (
        len(chat(client, streams, tools=TOOLS, parallel_tool_calls=False, **writes(tagged * 2)).message.tool_calls) == 1
    )
    assert chat(client, streams, tools=TOOLS, tool_choice="none", **writes(tagged)).message.content == tagged

    monkeypatch.setattr(core, "on_finish", [(replies := []).append])
    turns = [*user("Weather?"), choice.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    assert chat(client, streams, tools=TOOLS, messages=turns, **writes("Fine.")).message.content == "Fine."
    prompt = core.vocabulary.decode(replies[0].request.prompt_ids)
    assert prompt.startswith("weather,time") and "Looking.CALL BernCALL Bern<|end|>[tool]\n\nSunny" in prompt


@pytest.mark.parametrize("streams", [False, True])
def test_even_a_random_model_makes_a_required_call_that_fits_its_schema(client, streams):
    def called(choice, seed):
        (call,) = chat(
            client, streams, tools=TOOLS, tool_choice=choice, temperature=5, seed=seed, reasoning_effort="high"
        ).message.tool_calls
        jsonschema.validate(
            json.loads(call.function.arguments), PLACE if call.function.name == "weather" else {"const": {}}
        )
        return call.function.name

    assert {called("required", seed) for seed in range(10)} == {"weather", "time"}
    assert {called({"type": "function", "function": {"name": "weather"}}, seed) for seed in range(4)} == {"weather"}
    with pytest.raises(openai.BadRequestError, match="tool_choice"):
        called({"type": "function", "function": {"name": "other"}}, 0)


def test_reasoning_effort_switches_thinking(client):
    high, none = (
        chat(client, False, reasoning_effort=each, max_tokens=5, seed=-1, store=True).message
        for each in ("high", "none")
    )
    assert high.reasoning_content and not high.content and none.content and not hasattr(none, "reasoning_content")


def test_a_template_that_ignores_tools_says_so():
    with served(tiny_core()) as url:
        body = {"messages": user("a"), "tools": TOOLS, "max_tokens": 1}
        assert "ignores tool definitions" in httpx.post(url + "v1/chat/completions", json=body).json()["warnings"][0]


@pytest.mark.parametrize("streams", [False, True])
def test_responses(client, streams):
    def respond(**options):
        if not streams:
            return Response.model_validate(client.responses.create(model="any", **options).to_dict())
        with client.responses.stream(model="any", **options) as stream:
            return list(stream)[-1].response

    plain = respond(input="a", instructions="b", max_output_tokens=6)
    same = chat(client, False, messages=[{"role": "system", "content": "b"}, *user("a")], max_tokens=6)
    assert (plain.output_text, plain.status, plain.usage.output_tokens) == (same.message.content, "incomplete", 6)
    tools = [{"type": "function", "name": "weather", "parameters": PLACE, "strict": False}]
    (call,) = respond(input="a", tools=tools, tool_choice={"type": "function", "name": "weather"}).output
    items = [*user("a"), call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}]
    last = respond(input=items, tools=tools, **writes("<think>Hm</think>Fine"))
    assert ([item.type for item in last.output], last.output_text, last.status) == (
        ["reasoning", "message"],
        "Fine",
        "completed",
    )
    with pytest.raises(openai.BadRequestError, match="nothing is stored"):
        respond(input="a", previous_response_id=last.id)


def test_the_routes_that_clients_probe(client, core, url):
    assert client.models.retrieve("llama").id == "llama"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("org/other")
    body = {"inputs": "the fox", "parameters": {"max_new_tokens": 4}}
    (expected,) = httpx.post(url, json=body).json()
    last = json.loads(httpx.post(url + "generate_stream", json=body).text.split("data: ")[-1])
    assert httpx.post(url + "generate", json=body).json() == expected == {"generated_text": last["generated_text"]}
    assert httpx.get(url + "info").json()["max_total_tokens"] == 512
    tokens = httpx.post(url + "tokenize", json=body).json()
    assert [each["id"] for each in tokens] == tiny_tokenizer().encode("the fox") and tokens[-1]["stop"] == 7


def test_bytes_and_offsets_of_half_characters(client):
    entries = chat(client, False, logprobs=True, **writes("é🦦")).logprobs.content
    assert bytes(byte for each in entries for byte in each.bytes).decode() == "é🦦"
    (echoed,) = client.completions.create(model="any", prompt="the🦦 fox", max_tokens=0, echo=True, logprobs=0).choices
    offsets, last = echoed.logprobs.text_offset, echoed.logprobs.tokens[-1]
    assert offsets[:3] == [0, 0, 3] and echoed.text[offsets[-1] :] == last


@pytest.mark.parametrize("inputs", ["the fox", ["a", "the"], user("a")], ids=["text", "several", "chat"])
def test_the_stock_profile_answers_as_transformers_pipeline(inputs):
    pipeline = transformers.pipeline("text-generation", tiny_model(), tokenizer=tiny_tokenizer(), device="cpu")
    parameters = {"max_new_tokens": 5, "do_sample": False, "suppress_tokens": list(range(259))}
    body = {"inputs": inputs, "parameters": {"generation_parameters": parameters}}
    assert handle(tiny_core(profile="stock"), body) == pipeline(inputs, **parameters)


def test_the_handler_takes_tools_beside_messages(core):
    request, options = {"messages": user("a"), "tools": TOOLS}, {"parameters": {"max_new_tokens": 8}}
    assert handle(core, request | options) == handle(core, {"inputs": request} | options)
    assert handle(core, request | options) != handle(core, {"messages": user("a")} | options)


def test_a_streamed_reply_says_that_it_abstains(core, url, monkeypatch):
    monkeypatch.setattr(core, "profile", core.profile.model_copy(update={"abstain_below": 0.99}))
    body = {"inputs": "a", "parameters": {"max_new_tokens": 3}}
    last = json.loads(httpx.post(url + "generate_stream", json=body).text.rpartition("data:")[2])
    assert (last["abstain"], last["confidence"]) == (True, httpx.post(url + "generate", json=body).json()["confidence"])


def test_a_tool_call_cannot_be_continued(client):
    call = {"id": "a", "type": "function", "function": {"name": "time", "arguments": "{}"}}
    with pytest.raises(openai.BadRequestError, match="without tool calls"):
        messages = [*user("a"), {"role": "assistant", "tool_calls": [call]}]
        chat(client, False, messages=messages, extra_body={"continue_final_message": True})


@pytest.mark.parametrize("name", ["grammar", "response_format"])
def test_the_handler_takes_a_constraint_at_the_top_level(core, name):
    assert handle(core, {"messages": user("a"), name: {"type": "regex", "value": "ja"}}) == [{"generated_text": "ja"}]
