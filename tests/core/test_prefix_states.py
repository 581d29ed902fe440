"""Models on the lockstep runner start from the state after a shared prefix, and still equal `model.generate`."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers
from peft import PeftModel

from handler_core.core import Core
from handler_core.engine.runners import model_caches
from handler_core.settings import Settings
from tests.helpers import Stepped, assert_exact, reply, run_out
from tests.models import generate, random_ids, save_adapter, save_tiny, tiny_core, tiny_model

STEM = random_ids(40, 99)
ROWS = [STEM + random_ids(length, seed) for seed, length in enumerate((1, 2, 5, 5, 13))]
# Older releases cannot run several tokens after a recurrent state. The probe sees that, and no state is kept.
needs_resuming = pytest.mark.skipif(
    tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27), reason="needs a newer transformers"
)
_core_of = cache(tiny_core)


@pytest.fixture(params=["lfm2", "qwen3_5", "granite4_h", "gpt_oss"])
def pair(request):
    core = _core_of(request.param)
    core.engine.scheduler.reset_cache()
    return core, tiny_model(request.param)


def logprobs_of(model, ids):
    with torch.no_grad():
        logits = model(torch.tensor([ids]), use_cache=False).logits
    return logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()


@needs_resuming
def test_rows_compute_their_shared_prefix_once(pair):
    (core, model), counts, prompts = pair, [], [*ROWS, random_ids(9, 50)]
    embeddings = core.engine.model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda _, given, __: counts.append(given[0].numel())):
        replies = core.generate([core.prepare(ids, {"max_new_tokens": 1}) for ids in prompts])
    assert sum(counts) == len(STEM) + 26 + 9
    assert sorted(each.finish.cached_tokens for each in replies) == [0, 0, 40, 40, 40, 40]
    replies = core.generate([core.prepare(ids, {"max_new_tokens": 8, "logprobs": 0}) for ids in prompts])
    for ids, ours in zip(prompts, replies, strict=True):
        assert ours.ids == generate(model, ids, 8)
        expected = logprobs_of(model, ids + ours.ids)[len(ids) - 1 :]
        assert [token.logprob for token in ours.tokens] == pytest.approx(expected, abs=2e-4)


@needs_resuming
def test_a_chat_goes_on_from_its_last_prompt_and_an_edit_does_not(pair):
    (core, model), longer = pair, STEM + random_ids(20, 0)
    edited = [*longer[:30], 5, *longer[31:]]
    for ids, cached in [(STEM, 0), (STEM, 39), (longer, 39), (longer, 59), (edited, 0), (STEM[:35], 30)]:
        ours = reply(core, ids, max_new_tokens=4)
        assert (ours.ids, ours.finish.cached_tokens) == (generate(model, ids, 4), cached)


@needs_resuming
def test_a_scored_text_starts_from_a_state_before_its_first_scored_token(pair):
    core, model = pair
    reply(core, ROWS[-1], max_new_tokens=1)  # its state lies past what is scored
    for start, cached in [(38, 0), (38, 37), (45, 37)]:
        (ours,) = core.generate([replace(core.prepare(ROWS[-1], {}), score_from=start, generates=False)])
        expected = logprobs_of(model, ROWS[-1])[start - 1 :]
        assert [token.logprob for token in ours.scored_prompt] == pytest.approx(expected, abs=2e-4)
        assert ours.finish.cached_tokens == cached


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lfm2", "qwen3_5", "granite4_h", "mamba", "gpt_oss"])
def test_random_arrivals_with_room_for_few_states(name):
    rng, model, core, started = random.Random(name), tiny_model(name), tiny_core(name, kv_cache_mb=0.03), []
    for _ in range(12):
        ids = random_ids(50, rng.randrange(2))[: rng.choice([0, 20, 50])] + random_ids(rng.randint(1, 20), 9)
        started.append((Stepped(core, ids, background=rng.random() < 0.3, max_new_tokens=5), ids))
        for _ in range(rng.choice([0, 0, 2])):
            core.engine.step()
    run_out(core)
    assert [ours.ids for ours, _ in started] == [generate(model, ids, 5) for _, ids in started]
    if states := getattr(core.engine.runner, "states", None):
        held = sum(model_caches.bytes_of(state.cache) for state in states._states.values())
        assert 0 < held == states.used_bytes <= 0.03 * 2**20


@needs_resuming
def test_a_state_serves_only_its_own_adapter_and_scale(tmp_path):
    base = save_tiny(tmp_path / "base", "lfm2")
    adapter = save_adapter(tmp_path / "adapter", base, 1, target_modules="all-linear")
    core = Core(Settings(model=base, adapters={"a": adapter}))
    choices = [{"adapter": "base"}, {"adapter": "a", "adapter_scale": 0.5}, {"adapter": "a"}, {"adapter": "a"}]
    replies = [reply(core, STEM, max_new_tokens=8, **choice) for choice in choices]
    assert [each.finish.cached_tokens for each in replies] == [0, 0, 0, 39]
    assert replies[-1].ids == generate(PeftModel.from_pretrained(tiny_model("lfm2"), adapter), STEM, 8)


def test_the_switch_and_a_failed_probe_each_leave_no_states(monkeypatch):
    assert tiny_core("lfm2", prefix_cache=False).engine.runner.states is None
    right = model_caches._join_tensors
    monkeypatch.setattr(model_caches, "_join_tensors", lambda *arguments: right(*arguments) * 2)
    core = tiny_core("lfm2")
    assert core.engine.runner.states is None
    assert_exact(core, tiny_model("lfm2"), ROWS[:2], count=4)


def test_a_cache_with_an_unknown_tensor_is_not_joined():
    stored = transformers.DynamicCache()
    stored.index = torch.ones(1, 3)
    with pytest.raises(TypeError, match="index"):
        model_caches.join([stored])
