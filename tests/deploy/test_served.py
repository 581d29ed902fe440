"""An exported model in the real Ollama and llama-server, as it is and broken on purpose."""

import json
import re
import shlex

import httpx
import pytest
from transformers import AutoTokenizer

import evals
from evals.backends.llama_cpp import CONVERTER, call, command_of
from tests.deploy.real_servers import Ollama, require_llama_cpp, serving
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
    require_llama_cpp()
    assert cli("export", home / "run", "--to", "ollama", "--quant", "f16", "--out", home / "ollama").exit_code == 0
    ollama = Ollama(home)
    with ollama.running():
        ollama.create("good", home / "ollama")
        yield home, ollama


def modelfile_of(home, text=None):
    """Return a Modelfile that works in any folder."""
    _, _, rest = (text or (home / "ollama/Modelfile").read_text()).partition("\n")
    return f"FROM {home / 'ollama/model-F16.gguf'}\n{rest}"


def commands_in(folder):
    return [
        *map(
            shlex.split,
            filter(None, re.search("```sh\n(.*?)```", (folder / "README.md").read_text(), re.S)[1].split("\n")),
        )
    ]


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
    ollama.create(cause, home, re.sub(pattern, replacement, modelfile_of(home)))
    found = verified(home, f"{ollama.url}/v1", "--model", cause)
    assert (found["code"], found["cause"]) == (1, cause), found


def test_text_stays_text_in_a_modelfile(shipped, tmp_path):
    system, ollama = '{{ .System }} {% raw %} """ \\n `é\u00a0.', shipped[1]
    evals.evaluate(["Hi"], model=SMOL, system=system, common={"max_new_tokens": 1}, out=tmp_path / "run")
    cli("export", tmp_path / "run", "--to", "ollama", "--quant", "F16", "--out", tmp_path / "out")
    ollama.create("odd", tmp_path, modelfile_of(shipped[0], (tmp_path / "out/Modelfile").read_text()))
    body = {"model": "odd", "messages": user("Hi"), "stream": False, "_debug_render_only": True}
    rendered = httpx.post(f"{ollama.url}/api/chat", json=body, timeout=60).json()["_debug_info"]["rendered_template"]
    chat = [{"role": "system", "content": system}, *user("Hi")]
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    assert rendered == tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


def test_each_command_of_a_model_folders_readme_that_needs_no_gpu_serves_it(shipped):
    home, _ = shipped
    folder = home / "model"
    assert cli("export", home / "run", "--to", "model", "--out", folder).exit_code == 0
    commands = {command[0]: command for command in commands_in(folder) if "sglang.launch_server" not in command}
    assert commands.keys() - {"vllm", "text-generation-launcher"} == {"transformers", "python", "llama-server"}
    call([*command_of(CONVERTER, None), folder, *commands["python"][3:-1], folder / commands["python"][-1]], "It")
    with serving(commands["llama-server"], folder) as url:
        found = verified(home, url)
    assert found["code"] == 0 and found["same"] >= 7, found
    with serving(commands["transformers"], folder) as url:
        body = {"model": ".", "messages": user("France")}
        assert (
            "Paris"
            in httpx.post(f"{url}/chat/completions", json=body, timeout=300).json()["choices"][0]["message"]["content"]
        )


def test_an_eval_of_two_servers_names_the_cause(shipped, tmp_path):
    home, ollama = shipped
    template = (
        "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
    )
    ollama.create("usual", home, modelfile_of(home, f'\nTEMPLATE """{template}"""'))
    sets = {"here": {}, "there": {"endpoint": ollama.url, "model": "usual"}}
    common = {"max_new_tokens": 4, "temperature": 0, "top_k": 5}
    found = evals.evaluate(PLACES[:4], sets, model=SMOL, common=common, progress=False).to_dict()
    assert any("The cause is `prompt`" in finding["message"] for finding in found["findings"])
