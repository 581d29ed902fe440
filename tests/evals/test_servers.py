"""Stand-ins that refuse and ignore what each real server does, by its source."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from evals.backends.endpoint import EndpointBackend
from evals.types.cases import Case
from handler_core.errors import HandlerError, RequestError
from tests.evals.fakes import questions, run_into
from tests.helpers import user

RAW = [Case(id="raw", prompt="a")]


@contextmanager
def server(routes):
    """Each path gives a body, or a function of the request that gives a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            route = routes.get(self.path, lambda body, headers: (404, {}))
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            status, reply = route(body, self.headers) if callable(route) else (200, route)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def chat_reply(content, finish_reason="stop", **message):
    return 200, {"choices": [{"message": {"content": content} | message, "finish_reason": finish_reason}]}


def understood(folder, url, cases, values, model=None):
    """These servers reply with the values that they would decode with."""
    (output,) = run_into(folder, EndpointBackend(url, model), cases, f"a:{values}").outputs()
    assert not output.error
    return json.loads(output.text)


def tgi_generate(body, headers):
    known = ["temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "adapter_id", "grammar", "do_sample"]
    given = {name: value for name, value in body["parameters"].items() if name in known and value not in (None, False)}
    positive = all(body["parameters"].get(name) is None or body["parameters"][name] > 0 for name in known[:5])
    if (
        not isinstance(body["inputs"], str)
        or not positive
        or max(given.get("top_p", 0), given.get("typical_p", 0)) >= 1
    ):
        return 422, {"error": "Input validation error"}
    stop = "".join(body["parameters"].get("stop", []))
    return 200, [
        {
            "generated_text": json.dumps(given | {"inputs": body["inputs"]}) + stop,
            "details": {"finish_reason": "eos_token"},
        }
    ]


def tgi_chat(body, headers):
    parameters = {
        "top_p": body.get("top_p"),
        "temperature": body.get("temperature") or None,
        "do_sample": body.get("temperature") != 0,
    }
    parameters |= {"repetition_penalty": body["presence_penalty"] + 2} if "presence_penalty" in body else {}
    parameters |= {
        "adapter_id": body["model"] if body["model"] != "tgi" else None,
        "grammar": body.get("response_format"),
    }
    status, reply = tgi_generate({"inputs": "chat", "parameters": parameters}, headers)
    return chat_reply(reply[0]["generated_text"]) if status == 200 else (status, reply)


TGI = {
    "/info": {"model_id": "org/model", "router": "text-generation-router"},
    "/v1/models": {"data": [{"id": "org/model", "owned_by": "org/model"}]},
    "/chat_tokenize": {"templated_text": "chat"},
    "/": tgi_generate,
    "/v1/chat/completions": tgi_chat,
}


@pytest.mark.parametrize("path", ["", "/v1"])
@pytest.mark.parametrize(("cases", "inputs"), [(RAW, "a"), (questions(1), "chat")], ids=["raw", "chat"])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("temperature=0,top_p=1,top_k=0,presence_penalty=0,stop=END", {}),
        ("temperature=0,top_k=5", {}),
        (
            "temperature=0.5,top_k=5,repetition_penalty=1.1",
            {"temperature": 0.5, "top_k": 5, "repetition_penalty": 1.1, "do_sample": True},
        ),
        ("adapter=mine,regex=a+", {"adapter_id": "mine", "grammar": {"type": "regex", "value": "a+"}}),
    ],
)
def test_tgi(tmp_path, path, cases, inputs, values, expected):
    with server(TGI) as url:
        assert understood(tmp_path, url + path, cases, values) == expected | {"inputs": inputs}


@pytest.mark.parametrize("values", ["min_p=0.1", "presence_penalty=0.5"])
def test_what_tgi_would_ignore_or_misread_is_refused(tmp_path, values):
    with server(TGI) as url, pytest.raises(RequestError, match="cannot carry"):
        understood(tmp_path, url, RAW, values)


