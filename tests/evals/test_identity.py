"""A row is known by its input, so its review and its votes outlive a change of the file around it."""

import pytest

from evals.analysis import next_pair, tallies
from evals.execution import execute
from evals.runs.rerun import plan_in_folder
from evals.runs.rescoring import review
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from evals.types.spec import Spec
from tests.evals.fakes import Scripted, context_of, notes_of
from tests.evals.test_stored_formats import stored


def run_on(path, rows, backend, sets=("a:top_k=2", "b:top_k=3"), **options):
    spec = Spec.of({"data": rows, "sets": list(sets)} | options)
    execute(plan_in_folder(spec, RunFolder(path)), context_of(path, backend))
    return StoredRun(RunFolder(path))


def corrected(run):
    return {case.column("n"): case.references for case in run.cases.values() if case.file_references is not None}


@pytest.mark.parametrize(
    ("column", "template"), [("question", None), ("frage", "{frage}"), ("text", "{question} {text}")]
)
def test_a_review_and_votes_survive_a_new_column_a_new_order_and_a_new_row(tmp_path, column, template):
    same = {"question": "Well?"} if column == "text" else {}
    rows = [same | {column: f"q{n}", "answer": "yes", "n": n} for n in range(6)]
    run = run_on(tmp_path, rows, Scripted(lambda task: task.key), template=template)
    review(context_of(tmp_path, None), "3", ["no"])
    for _ in range(4):
        run.folder.append(run.folder.votes_file, next_pair(run, "a", "b").model_copy(update={"winner": 0}))
    points = sorted(tallies(run)[0].points)

    changed = [row | {"source": "mail"} for row in [same | {column: "new", "answer": "yes", "n": 9}, *reversed(rows)]]
    run = run_on(tmp_path, changed, backend := Scripted(lambda task: task.key), template=template)
    assert corrected(run) == {2: ["no"]} and sorted(tallies(run)[0].points) == points and len(backend.asked) == 2
    assert corrected(run_on(tmp_path, changed, backend, template=f"{{source}}: {{{column}}}")) == {2: ["no"]}

    run = run_on(tmp_path, [row | {"answer": "maybe"} for row in rows], backend, template=template)
    assert not corrected(run) and any("0 of the review's 1 decision apply" in note for note in notes_of(run))


def test_a_review_and_votes_of_format_3_survive_too(tmp_path):
    path = stored("3-reviewed", tmp_path)
    before = StoredRun(RunFolder(path))
    assert before.means("contains").to_dict() == {"a": 1, "b": 0.25} and tallies(before)[0].points == [0, 0]
    rows = [{"question": f"q{n}", "answer": f"w{n}", "n": n} for n in reversed(range(4))]
    run = run_on(path, rows, backend := Scripted())
    assert corrected(run) == {1: ["w1", "v1"]} and tallies(run)[0].points == [0, 0] and not backend.asked


def test_a_tuning_of_format_3_resumes_and_knows_its_searched_rows(tmp_path):
    path = stored("3-tuned", tmp_path)
    before = StoredRun(RunFolder(path))
    assert len(before.set_named("tuned").chosen_on) == 4 and before.manifest.search == "recipe"
    rows = [{"text": f"t{n}", "label": ("red", "blue")[n % 2]} for n in range(8)]
    run = run_on(path, rows, backend := Scripted(), ["baseline"], tune={"budget": 3000})
    assert not backend.asked and run.tuning.winner == before.tuning.winner
