"""`loss` and `choice_logprob`, against transformers' own forward pass."""

import math

import pytest
import torch

from evals import evaluate
from evals.analysis.recommendation import recommend
from evals.analysis.summary import summary_of
from evals.analysis.verdicts import within
from evals.backends.local import LocalBackend
from evals.runs.stored import StoredRun
from evals.types.cases import Case
from handler_core.errors import RequestError
from handler_core.prompts import Chat
from tests.core.test_exactness import count_rows
from tests.evals.fakes import rescore, run_into
from tests.helpers import assert_drained, user
from tests.models import SMOL, TEMPLATE, random_ids, reference_model, tiny_core, tiny_model, tiny_tokenizer


def their_loss(model, ids, start):
    labels = torch.tensor([[-100] * start + ids[start:]])
    return model(torch.tensor([ids]), labels=labels).loss.item()


def test_loss_is_transformers_own_and_generates_nothing(smol, tmp_path):
    model, tokenizer = reference_model(SMOL)
    question, answer = user("Name a fruit."), "A ripe banana."
    cases = [
        Case(id="chat", messages=question, references=[answer]),
        Case(id="raw", prompt="The capital of France is", references=[" Paris, of course"]),
        Case(id="none", prompt="a"),
    ]
    results = StoredRun(run_into(tmp_path, LocalBackend(smol), cases, "a", scorers=["loss"]))
    whole = tokenizer.apply_chat_template([*question, {"role": "assistant", "content": answer}])["input_ids"][:-1]
    start = len(tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"])
    expected = [
        their_loss(model, whole, start),
        their_loss(model, tokenizer.encode(cases[1].prompt + cases[1].references[0]), 5),
    ]
    assert whole[-1] == tokenizer.eos_token_id and not any(each.new_tokens for each in results.outputs)
    assert [each.scores for each in results.outputs] == [
        *({"loss": pytest.approx(each, abs=1e-3)} for each in expected),
        {},
    ]
    assert summary_of(results, "loss")["perplexity"]["a"] == pytest.approx(math.exp(sum(expected) / 2), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"step_tokens": 7, "kv_cache_mb": 90 * 512 / 2**20}, {"runner": "solo"}], ids=str)
@pytest.mark.parametrize("generates", [1, 9])
def test_prompt_logprobs_in_chunks_in_a_small_pool_and_from_a_warm_cache(settings, generates):
    core, model = tiny_core(**settings), tiny_model()
    prompts = [random_ids(40, 0)[:length] + random_ids(length % 5, length) for length in (1, 2, 9, 30, 40, 40, 33)]
    requests = core.prepare_all(
        [(ids, {"max_tokens": generates, "logprobs": 2, "n": 2}) for ids in prompts], score_prompt=True
    )
    for _ in range(2):
        for ids, reply in zip(prompts, core.generate(requests)[1::2], strict=True):
            expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()
            assert [token.logprob for token in reply.scored_prompt] == [
                None,
                *(pytest.approx(each, abs=1e-4) for each in expected),
            ]
            assert reply.ids == core.generate([core.prepare(ids, {"max_tokens": generates})])[0].ids
    assert_drained(core)


@pytest.mark.parametrize("template", [None, "Q: {question}\nA:"])
def test_the_likeliest_option_by_its_letter_or_by_its_text(tiny_dir, template):
    model, tokenizer, options = tiny_model(), tiny_tokenizer(), ["the fox", "a dog", "hills", "my user"]
    rows = [{"question": f"{n} red {n * 7}?", "choices": options, "answer": "A"} for n in range(12)]
    run = evaluate(rows, model=tiny_dir, dtype="float32", scorers="choice_logprob", mode="raw", template=template)
    for prompt, reason in zip(run.outputs["prompt"], run.outputs["reason"], strict=True):
        start = len(tokenizer.encode(prompt))
        wholes = [tokenizer.encode(f"{prompt} {each}") for each in (options if template else "ABCD")]
        sums = [their_loss(model, ids, start) * (len(ids) - start) for ids in wholes]
        assert reason.startswith(f"the likeliest is {'ABCD'[sums.index(min(sums))]},")
        assert -float(reason.split()[-1]) == pytest.approx(min(sums), abs=0.01)


def test_options_share_their_prompts_kv(tmp_path):
    core, case = (
        tiny_core(),
        Case(id="1", prompt="the red fox " * 30 + ":", options=["a dog", "the fox", "my user"], references=["A"]),
    )
    rows = count_rows(core)
    run_into(tmp_path, LocalBackend(core), [case], "a", scorers=["choice_logprob"])
    assert sum(rows) < len(core.prepare(case.prompt).prompt_ids) + 15


def test_a_lower_loss_is_better_and_no_work_is_repeated(core, tmp_path):
    cases = [Case(id=str(n), prompt=f"{n} is", references=[" the fox"]) for n in range(30)]
    sets, rows = ("a:max_tokens=3", "b:max_tokens=3,prefill=the quick red"), count_rows(core)
    results = StoredRun(run_into(tmp_path, LocalBackend(core), cases, *sets, scorers=["loss"]))
    means = summary_of(results, "loss")["mean"]
    assert recommend(results).leader == means.idxmin()
    assert within(results, baseline=means.idxmax())[0].outcome == "better"
    with pytest.raises(RequestError, match="need the model"):
        rescore(results.folder, ["f1"])
    both = StoredRun(run_into(tmp_path, LocalBackend(core), cases, *sets, scorers=["loss", "f1"]))
    assert all(each.new_tokens for each in both.outputs) and summary_of(both, "loss")["mean"].equals(means)
    rows.clear()
    run_into(tmp_path, LocalBackend(core), cases, *sets, scorers=["f1", "loss"])
    rescore(results.folder, ["loss"])
    assert not rows


def test_a_template_that_opens_the_reasoning_is_noticed():
    core = tiny_core(tokenizer=tiny_tokenizer(TEMPLATE + "<think>\n", ["<think>", "</think>"]))
    prompts = [Chat(user("a")), Chat(user("a"), "Well, " * 20), Chat(user("a"), "</think>"), "a"]
    assert [core.prepare(each).starts_in_reasoning for each in prompts] == [True, False, False, False]
    assert core.generate([core.prepare("a", {"logit_bias": {4: 100}, "max_tokens": 1})])[0].text == "</think>"
