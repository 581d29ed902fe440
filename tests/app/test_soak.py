"""Mixed traffic on the real app. `SOAK_REQUESTS` sets how much."""

import json
import os
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import httpx
import psutil
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError

from tests.helpers import app_process, user, wait_until
from tests.models import generate, tiny_model, tiny_tokenizer

REQUESTS, CLIENTS, TOKENS = int(os.environ.get("SOAK_REQUESTS", 300)), 32, 12
HTTP_WAYS = ("", "v1/completions", "v1/chat/completions", "v1/responses")
TOOLS = [{"type": "function", "function": {"name": "unused"}}]
GRADIO_WAYS = ("/chat", "/complete", "/continue", "/handler", "/evaluate")


def references():
    """For each question: the same prompt as raw text, and the reply that transformers gives."""
    model, tokenizer, found = tiny_model(), tiny_tokenizer(), {}
    for question in (f"{'the red fox ' * (n % 7)}{n}" for n in range(24)):
        raw = tokenizer.apply_chat_template(user(question), add_generation_prompt=True, tokenize=False)
        ids = generate(model, tokenizer.encode(raw, add_special_tokens=False), TOKENS)
        found[question] = raw, tokenizer.decode(ids, skip_special_tokens=True).rstrip("\ufffd")
    return found


def over_http(http, way, question, raw, parameters, fate, stream):
    prompt = {"": {"inputs": raw}, "v1/completions": {"prompt": raw}, "v1/responses": {"input": question}}.get(
        way, {"messages": user(question), "tools": TOOLS}
    )
    timeout = httpx.Timeout(60, read=0.05 if fate == "cancelled" and not stream else 60)
    with (
        suppress(httpx.ReadTimeout) if fate == "cancelled" else nullcontext(),
        http.stream("POST", way, json=prompt | parameters | {"stream": stream}, timeout=timeout) as response,
    ):
        assert response.status_code == (400 if fate == "invalid" else 200)
        if fate != "answered":
            return None
        lines = [line.removeprefix("data: ") for line in response.iter_lines() if line.endswith(("}", "}]"))]
        if way == "v1/responses":
            last = json.loads(lines[-1])
            return "".join(part["text"] for item in last.get("response", last)["output"] for part in item["content"])
        if way == "":
            last = json.loads(lines[-1])
            return (last if stream else last[0])["generated_text"]
        choices = [json.loads(line)["choices"][0] for line in lines]
        return "".join(
            each["text"] if "text" in each else each.get("delta", each.get("message"))["content"] for each in choices
        )


def over_gradio(client, way, question, raw, parameters, fate):
    arguments = {
        "/chat": [user(question), parameters],
        "/complete": [raw, parameters],
        "/continue": [user(question), "", parameters],
        "/handler": [{"inputs": raw, "parameters": parameters}],
        "/evaluate": [
            [{"prompt": question, "__expected": "contains:a"}],
            {"a": parameters, "b": parameters},
            {"until_sure": True},
        ],
    }
    job = client.submit(*arguments[way], api_name=way)
    if fate == "cancelled":
        wait_until(lambda: job.outputs() or job.done(), 60)
        job.cancel()
        return None
    if fate == "invalid":
        with pytest.raises(AppError, match="top_p"):
            job.result(60)
        return None
    result = job.result(60)
    return result[0]["generated_text"] if way == "/handler" else result.get("outputs", [result])[0]["text"]


def test_soak(tiny_dir):
    expected = references()
    limits = {"HANDLER_MAX_WEB_EVALS": str(2 * CLIENTS), "HANDLER_KV_CACHE_MB": "2"}
    with app_process("--model", tiny_dir, "--dtype", "float32", **limits) as app:
        http, own = httpx.Client(base_url=app.url), threading.local()

        def gradio():
            own.client = getattr(own, "client", None) or Client(app.url, verbose=False)
            return own.client

        def request(number):
            chance = random.Random(number)
            fate = chance.choices(["answered", "cancelled", "invalid"], [7, 2, 1])[0]
            way, question = chance.choice([*HTTP_WAYS * 3, *GRADIO_WAYS]), chance.choice(list(expected))
            others = {
                "cancelled": {"max_new_tokens": 400, "ignore_eos": True, "temperature": 1}
                | chance.choice([{}, {"regex": f"[a-z ]{{{number % 50 + 300}}}"}]),
                "invalid": {"top_p": 9},
            }
            asked = way, question, expected[question][0], {"max_new_tokens": TOKENS} | others.get(fate, {}), fate
            text = (
                over_gradio(gradio(), *asked) if way in GRADIO_WAYS else over_http(http, *asked, chance.random() < 0.5)
            )
            assert fate != "answered" or text == expected[question][1]
            return fate

        fates, megabytes = Counter(), []
        with ThreadPoolExecutor(CLIENTS) as clients:
            for part in range(5):
                fates.update(clients.map(request, range(part, REQUESTS, 5)))
                wait_until(lambda: http.get("health").json() == {"status": "ok", "queue": 0})
                megabytes.append(psutil.Process(app.pid).memory_info().rss // 2**20)
        print(f"\n{dict(fates)}; MB after each fifth: {megabytes}")
        assert fates.total() == REQUESTS and megabytes[-1] - megabytes[1] < 40
        assert "handler_kv_used_tokens 0.0" in http.get("metrics").text
        assert "Traceback" not in app.log(), app.log()[-3000:]
