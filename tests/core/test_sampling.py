import math
from collections import Counter

import pytest
import torch
import transformers as hf
from scipy import stats

from handler_core.engine.sampling.filters import Filters, apply_filters, top
from handler_core.engine.sampling.gumbel import gumbel, noise_key
from handler_core.errors import RequestError
from handler_core.params import clean, resolve
from tests.helpers import reply
from tests.models import generate, random_ids, tiny_core, tiny_model

PROMPT = random_ids(12, 0)
WARPERS = {
    "temperature": hf.TemperatureLogitsWarper,
    "top_k": hf.TopKLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "min_p": hf.MinPLogitsWarper,
    "typical_p": hf.TypicalLogitsWarper,
}
FILTERED = [
    {"temperature": 0.7},
    {"top_k": 1},
    {"top_k": 20},
    {"top_k": 10**6},
    {"top_p": 0.0},
    {"top_p": 0.5},
    {"top_p": 0.99},
    {"min_p": 0.1},
    {"min_p": 0.0001},
    {"typical_p": 0.4},
    {"temperature": 1.5, "top_p": 0.9, "min_p": 0.01},
    {"temperature": 1.3, "top_k": 50, "top_p": 0.9, "min_p": 0.02, "typical_p": 0.8},
]


def their_distribution(logits, parameters):
    for name, warper in WARPERS.items():
        if name in parameters:
            logits = warper(parameters[name])(None, logits)
    return logits.softmax(-1)


def our_distribution(logits, parameters):
    candidates = apply_filters(logits, Filters.of(resolve(clean(parameters))))
    return torch.zeros_like(logits).scatter(-1, candidates.ids, candidates.scores.softmax(-1))


@pytest.mark.parametrize("parameters", FILTERED, ids=str)
@pytest.mark.parametrize("spread", [0.5, 4])
def test_filters_agree_with_transformers(parameters, spread):
    logits = spread * torch.randn(6, 3000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    ours, theirs = our_distribution(logits, parameters), their_distribution(logits, parameters)
    assert torch.equal(ours > 0, theirs > 0)
    assert torch.allclose(ours, theirs)


@pytest.mark.parametrize("size", [49152, 50257])
def test_the_top_of_a_large_vocabulary_is_torchs(size):
    scores = torch.randn(3, size, generator=torch.Generator().manual_seed(0))
    scores[1, 1000:1200] += 9  # all winners side by side
    assert all(map(torch.equal, top(scores, 70), scores.topk(70)))


def test_top_k_keeps_ties_however_many():
    logits = torch.randn(2, 3000, generator=torch.Generator().manual_seed(0)).clamp(max=1)
    assert torch.allclose(our_distribution(logits, {"top_k": 5}), their_distribution(logits, {"top_k": 5}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"repetition_penalty": 1.8}, None),
        ({"repetition_penalty": 0.6}, None),
        ({"no_repeat_ngram_size": 1}, None),
        (
            {"no_repeat_ngram_size": 2, "logit_bias": {7: 9, 8: 9}},
            {"no_repeat_ngram_size": 2, "sequence_bias": {(7,): 9.0, (8,): 9.0}},
        ),
        ({"repetition_penalty": 2, "logit_bias": {7: 6}}, {"repetition_penalty": 2.0, "sequence_bias": {(7,): 6.0}}),
        ({"min_new_tokens": 6, "logit_bias": {1: 50}}, {"min_new_tokens": 6, "sequence_bias": {(1,): 50.0}}),
        ({"suppress_tokens": list(range(100, 300))}, None),
        ({"bad_words_ids": [[id] for id in range(100, 300)]}, None),
        ({"num_beams": 3, "length_penalty": 0.5}, None),
    ],
    ids=lambda value: ",".join(value or ()),
)
def test_penalties_agree_with_generate(core, ours, theirs):
    """Beside a longer row, whose tokens must not count."""
    model = tiny_model()
    requests = [core.prepare(ids, ours | {"max_new_tokens": 40}) for ids in (PROMPT, random_ids(90, 1))]
    expected = generate(model, PROMPT, 40, **theirs or ours)
    assert core.generate(requests)[0].ids == expected != generate(model, PROMPT, 40)


def test_presence_and_frequency_follow_openais_formula(core):
    def penalise(ids, scores):
        counts = torch.bincount(ids[0, len(PROMPT) :], minlength=scores.shape[-1])
        return scores - 0.4 * counts - 0.7 * (counts > 0)

    bias = {(id,): 4.0 for id in range(10, 15)}
    expected = generate(tiny_model(), PROMPT, 40, sequence_bias=bias, logits_processor=[penalise])
    ours = {"max_new_tokens": 40, "logit_bias": dict.fromkeys(range(10, 15), 4)}
    assert reply(core, PROMPT, frequency_penalty=0.4, presence_penalty=0.7, **ours).ids == expected
    assert reply(core, PROMPT, **ours).ids != expected


