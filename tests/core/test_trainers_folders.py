"""A folder answers as transformers and peft would, or is refused with its real cause."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from handler_core.errors import LoadError, RequestError
from handler_core.models.devices import keep_4bit_layout
from handler_core.prompts import Chat
from tests.core.test_adapters import PROMPT, ours, pefts, serve
from tests.helpers import reply, user
from tests.models import (
    COMMON,
    TEMPLATE,
    VOCABULARY,
    generate,
    save_adapter,
    save_tiny,
    tiny_core,
    tiny_model,
    tiny_tokenizer,
)


def edit_json(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def rename_keys(file, rename):
    save_file({rename(key): value.clone() for key, value in load_file(file).items()}, file, {"format": "pt"})


def grow(model):
    model.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        {"modules_to_save": ["lm_head", "embed_tokens"], "save": {"save_embedding_layers": False}},
        {"save": {"save_embedding_layers": True}},
        {"modules_to_save": ["lm_head"], "save": {"save_embedding_layers": True}},  # as TRL does for a cloned template
        {"trainable_token_indices": [VOCABULARY, VOCABULARY + 1], "save": {"save_embedding_layers": True}},
    ],
    ids=lambda config: next(iter(config)),
)
def test_an_adapter_with_added_tokens_is_served_alone(tmp_path, config, tied):
    base, tokenizer = save_tiny(tmp_path / "base", tie_word_embeddings=tied), tiny_tokenizer()
    tokenizer.add_tokens(["<a>", "<b>"])
    folder = save_adapter(tmp_path / "tuned", base, 1, change=grow, **config)
    tokenizer.save_pretrained(folder)
    grow(model := hf.AutoModelForCausalLM.from_pretrained(base))
    core = serve(folder)
    expected = generate(PeftModel.from_pretrained(model, folder), tokenizer.encode("a<a><b>"), 16)
    assert reply(core, "a<a><b>", max_new_tokens=16).ids == expected
    with pytest.raises(RequestError, match="changed its base"):
        ours(core, adapter="base")
    with pytest.raises(LoadError, match=r"added tokens.*Give it as the model"):
        serve(base, adapters={"a": folder})


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(init_lora_weights="pissa", target_modules=["q_proj"]),
        LoraConfig(init_lora_weights=False, target_modules=["q_proj"], bias="all"),
        IA3Config(init_ia3_weights=False, target_modules=["v_proj"], feedforward_modules=[]),
    ],
    ids=["pissa", "bias", "ia3"],
)
def test_an_adapter_that_changes_its_base_otherwise(tmp_path, config):
    base = save_tiny(tmp_path / "base", "qwen2")
    trained = get_peft_model(hf.AutoModelForCausalLM.from_pretrained(base), config)
    for parameter in trained.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    trained.save_pretrained(tmp_path)
    assert ours(serve(tmp_path)) == generate(trained.eval(), PROMPT, 16) != pefts(base)


def test_a_pad_token_and_a_lone_chat_template(tiny_dir, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(save_adapter(tmp_path / "padded", tiny_dir, 1))
    Path(save_adapter(tmp_path / "lone", tiny_dir, 1), "chat_template.jinja").write_text("Tuned" + TEMPLATE)
    core = serve(tmp_path / "padded", adapters={"lone": str(tmp_path / "lone")})
    assert ours(core) == pefts(tiny_dir, tmp_path / "padded")
    assert core.vocabulary.decode(core.prepare(Chat(user("a")), {"adapter": "lone"}).prompt_ids).startswith("Tuned")
    with pytest.raises(RequestError, match="no embedding"):
        core.prepare("a[PAD]")


def multimodal(kind):
    text, small = COMMON | {"head_dim": 16, "tie_word_embeddings": False}, {"hidden_size": 16, "intermediate_size": 16}
    vision = small | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    if kind == "qwen3_5":
        linear = {
            f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")
        }
        text |= linear | {"layer_types": ["linear_attention", "full_attention"]}
        vision = small | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
    parts = {"mistral3": ({"model_type": "mistral"}, {"model_type": "pixtral", "head_dim": 8})}.get(kind, ({}, {}))
    extra = {"mm_tokens_per_image": 4, "tie_word_embeddings": False} if kind == "gemma3" else {}
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(
        kind, text_config=text | parts[0], vision_config=vision | parts[1], initializer_range=0.2, **extra
    )
    return hf.AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mistral3", "gemma3", "qwen3_5"])
def test_a_multimodal_checkpoint_and_its_adapter_load_for_text(tmp_path, kind):
    multimodal(kind).save_pretrained(base := tmp_path / "base")
    tiny_tokenizer().save_pretrained(base)
    model = hf.AutoModelForImageTextToText.from_pretrained(base)
    untuned = generate(model, PROMPT, 16)
    assert ours(serve(base)) == untuned
    tuned = get_peft_model(
        model, LoraConfig(init_lora_weights=False, lora_alpha=32, target_modules=r".*language_model.*\.down_proj")
    )
    tuned.save_pretrained(tmp_path / "tuned")
    if kind == "gemma3":  # as transformers 4.51 named them
        rename_keys(
            tmp_path / "tuned/adapter_model.safetensors",
            lambda key: key.replace("model.model.language_model.", "model.language_model.model."),
        )
    assert ours(serve(tmp_path / "tuned")) == generate(tuned.eval(), PROMPT, 16) != untuned


def test_an_adapter_on_mixtrals_experts_from_transformers_4(tmp_path):
    base = save_tiny(tmp_path / "base", "mixtral")
    LoraConfig(
        r=2, target_modules=["w1", "w2", "w3"], base_model_name_or_path=base, task_type="CAUSAL_LM"
    ).save_pretrained(tmp_path)
    torch.manual_seed(1)
    weights = {
        f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}.lora_{side}.weight": 0.2
        * torch.randn(shape)
        for layer in range(2)
        for expert in range(4)
        for name, (inputs, outputs) in {"w1": (32, 64), "w2": (64, 32), "w3": (32, 64)}.items()
        for side, shape in {"A": (2, inputs), "B": (outputs, 2)}.items()
    }
    save_file(weights, tmp_path / "adapter_model.safetensors")
    expected = generate(PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained(base), tmp_path), PROMPT, 16)
    core = serve(tmp_path)
    assert ours(core) == expected != ours(core, adapter="base") == pefts(base)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module."])
def test_weights_saved_from_a_wrapped_model(tmp_path, prefix):
    rename_keys(Path(save_tiny(tmp_path), "model.safetensors"), lambda key: prefix + key)
    assert ours(serve(tmp_path)) == generate(tiny_model(), PROMPT, 16)


def with_more_tokens(folder):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)


def as_gguf(folder):
    for file in folder.iterdir():
        file.unlink()
    (folder / "model.Q4_K_M.gguf").write_bytes(b"GGUF")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (
            lambda folder: rename_keys(folder / "model.safetensors", lambda key: key.replace("1.mlp", "1.ffn")),
            "would be random",
        ),
        (
            lambda folder: hf.AutoModelForSequenceClassification.from_config(
                tiny_model(tie_word_embeddings=True).config
            ).save_pretrained(folder),
            "LlamaForSequenceClassification, which was not trained to write text",
        ),
        (lambda folder: hf.BartConfig().save_pretrained(folder), "encoder-decoder"),
        (with_more_tokens, r"more tokens \(321\) than embeddings \(320\), such as '<new>'"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer"),
        (as_gguf, "GGUF file"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_folder_that_cannot_be_served_is_refused_with_its_cause(tmp_path, spoil, cause):
    spoil(Path(save_tiny(tmp_path)))
    with pytest.raises(LoadError, match=cause):
        serve(tmp_path)


def test_a_quantized_base_names_both_ways_out(tmp_path, monkeypatch):
    base = save_tiny(tmp_path / "base")
    save_adapter(tmp_path, base, 1)
    edit_json(tmp_path / "base/config.json", quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(LoadError, match=r"\[4bit\].*base="):
        serve(tmp_path)


def test_4bit_answers_as_qlora_trains(tmp_path):
    pytest.importorskip("bitsandbytes", reason="needs the 4bit extra")
    base = save_tiny(tmp_path / "base", hidden_size=64, intermediate_size=128)
    save_adapter(tmp_path, base, 1)
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = hf.AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu")
    keep_4bit_layout(model)
    core = serve(tmp_path, quantization="4bit")
    assert ours(core) == generate(PeftModel.from_pretrained(model, tmp_path), PROMPT, 16) != pefts(base, tmp_path)
    assert (core.info.dtype, core.info.quantization, core.info.libraries) == ("float32", "4bit", ["bitsandbytes"])


def test_a_generation_config_is_followed_or_named(tmp_path):
    free = generate(tiny_model(), PROMPT, 16, num_beams=2)
    stated = {
        "max_new_tokens": 32768,
        "stop_strings": ["never"],
        "suppress_tokens": free[:1],
        "min_length": 9,
        "forced_bos_token_id": 0,
    }
    edit_json(Path(save_tiny(tmp_path), "generation_config.json"), **stated)
    core = serve(tmp_path)
    assert core.info.defaults["max_new_tokens"] == core.settings.max_new_tokens and core.prepare("a")
    assert ours(core, num_beams=2) == generate(tiny_model(), PROMPT, 16, num_beams=2, suppress_tokens=free[:1])
    assert ours(core, num_beams=2, suppress_tokens=[]) == free
    assert all(name in " ".join(core.info.warnings) for name in ("max_new_tokens", "min_length", "forced_bos_token_id"))


def test_a_reply_stops_at_an_ordinary_added_token_that_ends_turns_and_at_a_special_one_in_stop():
    tokenizer = tiny_tokenizer(TEMPLATE.replace("<|end|>", "<eot>"))
    tokenizer.add_tokens(["<eot>"])
    core = tiny_core(model=tiny_model(vocab_size=VOCABULARY + 1), tokenizer=tokenizer)
    for id, stop in [(VOCABULARY, None), (0, "<s>")]:
        stopped = reply(core, "a", logit_bias={id: 100}, stop=stop)
        assert (stopped.text, stopped.ids, stopped.finish_reason) == ("", [id], "stop")


@pytest.mark.parametrize(
    ("template", "warns"),
    [
        (TEMPLATE.partition("{% if add")[0], True),
        (
            "{% for m in messages %}{{ m.content }}{{ ' [/INST] ' if m.role == 'user' }}{% endfor %}",
            False,
        ),
        (TEMPLATE, False),
    ],
)
def test_a_template_without_a_generation_prompt(template, warns):
    warnings = tiny_core(tokenizer=tiny_tokenizer(template)).prepare(Chat(user("a"))).warnings
    assert ("no generation prompt" in " ".join(warnings)) == warns
