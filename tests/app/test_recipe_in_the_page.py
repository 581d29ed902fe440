"""The page, an export and the eval give one reply under one recipe."""

import json
import zipfile

from playwright.sync_api import expect

import evals
from handler_core import EndpointHandler
from handler_core.core import Core
from handler_core.settings import Settings
from tests.helpers import served

VALUES = {"system": "Be brief.", "template": "Q: {question}", "shots": [{"question": "Why?", "answer": "So."}]}
VALUES |= {"prefill": "A:", "regex": " [a-z]{6}", "max_new_tokens": 12}


def test_chat_its_export_and_a_space_answer_as_evaluated(visit, tiny_dir, tmp_path):
    run = evals.evaluate(
        [{"question": "Who?"}], {"s": VALUES}, model=tiny_dir, out=tmp_path / "runs/one", progress=False
    )
    wanted = run.outputs["text"][0]
    with served(Core(Settings(model=str(tiny_dir))), runs_dir=tmp_path / "runs") as url:
        me = visit(url).open("Eval")
        me.view("Runs")
        me.tab.locator("[data-action=open]").first.click()
        me.press("Use and export")
        me.press("Use in the playground")
        me.tab = me.page.locator("#chat")
        expect(me.field("Start of every reply")).to_have_value("A:")
        assert me.say("Who?") == "A:" + wanted
        me.unfold("Export these values")
        me.tab = me.panel
        profile = zipfile.ZipFile(me.download("Export")).extract("profile.json", tmp_path)
    assert EndpointHandler(tiny_dir, profile=profile)({"inputs": "Who?"}) == [{"generated_text": wanted}]
    assert len(json.loads((tmp_path / "profile.json").read_text())["recipe"]["examples"]) == 1

    with served(Core(Settings(model=str(tiny_dir), profile=profile))) as url:
        assert visit(url).say("Who?") == wanted
