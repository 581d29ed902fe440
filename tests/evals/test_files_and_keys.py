"""No command overwrites a user's file, and none stores or shows a key."""

import pytest

import evals
from evals.store.folder import RunFolder
from handler_core import HandlerError
from tests.evals.fakes import write_rows
from tests.evals.mock_server import mock_server, question_of
from tests.evals.test_cli import cli

ROWS = [{"question": f"q{n}", "answer": f"a{n}", "said": f"a{n}"} for n in range(4)]
LOGGED = ["--set", "log:replies=said"]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def run(tmp_path):
    cli("run", write_rows(tmp_path / "data.jsonl", ROWS), *LOGGED, "--out", tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["html", "json", "md", "junit"])
def test_a_report_replaces_only_a_report_of_its_kind(run, tmp_path, kind):
    (tmp_path / "notes.md").write_text("# Notes\n\nMine.")
    (tmp_path / "link").symlink_to(run / "votes.jsonl")
    before = contents(tmp_path)
    for name in (
        "data.jsonl",
        "notes.md",
        "run/results.jsonl",
        "run/reviews.jsonl",
        "run/../run/manifest.json",
        "link",
    ):
        with pytest.raises(HandlerError, match=r"Choose another name|Move it"):
            cli("report", run, "--format", kind, "--out", tmp_path / name)
    assert contents(tmp_path) == before
    assert all(cli("report", run, "--format", kind, "--out", tmp_path / "out").exit_code == 0 for _ in range(2))


def test_a_markdown_report_that_someone_has_added_to_is_kept(run, tmp_path):
    cli("report", run, "--format", "md", "--out", file := tmp_path / "pull.md")
    file.write_text(text := file.read_text().replace("\n", "\nMy notes.\n", 1))
    with pytest.raises(HandlerError, match="Move it"):
        cli("report", run, "--format", "md", "--out", file)
    assert file.read_text() == text


def test_a_key_is_not_stored_from_a_reply_or_in_another_spelling(tmp_path, monkeypatch):
    monkeypatch.setenv("HANDLER_ENDPOINT_KEY", key := 'sk-"quince"/424242==')
    with mock_server(lambda body: (400, {"error": key}) if question_of(body) == "q0" else f"Bad key {key}") as server:
        evals.evaluate(ROWS, endpoint=server.url, out=tmp_path, progress=False)
    assert b"quince" not in b"".join(contents(tmp_path).values())


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--grid", 'system=Use "yes","no" only'], "part of the text"),
        (["--system", "A", "--common", "system=B"], "given twice"),
    ],
)
def test_no_text_is_split_or_dropped(tmp_path, flags, said):
    with pytest.raises(HandlerError, match=said):
        cli("run", write_rows(tmp_path / "data.jsonl", ROWS), *flags, "--out", tmp_path / "run")


def test_a_report_on_an_unknown_set_lists_the_sets(tmp_path):
    cli("run", write_rows(tmp_path / "a.jsonl", ROWS), *LOGGED, "--set", "b:replies=answer", "--out", tmp_path / "run")
    with pytest.raises(HandlerError, match="it has log, b"):
        cli("report", tmp_path / "run", "--set", "nope")


def test_a_dataset_does_not_become_part_of_the_store(run):
    with pytest.raises(HandlerError, match="belongs to the run"):
        cli("dataset", run, "--to", "sft", "--out", run / "votes.jsonl")


@pytest.mark.parametrize("name", ["results.csv", "reviews.jsonl", "spare.jsonl"])
def test_a_folder_with_a_file_of_a_name_that_we_write_is_refused(tmp_path, name):
    before = write_rows(tmp_path / name, ROWS).read_bytes()
    with pytest.raises(HandlerError, match="overwrite its input"):
        cli("run", tmp_path / name, *LOGGED, "--out", tmp_path)
    with pytest.raises(HandlerError, match="not a run folder"):
        evals.evaluate(ROWS, {"log": {"replies": "said"}}, out=tmp_path)
    assert (tmp_path / name).read_bytes() == before


def test_a_file_that_is_put_into_a_run_is_neither_overwritten_nor_deleted(run):
    (run / "results.csv").write_text("question,answer\na,b\n")
    with pytest.raises(HandlerError, match="not a file that this command wrote"):
        cli("report", run)
    (run / "results.csv").rename(run / "mine.csv")
    RunFolder(run).delete()
    assert [file.name for file in run.iterdir()] == ["mine.csv"]


def test_a_key_that_a_server_echoes_is_not_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("HANDLER_ENDPOINT_KEY", "sk-quince/42")

    def answer(body):
        status = {"q0": 400, "q1": 403, "q2": 504}.get(question_of(body))
        return (status, {"error": {"message": "x" * 260 + server.headers[-1]["Authorization"]}}) if status else "a"

    with mock_server(answer) as server:
        done = cli(
            "run", write_rows(tmp_path / "data.jsonl", ROWS), "--endpoint", server.url, "--out", tmp_path / "run"
        )
    assert cli("report", tmp_path / "run").exit_code == 0 and "quince" not in done.output
    stored = b"".join(contents(tmp_path).values())
    assert b"[key]" in stored and b"quince" not in stored


@pytest.mark.parametrize(
    "flags",
    [
        ["--set", "a:replies=said,endpoint=", "--endpoint", "http://127.0.0.1:9/v1?key=quince"],
        ["--grid", "endpoint=http://me:quince@127.0.0.1:9/v1"],
        [*LOGGED, "--judge", "http://127.0.0.1:9/v1#m?key=quince"],
    ],
)
def test_a_key_in_a_url_is_refused_unquoted(tmp_path, flags):
    with pytest.raises(HandlerError, match="HANDLER_ENDPOINT_KEY") as caught:
        cli("run", write_rows(tmp_path / "data.jsonl", ROWS), *flags, "--out", tmp_path / "run")
    assert "quince" not in str(caught.value) and not (tmp_path / "run").exists()
