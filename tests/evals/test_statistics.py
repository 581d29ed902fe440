from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from evals.statistics.intervals import estimate, holm, paired, pass_at, prompts_needed, worst_plausible

STUDIES = 1500


def study(random, kind, prompts, shift=0.0):
    """One set's mean per prompt for each of four sets. Prompts differ in difficulty, so their repeats are related."""
    ease = random.beta(2, 3, (1, prompts, 1)) + shift * (np.arange(4) > 0)[:, None, None]
    if kind == "continuous":
        return (0.6 * ease + 0.3 * random.beta(2, 5, (4, prompts, 1))).mean(-1)
    return (random.random((4, prompts, 5 if kind == "repeated" else 1)) < ease).mean(-1)


@pytest.mark.slow
@pytest.mark.parametrize("prompts", [20, 200])
@pytest.mark.parametrize("kind", ["pass/fail", "repeated", "continuous"])
def test_intervals_cover_and_equal_sets_are_rarely_called_different(kind, prompts):
    random, truth = np.random.default_rng(0), 0.6 * 0.4 + 0.3 * 2 / 7 if kind == "continuous" else 0.4
    covered = differences_covered = false_alarms = 0
    for _ in range(STUDIES):
        baseline, *others = study(random, kind, prompts)
        interval, differences = estimate(baseline), [paired(other, baseline) for other in others]
        covered += interval.low <= truth <= interval.high
        differences_covered += differences[0].low <= 0 <= differences[0].high
        false_alarms += min(holm([each.p for each in differences])) < 0.05
    assert 0.93 < covered / STUDIES < 0.975
    assert 0.93 < differences_covered / STUDIES < 0.98
    assert false_alarms / STUDIES < 0.06


def test_the_prompts_that_a_verdict_asks_for_show_the_difference_four_times_in_five():
    random = np.random.default_rng(1)
    baseline, other, *_ = study(random, "pass/fail", 100, shift=0.1)
    total = 100 + prompts_needed(paired(other, baseline), 0.1, 1)
    shown = [paired(*study(random, "pass/fail", total, shift=0.1)[:2]).p < 0.05 for _ in range(400)]
    assert 0.68 < np.mean(shown) < 0.92


@pytest.mark.parametrize("passes", [0, 3, 20])
def test_pass_or_fail_gets_scipys_wilson_interval(passes):
    interval = estimate([1] * passes + [0] * (20 - passes))
    assert (interval.low, interval.high) == pytest.approx(
        tuple(stats.binomtest(passes, 20).proportion_ci(method="wilson"))
    )


def test_with_many_prompts_the_paired_test_is_scipys():
    a, b = np.random.default_rng(2).normal(size=(2, 2000))
    assert paired(a, b).p == pytest.approx(stats.ttest_rel(a, b).pvalue, rel=0.01)
    assert (estimate(a).low, estimate(a).high) == pytest.approx(tuple(stats.ttest_1samp(a, 0).confidence_interval()))


def test_a_few_wins_without_a_loss_are_not_certain():
    assert paired([1, 1, 1], [0, 0, 0]).p > 0.05 and paired([1] * 9, [1] * 9).p == 1


@pytest.mark.parametrize("losses", [38, 40])
def test_a_share_loses_no_more_than_all(losses):
    assert worst_plausible(paired(np.arange(40) >= losses, np.ones(40), is_share=True), 1) == -1


def test_holm():
    assert holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


def test_pass_at_k_is_the_share_of_draws_with_a_pass():
    assert pass_at(3, 6, 2) == pytest.approx(np.mean([any(draw) for draw in combinations([1, 1, 0, 0, 0, 0], 3)]))
