"""Whatever goes wrong, every caller gets a result or an error, no block leaks, and the next request works."""

import gc
import weakref

import pytest
import torch

from handler_core.engine.sampling.grammar import Constraint
from handler_core.errors import BusyError, GenerationError
from tests.helpers import Stepped, assert_drained, reply, run_out, wait_until
from tests.models import generate, random_ids, tiny_core, tiny_model

PROMPTS = [random_ids(20 + n, n) for n in range(4)]
EXPECTED = [generate(tiny_model(), ids, 10) for ids in PROMPTS]
LONG = {"max_new_tokens": 480, "ignore_eos": True}


def intercept(core, fault):
    """Call `fault(step, spans, logits)` after each forward pass."""
    run, steps = core.engine.runner.run, iter(range(1, 10**6))

    def faulty(spans, adapter):
        logits = run(spans, adapter)
        fault(next(steps), spans, logits)
        return logits

    core.engine.runner.run = faulty


def run_all(core):
    started = [Stepped(core, ids, max_new_tokens=10) for ids in PROMPTS]
    run_out(core)
    return started


def assert_healthy(core):
    assert_drained(core)
    assert reply(core, PROMPTS[0], max_new_tokens=10).ids == EXPECTED[0]


@pytest.mark.parametrize("runner", ["auto", "solo"])
def test_a_cancel_frees_the_engine_in_one_step(runner):
    """A Stop that only ends the display would leave the work running."""
    core = tiny_core(runner=runner)
    started = Stepped(core, PROMPTS[0], **LONG)
    for _ in range(3):
        core.engine.step()
    started.cancelled.set()
    core.engine.step()
    assert (core.engine.counters.steps, core.engine.unfinished) == (3, 0)
    assert_healthy(core)


def test_leaving_a_stream_cancels_it(core):
    with core.stream([core.prepare(PROMPTS[0], LONG)]) as stream:
        next(iter(stream))
    assert_drained(core)
    assert core.engine.counters.steps < 200


def test_a_reader_that_does_not_read_holds_up_nobody(core):
    with core.stream([core.prepare(PROMPTS[1], {"max_new_tokens": 10})]) as slow:
        assert_healthy(core)
        assert [token.id for chunk in slow for token in chunk.tokens] == EXPECTED[1]


@pytest.mark.parametrize("runner", ["auto", "solo"])
def test_an_exception_in_the_forward_pass_reaches_the_caller_without_its_text(runner, caplog):
    """An error on the engine's thread must not leave the reader waiting."""
    core, secret = tiny_core(runner=runner), "quince"

    def fault(step, *_):
        if step == 2:
            raise KeyError(secret)

    intercept(core, fault)
    with pytest.raises(GenerationError, match="KeyError") as caught:
        reply(core, PROMPTS[0])
    assert secret not in str(caught.value) + caplog.text
    assert_healthy(core)


def test_out_of_memory_shrinks_the_batch_and_goes_on(core):
    """A stored exception would keep its tensors alive."""
    held = []

    def fault(step, spans, logits):
        if step >= 3 and len(spans) > 1:
            held.append(weakref.ref(logits))
            raise torch.OutOfMemoryError

    intercept(core, fault)
    assert [each.ids for each in run_all(core)] == EXPECTED
    gc.collect()
    assert held and all(tensor() is None for tensor in held)
    assert core.engine.scheduler.max_num_seqs == core.settings.batch_size
    assert_healthy(core)


def test_out_of_memory_fails_only_what_cannot_fit(core):
    def fault(step, spans, logits):
        if any(len(span.slots) > 100 for span in spans):
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    intercept(core, fault)
    huge = Stepped(core, random_ids(200, 9))
    assert [each.ids for each in run_all(core)] == EXPECTED
    assert "out of memory" in str(huge.finish.error)
    assert_healthy(core)


def test_nan_logits_fail_their_row_alone(core):
    """An argmax over NaN would pick token 0 without an error."""
    intercept(core, lambda step, spans, logits: step == 3 and logits[0, 5].fill_(torch.nan))
    broken, *others = run_all(core)
    assert "NaN" in str(broken.finish.error)
    assert [each.ids for each in others] == EXPECTED[1:]
    assert_healthy(core)


def test_nan_in_the_pool_is_not_served_again(core):
    reply(core, PROMPTS[0], max_new_tokens=2)
    with torch.inference_mode():
        next(iter(core.engine.runner.kv_cache.layers.values()))[5] = torch.nan
    broken, *others = run_all(core)
    assert broken.finish.error and [each.ids for each in others] == EXPECTED[1:]
    assert_healthy(core)


@pytest.mark.parametrize("method", ["forbidden", "advance"])
def test_an_exception_in_a_grammar_fails_its_request_alone(core, monkeypatch, method):
    constrained = Stepped(core, PROMPTS[0], regex="[a-z]{9}")
    monkeypatch.setattr(Constraint, method, lambda *_: 1 / 0)
    assert [each.ids for each in run_all(core)] == EXPECTED
    assert "ZeroDivisionError" in str(constrained.finish.error)
    assert_healthy(core)


