import json
import subprocess
import sys

import httpx2
import pytest
import torch
from huggingface_hub.errors import GatedRepoError

from handler_core.core import Core
from handler_core.errors import LoadError
from handler_core.models import devices, sources
from handler_core.settings import Settings
from tests.helpers import ROOT, reply
from tests.models import random_ids, save_tiny, tiny_core, tiny_model


@pytest.mark.parametrize(("native", "expected"), [(True, torch.bfloat16), (False, torch.float32)])
@pytest.mark.parametrize("requested", ["auto", "float16"])
def test_a_cpu_gets_the_type_that_is_fast_on_it(monkeypatch, requested, native, expected):
    monkeypatch.setattr(devices, "_cpu_has_bfloat16", lambda: native)
    assert devices.choose_dtype(requested, "cpu") == expected


def test_a_missing_model_gets_a_short_message(tmp_path):
    with pytest.raises(LoadError, match=r"not a folder.*HF_TOKEN") as caught:
        Core(Settings(model=str(tmp_path / "typo")))
    assert "\n" not in str(caught.value)


def test_a_gated_model_says_what_to_do(monkeypatch):
    def gated(*_, **__):
        response = httpx2.Response(403, request=httpx2.Request("GET", "http://127.0.0.1/"))
        raise OSError("a long story") from GatedRepoError("gated", response=response)

    monkeypatch.setattr(sources, "cached_file", gated)
    with pytest.raises(LoadError, match=r"accept its terms at https://huggingface\.co/org/model and set HF_TOKEN"):
        Core(Settings(model="org/model"))


def test_a_folder_without_a_tokenizer_says_so(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(LoadError, match="tokenizer"):
        Core(Settings(model=str(tmp_path)))


def test_remote_code_needs_the_owners_setting(tmp_path):
    save_tiny(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "custom", "auto_map": classes}))
    (tmp_path / "custom.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(LoadError, match="HANDLER_TRUST_REMOTE_CODE"):
        Core(Settings(model=str(tmp_path)))


def test_rewritten_weights_are_a_new_revision(tmp_path):
    before = Core(Settings(model=save_tiny(tmp_path))).info.revision
    assert Core(Settings(model=str(tmp_path))).info.revision == before
    assert Core(Settings(model=save_tiny(tmp_path, seed=1))).info.revision != before


def test_request_then_profile_then_generation_config():
    model = tiny_model()
    model.generation_config.update(do_sample=True, temperature=0.3, top_k=7, repetition_penalty=1.1)

    def chosen(profile, **request):
        params = tiny_core(model=model, profile=profile, runner="solo").prepare("a", request).params
        return params.temperature, params.top_k, params.top_p, params.repetition_penalty

    assert chosen("default") == (0.3, 7, 1.0, 1.1)
    assert chosen("instruct") == (1.0, 64, 0.95, 1.1)
    assert chosen("choices") == (0.7, 7, 0.9, 1.1)
    assert chosen("batch", top_k=3) == (0.3, 3, 1.0, 1.1)


def test_settings_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("HF_MODEL_ID", "org/model")
    monkeypatch.setenv("HANDLER_ADAPTERS", "a=org/a, b=./b")
    settings = Settings.read(model="", port=None)
    assert (settings.model, settings.adapters) == ("org/model", {"a": "org/a", "b": "./b"})
    with pytest.raises(LoadError, match="NAME=ID_OR_DIR"):
        Settings.read(adapters=["org/a"])


@pytest.mark.slow
def test_the_core_imports_no_web_framework():
    check = (
        "import sys; from handler_core import EndpointHandler; "
        "print(sorted({'gradio', 'fastapi', 'starlette'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", check], cwd=ROOT, text=True).strip() == "[]"


def test_int8_weights_stay_near_the_models_own(tiny_dir):
    core = Core(Settings(model=tiny_dir, dtype="float32", device="cpu", quantization="int8"))
    ids = random_ids(12, 0)
    (token,) = reply(core, ids, max_new_tokens=1, logprobs=0).tokens
    exact = tiny_model()(torch.tensor([ids])).logits[0, -1].log_softmax(-1)[token.id].item()
    assert (core.info.dtype, core.info.quantization) == ("float32", "int8") and 1e-5 < abs(token.logprob - exact) < 0.1
