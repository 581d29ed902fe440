import random

import pytest

from evals.analysis import headline
from evals.execution import execute
from evals.runs.plan import make_plan
from evals.runs.rerun import plan_in_folder
from evals.runs.rescoring import review
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from evals.types.spec import Spec
from handler_core.errors import RequestError
from tests.evals.fakes import Scripted, context_of, notes_of, report_of, write_rows, written

CLASSES = ["Rechnung", "Versand", "Defekt"]
ROWS = [{"nachricht": f"Vorgang {n}", "label": CLASSES[n % 3]} for n in range(120)]


def text_of(task):
    return task.prompt if isinstance(task.prompt, str) else "\n".join(turn["content"] for turn in task.prompt.messages)


def right_class(task):
    return CLASSES[int(text_of(task).rpartition("Vorgang ")[2].split()[0]) % 3]


class Counting(Scripted):
    def generate(self, tasks, stop):
        for task in tasks:
            self.asked.append(task)
            yield task, written(self.write(task), finish_reason="stop", new_tokens=2, prompt_tokens=len(text_of(task)))


def tuned(path, backend, rows=ROWS, **keys):
    spec = Spec.of({"data": rows, "prompt_field": "nachricht", "sets": ["baseline"], "tune": {}} | keys)
    execute(plan_in_folder(spec, RunFolder(path)), context_of(path, backend))
    return StoredRun(RunFolder(path))


def needs_six_raw_examples(task):
    return right_class(task) if isinstance(task.prompt, str) and task.prompt.count("Vorgang") > 6 else "Versand"


@pytest.mark.slow
def test_it_finds_the_shortest_recipe_that_works_and_says_what_each_part_adds(tmp_path):
    results = tuned(tmp_path, backend := Counting(needs_six_raw_examples))
    winner, found = results.set_named("tuned"), report_of(results)
    assert headline(results).startswith("Found a better prompt") and found["summary"]["tuned"]["mean"] == 1
    assert (winner.mode, len(winner.examples), winner.system) == ("raw", 6, None)
    parts = {part["part"]: part["with"] - part["without"] for part in found["tuning"]["parts"]}
    assert parts["the examples"] > 0.5 and parts["raw text"] > 0.5 and found["tuning"]["prompt"].count("Vorgang") == 7
    held_back = {case.columns["nachricht"] for case in results.cases.values()}
    searched = backend.asked[: -len(results.outputs)]
    assert not any(
        f"{text}\n" in f"{text_of(task)}\n".replace(" Versand", "\n") for task in searched for text in held_back
    )

    assert headline(tuned(tmp_path, again := Counting(None))) == headline(results) and not again.asked


def test_examples_come_from_the_training_data_without_its_copies_of_test_rows(tmp_path):
    more = [{"nachricht": f"Vorgang {n}", "label": CLASSES[n % 3]} for n in range(900, 930)]
    train = write_rows(tmp_path / "train.jsonl", ROWS[:9] + more)
    results = tuned(tmp_path / "run", Counting(needs_six_raw_examples), train=train)
    assert all(
        "Vorgang 9" in shown.input and len(shown.input.split("Vorgang ")[1].split()[0]) == 3
        for shown in results.set_named("tuned").examples
    )
    assert any("from the training data" in note for note in notes_of(results))


def test_a_proposer_reads_failures_and_its_instruction_can_win(tmp_path):
    def write(task):
        if "Write a better instruction" in text_of(task):
            assert "Right answer:" in text_of(task) and "Why it failed:" in text_of(task)
            return "Rechne modulo drei."
        return right_class(task) if "modulo" in text_of(task) else "Versand"

    results = tuned(tmp_path, Counting(write), proposer="scripted")
    assert results.set_named("tuned").system == "Rechne modulo drei." and not results.set_named("tuned").examples
    with pytest.raises(RequestError, match="proposer"):
        Spec.from_web([], {"tune": {}, "proposer": "http://127.0.0.1:1/v1"})


def test_prompt_tokens_have_a_budget_of_their_own(tmp_path):
    results = tuned(tmp_path, backend := Counting(needs_six_raw_examples), tune={"prompt_budget": 5000})
    assert sum(len(text_of(task)) for task in backend.asked[: -len(results.outputs)]) < 9000
    assert "budget" in [finding["kind"] for finding in report_of(results)["findings"]]


