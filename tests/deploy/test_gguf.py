"""A tiny model through llama.cpp's real converter, quantizer and server."""

import json
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoTokenizer

import evals
from evals.export import gguf
from evals.statistics.intervals import paired, prompts_needed_within, worst_plausible
from handler_core.errors import HandlerError
from tests.deploy.real_servers import require_llama_cpp, serving
from tests.deploy.test_served import commands_in
from tests.evals.test_cli import cli
from tests.helpers import ROOT, wait_until
from tests.models import SMOL, tiny_model

COMMON = {"max_new_tokens": 2, "template": "Sort: {question}!", "system": "Be brief."}


def save_model(folder, seed=0):
    """The converter knows a tokenizer by its hash, so this has a real one."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 256, "intermediate_size": 256}
    model = tiny_model(seed=seed, **sizes, eos_token_id=tokenizer.eos_token_id).requires_grad_(False)
    words = tokenizer.batch_decode([[id] for id in range(len(tokenizer))])
    # llama-server fails on a reply with half a character.
    model.lm_head.weight[[not (word.isascii() and word.strip().isalpha()) for word in words]] = 0
    model.to(torch.float16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A run whose references are the model's own replies, which few bits change."""
    require_llama_cpp()
    home = tmp_path_factory.mktemp("gguf")
    rows = [{"question": f"Größe {n}"} for n in range(40)]
    options = {"model": save_model(home / "model"), "common": COMMON, "progress": False}
    texts = evals.evaluate(rows, **options).outputs["text"]
    rows = [row | {"answer": text} for row, text in zip(rows, texts, strict=True)]
    (home / "rows.json").write_text(json.dumps(rows))
    evals.evaluate(rows, **options, scorers="exact", out=home / "run")
    return home


def export(home, out, *flags, to="gguf"):
    return cli("export", home / "run", "--set", "default", "--to", to, "--out", out, *flags)


def servers():
    return [child for child in psutil.Process().children(recursive=True) if child.name() == "llama-server"]


@pytest.fixture(scope="module")
def shipped(home):
    done = export(home, home / "shipped", "--verify")
    assert done.exit_code == 0 and not servers(), done.output
    return done.stdout, home / "shipped/model-F16.gguf"


def test_types_that_lose_the_score_are_rejected_and_the_readme_serves_what_is_kept(home, shipped):
    said, file = shipped
    assert sorted(path.name for path in file.parent.iterdir()) == ["README.md", file.name]
    table = said[said.index("| type") : said.index("F16 is kept")]
    scores = {row[1].split()[0]: float(row[3]) for row in (line.split("|") for line in table.splitlines()[2:])}
    assert scores["evaluated"] == 1 and scores["F16"] > 0.9 > scores["Q4_K_M"]
    assert table in (file.parent / "README.md").read_text()
    (command,) = commands_in(file.parent)
    with serving(command, file.parent) as url:
        assert cli("verify", home / "run", "--endpoint", url).exit_code == 0


def test_the_smallest_type_within_the_margin_is_kept(home, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf, "LADDER", ("Q8_0", "Q2_K"))
    # With random weights, Q8_0 changes up to a third of the replies, by the CPU. Q2_K changes all.
    assert "Q8_0 is the smallest type that is shown" in export(home, tmp_path, "--margin", "0.85").stdout
    assert [path.name for path in tmp_path.glob("*.gguf")] == ["model-Q8_0.gguf"]


def test_the_rows_that_are_asked_for_do_settle_it():
    for count, losses in ((20, 0), (100, 1), (150, 3)):
        ours, theirs = np.ones(count), np.r_[np.zeros(losses), np.ones(count - losses)]
        more = prompts_needed_within(paired(theirs, ours), 1, 0.04)
        for share, is_enough in ((1.1, True), (0.7, False)):
            total = int((count + more) * share)
            larger = paired(np.arange(total) >= round(total * losses / count), np.ones(total))
            assert (worst_plausible(larger, 1) >= -0.04) == is_enough


