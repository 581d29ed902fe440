"""The recommendation, its findings, and runs that stop once they are sure."""

import random
import threading
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from evals.analysis import analyze
from evals.analysis.basis import gaps_in
from evals.analysis.verdicts import Standings, within
from evals.analysis.voting import next_pair, preference_pairs, tallies, vote_notes
from evals.datasets import BUILT_IN_SETS, ReadOptions, read_cases
from evals.datasets.overlap import overlap
from evals.execution import execute
from evals.runs.stored import StoredRun
from evals.statistics import elimination
from evals.statistics.intervals import corrected_rate
from evals.store.folder import RunFolder
from evals.types.cases import Case
from handler_core.errors import RequestError
from handler_core.settings import Limits
from tests.evals.fakes import (
    Scripted,
    context_of,
    notes_of,
    page_of,
    plan_of,
    questions,
    report_of,
    rescore,
    run_into,
    shipped,
    texts,
    written,
)
from tests.helpers import user

NINE = [f"s{n}:top_k={n + 2}" for n in range(9)]


def drawn(generator, gains, prompts):
    """Pass or fail for each set, on prompts that differ in difficulty."""
    ease = generator.beta(2, 3, prompts)
    return {str(at): 1.0 * (generator.random(prompts) < ease + gain) for at, gain in enumerate(gains)}


def eliminate(scores):
    """The sets that are left, and the share of the grid that was used."""
    prompts, left, used, done = len(scores["0"]), list(scores), 0, 0
    looks = elimination.looks(prompts)
    for size in looks:
        used, done = used + len(left) * (size - done), size
        beaten = elimination.beaten({name: scores[name][:size] for name in left}, len(scores), len(looks))
        if len(left := [name for name in left if name not in beaten]) == 1:
            break
    return left, used / prompts / len(scores)


@pytest.mark.slow
@pytest.mark.parametrize(("sets", "studies"), [(2, 600), (9, 60)])
def test_among_equal_sets_looking_again_and_again_rarely_finds_a_winner(sets, studies):
    generator = np.random.default_rng(0)
    winners = sum(len(eliminate(drawn(generator, [0] * sets, 1000))[0]) == 1 for _ in range(studies))
    assert winners <= 0.05 * studies


@pytest.mark.slow
def test_a_clear_winner_among_nine_takes_a_quarter_of_the_grid():
    generator = np.random.default_rng(1)
    studies = [eliminate(drawn(generator, [0] * 8 + [0.2], 1000)) for _ in range(100)]
    assert sum(left == ["8"] for left, _ in studies) >= 95 and np.mean([used for _, used in studies]) <= 0.25


@pytest.mark.slow
@pytest.mark.parametrize(("sets", "studies"), [(2, 1500), (9, 150)])
def test_picking_the_best_of_equal_sets_does_not_inflate_the_claim(sets, studies):
    generator, claims = np.random.default_rng(2), 0
    for _ in range(studies):
        table = pd.DataFrame(drawn(generator, [0] * sets, 100))
        results = SimpleNamespace(
            per_case=lambda score, table=table: table, sign=lambda score: 1, max_looks=1, texts=table
        )
        results.manifest, results.set_names = SimpleNamespace(sequential=None, train_overlap={}), list(table)
        results.metrics, results.outputs, results.unseen, results.clusters = (
            {},
            [],
            table.index,
            table.index.to_series(),
        )
        results.failures = lambda score, table=table: table * 0
        standings, best = Standings(results, "exact"), table.mean().idxmax()
        claims += any(standings.beats(best, other) for other in table)
    assert claims <= 0.05 * studies


def test_thirty_votes_correct_a_judge_that_is_biased_by_15_points():
    generator, covered, widths = np.random.default_rng(3), 0, []
    for _ in range(1000):
        truth = generator.random(1000) < 0.45
        judged = 1.0 * (truth | (generator.random(1000) < 0.15 / 0.55))
        rate = corrected_rate(truth[:30], judged[:30], judged)
        covered += rate.low <= 0.45 <= rate.high
        widths.append(rate.high - rate.low)
    assert judged.mean() > 0.55 and covered >= 940 and np.mean(widths) < 0.33  # the votes alone: 0.35


def by_difficulty(task):
    """The file starts with its easiest prompts, and the last set is the best."""
    chance = 0.9 - int(task.case_id) / 1000 + 0.3 * (task.parameters["top_k"] == 10)
    passes = random.Random(task.key).random() < chance
    return f"answer {task.case_id}" if passes else f"wrong {task.key}"


