import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from peft import PeftModel
from peft.helpers import rescale_adapter_scale
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from handler_core.core import Core
from handler_core.errors import LoadError, RequestError
from handler_core.prompts import Chat
from handler_core.settings import Settings
from tests.helpers import reply, user
from tests.models import TEMPLATE, generate, random_ids, save_adapter, tiny_tokenizer

PROMPT = random_ids(20, 0)


def serve(model, **settings):
    return Core(Settings(model=str(model), dtype="float32", device="cpu", **settings))


def pefts(base, adapter=None, scale=1.0, **options):
    model = AutoModelForCausalLM.from_pretrained(base)
    if adapter is None:
        return generate(model, PROMPT, 16, **options)
    model = PeftModel.from_pretrained(model, adapter)
    with rescale_adapter_scale(model, scale):
        return generate(model, PROMPT, 16, **options)


def ours(core, **parameters):
    return reply(core, PROMPT, max_new_tokens=16, **parameters).ids


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"lean_layers": False}, {"kernels": False}, {"runner": "solo"}], ids=str)
def test_adapters_in_flight_together_equal_peft_alone(tiny_dir, adapter_dirs, settings):
    """One prompt, so a leak through the cache would show as well as one through the weights."""
    core = serve(tiny_dir, adapters=adapter_dirs, **settings)
    choices = [("a", 1.0), ("b.v2", 1.0), ("base", 1.0), ("a", 0.5), ("b.v2", -1.0)]
    expected = [pefts(tiny_dir, adapter_dirs.get(name), scale) for name, scale in choices]
    assert len(set(map(tuple, expected))) == len(choices)
    requests = [
        core.prepare(PROMPT, {"adapter": name, "adapter_scale": scale, "max_new_tokens": 16}) for name, scale in choices
    ]
    assert [each.ids for each in core.generate(requests)] == expected
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda request: core.generate([request])[0].ids, requests * 3)) == expected * 3
    assert ours(core, adapter="a", num_beams=2) == pefts(tiny_dir, adapter_dirs["a"], num_beams=2)
    assert ("lean_layers" in core.engine.runner_choice.fast_paths) == (settings.keys() <= {"kernels"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        {"modules_to_save": ["lm_head", "embed_tokens"]},
        {"use_dora": True},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("first", [True, False])
def test_richer_adapters_work_beside_a_plain_one(tiny_dir, adapter_dirs, tmp_path, config, first):
    adapters = [("rich", save_adapter(tmp_path, tiny_dir, 3, **config)), ("a", adapter_dirs["a"])]
    adapters = dict(adapters if first else adapters[::-1])
    core = serve(tiny_dir, adapters=adapters)
    for name in ("rich", "base", "a", "rich"):
        assert ours(core, adapter=name) == pefts(tiny_dir, adapters.get(name))


@pytest.mark.slow
def test_new_weights_under_an_old_name_are_a_new_identity(tiny_dir, tmp_path):
    """A cache that is keyed on the name would serve the old weights' state."""
    before = serve(tiny_dir, adapters={"draft": save_adapter(tmp_path, tiny_dir, 1)})
    after = serve(tiny_dir, adapters={"draft": save_adapter(tmp_path, tiny_dir, 2)})
    assert before.adapters.choose("draft") != after.adapters.choose("draft")
    assert ours(before, adapter="draft") != ours(after, adapter="draft") == pefts(tiny_dir, tmp_path)


def test_an_adapter_as_the_model_resolves_its_base(tiny_dir, adapter_dirs):
    """A repository may hold nothing but the adapter's files."""
    core = serve(adapter_dirs["a"])
    assert ours(core) == pefts(tiny_dir, adapter_dirs["a"])
    assert ours(core, adapter="base") == pefts(tiny_dir)


def test_a_missing_base_is_named(tiny_dir, adapter_dirs, tmp_path):
    shutil.copytree(adapter_dirs["a"], tmp_path, dirs_exist_ok=True)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "/gone/with/training"}))
    with pytest.raises(LoadError, match=r"/gone/with/training.*not a folder on this machine.*base="):
        serve(tmp_path)
    assert ours(serve(tmp_path, base=tiny_dir)) == pefts(tiny_dir, adapter_dirs["a"])


def test_an_adapter_beside_merged_weights_is_applied_once(tiny_dir, adapter_dirs, tmp_path, caplog):
    """`from_pretrained` would add the adapter to the merged weights a second time."""
    merged = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tiny_dir), adapter_dirs["a"]
    ).merge_and_unload()
    merged.save_pretrained(tmp_path)
    shutil.copytree(adapter_dirs["a"], tmp_path, dirs_exist_ok=True)
    with caplog.at_level("INFO", "handler_core"):
        assert ours(serve(tmp_path)) == generate(merged, PROMPT, 16)
    assert tiny_dir in caplog.text


def test_keys_that_match_nothing_fail_at_load(tiny_dir, tmp_path):
    """peft only warns, and the base model would answer in the adapter's place."""
    file = Path(save_adapter(tmp_path, tiny_dir, 1)) / "adapter_model.safetensors"
    save_file(
        {key.replace(".layers.", ".extra.layers."): value.clone() for key, value in load_file(file).items()}, file
    )
    with pytest.raises(LoadError, match=r"match no layer.*extra\.layers"):
        serve(tmp_path)


def test_saved_embeddings_may_not_overwrite_the_base(tiny_dir, tmp_path):
    """Unchanged ones, which peft often saves too, are no reason to refuse."""
    save = {"save_embedding_layers": True}
    save_adapter(tmp_path / "same", tiny_dir, 1, save=save)
    assert ours(serve(tmp_path / "same"), adapter="base") == pefts(tiny_dir)
    save_adapter(tmp_path / "changed", tiny_dir, 1, save=save, change=lambda model: model.lm_head.weight.data.mul_(2))
    with pytest.raises(LoadError, match="would overwrite the base"):
        serve(tiny_dir, adapters={"a": str(tmp_path / "changed")})


def test_an_adapter_brings_its_own_chat_template(tiny_dir, tmp_path):
    tiny_tokenizer("Tuned" + TEMPLATE).save_pretrained(save_adapter(tmp_path, tiny_dir, 1))
    core = serve(tiny_dir, adapters={"tuned": str(tmp_path)})
    for name, start in [("tuned", "Tuned<s>"), ("base", "<s>")]:
        assert core.vocabulary.decode(core.prepare(Chat(user("a")), {"adapter": name}).prompt_ids).startswith(start)


def test_a_request_cannot_name_something_to_load(tiny_dir, adapter_dirs):
    with pytest.raises(RequestError, match="not a loaded adapter"):
        ours(serve(tiny_dir), adapter=adapter_dirs["a"])


@pytest.mark.gpu
def test_adapters_on_cuda(tiny_dir, adapter_dirs):
    core = Core(Settings(model=tiny_dir, adapters=adapter_dirs, dtype="float32", kv_cache_mb=8))
    for name in ("a", "base", "b.v2"):
        assert ours(core, adapter=name) == pefts(tiny_dir, adapter_dirs.get(name))


def test_adapters_in_bfloat16_keep_the_fast_path(tiny_dir, adapter_dirs):
    core = Core(Settings(model=tiny_dir, adapters=adapter_dirs, dtype="bfloat16", device="cpu"))
    assert core.info.dtype == "bfloat16" and "lean_layers" in core.engine.runner_choice.fast_paths
    assert ours(core, adapter="a") != ours(core, adapter="base")
