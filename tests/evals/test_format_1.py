"""The stored folders were written by the first release, and must never be made again: they stand for users' own."""

import json
import shutil
from pathlib import Path

import pytest

from evals import load_run
from evals.analysis.results import Results
from evals.analysis.verdicts import between
from evals.analysis.voting import tallies
from evals.execution import plan_for_folder
from evals.store.folder import RunFolder
from evals.types.spec import Spec
from tests.evals.fakes import Scripted, questions, run_into
from tests.evals.test_cli import cli
from tests.evals.test_tuning import peaked, tuned

HERE = Path(__file__).parent


@pytest.fixture
def folder(tmp_path):
    return RunFolder(Path(shutil.copytree(HERE / "stored/1-plain", tmp_path / "run")))


def test_a_run_opens_whole_and_resumes_without_work(folder):
    results = Results(folder)
    assert results.per_case("contains").to_dict("list") == {"greedy": [1, 1], "warm": [0, 0]}
    assert folder.votes()[0].winner == 0 and len(folder.spare_outputs()) == 2
    sets = "greedy:temperature=0", "warm:top_k=5,system=Hi", "old:top_k=9"
    run_into(folder.path, backend := Scripted(), questions(2), *sets)
    assert not backend.asked and len(tallies(Results(folder))) == 1
    assert json.loads(folder.manifest_file.read_text())["format_version"] == 2


@pytest.mark.parametrize("name", ["stored/1-plain", "stored/1-tuned"])
def test_reading_rewrites_nothing(tmp_path, name):
    path = Path(shutil.copytree(HERE / name, tmp_path / "run"))
    for command in (
        ["report", path, "--format", "json"],
        ["compare", path],
        ["export", path, "--out", tmp_path / "out"],
    ):
        assert cli(*command).exit_code == 0
    assert len(load_run(path).outputs) == len((path / "results.jsonl").read_text().splitlines())
    assert {each.name: each.read_bytes() for each in path.iterdir()} == {
        each.name: each.read_bytes() for each in (HERE / name).iterdir()
    }


def test_a_tuning_resumes_without_work_to_the_same_conclusion(tmp_path):
    path = Path(shutil.copytree(HERE / "stored/1-tuned", tmp_path / "run"))
    conclusion = json.loads((path / "tuning.json").read_text())["conclusion"]
    assert str(tuned(path, backend := Scripted(peaked), 900, questions(8))) == conclusion and not backend.asked


def test_it_pairs_with_a_run_of_today(folder, tmp_path):
    cases = [case.model_copy(update={"columns": {"question": case.question}}) for case in questions(2)]
    newer = run_into(tmp_path / "new", Scripted(lambda task: "no"), cases, "greedy")
    assert between(Results(folder), Results(newer))[0].difference.mean == -1


def test_a_pattern_that_it_did_not_keep_is_asked_for(folder):
    manifest = json.loads(folder.manifest_file.read_text()) | {"scorers": ["regex", "clean"], "notes": []}
    folder.manifest_file.write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="give its pattern"):
        cli("rescore", folder.path)


def test_a_run_resumes_in_the_dtype_that_it_recorded(folder):
    manifest = json.loads(folder.manifest_file.read_text())
    manifest["model"]["dtype"] = "bfloat16"
    folder.manifest_file.write_text(json.dumps(manifest))
    given = {"data": "example", "model": manifest["model"]["model"]}
    assert plan_for_folder(Spec.of(given), folder).spec.dtype == "bfloat16"
    assert plan_for_folder(Spec.of(given | {"dtype": "float32"}), folder).spec.dtype == "float32"
