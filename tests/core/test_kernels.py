"""The compiled kernels: float32's answers, whatever the batch, the chunks, the threads or the CPU."""

import errno
import os
import random
import subprocess
import sys
from array import array
from functools import cache
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from handler_core.core import Core
from handler_core.engine import engine
from handler_core.engine.kernels.attention import KernelBatch
from handler_core.engine.kernels.inner import threaded
from handler_core.engine.kernels.runtime import kernel
from handler_core.engine.kernels.weights import Matrix, PackedWeight
from handler_core.engine.kv.attention import KVCache
from handler_core.engine.kv.block_pool import RESERVED_SLOTS
from handler_core.engine.runners import selection
from handler_core.engine.scheduler import Span
from handler_core.settings import Settings
from tests.helpers import ROOT, Stepped, reply, run_out
from tests.models import (
    COMMON,
    SMOL,
    generate,
    random_ids,
    reference_model,
    save_adapter,
    save_tiny,
    tiny_core,
    tiny_model,
    tiny_tokenizer,
)

WIDE = {"hidden_size": 72, "intermediate_size": 200}  # several panels, and no whole number of them


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (64, 64), (130, 71), (257, 300)])
def test_a_product_is_torchs(dtype, outputs, inputs):
    torch.manual_seed(0)
    weight = torch.randn(outputs, inputs).to(dtype)
    for rows in (1, 2, 5, 6, 7, 40):
        given = torch.randn(rows, inputs)
        expected = (given.double() @ weight.double().T).float()
        torch.testing.assert_close(Matrix.of(weight, dtype).times(given)[:, :outputs], expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8])
def test_a_rows_product_has_the_same_bits_whether_or_not_the_panel_is_read_in_blocks(dtype):
    torch.manual_seed(0)
    matrix, given = Matrix.of(torch.randn(650, 700), dtype), torch.randn(13, 700)
    alone = torch.cat([matrix.times(row[None]) for row in given])
    for rows in range(2, 14):
        assert torch.equal(matrix.times(given[:rows]), alone[:rows])


INTEGER_CHECK = """
import scipy.linalg, torch
from handler_core.engine.kernels.weights import Matrix
def rounded(values):
    groups = torch.nn.functional.pad(values, (0, -values.shape[1] % 64)).unflatten(1, (-1, 64))
    rotation = torch.tensor(scipy.linalg.hadamard(64) / 8)
    groups = groups.double() @ rotation
    steps = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups / steps).round() * steps @ rotation).flatten(1)
torch.manual_seed(0)
weight = torch.randn(130, 200)
matrix = Matrix.of(weight, torch.int8)
torch.testing.assert_close(matrix.rows(torch.arange(130)), rounded(weight).float())
for rows in (1, 2, 5, 6, 7, 40):
    given = torch.randn(rows, 200)
    given[:, 70] *= 1000
    expected = (rounded(given) @ rounded(weight).T).float()
    torch.testing.assert_close(matrix.times(given)[:, :130], expected, atol=5e-3, rtol=1e-5)
given[3, 5] = torch.nan
assert matrix.times(given)[:, :130].isnan().all(1).nonzero().tolist() == [[3]]
"""


def test_an_integer_product_is_that_of_both_sides_rounded_by_groups():
    exec(INTEGER_CHECK, {})