def test_a_file_is_a_set_whose_content_is_in_the_key(home, shipped, tmp_path):
    file = shutil.copy(shipped[1], tmp_path / "mine.gguf")
    sets = {"ours": COMMON, "file": {"model": str(file), "max_new_tokens": 2}}  # its template has the recipe
    options = {"model": home / "model", "scorers": "exact", "out": tmp_path / "run", "progress": False}
    assert evals.evaluate(home / "rows.json", sets, **options).summary["mean"]["file"] > 0.9 and not servers()

    other = tmp_path / "other"
    evals.evaluate(["a"], model=save_model(other / "model", 1), common={"max_new_tokens": 2}, out=other / "run")
    export(other, other / "out", "--quant", "f16")
    shutil.copy(other / "out/model-F16.gguf", file)
    assert evals.evaluate(home / "rows.json", sets, **options).summary["mean"]["file"] < 0.1
    done = cli("verify", home / "run", "--model", file, "--format", "json")
    assert (done.exit_code, json.loads(done.stdout)["cause"]) == (1, "prompt") and not servers()
    with pytest.raises(HandlerError, match="GGUF file already"):
        cli("export", tmp_path / "run", "--set", "file", "--out", tmp_path / "again")


def test_a_file_with_another_prompt_gets_its_cause_in_a_run(home, shipped):
    sets = {"ours": {}, "file": {"model": str(shipped[1])}}
    run = evals.evaluate(["a", "b"], sets, model=home / "model", common={"max_new_tokens": 2}, progress=False)
    assert "The cause is `prompt`" in str(run.to_dict()["findings"])


def test_an_ollama_export_that_needs_its_choices_fails(home, tmp_path):
    common = {"max_new_tokens": 4, "choices": ["yes", "no"]}
    evals.evaluate([*"abcd"], model=home / "model", common=common, out=tmp_path / "run")
    done = export(tmp_path, tmp_path / "out", "--quant", "F16", to="ollama")
    assert done.exit_code == 1 and "no way to take choices" in done.stdout and "0 of 4 replayed" in done.stdout
    assert "4 of 4 replayed" in export(tmp_path, tmp_path / "gguf", "--quant", "F16", "--verify").stdout


@pytest.mark.parametrize("to", ["gguf", "model"])
def test_verify_sends_what_the_readme_tells_a_client_to(home, tmp_path, to):
    word = AutoTokenizer.from_pretrained(SMOL).encode(" fox")[0]
    common = (
        {"max_new_tokens": 2, "logit_bias": {word: 100}}
        if to == "gguf"
        else {"frequency_penalty": 2, "max_new_tokens": 40}
    )
    evals.evaluate([*"abcd"], model=home / "model", common=common, out=tmp_path / "run")
    done = export(tmp_path, tmp_path / "out", "--verify", *["--quant", "F16"] * (to == "gguf"), to=to)
    assert done.exit_code == 0 and "4 of 4 replayed" in done.stdout


def test_what_is_missing_is_said_before_any_long_work(home, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf, "save_model", None)
    with pytest.raises(HandlerError, match="quant: choose from"):
        export(home, tmp_path / "out", "--quant", "Q9")
    with monkeypatch.context() as full, pytest.raises(HandlerError, match=r"needs 0\.1 GB"):
        full.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**6))
        export(home, tmp_path / "out")
    converter = gguf.command_of(gguf.CONVERTER, None)[-1].removesuffix(gguf.CONVERTER)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(HandlerError, match=r"convert_hf_to_gguf\.py was not found.*git clone"):
        export(home, tmp_path / "out")
    with pytest.raises(HandlerError, match=r"llama-server was not found.*brew install"):
        export(home, tmp_path / "out", "--llama-cpp", converter)
    assert not (tmp_path / "out").exists()


def test_a_broken_file_is_named(tmp_path):
    require_llama_cpp()
    (file := tmp_path / "broken.gguf").write_text("no model")
    with pytest.raises(HandlerError, match=r"cannot load broken\.gguf"):
        evals.evaluate(["a"], model=file)


def test_a_signal_leaves_no_file_and_no_server(home, tmp_path):
    command = [sys.executable, "-m", "evals", "export", home / "run", "--set", "default", "--to", "gguf"]
    with subprocess.Popen([*command, "--out", tmp_path / "out"], cwd=ROOT) as process:
        wait_until(servers, 200)
        (server,) = servers()
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 130
    assert not server.is_running() and not (tmp_path / "out").exists()