def numbered(count):
    return [Case(id=str(n), messages=user(f"q{n}"), references=[f"answer {n}"]) for n in range(count)]


@pytest.mark.slow
def test_until_sure_finds_the_winner_of_a_sorted_file_and_resumes(tmp_path):
    whole = Scripted(by_difficulty)
    results = StoredRun(run_into(tmp_path / "whole", whole, numbered(1000), *NINE, until_sure=True))
    assert shipped(results) == "s8" and len(whole.asked) <= 9000 / 4 and not gaps_in(results)

    stop = threading.Event()
    broken = Scripted(lambda task: (len(broken.asked) == 200 and stop.set()) or by_difficulty(task))
    execute(
        plan_of(numbered(1000), *NINE, until_sure=True), context := context_of(tmp_path / "broken", broken, stop=stop)
    )
    assert shipped(StoredRun(context.folder)) is None
    run_into(tmp_path / "broken", broken, numbered(1000), *NINE, until_sure=True)
    assert texts(tmp_path / "broken") == texts(tmp_path / "whole") and len(broken.asked) == len(whole.asked)


@pytest.mark.parametrize(
    ("options", "said"), [({"margin": 0.1}, "equal within 0.1"), ({"budget": 800}, "budget ran out")]
)
def test_until_sure_also_stops_at_the_margin_and_the_budget(tmp_path, options, said):
    backend = Scripted(lambda task: f"answer {task.case_id}")
    results = StoredRun(run_into(tmp_path, backend, numbered(1000), *NINE[:2], until_sure=True, **options))
    assert said in analyze(results).sentence and len(backend.asked) < 400


def test_a_set_that_was_dropped_by_one_score_counts_again_by_another(tmp_path):
    backend = Scripted(lambda task: f"answer {task.case_id}" if task.parameters["top_k"] == 2 else f"sorry {task.key}")
    run_into(tmp_path, backend, numbered(60), "earlier:top_k=9")
    folder = run_into(tmp_path, backend, numbered(60), *NINE[:2], until_sure=True, scorers=["exact", "regex:sorry"])
    assert shipped(StoredRun(folder)) == "s0" and shipped(StoredRun(folder), "regex") == "s1"
    assert any(note.startswith("No longer shown: earlier") for note in notes_of(StoredRun(folder)))
    rescore(folder, ["regex:sorry"])
    assert shipped(StoredRun(folder)) == "s1" and "stopped by another score" in analyze(StoredRun(folder)).sentence


def kinds(results):
    return {(each["kind"], each["set"]) for each in report_of(results)["findings"]}


def test_a_classifier_with_one_answer_is_not_recommended(tmp_path):
    labels = ["shipping"] * 12 + ["billing", "account"] * 6
    cases = [Case(id=str(n), messages=user(f"q{n}"), references=[label]) for n, label in enumerate(labels)]
    backend = Scripted(lambda task: "shipping" if task.parameters["top_k"] == 3 else f"Well, {task.case_id}")
    results = StoredRun(run_into(tmp_path, backend, cases, *NINE[:2]))
    assert within(results)[0].outcome == "better" and ("collapse", "s1") in kinds(results)
    assert shipped(results) is None and "Ship none" in analyze(results).sentence


def test_cut_off_replies_and_one_score_for_all_are_findings(tmp_path):
    class Endless(Scripted):
        def generate(self, tasks, stop):
            return ((task, written(task.key, finish_reason="length")) for task in tasks)

    found = kinds(StoredRun(run_into(tmp_path, Endless(), numbered(10), *NINE[:2])))
    assert found == {("cut_off", "s0"), ("cut_off", "s1"), ("same_score", None)}


def test_rows_of_the_training_data_are_found_exactly_or_nearly():
    def cases(*prompts):
        return [Case(id=str(n), messages=user(f"Classify this ticket: {each}")) for n, each in enumerate(prompts)]

    train = cases(
        "Where is my parcel?", "I was charged twice for my last order", "Add 17 and 25 for me, please", "a", "b"
    )
    test = cases("WHERE is my parcel", "I was charged twice for my last orders", "Add 17 and 26 for me, please", "Hi")
    assert overlap(test, train) == {"0": "exactly", "1": "nearly"}


def test_the_very_same_outputs_are_the_same(tmp_path):
    (verdict,) = within(StoredRun(run_into(tmp_path, Scripted(), numbered(20), *NINE[:2])))
    assert verdict.outcome == "same" and "more prompts" not in verdict.sentence


