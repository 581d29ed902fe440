"""JSON records are scored field by field, and a margin asks whether a set can replace the baseline."""

import csv
import io
import json
import re

import pytest

import evals
from evals.analysis import analyze
from evals.reports import html
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from handler_core.wording import as_key
from tests.evals.fakes import Scripted, run_into
from tests.evals.test_cli import cli
from tests.evals.test_mapping import plan, run

ISSUES = ["late", "damaged", "missing"]


def record(n):
    return {
        "order_id": f"A{n}",
        "issue": ISSUES[n % 3],
        "refund_amount": n + 0.5 if n % 2 else None,
        "urgent": n % 4 == 0,
    }


def rows(count=84, **changes):
    """Each change names a column of logged replies, and gives the fields that are wrong in row n."""
    return [
        {"prompt": f"mail {n}", "lang": "de" if n % 7 == 6 else "en", "expected": record(n)}
        | {name: json.dumps(record(n) | (change(n) or {})) for name, change in changes.items()}
        for n in range(count)
    ]


def compared(path, count=84, **changes):
    run(path, None, rows(count, **changes), sets={name: {"replies": name} for name in changes})
    return StoredRun(RunFolder(path))


def said(report, kind):
    return " ".join(note.text for note in report.notes_of(kind))


def test_the_record_decides_and_each_field_is_a_score(tmp_path):
    def change(n):
        return (
            {"issue": "damaged"}
            if n in (0, 2, 3, 5)
            else {"refund_amount": {1: None, 7: 9.5, 8: 1}[n]}
            if n in (1, 7, 8)
            else {}
        )

    report = analyze(stored := compared(tmp_path, lora=change))
    assert report.score == "json_record" and stored.means("json_record")["lora"] == pytest.approx(77 / 84)
    assert stored.means("json_fields.issue")["lora"] == pytest.approx(80 / 84)
    assert "all 4 errors of `issue` answered damaged" in said(report, "pattern")
    outputs = evals.load_run(tmp_path).outputs
    assert outputs["json_fields.refund_amount"].sum() == 81 and outputs["lang"].eq("de").sum() == 12
    assert stored.by_case["1"][0].reasons["json_record"] == 'issue is "damaged", expected "late"'
    tables = {breakdown.title: breakdown.table for breakdown in report.breakdowns}
    assert next(table for title, table in tables.items() if "issue" in title).loc["late", "damaged"] == 2
    assert cli("compare", tmp_path, "--score", "json_fields.urgent", "--min-score", 1).exit_code == 0
    assert cli("compare", tmp_path, "--score", "json_fields.issue", "--min-score", 1).exit_code == 1
    by_issue = evals.load_run(tmp_path).by("expected.issue")
    assert by_issue.loc[("late", "lora"), "json_fields.issue"] == pytest.approx(26 / 28)
    cli("report", tmp_path)
    assert "lang" in next(csv.reader(io.StringIO((tmp_path / "results.csv").read_text("utf-8-sig"))))


def test_a_field_that_got_worse_fails_compare_although_the_mean_holds(tmp_path):
    def hosted(n):
        return {"urgent": False} if n == 0 else {"order_id": "?"} if n % 8 == 1 else {}

    compared(tmp_path, hosted=hosted, lora=lambda n: {"urgent": False} if n % 4 == 0 and n < 40 else {})
    result = cli("compare", tmp_path)
    assert result.exit_code == 1 and "urgent" in result.output and "regression" in result.output


@pytest.mark.parametrize(
    ("count", "wrong", "outcome", "words"),
    [
        (400, 0, "better", "better"),
        (400, 41, "good_enough", "good enough"),
        (400, 120, "worse", "worse"),
        (40, 42, "open", "yet"),
    ],
)
def test_a_margin_gives_one_of_four_headlines(tmp_path, count, wrong, outcome, words):
    def failing(last):
        return lambda n: {"order_id": "?"} if n * 400 / count < last else {}

    report = analyze(compared(tmp_path, count, hosted=failing(40), lora=failing(wrong)), margin=0.05)
    assert report.recommendation.outcome == outcome and words in report.sentence.lower()