@pytest.mark.parametrize(
    ("size", "window", "softcap"), [(64, None, None), (80, 70, None), (24, 5, 3.0), (128, 64, None)]
)
def test_attention_is_torchs_and_has_the_same_bits_for_a_token_alone(size, window, softcap):
    """Three sequences share 150 scattered slots, so their queries meet and part within blocks of 64 positions."""
    torch.manual_seed(0)
    query, key, value = (torch.randn(400, heads, size) for heads in (6, 2, 2))
    order, kv_cache = (torch.randperm(390) + RESERVED_SLOTS).tolist(), KVCache(400)
    contexts = [order[:150] + order[start:end] for start, end in ((150, 151), (151, 260), (260, 390))]

    def attended(pieces):
        spans = [Span([0] * count, array("q", slots), slots[-count:], 1) for slots, count in pieces]
        at = [slot for span in spans for slot in span.slot_mapping]
        return KernelBatch.of(spans, kv_cache, None).attend(0, query[at], key[at], value[at], 0.2, window, softcap)

    def by_torch(slots):
        seen = slots[-(window or len(slots)) :]
        keys, values = (states[seen].double().repeat_interleave(3, 1) for states in (key, value))
        scores = 0.2 * torch.einsum("hd,thd->ht", query[slots[-1]].double(), keys)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        return torch.einsum("ht,thd->hd", scores.softmax(-1), values).flatten().float()

    pieces = [(contexts[0], 151), (contexts[1], 109), (contexts[2], 130)]
    lone = [slots[: end + 1] for slots, count in pieces for end in range(len(slots) - count, len(slots))]
    together = attended(pieces)
    torch.testing.assert_close(together, torch.stack([*map(by_torch, lone)]), atol=1e-5, rtol=1e-5)
    assert torch.equal(together, torch.cat([attended([(slots, 1)]) for slots in lone]))
    assert torch.equal(together[::7], attended([(slots, 1) for slots in lone[::7]]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["granite", "granite4", "gemma2", "gemma3", "phi3", "olmo2"])
def test_each_family_gets_the_fused_pass_also_under_an_adapter(tmp_path, name):
    partly = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}
    base = save_tiny(tmp_path / "base", name, intermediate_size=70, **partly if name == "phi3" else {})
    adapter = save_adapter(tmp_path / "adapter", base, 1, target_modules="all-linear")
    core, ids = Core(Settings(model=adapter)), random_ids(30, 0)
    peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager"), adapter)
    assert core.engine.runner_choice.fast_paths == ["kernels", "lean_layers"]
    assert reply(core, ids, max_new_tokens=20).ids == generate(peft, ids, 20)


def test_16_bit_weights_stay_16_bits_and_give_float32s_answers(tmp_path):
    model = tiny_model(**WIDE).bfloat16()
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    core, ids = Core(Settings(model=str(tmp_path))), random_ids(20, 0)
    matrices = [each for each in core.engine.model.parameters() if each.ndim == 2]
    assert all(isinstance(each, PackedWeight) and each.matrix.panels.dtype == torch.bfloat16 for each in matrices)
    reference = type(model).from_pretrained(tmp_path, dtype=torch.float32)
    assert core.info.dtype == "float32" and reply(core, ids, max_new_tokens=20).ids == generate(reference, ids, 20)


def test_int8_leaves_out_the_first_block_and_those_that_write_huge_values():
    model = tiny_model(num_hidden_layers=8)
    model.model.layers[3].mlp.down_proj.weight.data[5] *= 1e4
    core = tiny_core(model=model, quantization="int8")
    weights = [(path, weight) for path, weight in model.model.layers.named_parameters() if weight.ndim == 2]
    exact = {path.rsplit(".", 2)[0] for path, weight in weights if weight.matrix.panels.dtype != torch.int8}
    assert exact == {"0.self_attn", "3.mlp"} and core.engine.runner_choice.fast_paths == ["kernels", "lean_layers"]


@pytest.mark.slow
def test_int8_is_near_float32_after_a_first_token():
    """With every block rounded, the mean is 0.02 nats."""
    (model, tokenizer), core = reference_model(SMOL), Core(Settings(model=SMOL, quantization="int8"))
    ids = torch.tensor(tokenizer.encode("<|im_start|>Once upon a time, 12 keepers wrote:\n"))[:, None]
    with torch.no_grad():
        exact, rounded = (each(ids).logits.log_softmax(-1) for each in (model, core.engine.model))
    assert 0 < (exact.exp() * (exact - rounded)).sum(-1).mean() < 0.003


@cache
def cores_of(name, precision):
    options = {"quantization": "int8"} if precision == "int8" else {"dtype": precision}
    alone = {"prefix_cache": False, "speculation": False, "batch_size": 1}
    return [
        tiny_core(name, model=tiny_model(name, **WIDE).bfloat16(), **options, **own)
        for own in (alone, {"kv_cache_mb": 0.09})
    ]