@pytest.mark.parametrize("prompts", [2, 5])
def test_a_difference_of_shares_stays_between_minus_one_and_one(tmp_path, prompts):
    backend = Scripted(lambda task: "yes" if task.parameters["top_k"] == 3 and task.case_id != "0" else "no")
    (verdict,) = within(StoredRun(run_into(tmp_path, backend, questions(prompts), *NINE[:2])))
    assert -1 <= verdict.difference.low < verdict.difference.high <= 1


def test_a_run_that_was_stopped_says_that_it_is_biased(tmp_path):
    stop = threading.Event()
    backend = Scripted(lambda task: (len(backend.asked) == 50 and stop.set()) or by_difficulty(task))
    execute(plan_of(numbered(60), NINE[0], NINE[8]), context := context_of(tmp_path, backend, stop=stop))
    assert report_of(StoredRun(context.folder))["recommended"] is None and "biased" in page_of(
        StoredRun(context.folder)
    )


def vote(results, pair, winner):
    results.folder.append(results.folder.votes_file, pair.model_copy(update={"winner": pair.sets.index(winner)}))


def test_votes_outrank_clean_and_are_counted_once(tmp_path):
    cases = [Case(id=str(n), messages=user(f"q{n}")) for n in range(12)]
    backend = Scripted(lambda task: f"Reply {task.key}." + " again" * 40 * (task.parameters["top_k"] > 2))
    results = StoredRun(run_into(tmp_path, backend, cases, *NINE[:2]))
    assert shipped(results) == "s0"
    while pair := next_pair(results, "s0", "s1"):
        vote(results, pair, "s0")
        vote(results, pair, "s1")
    assert shipped(results) == "s1" and len(tallies(results)[0].points) == 12
    assert ["again" in row["chosen"][0]["content"] for row in preference_pairs(results)] == [True] * 12

    changed = StoredRun(run_into(tmp_path, backend, cases, NINE[0], "s1:top_k=50"))
    vote(changed, next_pair(changed, "s0", "s1"), "s0")
    assert len(tallies(changed)[0].points) == 1 and len(list(preference_pairs(changed))) == 13
    assert any(note.startswith("12 more votes") for note in vote_notes(changed))


def test_the_general_set_is_varied_and_has_its_answers():
    cases = read_cases(BUILT_IN_SETS["general"], ReadOptions(), Limits()).cases
    assert len({case.question for case in cases}) == 200 and all(case.references for case in cases)
    assert len({case.column("topic") for case in cases}) >= 8


def test_rows_without_a_reference_are_said_to_be_unscored(tmp_path):
    cases = [*questions(3), Case(id="open", messages=user("q"))]
    results = StoredRun(run_into(tmp_path, Scripted(), cases, "a", "b:top_k=3", scorers=["exact"]))
    assert any("1 of 4 prompts count in no mean of exact" in each and "case open" in each for each in notes_of(results))


@pytest.mark.slow
@pytest.mark.parametrize("rivals", [0, 1, 4])
@pytest.mark.parametrize(("wins", "losses"), [(7, 1), (1, 7), (8, 1), (9, 1), (11, 1), (1, 9), (14, 1), (6, 0)])
def test_the_verdicts_and_the_recommendation_tell_one_story(tmp_path, wins, losses, rivals):
    def write(task):
        number, top_k = int(task.case_id), task.parameters["top_k"]
        is_right = number >= 30 or (number < wins if top_k == 3 else wins <= number < wins + losses)
        return f"answer {number}" if is_right else task.key

    results = StoredRun(run_into(tmp_path, Scripted(write), numbered(60), *NINE[: 2 + rivals]))
    outcome = within(results)[0].outcome
    assert (outcome == "unclear") == (shipped(results) is None) == ("No set is shown" in analyze(results).sentence)
    assert outcome == "unclear" or (wins, losses) != (7, 1)  # the exact test gives p = 0.07


def test_a_small_budget_is_kept_or_refused(tmp_path):
    run_into(tmp_path / "kept", backend := Scripted(), numbered(200), *NINE[:2], until_sure=True, budget=50)
    assert len(backend.asked) == 4 and "budget ran out" in analyze(StoredRun(RunFolder(tmp_path / "kept"))).sentence
    with pytest.raises(RequestError, match=r"budget: is too small.*at least 180"):
        run_into(tmp_path / "refused", backend := Scripted(), numbered(200), *NINE, until_sure=True, budget=50)
    assert len(backend.asked) == 9


def test_a_set_whose_outputs_all_failed_is_dropped_also_where_lower_is_better():
    losses = {"failed": np.full(16, np.nan), "a": -np.linspace(1, 2, 16), "b": -np.linspace(2, 1, 16)}
    assert elimination.beaten(losses, 3, 5) == {"failed": ""}