def test_a_tuning_resumes_with_the_search_that_it_was_given(tmp_path):
    first = tuned(tmp_path, Counting(lambda task: "Versand"), tune={"search": "parameters", "budget": 1500})
    resumed = tuned(tmp_path, again := Counting(None), tune={"budget": 1500})
    assert headline(resumed) == headline(first) and not again.asked
    assert any("Search the prompt with search='recipe'" in note for note in notes_of(resumed))


@pytest.mark.slow
def test_the_search_follows_whether_the_rows_have_references_also_in_a_used_folder(tmp_path):
    bare = [{"nachricht": row["nachricht"]} for row in ROWS]
    for rows, search in ((bare, "parameters"), (ROWS, "recipe"), (bare, "parameters")):
        results = tuned(tmp_path, Counting(needs_six_raw_examples), rows, tune={"budget": 5000})
        assert results.manifest.search == search
        assert any("since most rows have no reference" in note for note in notes_of(results)) == (rows is bare)


@pytest.mark.slow
def test_among_equal_recipes_it_rarely_claims_a_win(tmp_path):
    noise = Counting(lambda task: random.Random(f"{task.key}{task.parameters['seed']}").choice(CLASSES))
    runs = [tuned(tmp_path / str(seed), noise, ROWS[:42], seed=seed) for seed in range(100)]
    wins = sum(headline(results).startswith("Found") for results in runs)
    assert wins <= 5


def test_a_server_without_constraints_is_searched_without_them(tmp_path):
    class Plain(Counting):
        def check(self, parameters):
            if "choices" in parameters:
                raise RequestError("this server's API cannot carry it", "choices")

    results = tuned(tmp_path, Plain(needs_six_raw_examples))
    assert results.means("label")["tuned"] == 1 and any("cannot carry it" in note for note in notes_of(results))


def test_a_repeated_row_is_never_on_both_sides(tmp_path):
    results = tuned(tmp_path, backend := Counting(needs_six_raw_examples), ROWS[:60] * 3)
    numbers = [case.question.split()[-1] for case in results.cases.values()]
    searched = {word for task in backend.asked[: -len(results.outputs)] for word in text_of(task).split()}
    assert len({*numbers} - searched) == len(numbers) == 30 and len(results.all_cases) == 180
    assert "Left out for repeating an earlier prompt: 120 rows." in notes_of(results)


def test_a_part_that_the_baseline_states_is_not_said_to_add_nothing(tmp_path):
    results = tuned(tmp_path, Counting(needs_six_raw_examples), common={"constrain": True, "mode": "raw"})
    assert [part["part"] for part in results.tuning.parts] == ["the examples"]


def test_the_rows_own_system_prompts_are_not_replaced_by_a_proposal(tmp_path):
    rows = [row | {"system": f"Mandant {n % 2}"} for n, row in enumerate(ROWS)]
    results = tuned(tmp_path, backend := Counting(lambda task: "Versand"), rows, proposer="scripted")
    assert all("Mandant" in text_of(task) for task in backend.asked)
    assert any("The proposer was not asked" in note for note in notes_of(results))


def test_examples_have_the_references_of_a_review(tmp_path):
    spec = Spec.of({"data": ROWS[:24], "prompt_field": "nachricht"})
    execute(make_plan(spec, spec.settings()), context_of(tmp_path, Scripted()))
    for number, row in enumerate(ROWS[:24], 1):
        if row["label"] == "Defekt":
            review(context_of(tmp_path, None), str(number), ["Versand"])
    tuned(tmp_path, backend := Counting(lambda task: "Versand"), ROWS[:24])
    assert not any("Defekt" in text_of(task) and "Classify" not in text_of(task) for task in backend.asked)


def test_a_search_that_fails_leaves_the_finished_one_its_rows(tmp_path):
    tuned(tmp_path, Counting(needs_six_raw_examples))
    with pytest.raises(RequestError, match="too small"):
        tuned(tmp_path, Counting(right_class), ROWS[:30], tune={"budget": 1}, seed=1)
    assert len(StoredRun(RunFolder(tmp_path)).all_cases) == len(ROWS)