def test_the_headline_names_a_slice_for_which_it_does_not_hold(tmp_path):
    def lora(n):
        return {"order_id": "?"} if n % 14 == 6 else {}

    stored = compared(tmp_path, 420, hosted=lambda n: {"order_id": "?"} if n % 7 < 2 and n % 2 else {}, lora=lora)
    report = analyze(stored, margin=0.05, title="Mails <b>")
    assert "lang = de" in report.sentence and "all 30 wrong records have lang = de" in said(report, "pattern")
    brief = re.search(r'(?s)<div class="results brief">.*?</section>', page := html.page(report, stored, as_key))[0]
    assert "Mails &lt;b&gt;" in page and "Holm" not in brief and not re.search(r"\d\.\d{5}", brief)


def test_several_columns_make_a_record(tmp_path):
    (file := tmp_path / "a.csv").write_text("mail;order;refund;urgent\nfirst;007;12,5;TRUE\nsecond;A8;;false\n")
    made = plan(file, prompt_field="mail", reference_field=["order", "refund", "urgent"])
    assert [json.loads(case.references[0]) for case in made.cases] == [
        {"order": "007", "refund": 12.5, "urgent": True},
        {"order": "A8", "refund": None, "urgent": False},
    ]


def test_constrain_holds_a_field_to_its_few_values():
    properties = plan(rows(), constrain=True).sets[0].constraint["json_schema"]["properties"]
    assert sorted(properties["issue"]["enum"]) == sorted(ISSUES) and "enum" not in properties["order_id"]
    copied = [{"prompt": f"{n} to {city}", "expected": {"city": city}} for n in range(9) for city in ("Bern", "Oslo")]
    assert plan(copied, constrain=True).sets[0].constraint["json_schema"]["properties"] == {"city": {"type": "string"}}


def test_logged_replies_are_advised_as_a_set():
    notes = plan(rows(gpt=lambda n: {"order_id": "?"} if n < 5 else {})).notes
    assert [note.kind for note in notes if note.is_finding] == ["logged_replies"]


def test_two_weeks_pair_by_input_and_are_scored_by_the_corrected_labels(tmp_path):
    def week(name, count, mislabelled):
        data = [{"prompt": f"mail {n}", "expected": record(n + (n < mislabelled))} for n in range(count)][::-1]
        run(tmp_path / name, lambda task: json.dumps(record(int(task.prompt.messages[-1]["content"].split()[1]))), data)
        return tmp_path / name

    result = cli("compare", week("old", 60, 3), week("new", 80, 0), "--margin", 0.05)
    assert result.exit_code == 0 and "3 rows have another reference" in " ".join(result.output.split())


def test_a_gate_shows_the_interval_that_it_goes_by(tmp_path):
    compared(tmp_path, 120, old=lambda n: {"order_id": "?"} if n < 2 else {}, new=lambda n: {})
    output = " ".join(cli("compare", tmp_path, "--margin", 0.002).output.split())
    assert re.search(r"-(0\.\d+) to", output)[1] == re.search(r"up to (0\.\d+) worse", output)[1]


def test_a_wrong_field_of_a_reference_is_suspect_and_a_miscopied_one_is_not(tmp_path):
    class Sure(Scripted):
        def generate(self, tasks, stop):
            for task, generated in super().generate(tasks, stop):
                yield task, generated.model_copy(update={"confidence": 0.99})

    def write(task):
        return json.dumps(record(n := int(task.case_id) - 1) | ({"order_id": "B2"} if n == 9 else {}))

    data = [{"prompt": f"About order A{n}", "expected": record(n)} for n in range(30)]
    data[3]["expected"]["issue"] = "missing"
    (suspect,) = analyze(StoredRun(run_into(tmp_path, Sure(write), plan(data).cases, "a"))).suspects
    assert (suspect.case_id, json.loads(suspect.answer)) == ("4", record(3))
