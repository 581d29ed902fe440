"""An exported model in the real Ollama and llama-server, as it is and broken on purpose."""

import json
import re
import shlex

import httpx
import pytest
from transformers import AutoTokenizer

import evals
from tests.deploy.real_servers import Ollama, llama_server
from tests.evals.test_cli import cli
from tests.helpers import user
from tests.models import SMOL

PLACES = [
    "France",
    "Japan",
    "Peru",
    "Kenya",
    "Österreich",
    "Canada",
    "Egypt",
    "the land of " + "very " * 60 + "old Rome",
]
RECIPE = {
    "system": "Answer briefly. Be kind.",
    "template": "Name the capital of {question}, and a fact.",
    "shots": [{"question": "Spain", "answer": "The capital is Madrid. It is high up."}],
    "prefill": "The capital",
    "stop": ["."],
    "max_new_tokens": 12,
}


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    home = tmp_path_factory.mktemp("shipped")
    rows = [{"question": place, "answer": "Paris"} for place in PLACES]
    evals.evaluate(rows, {"s": RECIPE}, model=SMOL, scorers="contains", out=home / "run", progress=False)
    assert cli("export", home / "run", "--to", "ollama", "--out", home / "ollama").exit_code == 0
    ollama = Ollama(home)
    with ollama.running():
        ollama.create("good", home / "ollama")
        yield home, ollama


def verified(home, url, *flags):
    done = cli("verify", home / "run", "--endpoint", url, "--format", "json", *flags)
    return json.loads(done.stdout) | {"code": done.exit_code}


def test_ollama_answers_as_evaluated(shipped):
    home, ollama = shipped
    found = verified(home, ollama.url, "--model", "good")
    assert found["code"] == 0 and found["same"] >= found["of"] - 1 == 7, found


@pytest.mark.parametrize(
    ("cause", "pattern", "replacement"),
    [
        ("prompt", "Answer briefly. ", ""),
        ("truncated", r"num_ctx \d+", "num_ctx 96"),
        ("stop", r'PARAMETER stop """\."""', ""),
        ("sampling", r"temperature \S+", "temperature 5"),
    ],
)
def test_a_broken_ollama_gets_its_cause(shipped, cause, pattern, replacement):
    home, ollama = shipped
    modelfile = (home / "ollama/Modelfile").read_text().replace("FROM .", f"FROM {ollama.gguf_of('good')}")
    ollama.create(cause, home, re.sub(pattern, replacement, modelfile))
    found = verified(home, f"{ollama.url}/v1", "--model", cause)
    assert (found["code"], found["cause"]) == (1, cause), found


def test_text_stays_text_in_a_modelfile(shipped, tmp_path):
    system, ollama = '{{ .System }} {% raw %} """ \\n `é\u00a0.', shipped[1]
    evals.evaluate(["Hi"], model=SMOL, system=system, common={"max_new_tokens": 1}, out=tmp_path / "run")
    assert "splits some" in cli("export", tmp_path / "run", "--to", "ollama", "--out", tmp_path / "out").stdout
    modelfile = (tmp_path / "out/Modelfile").read_text().replace("FROM .", f"FROM {ollama.gguf_of('good')}")
    ollama.create("odd", tmp_path, modelfile)
    body = {"model": "odd", "messages": user("Hi"), "stream": False, "_debug_render_only": True}
    rendered = httpx.post(f"{ollama.url}/api/chat", json=body, timeout=60).json()["_debug_info"]["rendered_template"]
    chat = [{"role": "system", "content": system}, *user("Hi")]
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    assert rendered == tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


def test_llama_server_answers_as_evaluated_with_the_readmes_flags(shipped):
    home, ollama = shipped
    assert cli("export", home / "run", "--to", "model", "--out", home / "model").exit_code == 0
    flags = shlex.split(re.search("llama-server -m model.gguf (.*)", (home / "model/README.md").read_text())[1])
    with llama_server(
        ollama.gguf_of("good"), *flags, "--chat-template-file", home / "model/chat_template.jinja"
    ) as url:
        found = verified(home, url)
    assert found["code"] == 0 and found["same"] >= 7, found


def test_an_eval_of_two_servers_names_the_cause(shipped, tmp_path):
    home, ollama = shipped
    template = (
        "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
    )
    ollama.create("usual", home, f'FROM {ollama.gguf_of("good")}\nTEMPLATE """{template}"""')
    sets = {"here": {}, "there": {"endpoint": ollama.url, "model": "usual"}}
    common = {"max_new_tokens": 4, "temperature": 0, "top_k": 5}
    found = evals.evaluate(PLACES[:4], sets, model=SMOL, common=common, progress=False).to_dict()
    assert any("The cause is `prompt`" in finding["message"] for finding in found["findings"])
