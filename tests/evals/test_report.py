import csv
import json
import tracemalloc

import pytest

from evals.analysis import analyze
from evals.analysis.summary import summary_of
from evals.analysis.verdicts import within
from evals.analysis.voting import next_pair, preference_pairs, tallies
from evals.reports import write_file
from evals.reports.html import marked
from evals.runs.stored import StoredRun
from evals.types.cases import Case, FollowUp
from evals.types.outputs import Turn
from handler_core.wording import as_key
from tests.evals.fakes import Scripted, page_of, questions, run_into
from tests.helpers import user

SETS = ("a:temperature=0.5", "b:temperature=1", "c:temperature=1.5")


def by_temperature(task):
    """The first set passes even prompts, the second all, the third even ones and the first."""
    passes = {0.5: int(task.case_id) % 2 == 0, 1: True, 1.5: int(task.case_id) % 2 == 0 or task.case_id == "1"}
    return "yes" if passes[task.parameters["temperature"]] else f"no {task.parameters['seed']}"


@pytest.fixture
def results(tmp_path):
    return StoredRun(run_into(tmp_path, Scripted(by_temperature), questions(20), *SETS, repeats=2))


def test_the_summary_counts_prompts_not_repeats(results):
    row = summary_of(results, "contains").loc["a"]
    assert (row["prompts"], row["mean"], row["pass@2"], row["diversity"]) == (20, 0.5, 0.5, 0.25)
    assert (row["low"], row["high"]) == pytest.approx((0.299, 0.701), abs=0.001)


def test_verdicts_and_filters(results):
    better, unclear = within(results)
    assert better.sentence == "b is better than a." and "cannot tell yet: about" in unclear.sentence
    assert within(results, baseline="b")[0].outcome == "worse"
    assert list(results.matrix("contains", "disagreements").index) == [str(n) for n in range(1, 20, 2)]
    assert len(results.matrix("contains", "failures")) == 10
    assert [len(results.matrix("contains", "worse", baseline)) for baseline in "abc"] == [0, 10, 1]


def test_differences_are_marked_by_word():
    assert marked("the red fox ran", "the old fox ran") == [("the ", False), ("red ", True), ("fox ran", False)]


def test_text_stays_text_in_every_download(tmp_path):
    """A reply must not run as a formula in a spreadsheet, or as a script in a page."""
    replies = ["=2+3", "- item", " @x", "<script>alert(1)</script>", "a\u2028b"]
    cases = [Case(id=str(n), messages=user("<img src=x>")) for n in range(len(replies))]
    results = StoredRun(
        run_into(tmp_path, Scripted(lambda task: replies[int(task.case_id)]), cases, "<b>", "=c:top_k=2")
    )
    for name in ("results.csv", "results.jsonl", "report.html"):
        write_file(name.partition(".")[2], analyze(results), results, tmp_path / f"out-{name}", as_key)
    with (tmp_path / "out-results.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"] for row in rows[::2]] == ["'=2+3", "'- item", "' @x", *replies[3:]] and rows[1]["set"] == "'=c"
    assert [
        json.loads(line)["text"] for line in (tmp_path / "out-results.jsonl").read_text().splitlines()[::2]
    ] == replies
    page = (tmp_path / "out-report.html").read_text()
    assert "&lt;script&gt;" in page and not any(tag in page for tag in ("<script", "<img", "<link", "<b><b>", "://"))


def test_blind_votes_give_a_win_rate_and_preference_pairs(results):
    sides = set()
    while ballot := next_pair(results, "a", "b"):
        sides.add(ballot.sets)
        winner = None if ballot.case_id == "1" else ballot.texts.index("yes")
        results.folder.append(results.folder.votes_file, ballot.model_copy(update={"winner": winner}))
    (tally,) = tallies(results)
    assert str(tally).startswith("a wins 5% (95%:") and len(tally.points) == 10 and "blind votes" in page_of(results)
    pairs = list(preference_pairs(results))
    assert len(pairs) == 9 and all(pair["chosen"] == [{"role": "assistant", "content": "yes"}] for pair in pairs)


@pytest.mark.slow
def test_memory_grows_in_proportion_to_the_outputs(tmp_path):
    def peak(count):
        folder = run_into(tmp_path / str(count), Scripted(by_temperature), questions(count), *SETS)
        tracemalloc.start()
        page_of(StoredRun(folder))
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    assert peak(1000) < 12 * peak(100)


def test_the_csv_has_every_turn_and_a_negative_number_as_it_is(tmp_path):
    case = Case(
        id="1",
        messages=user("First?"),
        references=["-5"],
        follow_ups=[FollowUp(content="Second?", references=["-1+2"])],
    )
    results = StoredRun(run_into(tmp_path, Scripted(lambda task: "-0.5"), [case], "a"))
    results.outputs[0].turns.insert(0, Turn(answer="one"))
    write_file("csv", analyze(results), results, tmp_path / "out.csv", as_key)
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    names = ("prompt", "reference", "text", "prompt_2", "reference_2", "text_2")
    assert [row[name] for name in names] == ["First?", "-5", "one", "Second?", "'-1+2", "-0.5"]


def test_a_last_vote_without_its_newline_is_kept(results):
    folder = results.folder
    for _ in range(3):
        folder.append(folder.votes_file, next_pair(results, "a", "b"))
        folder.votes_file.write_text(folder.votes_file.read_text().rstrip("\n"))
    assert len(folder.votes()) == 3