@pytest.mark.slow
@pytest.mark.parametrize("parameters", [{"temperature": 0.5}, {"top_p": 0.6}, FILTERED[-1]], ids=str)
def test_sampled_frequencies_fit_the_filtered_distribution(parameters):
    core = tiny_core(max_queue=5000)
    expected = their_distribution(tiny_model()(torch.tensor([PROMPT])).logits[:, -1], parameters)[0].double().detach()
    requests = [core.prepare(PROMPT, parameters | {"max_new_tokens": 1, "n": 64, "seed": 64 * n}) for n in range(50)]
    drawn = Counter(each.ids[0] for each in core.generate(requests))
    assert all(expected[id] > 0 for id in drawn)
    common = [id for id in range(len(expected)) if expected[id] * 3200 >= 8]
    observed, predicted = [drawn[id] for id in common], [3200 * expected[id].item() for id in common]
    if sum(predicted) < 3199:
        observed, predicted = [*observed, 3200 - sum(observed)], [*predicted, 3200 - sum(predicted)]
    assert stats.chisquare(observed, predicted, sum_check=False).pvalue > 0.001


def test_noise_is_gumbel_and_independent_across_seeds_and_positions():
    keys = [noise_key(seed, position) for seed in range(8) for position in range(8)]
    noise = gumbel(keys, torch.arange(5000).expand(64, -1))
    assert stats.kstest(noise.flatten().numpy(), "gumbel_r").pvalue > 0.001
    assert (noise.corrcoef() - torch.eye(64)).abs().max() < 0.07


def test_a_seed_gives_the_same_reply_in_any_batch(core):
    """A global random generator would make a reply depend on its neighbours."""
    parameters = {"temperature": 1, "seed": 7, "max_new_tokens": 30}
    alone = reply(core, PROMPT, **parameters).ids
    others = [core.prepare(random_ids(n + 3, n), {"top_k": 5, "max_new_tokens": 30}) for n in range(5)]
    assert core.generate([*others, core.prepare(PROMPT, parameters)])[-1].ids == alone
    assert reply(core, PROMPT, **parameters | {"seed": 8}).ids != alone


def test_the_reported_seed_reproduces_each_sample(core):
    samples = core.generate([core.prepare(PROMPT, {"temperature": 1, "n": 3, "max_new_tokens": 12})])
    assert len({tuple(sample.ids) for sample in samples}) == 3
    for sample in samples:
        assert reply(core, PROMPT, temperature=1, max_new_tokens=12, seed=sample.seed).ids == sample.ids


def test_a_reply_made_in_steps_equals_one_made_at_once(core):
    parameters = {"temperature": 1, "seed": 1, "ignore_eos": True}
    ids = list(PROMPT)
    for _ in range(6):
        ids += reply(core, ids, max_new_tokens=2, **parameters).ids
    assert ids == PROMPT + reply(core, PROMPT, max_new_tokens=12, **parameters).ids


def test_near_parameters_under_one_seed_mostly_choose_alike(core):
    def first(temperature, seed):
        return [
            each.ids
            for each in core.generate(
                [core.prepare(PROMPT, {"temperature": temperature, "seed": seed, "n": 64, "max_new_tokens": 1})]
            )
        ]

    assert sum(a == b for a, b in zip(first(0.7, 0), first(0.8, 0), strict=True)) > 48
    assert sum(a == b for a, b in zip(first(0.7, 0), first(0.8, 100), strict=True)) < 16


@pytest.mark.parametrize("temperature", [0, 1e-40, 1e-4])
def test_a_temperature_near_zero_is_greedy(core, temperature):
    """transformers refuses 0, and dividing by a tiny temperature gives NaN."""
    assert reply(core, PROMPT, temperature=temperature, max_new_tokens=10).ids == generate(tiny_model(), PROMPT, 10)


def test_alternatives_have_the_models_odds_and_name_the_filter_that_removed_them(core):
    logits = tiny_model()(torch.tensor([PROMPT])).logits[:, -1].detach()
    best = logits[0].log_softmax(-1).topk(10)
    filters = {"temperature": 0.8, "top_k": 6, "top_p": 0.7}
    banned = best.indices[1].item()
    (token,) = reply(core, PROMPT, max_new_tokens=1, logprobs=10, suppress_tokens=[banned], **filters).tokens
    logits[0, banned] = -math.inf
    after = their_distribution(logits, filters)[0, best.indices].tolist()
    assert [other.id for other in token.alternatives] == best.indices.tolist()
    assert [other.logprob for other in token.alternatives] == pytest.approx(best.values.tolist(), abs=1e-4)
    assert [other.sampling_prob for other in token.alternatives] == pytest.approx(after, abs=1e-4)
    kept = sum(chance > 0 for chance in after)
    expected = [None, "suppress_tokens", *[None] * (kept - 1), *["top_p"] * (6 - kept), *["top_k"] * 3]
    assert [other.removed_by for other in token.alternatives] == expected


def test_ruling_out_every_token_is_an_error(core):
    with pytest.raises(RequestError, match="rule out every token"):
        reply(core, PROMPT, suppress_tokens=list(range(320)))


@pytest.mark.parametrize(
    ("layers", "temperature"),
    [
        ([{"do_sample": False, "temperature": 0.6}, {}], 0),
        ([{"do_sample": False, "temperature": 0.6}, {"do_sample": True}], 0.6),
        ([{"do_sample": False}, {"top_p": "0.9"}], 1),
        ([{"temperature": 0.6}, {"temperature": 0.9, "do_sample": False}], 0),
        ([{"temperature": 0.6}, {"temperature": None}], 0.6),
    ],
)
def test_the_strongest_layer_decides_whether_to_sample(layers, temperature):
    assert resolve(*map(clean, layers)).temperature == temperature