@pytest.mark.slow
@pytest.mark.parametrize("runner", ["auto", "solo"])
def test_a_chat_goes_before_an_eval_that_fills_every_seat(runner):
    core = tiny_core(batch_size=4, runner=runner)
    background = [Stepped(core, random_ids(9, n), background=True, max_new_tokens=30) for n in range(8)]
    core.engine.step()
    chat = Stepped(core, PROMPTS[0], max_new_tokens=10)
    core.engine.step()
    assert chat.ids
    run_out(core)
    assert [each.ids for each in background] == [generate(tiny_model(), random_ids(9, n), 30) for n in range(8)]


def test_a_full_queue_refuses_and_then_recovers():
    core = tiny_core(max_queue=4)
    with core.stream([core.prepare(PROMPTS[0], LONG | {"n": 4})]), pytest.raises(BusyError, match="HANDLER_MAX_QUEUE"):
        reply(core, "a")
    assert_healthy(core)


def test_closing_the_driver_ends_every_reply_with_an_error(core):
    stream = core.stream([core.prepare(PROMPTS[0], LONG)])
    wait_until(lambda: core.engine.counters.steps)
    core.driver.close()
    with pytest.raises(BusyError, match="shutting down"):
        list(stream)


def test_a_beam_search_holds_up_nobody_and_can_be_cancelled():
    core = tiny_core(model=tiny_model(max_position_embeddings=20000))
    with core.stream([core.prepare("a", {"num_beams": 2, "max_new_tokens": 16000, "ignore_eos": True})]) as search:
        ids = random_ids(9, 0)
        assert reply(core, ids, max_new_tokens=8).ids == generate(tiny_model(), ids, 8)
        assert not list(search.arrived()) and core.driver.unfinished
    assert_drained(core)


@pytest.mark.parametrize(("runner", "steps"), [("auto", 5), ("solo", 70)])
def test_a_small_request_does_not_wait_behind_all_samples_of_another(runner, steps):
    core = tiny_core(batch_size=8, runner=runner)
    Stepped(core, PROMPTS[1], n=64, max_new_tokens=30, temperature=1, ignore_eos=True)
    core.engine.step()
    small = Stepped(core, PROMPTS[0], max_new_tokens=3)
    for _ in range(steps):
        core.engine.step()
    assert small.ids == generate(tiny_model(), PROMPTS[0], 3)


def test_a_short_prompt_does_not_wait_for_all_of_a_long_one():
    core = tiny_core(step_tokens=16)
    long, short = (Stepped(core, random_ids(length, length), max_new_tokens=1) for length in (400, 8))
    core.engine.step()
    assert short.finish and not long.finish


def test_one_caller_cannot_fill_the_queue_of_a_public_app():
    core = tiny_core(public=True, max_queue=20, max_caller_queue=8)
    request = core.prepare(PROMPTS[0], LONG | {"n": 8})
    with core.stream([request], caller="one"):
        with pytest.raises(BusyError, match="HANDLER_MAX_CALLER_QUEUE"):
            core.stream([request], caller="one")
        core.stream([request], caller="other").close()
    assert_drained(core)
    core.stream([request], caller="one").close()


def passes_of(core):
    """The shape of the input of each call of the model's own forward pass."""
    shapes = []
    core.engine.model.register_forward_pre_hook(
        lambda model, args, kwargs: shapes.append(kwargs["input_ids"].shape), with_kwargs=True
    )
    return shapes


@pytest.mark.parametrize("name", ["llama", "mistral", "bloom", "lfm2"])
def test_a_beam_search_reads_its_prompt_once_and_in_chunks(name):
    model = tiny_model(name, max_position_embeddings=1024)
    ids, expected = random_ids(600, 0), generate(model, random_ids(600, 0), 6, num_beams=4)
    shapes = passes_of(core := tiny_core(model=model))
    assert reply(core, ids, num_beams=4, max_new_tokens=6).ids == expected
    assert name == "lfm2" or max(rows * tokens for rows, tokens in shapes) == 256


@pytest.mark.parametrize("name", ["gpt_oss", "bloom", "qwen3_5", "mamba"])
def test_the_lockstep_runner_takes_long_prompts_in_chunks_where_that_is_exact(name):
    model = tiny_model(name, max_position_embeddings=1024)
    prompts = [random_ids(length, length) for length in (600, 257, 30)]
    expected = [generate(model, ids, 4) for ids in prompts]
    logprobs = model(torch.tensor(prompts[:1])).logits[0].log_softmax(-1)[range(599), prompts[0][1:]].tolist()
    shapes = passes_of(core := tiny_core(model=model))
    assert [
        each.ids for each in core.generate([core.prepare(ids, {"max_new_tokens": 4}) for ids in prompts])
    ] == expected
    (scored,) = core.generate([core.prepare(prompts[0], {"max_new_tokens": 1}, score_prompt=True)])
    assert [token.logprob for token in scored.scored_prompt[1:]] == pytest.approx(logprobs, abs=1e-3)
    assert name in ("qwen3_5", "mamba") or max(tokens for _, tokens in shapes) == 256
