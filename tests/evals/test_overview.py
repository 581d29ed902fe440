"""A result fits the screen."""

import math

import numpy as np
import pytest
from scipy import stats

from evals.statistics.intervals import rank_test, sign_test
from handler_core.wording import shortened
from tests.evals.fakes import Scripted, questions, run_into, write_rows
from tests.evals.test_cli import cli
from tests.evals.test_floor import REQUESTS, WORDS, copying, tickets
from tests.evals.test_mapping import run

LONG = "You are the assistant of a small shop, and you answer {} in the language of the customer."


def height(text):
    return sum(max(1, math.ceil(len(line) / 100)) for line in text.splitlines())


def test_a_run_of_many_sets_fits_the_screen_and_ends_with_what_to_do(tmp_path):
    names = [f"column{n}" for n in range(20)]
    rows = [
        row | {name: row["label"] if (at + n) % (n + 2) else "Well,\nwho knows?" for n, name in enumerate(names)}
        for at, row in enumerate(tickets(90, 1))
    ]
    sets = [part for name in names for part in ("--set", f"{name}:replies={name}")]
    output = cli("run", write_rows(tmp_path / "a.jsonl", rows), *sets, "--out", tmp_path / "run").output
    *_, verdict, command, details = output.splitlines()
    assert height(output) <= 30 and "It wrote: Well,⏎who knows?" in output and "and 12 more sets" in output
    assert "column0" in verdict and command.startswith("Next: ") and details.endswith("--details")
    assert "Sets: column0; column1; column2; column3; and 16 more" in output
    assert "column9" in cli("report", tmp_path / "run", "--details").output


def test_a_tuning_fits_the_screen(tmp_path):
    run(tmp_path, copying, tickets(80, 1), tune=True)
    assert height(output := cli("report", tmp_path).output) <= 26 and "no_llm" in output


def test_long_names_keep_what_differs(tmp_path):
    run(tmp_path, copying, tickets(9, 1), grid={"system": [LONG.format(how) for how in ("briefly", "at length")]})
    first, second = cli("report", tmp_path).output.splitlines()[1:3]
    assert "briefly" in first and "at length" in second
    names = ["a" * 50 + "x" + "b" * 50 + end for end in "12"] + ["a" * 50 + "y" + "b" * 50 + end for end in "12"]
    assert len({*shortened(names, 30)}) == 4


def test_the_floor_does_not_make_shared_values_differ(tmp_path):
    train = write_rows(tmp_path / "train.jsonl", tickets(30, 2))
    run(tmp_path / "run", copying, tickets(9, 1), sets=["a", "b:top_k=3"], common={"max_new_tokens": 7}, train=train)
    table = "\n".join(cli("report", tmp_path / "run").output.splitlines()[:4])
    assert "no_llm" in table and "top_k=3" in table and "max_new_tokens" not in table


def test_a_prompt_that_asks_for_nothing_leads_with_the_remedy(tmp_path):
    run(tmp_path, lambda task: "I am sorry to hear that.", REQUESTS)
    lines = cli("report", tmp_path).output.splitlines()
    assert "--template" in lines[0] and any(f"tune {REQUESTS}" in line for line in lines)
    assert not any(name in lines[0] for name in WORDS)


@pytest.mark.parametrize(("revision", "is_blamed"), [("0123abc", False), ("local-0123abc", True)])
def test_only_a_fine_tune_is_told_that_it_never_ends_its_turn(tmp_path, revision, is_blamed):
    class CutOff(Scripted):
        def generate(self, tasks, stop):
            for task, generated in super().generate(tasks, stop):
                yield task, generated.model_copy(update={"finish_reason": "length"})

    run_into(tmp_path, CutOff(revision=revision), questions(9), "a:max_new_tokens=4")
    output = cli("report", tmp_path).output
    assert "hit the limit" in output and ("never ends its turn" in output) == is_blamed


def test_our_tests_of_ranks_and_signs_are_scipys():
    draw = np.random.default_rng(0)
    for size in (3, 10, 60):
        higher, lower, points = draw.integers(1, 9, size), draw.integers(0, 7, size + 2), draw.integers(0, 2, size)
        theirs = stats.mannwhitneyu(higher, lower, alternative="greater", method="asymptotic")
        assert rank_test(higher, lower) == pytest.approx(theirs.pvalue)
        assert sign_test(points) == pytest.approx(stats.binomtest(int(points.sum()), size).pvalue)