def test_llama_server_gets_every_value_the_order_and_its_own_word_for_an_adapter(tmp_path):
    defaults = {
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.95,
        "min_p": 0.05,
        "samplers": ["top_k", "top_p", "temperature"],
        "lora": None,
    }
    routes = {
        "/v1/models": {"data": [{"id": "m.gguf", "owned_by": "llamacpp"}]},
        "/lora-adapters": [{"id": 0, "path": "/x/one.gguf"}, {"id": 1, "path": "two.gguf"}],
        "/v1/chat/completions": lambda body, headers: chat_reply(
            json.dumps({name: body.get(name, value) for name, value in defaults.items()})
        ),
    }
    with server(routes) as url:
        found = understood(tmp_path, url + "/v1", questions(1), "temperature=1.2,adapter=two,adapter_scale=0.5")
        assert [found[name] for name in ("temperature", "top_k", "top_p", "min_p")] == [1.2, 0, 1, 0]
        assert found["samplers"].index("temperature") < found["samplers"].index("top_k")
        assert found["lora"] == [{"id": 0, "scale": 0}, {"id": 1, "scale": 0.5}]
        with pytest.raises(RequestError, match="base, one, two"):
            understood(tmp_path, url + "/v1", questions(1), "adapter=three")


def test_reasoning_and_tool_calls_from_a_server_are_kept(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    replies = {
        "q0": chat_reply("yes", reasoning_content="no"),
        "q1": chat_reply(None, "length", reasoning="yes"),
        "q2": chat_reply(None, "tool_calls", tool_calls=[call]),
    }
    routes = {
        "/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]},
        "/v1/chat/completions": lambda body, headers: replies[body["messages"][0]["content"]],
    }
    with server(routes) as url:
        outputs = sorted(
            run_into(tmp_path, EndpointBackend(url + "/v1"), questions(3), "a").outputs(), key=lambda each: each.case_id
        )
    assert [each.text for each in outputs] == [
        "<think>no</think>yes",
        "<think>yes",
        '<tool_call>{"name": "f", "arguments": {}}</tool_call>',
    ]
    assert [each.scores["contains"] for each in outputs] == [1, 0, 0] and "still_thinking" in outputs[1].faults


def test_a_reasoning_model_behind_a_sleeping_endpoint_without_a_list_of_models(tmp_path):
    def complete(body, headers):
        if "X-Scale-Up-Timeout" not in headers:
            return 503, {}
        if "max_tokens" in body:
            return 400, {
                "error": {"message": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."}
            }
        return (
            (400, {"error": {"message": "Unsupported: 'logprobs'"}})
            if "logprobs" in body
            else chat_reply(str(body["max_completion_tokens"]))
        )

    with server({"/v1/chat/completions": complete}) as url:
        (output,) = run_into(
            tmp_path, EndpointBackend(url + "/v1", "o3"), [Case(id="1", messages=user("a"))], "a:max_tokens=7,top_k=0"
        ).outputs()
    assert output.text == "7" and "top_k=0 cannot be sent" in output.warnings[0]


def test_no_credit_ends_the_run(tmp_path):
    with (
        server({"/v1/chat/completions": lambda body, headers: (402, {})}) as url,
        pytest.raises(HandlerError, match="no credit"),
    ):
        run_into(tmp_path, EndpointBackend(url + "/v1", "m"), questions(3), "a")


def test_the_named_model_answers_although_another_is_named_base(tmp_path):
    routes = {
        "/v1/models": {"data": [{"id": name, "owned_by": "vllm"} for name in ("base", "tuned")]},
        "/v1/chat/completions": lambda body, headers: chat_reply(json.dumps(body)),
    }
    with server(routes) as url:
        asked = [
            understood(tmp_path / str(number), f"{url}/v1", questions(1), values, "tuned")
            for number, values in enumerate(("json_schema={}", "adapter=base"))
        ]
    assert [body["model"] for body in asked] == ["tuned", "base"]
    assert asked[0]["response_format"]["json_schema"]["schema"] == {}
