"""The reports and gates that a CI job uses."""

import json
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from scipy import stats

from evals.types.cases import Case
from handler_core.errors import RequestError
from tests.evals.fakes import Scripted, run_into
from tests.evals.test_cli import cli
from tests.helpers import user


def rows(count):
    return [
        Case(id=str(n), messages=user(f"q{n}"), references=["yes"], columns={"question": f"q{n}", "half": n % 2})
        for n in range(count)
    ]


def passing(path, count, names=("old", "new"), **right):
    """Each set answers the first so many prompts rightly."""
    backend = Scripted(lambda task: "yes" if int(task.case_id) < task.parameters["top_k"] else "no")
    return run_into(
        path, backend, rows(count), *(f"{name}:top_k={n}" for name, n in zip(names, right.values(), strict=False))
    ).path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "old", "new", "flags", "code"),
    [
        (24, 22, 18, [], 0),
        (24, 22, 18, ["--margin", 0.05], 1),
        (24, 22, 21, ["--margin", 0.05], 1),  # within it, but not shown to be
        (1000, 900, 880, [], 1),
        (1000, 900, 880, ["--margin", 0.05], 0),
        (24, 22, 18, ["--min-score", 0.8], 1),
        (24, 12, 18, ["--min-score", 0.75], 0),
    ],
)
def test_gates(tmp_path, count, old, new, flags, code):
    assert cli("compare", passing(tmp_path / "both", count, old=old, new=new), *flags).exit_code == code
    apart = [passing(tmp_path / name, count, ["a"], a=right) for name, right in (("old", old), ("new", new))]
    assert cli("compare", *apart, *flags).exit_code == code


def test_a_minimum_needs_no_second_set_but_every_output(tmp_path):
    passing(tmp_path, 10, ["a"], a=9)
    assert cli("compare", tmp_path, "--min-score", 0.9).exit_code == 0
    results = tmp_path / "results.jsonl"
    results.write_text("".join(results.read_text().splitlines(keepends=True)[:5]))
    assert cli("compare", tmp_path, "--min-score", 0.9).exit_code == 1


@pytest.mark.parametrize("changed", [{"template": "t"}, {"template": ""}], ids=["a chat model", "a base model"])
def test_two_runs_of_one_file_pair_under_any_recipe(tmp_path, changed):
    run_into(tmp_path / "old", Scripted(lambda task: "yes"), rows(9), "a:template=Q: {question}")
    run_into(tmp_path / "new", Scripted(lambda task: "no", **changed), rows(9), "a:template={question}?,system=Hi")
    assert "on 9 prompts" in cli("compare", tmp_path / "old", tmp_path / "new").stdout


def test_the_first_named_set_is_the_baseline_also_in_a_folder_with_earlier_ones(tmp_path):
    backend = Scripted(lambda task: "yes" if int(task.case_id) < task.parameters["top_k"] else "no")
    for sets in (["v1:top_k=2", "v2:top_k=60"], ["v2:top_k=60", "v3:top_k=30"], ["v4:top_k=59"]):
        run_into(tmp_path, backend, rows(60), *sets, keep_other_sets=True)
    done = cli("compare", tmp_path, "--set", "v3", "--margin", 0.05)
    assert done.exit_code == 1 and "v3 is worse than v2" in done.stdout
    assert "The baseline is v2" in cli("report", tmp_path, "--format", "md").stdout


def test_what_two_runs_do_not_share_is_said_and_still_gated(tmp_path):
    old, new = passing(tmp_path / "old", 4, ["a"], a=4), passing(tmp_path / "new", 60, ["a", "b"], a=60, b=2)
    done = cli("compare", old, new, "--min-score", 0.8)
    assert done.exit_code == 1 and "b misses 0.8" in done.stdout
    assert "Only 4 of the 60 prompts" in done.stderr and "no set of that name: b" in done.stderr
    for folder, pattern in ((old, "^yes$"), (new, "y")):
        cli("rescore", folder, "--scorer", f"regex:{pattern}")
    with pytest.raises(RequestError, match="Rescore one of them"):
        cli("compare", old, new)


def test_formats_and_slices(tmp_path):
    passing(tmp_path, 40, ["old", "<n|ew>\x07"], old=35, new=15)

    def printed(kind):
        return cli("report", tmp_path, "--format", kind, "--by", "Half").stdout

    found = json.loads(printed("json"))
    assert (found["recommended"], found["verdicts"][0]["outcome"]) == ("old", "worse")
    odd = found["slices"]["1"]["summary"]["old"]
    assert (odd["low"], odd["high"]) == pytest.approx(tuple(stats.binomtest(17, 20).proportion_ci(method="wilson")))
    page = MarkdownIt().enable("table").render(printed("md"))
    assert page.count("<table>") == 3 and "<td>&lt;n|ew&gt;</td>" in page
    suites = ElementTree.fromstring(printed("junit"))
    assert [suite.get("failures") for suite in suites] == ["1"] * 3 and not (tmp_path / "report.html").exists()
    assert (
        "Half: 1" in cli("report", tmp_path, "--by", "Half").stdout
        and "Half: 1" in (tmp_path / "report.html").read_text()
    )
    with pytest.raises(RequestError, match="It has question, half"):
        cli("report", tmp_path, "--by", "topic")
