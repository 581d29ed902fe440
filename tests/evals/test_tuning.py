import math
import random
import threading

import pytest

from evals.analysis import headline
from evals.execution import execute
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from evals.strategies.space import distributions
from evals.types.outputs import Generated
from evals.types.sets import parse_grid
from handler_core.errors import RequestError
from tests.evals.fakes import Scripted, context_of, plan_of, questions, rescore, run_into

SPACE = ["temperature=0.1:1.5", "top_p=0.5:1"]
CASES = questions(200)
GRID_TOKENS = 8 * 6 * len(CASES) * 10  # steps of 0.2 and 0.1, at ten tokens an output


def peaked(task):
    """Best at a temperature of 0.5 and a top_p of 0.9."""
    distance = ((task.parameters["temperature"] - 0.5) / 0.5) ** 2 + ((task.parameters["top_p"] - 0.9) / 0.25) ** 2
    return "yes" if random.Random(task.parameters["seed"]).random() < 0.9 * math.exp(-distance) else "no"


def tuned(path, backend, budget, cases=CASES, seed=0, **options):
    search = {"budget": budget, "space": SPACE}
    plan = plan_of(cases, "baseline:temperature=1.2,top_p=0.7", scorers=["exact"], seed=seed, tune=search, folder=path)
    context = context_of(path, backend, **options)
    execute(plan, context)
    return None if context.stop.is_set() else StoredRun(RunFolder(path))
    return None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_it_gets_near_a_known_optimum_with_a_third_of_the_grids_tokens(tmp_path, seed):
    results = tuned(tmp_path, backend := Scripted(peaked), GRID_TOKENS // 3, seed=seed)
    assert results.tuning.tokens == 10 * len(backend.asked) <= GRID_TOKENS // 3
    assert results.set_named("tuned").parameters == {
        "temperature": pytest.approx(0.5, abs=0.2),
        "top_p": pytest.approx(0.9, abs=0.1),
    }
    assert headline(results).startswith("Found better")
    searched = {task.case_id for task in backend.asked[: -len(results.outputs)]}
    assert results.set_names == ["baseline", "tuned"] and not searched & results.cases.keys()


def test_the_conclusion_follows_the_scores(tmp_path):
    concluded, folder = headline(tuned(tmp_path, Scripted(peaked), 8000)), RunFolder(tmp_path)
    for scorer, conclusion in (("regex:no", "Nothing beat the baseline"), ("exact", concluded)):
        rescore(folder, [scorer])
        assert headline(StoredRun(folder)).startswith(conclusion)


@pytest.mark.slow
def test_on_pure_noise_it_rarely_declares_a_winner(tmp_path):
    noise = Scripted(lambda task: random.Random(task.key).choice(["yes", "no"]))
    tunings = [tuned(tmp_path / str(seed), noise, 1600, questions(40), seed) for seed in range(100)]
    assert sum(headline(results).startswith("Nothing beat") for results in tunings) >= 95


def test_a_stopped_tuning_resumes_to_the_same_winner_without_repeating_work(tmp_path):
    whole = tuned(tmp_path / "whole", unbroken := Scripted(peaked), 8000)
    stop, backend = threading.Event(), Scripted(peaked)
    halting = {"stop": stop, "on_progress": lambda progress: progress.done > 3000 and stop.set()}
    assert tuned(tmp_path / "broken", backend, 8000, **halting) is None
    assert tuned(tmp_path / "broken", backend, 8000).tuning == whole.tuning and len(backend.asked) == len(
        unbroken.asked
    )


def test_a_budget_that_is_too_small_says_what_would_do(tmp_path):
    with pytest.raises(RequestError, match="at least") as refusal:
        tuned(tmp_path, Scripted(peaked), 100)
    assert tuned(tmp_path, Scripted(peaked), refusal.value.hint.values[0])


@pytest.mark.parametrize("spec", ["top_p=0:2", "top_k=9:1", "nonsense=1,2", "temperature"])
def test_a_bad_space_is_refused(spec):
    with pytest.raises(RequestError):
        distributions(parse_grid([spec]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "low", "high"), [("epsilon_cutoff", 0.0003, 0.003), ("min_p", 0.004, 0.016), ("top_h", 0.001, 0.9)]
)
def test_candidates_vary_within_their_range(tmp_path, name, low, high):
    search = {"budget": 3000, "space": [f"{name}={low}:{high}"]}
    run_into(tmp_path, backend := Scripted(), questions(20), "baseline", tune=search)
    tried = {task.parameters[name] for task in backend.asked if name in task.parameters}
    assert len(tried) > 4 and low <= min(tried) and max(tried) <= high


@pytest.mark.slow
def test_no_candidate_wins_by_failing_on_the_hard_rows(tmp_path):
    class Failing(Scripted):
        def generate(self, tasks, stop):
            for task, generated in super().generate(tasks, stop):
                fails = task.parameters["top_k"] == 3 and int(task.case_id) % 2
                yield task, Generated(error="too long") if fails else generated

    backend = Failing(lambda task: "yes" if int(task.case_id) % 4 != 1 else "no")
    plan = plan_of(CASES, "baseline:top_k=1", scorers=["exact"], tune={"budget": 20_000, "space": ["top_k=2,3"]})
    execute(plan, context_of(tmp_path, backend))
    assert StoredRun(RunFolder(tmp_path)).set_named("tuned").parameters == {"top_k": 2}


def test_a_greedy_baseline_stays_greedy_in_a_search_of_other_values(tmp_path):
    search = {"budget": 8000, "space": ["repetition_penalty=1:1.3"]}
    plan = plan_of(CASES, "baseline:do_sample=false", scorers=["exact"], tune=search)
    execute(plan, context_of(tmp_path, backend := Scripted()))
    assert {task.parameters["do_sample"] for task in backend.asked} == {False}
