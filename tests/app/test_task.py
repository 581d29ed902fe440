"""The Task tab, an export and the eval give one reply under one recipe."""

import json
import zipfile

import pytest
from gradio_client import Client
from playwright.sync_api import expect

import evals
from evals.export import ExportSpec, demo_profile
from evals.runs.stored import StoredRun
from evals.store.folder import RunFolder
from handler_core import EndpointHandler
from handler_core.core import Core
from handler_core.settings import Settings
from playground.transcript.display import percent
from tests.app.driver import Driver
from tests.evals.fakes import write_rows
from tests.evals.test_cli import cli
from tests.evals.test_floor import tickets
from tests.helpers import always_write, served
from tests.models import tiny_core

VALUES = {"system": "Be brief.", "template": "Q: {question}", "shots": [{"question": "Why?", "answer": "So."}]}
VALUES |= {"prefill": "A:", "regex": " [a-z]{6}", "max_new_tokens": 12}
ROWS = [{"topic": topic, "question": question, "answer": "a"} for topic, question in (("fox", "Who?"), ("red", "How?"))]


def evaluated(home, model, values, rows=ROWS):
    return evals.evaluate(rows, {"s": values}, model=model, out=home / "one", progress=False, scorers="exact").outputs


def with_profile(path, **fields):
    (path / "profile.json").write_text(json.dumps(fields))
    return tiny_core(profile=str(path / "profile.json"))


@pytest.mark.parametrize("mode", ["chat", "raw"])
def test_each_input_is_answered_alone_as_it_was_evaluated(tiny_dir, tmp_path, mode):
    values = VALUES | {"mode": mode, "template": "{topic}: {question}", "shots": [ROWS[0] | {"question": "Why?"}]}
    outputs = evaluated(tmp_path, tiny_dir, values)
    me = Driver(Core(Settings(model=str(tiny_dir), runs_dir=tmp_path, profile="code")), "eval")  # which samples
    me.show(run="one", section="export")
    me.click("Use in the playground")
    me.tab = "task"
    assert "the set s of the run one. On 2 rows of the data, it scored 0.000 (95% interval: 0.000 to" in me.text
    for row, output in zip(ROWS, outputs.itertuples(), strict=True):
        me.fill(topic=row["topic"], question=row["question"])
        me.press("Answer")
        assert f"A:{output.text} Confidence {percent(output.confidence)}" in me.text


@pytest.mark.parametrize("name", ["near", "no_llm"])
def test_a_set_that_needs_the_training_rows_answers_as_evaluated(tiny_dir, tmp_path, name):
    rows, sets = tickets(6, 1), {"near": {"shots": 2, "pick": "nearest", "constrain": True}}
    options = {"train": write_rows(tmp_path / "train.jsonl", tickets(60, 0)), "embedder": "ngrams", "progress": False}
    outputs = evals.evaluate(rows, sets, model=tiny_dir, out=tmp_path / "one", **options).outputs
    output = outputs[outputs["set"] == name].iloc[0]
    me = Driver(Core(Settings(model=str(tiny_dir), runs_dir=tmp_path)), "eval")
    me.show(run="one", section="export", chosen=name)
    me.click("Use in the playground")
    me.tab = "task"
    me.fill(input=rows[0]["text"])
    me.press("Answer")
    assert f"{output['text']} Confidence {percent(output['confidence'])}" in me.text and "ran on" not in me.text


@pytest.mark.parametrize(
    ("prefill", "written", "shown"),
    [
        ('{"a":', ' "<b>", "c": [{"d": 1}, {"d": null}]}</s>', "a <b> c d 1 null Confidence"),
        ("JSON:", '```json\n{"a": 1}\n```</s>', "a 1 Confidence"),
        ("", "<think>Hm.</think>See [1].</s>", "ReasoningHm. See [1]. Confidence"),
        ("", '{"a": 1}' + " the" * 60, "cut off at the token limit, so it has no confidence"),
    ],
)
def test_json_is_a_table_and_any_other_answer_stays_text(tmp_path, monkeypatch, prefill, written, shown):
    recipe = {"prefill": prefill, "mode": "chat"}
    core = with_profile(tmp_path, recipe=recipe, parameters={"max_new_tokens": 60}, abstain_below=0.9)
    always_write(core, written)
    monkeypatch.setattr(core, "confidence", lambda reply, prompt: 0.5)
    me = Driver(core, "task")
    me.press("Answer")
    assert "Type an input first" in me.text
    me.fill(input="one")
    me.press("Answer")
    assert shown in me.text and ("Have a person check" in me.text) == ("Confidence" in shown)


def test_an_export_from_a_space_does_not_carry_that_spaces_score(tiny_dir, tmp_path):
    (tmp_path / "profile.json").write_text(json.dumps({"demo": {"notes": ["It scored 1."]}}))
    evals.evaluate(ROWS, model=tiny_dir, profile=str(tmp_path / "profile.json"), out=tmp_path / "run", progress=False)
    spec = ExportSpec.of(StoredRun(RunFolder(tmp_path / "run")), None)
    assert "It scored 1." not in json.dumps([spec.profile, demo_profile(spec)])


def test_a_space_opens_on_its_task(visit, tiny_dir, tmp_path):
    output = evaluated(tmp_path, tiny_dir, VALUES).iloc[0]
    cli("export", tmp_path / "one", "--set", "s", "--to", "space", "--out", tmp_path / "space")
    assert 'api_name="/task"' in (tmp_path / "space/README.md").read_text()
    with served(Core(Settings(model=str(tiny_dir), profile=str(tmp_path / "space/profile.json")))) as url:
        me = visit(url, tab=None)
        assert me.ask(question="Who?") == output["text"]
        expect(me.tab).to_contain_text("On 2 rows of the data, it scored")
        expect(me.panel).to_be_hidden()
        me.reload()
        expect(me.tab.get_by_label("question")).to_have_value("Who?")
        found = Client(url, verbose=False).predict({"question": "Who?"}, api_name="/task")
        assert (found["text"], found["confidence"]) == (output["text"], pytest.approx(output["confidence"]))
        assert me.open("Chat").say("Who?") == output["text"]


def test_chat_exports_what_it_is_set_up_with(tiny_dir, tmp_path):
    wanted = evaluated(tmp_path, tiny_dir, VALUES)["text"][0]
    example = [{"role": "user", "content": "Q: Why?"}, {"role": "assistant", "content": "A: So."}]
    (tmp_path / "c.json").write_text(json.dumps(example))
    me = Driver(Core(Settings(model=str(tiny_dir))))
    me.upload(tmp_path / "c.json")
    me.set(**{"System prompt": "Be brief.", "Template for each message": "Q: {question}", "Start of every reply": "A:"})
    me.set(regex=VALUES["regex"], max_new_tokens=12, Message="Who?")
    me.press("Send")
    assert me.downloaded()[-1]["content"] == "A:" + wanted
    me.tab = "panel"
    me.press("Export")
    profile = zipfile.ZipFile(me.file).extract("profile.json", tmp_path)
    assert EndpointHandler(tiny_dir, profile=profile)({"inputs": "Who?"}) == [{"generated_text": wanted}]