def logits_of(core, run):
    """By the tokens that they follow."""
    seen, sample = [], engine.sample

    def recording(logits, sequences, grammars):
        seen.extend((tuple(each.ids), row.clone()) for each, row in zip(sequences, logits, strict=True))
        return sample(logits, sequences, grammars)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "sample", recording)
        run(core)
        run_out(core)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("llama", "auto"),
        ("qwen3", "bfloat16"),
        ("mistral", "int8"),
        ("qwen2", "auto"),
        ("gemma2", "auto"),
        ("gemma3", "int8"),
        ("phi3", "auto"),
        ("olmo2", "auto"),
        ("granite4", "auto"),
    ],
)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**32))
def test_logits_are_bit_identical_under_any_batch_chunking_preemption_and_threads(name, precision, seed):
    rng, (alone, crowded), threads = random.Random(seed), cores_of(name, precision), torch.get_num_threads()
    requests = [
        (
            random_ids(30, rng.randrange(2))[: rng.randrange(31)] + random_ids(rng.randint(1, 20), rng.randrange(3)),
            {"max_new_tokens": rng.randint(1, 20), "temperature": rng.choice([0, 1]), "seed": number},
        )
        for number in range(12)
    ]

    def arrive_at_random(core):
        for ids, parameters in requests:
            Stepped(core, ids, background=rng.random() < 0.3, **parameters)
            for _ in range(rng.randrange(3)):
                core.engine.scheduler.max_prefill_tokens = rng.randint(1, 40)
                torch.set_num_threads(rng.randint(1, numba.config.NUMBA_NUM_THREADS))
                core.engine.step()

    expected = dict(logits_of(alone, lambda core: [Stepped(core, ids, **own) for ids, own in requests]))
    try:
        seen = logits_of(crowded, arrive_at_random)
    finally:
        torch.set_num_threads(threads)
    assert {ids for ids, _ in seen} == expected.keys()
    assert all(torch.equal(row, expected[ids]) for ids, row in seen)
    assert crowded.engine.scheduler.preemptions > 0


def test_a_thread_that_runs_out_of_memory_fails_the_call(tmp_path, monkeypatch):
    @threaded
    def fill(thread, sizes):
        sizes[thread] = len(np.empty(sizes[thread], np.float32)) + 1

    @kernel
    def fill_all(sizes, threads):
        fill(threads, sizes)

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    sizes = np.arange(threads := numba.get_num_threads())
    fill_all(sizes, threads)
    assert sizes.tolist() == [*range(1, threads + 1)]
    sizes[-1] = 2**58
    with pytest.raises(MemoryError):
        fill_all(sizes, threads)


CHECK = """
from tests.helpers import assert_exact
from tests.models import random_ids, tiny_core, tiny_model
def model():
    return tiny_model(hidden_size=72, intermediate_size=200).bfloat16().float()
core = tiny_core(model=model(), dtype="float32")
assert_exact(core, model(), [random_ids(length, length) for length in (1, 7, 20, 33)])
print(*core.engine.runner_choice.fast_paths)
"""


def fast_paths_in(script, **variables):
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.split()


@pytest.mark.slow
def test_without_numba_torchs_path_is_exact():
    assert fast_paths_in("import sys; sys.modules['numba'] = None" + CHECK) == ["lean_layers"]


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in numba.core.codegen.get_host_cpu_features(), reason="needs an x86 CPU")
def test_avx2_is_exact_for_a_user_who_cannot_cache(tmp_path):
    """A file stands where the cache's folder would go, which stops root too."""
    (blocked := tmp_path / "file").touch()
    variables = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    variables |= {"XDG_CACHE_HOME": str(blocked), "NUMBA_CACHE_DIR": ""}
    script = INTEGER_CHECK + CHECK + "from handler_core.engine.kernels import tile; print(tile.LANES)"
    script += "\nimport tests.core.test_kernels as this"
    script += "\nthis.test_attention_is_torchs_and_has_the_same_bits_for_a_token_alone(80, 70, None)"
    assert fast_paths_in(script, **variables) == ["kernels", "lean_layers", "8"]


