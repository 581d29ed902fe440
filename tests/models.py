"""Tiny random models with weights large enough that a wrong position or mask changes their output."""

import copy
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from handler_core.core import Core
from handler_core.models.adapters import Adapters
from handler_core.models.loading import Loaded
from handler_core.settings import Settings

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
DEVICE = None  # where `tiny_core` puts its model, if not where it is
VOCABULARY = 320
BOS, EOS, END_OF_TURN = 0, 1, 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n\n{{ m.content | trim }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n\n{% endif %}"
)
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
HALF_SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 10000.0}
QWEN3_5 = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16} | {
    f"linear_{name}": size
    for name, size in {"key_head_dim": 8, "value_head_dim": 8, "num_key_heads": 2, "num_value_heads": 4}.items()
}
GRANITE4 = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"} | {
    "shared_intermediate_size": 70,
    "mamba_n_heads": 4,
    "embedding_multiplier": 2,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.2,
    "logits_scaling": 3,
}
GRANITE4_H = GRANITE4 | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope", "mamba_d_state": 8}
# name: (model type, config, the runner that it must get)
ARCHITECTURES = {
    "llama": ("llama", {}, "batched"),
    "qwen2": ("qwen2", {"use_sliding_window": True, **HALF_SLIDING}, "batched"),
    "qwen3": ("qwen3", {"head_dim": 16}, "batched"),
    "mistral": ("mistral", {"sliding_window": 8}, "batched"),
    "gemma": ("gemma", {"head_dim": 8}, "batched"),
    "gemma2": ("gemma2", {"head_dim": 8, "attn_logit_softcapping": 2.0, **HALF_SLIDING}, "batched"),
    "gemma3": ("gemma3_text", {"head_dim": 8, **HALF_SLIDING}, "batched"),
    "phi": ("phi", {}, "batched"),
    "phi3": ("phi3", {"sliding_window": 8}, "batched"),
    "starcoder2": ("starcoder2", {"sliding_window": 8}, "batched"),
    "gpt2": ("gpt2", {}, "batched"),
    "gpt_neox": ("gpt_neox", {}, "batched"),
    "granite": ("granite", {"residual_multiplier": 0.9}, "batched"),
    "granite4": ("granitemoehybrid", GRANITE4, "batched"),
    "olmo2": ("olmo2", {}, "batched"),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}, "batched"),
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, **HALF_SLIDING},
        "lockstep",
    ),
    "bloom": ("bloom", {}, "lockstep"),
    "mamba": ("mamba", {"state_size": 4}, "lockstep"),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]}, "lockstep"),
    "qwen3_5": ("qwen3_5_text", QWEN3_5, "lockstep"),
    "granite4_h": ("granitemoehybrid", GRANITE4_H, "lockstep"),
    "dynamic_rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "solo"),
    "longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 24}, "solo"),
}


def tiny_tokenizer(template=TEMPLATE, extra=()):
    """Byte-level, and like Llama's it adds a BOS although its template writes one too."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>", "<|end|>", *extra],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "the quick red fox and a lazy brown dog jump over seven hills while my assistant writes\n\n  to every user"
    backend.train_from_iterator([text], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def tiny_model(name="llama", seed=0, **overrides):
    model_type, config, _ = ARCHITECTURES[name]
    torch.manual_seed(seed)
    attention = {"attn_implementation": "eager"} if name == "gemma2" else {}  # older sdpa leaves out its soft cap
    config = AutoConfig.for_model(model_type, **COMMON | config | overrides)
    model = AutoModelForCausalLM.from_config(config, **attention)
    with torch.no_grad():
        # Norms start at one and biases at zero, which would hide a fast path that skips them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def tiny_core(name="llama", *, model=None, tokenizer=None, **settings):
    model = model or tiny_model(name)
    if DEVICE:
        model = copy.deepcopy(model).to(DEVICE)
    loaded = Loaded(model, {None: tokenizer or tiny_tokenizer()}, Adapters(model, {}), "test")
    return Core(Settings(model=name, **settings), loaded)


def save_tiny(folder, name="llama", **overrides):
    tiny_model(name, **overrides).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def save_adapter(folder, base, seed, *, save=None, change=None, **config):
    from peft import LoraConfig, get_peft_model

    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if change:
        change(model)
    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj", "down_proj"]} | config
    adapted = get_peft_model(model, LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **config))
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "modules_to_save" in name or "magnitude" in name:
                parameter += 0.2 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, **save or {"save_embedding_layers": False})
    return str(folder)


@cache
def reference_model(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)


def generate(model, ids, count, **options):
    """The new ids from transformers' own greedy `generate`."""
    prompt = torch.tensor([ids], device=model.device)
    options = {"do_sample": False, "eos_token_id": [EOS, END_OF_TURN], "pad_token_id": EOS} | options
    if model.config.model_type in ("granitemoehybrid", "phi3"):  # older releases get these two caches wrong
        options["use_cache"] = False
    output = model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, **options)
    return output[0, len(ids) :].tolist()


def real_reply(name, prompt, count):
    """The greedy text that transformers itself gives for a string or a conversation."""
    model, tokenizer = reference_model(name)
    text = (
        prompt
        if isinstance(prompt, str)
        else tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    )
    ids = generate(model, tokenizer.encode(text), count, eos_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(ids, skip_special_tokens=True)


def random_ids(length, seed):
    return torch.randint(3, VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
