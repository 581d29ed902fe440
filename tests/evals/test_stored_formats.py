"""The releases of formats 1 and 2 wrote the stored folders. Never make them again: they stand for users' own."""

import json
import shutil
from pathlib import Path

import pytest

from evals import load_run
from evals.analysis import headline
from evals.analysis.verdicts import between
from evals.analysis.voting import tallies
from evals.datasets import BUILT_IN_SETS
from evals.runs.rerun import plan_in_folder
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from evals.types.spec import Spec
from tests.evals.fakes import Scripted, notes_of, questions, rescore, run_into, write_rows
from tests.evals.test_checkpoints import GENERAL
from tests.evals.test_cli import cli
from tests.evals.test_tuning import peaked, tuned

HERE = Path(__file__).parent


def stored(name, tmp_path):
    return Path(shutil.copytree(HERE / "stored" / name, tmp_path / "run"))


def lines(path):
    """The documented fields of each output."""
    names = ("case_id", "set", "repeat", "seed", "text", "finish_reason", "scores", "faults", "new_tokens", "key")
    rows = map(json.loads, (path / "results.jsonl").read_text().splitlines())
    return {row["set"] + row["case_id"]: {name: row[name] for name in names} for row in rows}


@pytest.fixture
def folder(tmp_path):
    return RunFolder(Path(shutil.copytree(HERE / "stored/1-plain", tmp_path / "run")))


def test_a_run_opens_whole_and_resumes_without_work(folder):
    results = StoredRun(folder)
    assert results.per_case("contains").to_dict("list") == {"greedy": [1, 1], "warm": [0, 0]}
    assert folder.votes()[0].winner == 0 and len(folder.spare_outputs()) == 2
    sets = "greedy:temperature=0", "warm:top_k=5,system=Hi", "old:top_k=9"
    run_into(folder.path, backend := Scripted(), questions(2), *sets)
    assert not backend.asked and len(tallies(StoredRun(folder))) == 1
    assert json.loads(folder.manifest_file.read_text())["format_version"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(f"stored/{path.name}" for path in (HERE / "stored").iterdir()))
def test_reading_rewrites_nothing(tmp_path, name):
    path = Path(shutil.copytree(HERE / name, tmp_path / "run"))
    assert json.loads(cli("report", path, "--format", "json").stdout)["state"]["ending"] is None
    assert cli("compare", path, "--min-score", 0).exit_code == 0 and StoredRun(RunFolder(path)).is_finished
    assert "checkpoints" in name or cli("export", path, "--out", tmp_path / "out").exit_code == 0
    assert len(load_run(path).outputs) == len((path / "results.jsonl").read_text().splitlines())
    assert {each.name: each.read_bytes() for each in path.iterdir()} == {
        each.name: each.read_bytes() for each in (HERE / name).iterdir()
    }


@pytest.mark.parametrize("name", ["1-tuned", "2-tuned"])
def test_a_tuning_resumes_without_work_to_the_same_conclusion(tmp_path, name):
    path = stored(name, tmp_path)
    conclusion = json.loads((path / "tuning.json").read_text())["conclusion"]
    resumed = tuned(path, backend := Scripted(peaked), 900, questions(8))
    assert headline(resumed) == conclusion and not backend.asked


def test_it_pairs_with_a_run_of_today(folder, tmp_path):
    cases = [case.model_copy(update={"columns": {"question": case.question}}) for case in questions(2)]
    newer = run_into(tmp_path / "new", Scripted(lambda task: "no"), cases, "greedy")
    assert between(StoredRun(folder), StoredRun(newer))[0].difference.mean == -1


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
    assert plan_in_folder(Spec.of(given), folder).spec.dtype == "bfloat16"
    assert plan_in_folder(Spec.of(given | {"dtype": "float32"}), folder).spec.dtype == "float32"


@pytest.mark.parametrize(
    ("name", "sets", "options"),
    [
        ("1-turns", ["a:temperature=0"], {"scorers": ["exact"]}),
        ("2-turns", ["a:temperature=0"], {"scorers": ["exact"]}),
        ("2-plain", ["greedy:temperature=0", "warm:temperature=1,system=Hi"], {}),
        ("2-judged", ["short:top_k=2", "long:top_k=3"], {"judge": "scripted"}),
        ("2-until-sure", ["s0:top_k=2", "s1:top_k=3"], {"until_sure": True}),
    ],
)
def test_each_kind_resumes_without_work_and_says_the_same(tmp_path, name, sets, options):
    path = stored(name, tmp_path)
    before, said = lines(path), load_run(path).to_dict()
    run_into(path, backend := Scripted(), RunFolder(path).cases(), *sets, **options)
    assert not backend.asked and lines(path) == before
    assert load_run(path).to_dict() | {"notes": said["notes"]} == said
    assert json.loads((path / "manifest.json").read_text())["format_version"] == 4


def test_texts_become_turns(tmp_path):
    turns = StoredRun(RunFolder(HERE / "stored/2-turns")).outputs[0].turns
    assert [(turn.reasoning, turn.answer) for turn in turns] == [("Counting.", "one"), ("", "two")]
    marked, opened = StoredRun(RunFolder(HERE / "stored/2-plain")).by_case["0"]
    assert (marked.text, marked.turns[0].reasoning, marked.turns[0].answer) == ("Hm.yes", "Hm.", "yes")
    assert opened.turns[0].is_unfinished and not opened.turns[0].answer
    rescore(folder := RunFolder(stored("2-plain", tmp_path)), ["exact"])
    assert StoredRun(folder).per_case("exact").mean().to_dict() == {"greedy": 1, "warm": 0}
    assert len(tallies(StoredRun(folder))) == 1 and not any("Scored by" in note for note in notes_of(StoredRun(folder)))


def test_checkpoints_resume_without_work(tmp_path, monkeypatch):
    monkeypatch.setitem(BUILT_IN_SETS, "general", write_rows(tmp_path / "general.jsonl", GENERAL))
    folder = RunFolder(stored("2-checkpoints", tmp_path))
    manifest, summary = folder.manifest(), load_run(folder.path).summary
    backend = Scripted(**vars(manifest.sets[0].info))
    sets = [f"{each.name}:adapter={each.name},max_new_tokens=4" for each in manifest.sets]
    run_into(folder.path, backend, folder.cases(), *sets, scorers=["label", "loss"], forgetting=True)
    columns = ["mean", "loss", "perplexity", "macro_f1", "general", "drift"]
    assert not backend.asked and load_run(folder.path).summary[columns].equals(summary[columns])
    assert summary["drift"].gt(0).tolist() == [False, True, True]


def test_an_old_run_that_was_stopped_is_not_done(tmp_path):
    folder = RunFolder(stored("2-checkpoints", tmp_path))
    manifest = json.loads(folder.manifest_file.read_text())
    manifest["sets"][-1]["checkpoint"] = None
    folder.manifest_file.write_text(json.dumps(manifest))
    assert StoredRun(folder).state.open_phases == ["forgetting"]