def test_a_cached_kernel_is_found_again_and_a_broken_cache_costs_only_time(tmp_path, monkeypatch):
    def double(number):
        return 2 * number

    def is_found():
        dispatcher = kernel(double)
        assert dispatcher(21) == 42
        return bool(dispatcher.stats.cache_hits)

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert [is_found(), is_found()] == [False, True]
    (file,) = tmp_path.rglob("*.bin")
    for damaged in (b"", file.read_bytes()[:-9], file.read_bytes().replace(b"ELF", b"ELK")):
        file.write_bytes(damaged)
        assert [is_found(), is_found()] == [False, True]

    def full_disk(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    file.unlink()
    monkeypatch.setattr(Path, "write_bytes", full_disk)
    assert not is_found() and not list(file.parent.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "config", "dtype"),
    [
        ("rwkv", {"num_hidden_layers": 12, "attention_hidden_size": 32}, torch.float32),
        ("rwkv", {"num_hidden_layers": 12, "attention_hidden_size": 32}, torch.bfloat16),
        ("xglm", {"ffn_dim": 64, "init_std": 0.2}, torch.bfloat16),
    ],
)
def test_a_model_that_changes_its_weights_or_computes_buffers_gives_float32s_answers(
    tmp_path, model_type, config, dtype
):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **COMMON | config))
    model.to(dtype).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    core, ids = Core(Settings(model=str(tmp_path))), random_ids(20, 0)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)(torch.tensor([ids])).logits
    expected = logits[0].log_softmax(-1)[range(19), ids[1:]].tolist()
    (reply,) = core.generate([core.prepare(ids, {"max_new_tokens": 1}, score_prompt=True)])
    assert [token.logprob for token in reply.scored_prompt[1:]] == pytest.approx(expected, abs=5e-5)
    assert "kernels" in core.engine.runner_choice.fast_paths


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.zero_(),
        lambda weight: weight.data.mul_(0),
        lambda weight: weight.T[:].fill_(0),
        lambda weight: setattr(weight, "data", torch.zeros(weight.shape)),
    ],
)
def test_no_write_to_a_packed_weight_is_lost(write):
    layer = tiny_core("gpt_neox").engine.model.get_output_embeddings()
    assert layer.weight.matrix
    with torch.no_grad():
        write(layer.weight)
        assert not layer(torch.ones(1, 32)).any()


def test_packing_that_changes_the_answers_is_undone(monkeypatch, caplog):
    right = Matrix.rows
    monkeypatch.setattr(Matrix, "rows", lambda *arguments: right(*arguments).flip(-1))
    assert not tiny_core().engine.runner_choice.fast_paths.count("kernels") and "packed model differs" in caplog.text


@pytest.mark.parametrize(
    "config",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "embed_tokens"]},
        {"modules_to_save": ["input_layernorm", "norm", "k_proj"]},
        {"lora_bias": True},
    ],
    ids=str,
)
def test_other_kinds_of_lora_equal_peft_with_the_same_bits_in_any_batch(tmp_path, config):
    base = save_tiny(tmp_path / "base", **WIDE)
    adapter = save_adapter(tmp_path / "adapter", base, 1, **config)
    core = Core(Settings(model=base, adapters={"a": adapter}, prefix_cache=False))
    prompts, options = [random_ids(length, length) for length in (3, 17, 40)], {"adapter": "a", "max_new_tokens": 5}
    together = logits_of(core, lambda core: [Stepped(core, ids, **options) for ids in prompts])
    alone = dict(
        pair for ids in prompts for pair in logits_of(core, lambda core, ids=ids: Stepped(core, ids, **options))
    )
    peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)
    for ids, row in together:
        assert torch.equal(row, alone[ids]) and torch.allclose(row, peft(torch.tensor([ids])).logits[0, -1], atol=2e-3)
    assert "lean_layers" in core.engine.runner_choice.fast_paths


def test_a_verdict_is_remembered_for_the_same_weights_alone(tmp_path, monkeypatch):
    def load():
        probes.clear()
        core = Core(Settings(model=str(tmp_path), kv_cache_mb=1))
        return bool(probes), core.engine.runner.kv_cache.capacity, reply(core, ids, max_new_tokens=9).ids

    probes, probe, ids = [], selection.Probe, random_ids(9, 0)
    monkeypatch.setattr(selection, "Probe", lambda *arguments: probes.append(1) or probe(*arguments))
    save_tiny(tmp_path)
    first, second = load(), load()
    assert (first[0], second[0]) == (True, False) and first[1:] == second[1:]
    assert second[2] == generate(tiny_model(), ids, 9)
    save_tiny(tmp_path, seed=1)
    assert load()[0]
