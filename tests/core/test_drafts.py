"""Drafts change how many steps a reply takes, and nothing of it."""

import itertools

import pytest

from handler_core.core import Core
from handler_core.engine import engine
from handler_core.errors import LoadError
from handler_core.settings import Settings
from tests.helpers import assert_drained, reply
from tests.models import generate, random_ids, save_tiny, tiny_core, tiny_model, tiny_tokenizer


def with_clock(core, monkeypatch):
    """A pass of the model takes one second, and one of its draft a tenth."""
    now = [0.0]
    for runner, seconds in ((core.engine.runner, 1), (core.engine._draft._runner, 0.1)):

        def timed(*arguments, run=runner.run, seconds=seconds):
            now[0] += seconds
            return run(*arguments)

        monkeypatch.setattr(runner, "run", timed)
    monkeypatch.setattr(engine, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    return now


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "temperature"), list(itertools.product([0, 1], [0, 0.9])))
def test_a_good_draft_saves_time_and_a_bad_one_costs_little(tmp_path, tiny_dir, monkeypatch, seed, temperature):
    core = Core(Settings(model=tiny_dir, draft=save_tiny(tmp_path, seed=seed)))
    now, ids = with_clock(core, monkeypatch), random_ids(20, 0)
    parameters = {"max_new_tokens": 100, "temperature": temperature, "seed": 3, "ignore_eos": True}
    alone = tiny_core(speculation=False)
    assert reply(core, ids, **parameters).ids == reply(alone, ids, **parameters).ids
    assert temperature or reply(alone, ids, **parameters).ids == generate(tiny_model(), ids, 100, eos_token_id=-1)
    assert_drained(core)
    assert now[0] < (105 if seed else 65)


def test_a_draft_with_another_tokenizer_is_refused(tmp_path, tiny_dir):
    save_tiny(tmp_path)
    tiny_tokenizer(extra=["<x>"]).save_pretrained(tmp_path)
    with pytest.raises(LoadError, match="tokenizer"):
        Core(Settings(model=tiny_dir, draft=str(tmp_path)))


def test_forced_tokens_take_no_steps_of_their_own():
    choices, steps, texts = ["0123456789:0123456789", "9876543210:9876543210"], [], []
    for speculation in (True, False):
        core = tiny_core(speculation=speculation)
        requests = [core.prepare(random_ids(5, seed), {"choices": choices, "logprobs": 0}) for seed in range(8)]
        texts.append([(found.text, [token.logprob for token in found.tokens]) for found in core.generate(requests)])
        steps.append(core.engine.counters.steps)
    assert texts[0] == texts[1] and steps[0] <= 4 < 20 < steps[1]
