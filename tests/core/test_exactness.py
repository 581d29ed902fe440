"""In float32, greedy output is `model.generate`'s, token for token."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from handler_core.core import Core
from handler_core.engine.kernels.decoder import CompiledDecoder
from handler_core.engine.kv import attention
from handler_core.engine.runners import selection
from handler_core.engine.runners.cuda_graphs import DecodeGraphs
from handler_core.engine.runners.fused_llama import FusedLlama
from handler_core.prompts import Chat
from handler_core.settings import Settings
from tests.helpers import Stepped, assert_exact, reply, run_out, user
from tests.models import ARCHITECTURES, GPT2, SMOL, generate, random_ids, reference_model, tiny_core, tiny_model

SWITCHES = ["prefix_cache", pytest.param("kernels", marks=pytest.mark.cpu), "lean_layers", "speculation"]
STEM = random_ids(15, 99)
# Lengths around a sliding window of 8, and a shared prefix longer than it.
PROMPTS = [
    *(random_ids(length, length) for length in (1, 7, 8, 9, 20)),
    STEM + random_ids(5, 1),
    STEM + random_ids(30, 2),
]


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [pytest.param(True, marks=pytest.mark.cpu), False])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name, kernels):
    core, model = tiny_core(name, step_tokens=16, kernels=kernels, dtype="float32"), tiny_model(name)
    assert ("kernels" in core.engine.runner_choice.fast_paths) == kernels
    assert core.runner_name == ARCHITECTURES[name][2], core.engine.runner_choice.reason
    assert_exact(core, model, PROMPTS)
    if name != "longrope":  # its one pass over the whole text rotates differently from its steps
        ours = reply(core, PROMPTS[-1], max_new_tokens=8, logprobs=0)
        logits = model(torch.tensor([PROMPTS[-1] + ours.ids]), use_cache=False).logits
        logprobs = logits[0, len(PROMPTS[-1]) - 1 : -1].log_softmax(-1)
        expected = [row[id].item() for row, id in zip(logprobs, ours.ids, strict=True)]
        assert [token.logprob for token in ours.tokens] == pytest.approx(expected, abs=2e-4)


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3"])
def test_llama_style_models_take_the_fused_path(name):
    assert isinstance(tiny_core(name).engine.runner.forward, CompiledDecoder)
    assert isinstance(tiny_core(name, kernels=False).engine.runner.forward, FusedLlama)


def is_in_use(switch, core):
    if switch == "prefix_cache":
        return [reply(core, STEM, max_new_tokens=1).finish.cached_tokens for _ in range(2)][-1] > 0
    if switch == "speculation":
        reply(core, STEM, max_new_tokens=30, logit_bias={10: 100})
        return core.engine.counters.steps < 30
    return switch in core.engine.runner_choice.fast_paths


@pytest.mark.slow
@pytest.mark.parametrize("switch", SWITCHES)
def test_each_fast_path_can_be_turned_off(switch):
    core = tiny_core(**{switch: False})
    assert switch not in core.engine.runner_choice.fast_paths
    assert is_in_use(switch, tiny_core()) and not is_in_use(switch, core)
    assert_exact(core, tiny_model(), PROMPTS)


@pytest.mark.slow
@pytest.mark.cpu
def test_one_row_in_bfloat16_is_as_near_to_float32_as_transformers_own():
    model, tokenizer = reference_model(SMOL)
    core = Core(Settings(model=SMOL, dtype="bfloat16", device="cpu", speculation=False))
    prompt = tokenizer.encode("The lighthouse had been dark for a week when")
    written = reply(core, prompt, max_new_tokens=40, temperature=1, top_k=20, seed=1, logprobs=0, ignore_eos=True)

    def logprobs(of):
        with torch.no_grad():
            logits = of(torch.tensor([prompt + written.ids])).logits[0, len(prompt) - 1 : -1].float()
        return logits.log_softmax(-1)[range(40), written.ids]

    exact, ours = logprobs(model), torch.tensor([token.logprob for token in written.tokens])
    theirs = logprobs(type(model).from_pretrained(SMOL, dtype=torch.bfloat16))
    assert (ours - exact).abs().mean() < 2 * (theirs - exact).abs().mean()


@pytest.mark.cpu
def test_the_probe_drops_a_fast_path_that_is_wrong(monkeypatch):
    right = CompiledDecoder.__call__
    monkeypatch.setattr(CompiledDecoder, "__call__", lambda *arguments: right(*arguments) * 1.01)
    core = tiny_core()
    assert "lean_layers" not in core.engine.runner_choice.fast_paths
    assert_exact(core, tiny_model(), PROMPTS)


def test_the_probe_alone_catches_a_hybrid(monkeypatch):
    monkeypatch.setattr(selection, "_excluded_by_config", lambda model: "")
    assert tiny_core("lfm2").runner_name == "lockstep"


def test_a_batch_that_attends_in_parts_is_exact(monkeypatch):
    monkeypatch.setattr(attention, "_MAX_GATHERED_TOKENS", 40)
    assert_exact(tiny_core(kernels=False), tiny_model(), PROMPTS)


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5", "mamba", "gpt_oss"])
def test_hybrids_run_in_lockstep_and_a_prompts_sets_share_its_prefill(name):
    core, shapes = tiny_core(name), []
    core.engine.model.get_input_embeddings().register_forward_hook(lambda _, given, __: shapes.append(given[0].shape))
    sets = [{"temperature": each, "seed": 1, "max_new_tokens": 6, "ignore_eos": True, "n": 2} for each in (0.5, 1.5)]
    requests = [core.prepare(random_ids(length, 0), each) for length in (12, 20) for each in sets]
    together = [each.ids for each in core.generate(requests)]
    assert sum(rows for rows, width in shapes if width > 1) == 2 and len(shapes) <= 12
    solo = tiny_core(name, runner="solo")
    assert together == [each.ids for each in solo.generate(requests)]


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize(("fixture", "name"), [("smol", SMOL), ("gpt2", GPT2)])
def test_real_models_with_mixed_lengths(request, fixture, name):
    """SmolLM2 pads with its EOS, and a short row stands beside a long one."""
    core, (model, tokenizer) = request.getfixturevalue(fixture), reference_model(name)
    prompts = [tokenizer.encode(text) for text in ("The sky is", "One two three four five six seven eight nine")]
    if name == SMOL:
        conversation = [*user("Hi"), {"role": "assistant", "content": "Hello!"}, *user("Name three colours.")]
        prompts.append(tokenizer.apply_chat_template(conversation, add_generation_prompt=True)["input_ids"])
        assert core.prepare(Chat(conversation)).prompt_ids == prompts[-1]
    assert core.runner_name == "batched"
    assert_exact(core, model, prompts, eos_token_id=tokenizer.eos_token_id)


def test_only_the_matching_prefix_is_reused(core):
    """An edited history must not get the old answer, and a fully cached prompt still needs its last logits."""
    model, prompt = tiny_model(), random_ids(40, 0)
    edited = [*prompt[:10], 5, *prompt[11:]]
    for ids, cached in [(prompt, 0), (prompt, 39), (edited, 10), (prompt, 39), (prompt[:20], 19)]:
        ours = reply(core, ids, max_new_tokens=8)
        assert (ours.ids, ours.finish.cached_tokens) == (generate(model, ids, 8), cached)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_arrivals_and_cancels_in_a_small_pool(seed):
    rng = random.Random(seed)
    name = ["llama", "mistral", "gemma2"][seed % 3]
    model, core = tiny_model(name), tiny_core(name, kv_cache_mb=80 * 512 / 2**20, step_tokens=11, batch_size=6)
    assert core.engine.scheduler.pool.capacity in (80, 160)  # the kernels pad a head's entries
    started = []
    for _ in range(30):
        ids = random_ids(20, rng.randrange(3))[: rng.randrange(21)] + random_ids(rng.randint(1, 15), rng.randrange(4))
        count = rng.randint(1, 25)
        started.append((Stepped(core, ids, background=rng.random() < 0.3, max_new_tokens=count), ids, count))
        if rng.random() < 0.25:
            rng.choice(started)[0].cancelled.set()
        for _ in range(rng.randrange(4)):
            core.engine.step()
    run_out(core)
    for ours, ids, count in started:
        expected = generate(model, ids, count)
        assert ours.ids == (expected[: len(ours.ids)] if ours.cancelled.is_set() else expected)
    assert core.engine.scheduler.preemptions > 0
    assert core.engine.scheduler.pool.used == 0


def count_rows(core):
    rows, run = [], core.engine.runner.run
    core.engine.runner.run = lambda spans, adapter: (
        rows.append(sum(len(span.tokens) for span in spans)) or run(spans, adapter)
    )
    return rows


def test_samples_share_one_prefill_and_equal_sequences_one_row():
    core = tiny_core(speculation=False, step_tokens=16)
    rows = count_rows(core)
    core.generate([core.prepare(random_ids(40, 0), {"n": 8, "max_new_tokens": 5, "ignore_eos": True})])
    assert sum(rows) == 40 + 4


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_speculation_saves_steps_and_changes_nothing(temperature):
    parameters = {"max_new_tokens": 60, "temperature": temperature, "seed": 3, "logit_bias": {10: 30, 11: 30, 12: 30}}
    fast, slow = tiny_core(), tiny_core(speculation=False)
    assert reply(fast, STEM, **parameters).ids == reply(slow, STEM, **parameters).ids
    assert fast.engine.counters.steps < slow.engine.counters.steps == 60


def with_graphs(core, capture):
    runner = core.engine.runner
    runner.graphs = DecodeGraphs(runner.forward, runner.kv_cache, torch.device("cpu"), capture)
    return runner.graphs


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it replays the recorded operations on the recorded memory, and runs none of our Python."""

    def __init__(self, run):
        super().__init__()
        self.operations = []
        with self:
            self.output = run()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert all(map(torch.is_tensor, tree_leaves(result))), f"{function} reads a value back, which a capture forbids"
        self.operations.append((function, args, kwargs or {}, result))
        return result

    def __call__(self):
        for function, args, kwargs, recorded in self.operations:
            for old, new in zip(tree_leaves(recorded), tree_leaves(function(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return self.output


@pytest.mark.cpu
def test_the_padded_inputs_of_graphs_are_exact():
    core, captured = tiny_core("mistral", kernels=False), []
    graphs = with_graphs(core, lambda run: captured.append(run) or RecordedGraph(run))
    assert_exact(core, tiny_model("mistral"), PROMPTS)
    assert len(graphs.graphs) == len(captured) >= 2


def frozen(run):
    output = run()
    return lambda: output


@pytest.mark.parametrize("capture", [lambda run: lambda: run().flip(-1), frozen], ids=["wrong", "frozen"])
def test_graphs_that_replay_wrongly_are_dropped_with_a_warning(caplog, capture):
    core = tiny_core(kernels=False)
    graphs = with_graphs(core, capture)
    assert_exact(core, tiny_model(), PROMPTS)
    assert not graphs.graphs and "without the CUDA graph" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_on_cuda(name, graphs):
    core = tiny_core(model=tiny_model(name).cuda(), cuda_graphs=graphs, kv_cache_mb=8)
    assert core.runner_name == ARCHITECTURES[name][2]
    assert name != "llama" or graphs == ("cuda_graphs" in core.engine.runner_choice.fast_paths)
    assert_exact(core, tiny_model(name).cuda(), PROMPTS)


@pytest.mark.gpu
def test_a_seed_gives_the_same_text_on_cuda():
    parameters = {"temperature": 0.9, "top_p": 0.9, "seed": 5, "max_new_tokens": 30, "repetition_penalty": 1.2}
    on_cuda = tiny_core(model=tiny_model().cuda(), kv_cache_mb=8)
    assert reply(on_cuda, STEM, **parameters).ids == reply(tiny_core(), STEM, **parameters).ids
