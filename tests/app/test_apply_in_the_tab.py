"""Applying a run in a real browser."""

import re
import threading

import pandas as pd
import pytest
from playwright.sync_api import expect

from evals.backends.local import LocalBackend
from evals.context import StoppedError
from tests.evals.applying import evaluated
from tests.helpers import served


def test_upload_watch_stop_and_download(visit, core, tmp_path, monkeypatch):
    rows = [{"text": f"row {number}"} for number in range(6)]
    options = {"common": {"temperature": 0, "max_new_tokens": 4}}
    whole = evaluated(tmp_path / "whole", LocalBackend(core), rows, **options)
    evaluated(tmp_path / "runs" / "tested", LocalBackend(core), rows[:2], **options)
    generate, may_go_on = LocalBackend.generate, threading.Event()

    def one_until_stopped(backend, tasks, stop):
        yield from generate(backend, tasks if may_go_on.is_set() else tasks[:1], stop)
        if not may_go_on.is_set() and stop.wait(120):
            raise StoppedError

    def apply(text):
        file = {"name": "new.csv", "mimeType": "text/csv", "buffer": text.encode()}
        if (clear := me.tab.locator("#new-rows").get_by_label("Clear")).count():
            clear.click()
        me.tab.locator("#new-rows input[type=file]").set_input_files(file)
        expect(me.tab.locator("#new-rows")).to_contain_text(".csv")
        me.wait_for_answers()
        me.press("Apply")

    monkeypatch.setattr(LocalBackend, "generate", one_until_stopped)
    with served(core, runs_dir=tmp_path / "runs", max_web_outputs=6) as url:
        me = visit(url).open("Eval")
        me.view("Runs")
        me.tab.locator("[data-action=open]").first.click()
        me.press("Apply to new rows")
        me.select("Set", "a")
        status = me.tab.locator("#apply-status")
        apply("id,<b>body</b>\n1,one\n")
        expect(status).to_contain_text("<b>body</b>")
        apply("text\n" + "one\n" * 7)
        expect(status).to_contain_text("HANDLER_MAX_WEB_OUTPUTS")

        apply("id;text\n" + "".join(f"00{at};{row['text']}\n" for at, row in enumerate(rows)))
        expect(status).to_contain_text(re.compile("3 of 6 rows for a · 2 reused.*left"))
        status.get_by_role("button", name="Stop").click()
        expect(status).to_contain_text("Stopped.")
        me.wait_for_answers()
        may_go_on.set()
        me.tab.get_by_label("xlsx", exact=True).check()
        me.press("Apply")
        expect(status).to_contain_text("6 of 6 rows for a · 3 reused")
        with me.page.expect_download() as download:
            me.tab.locator("#answered a[download]").click()
        assert download.value.suggested_filename == "new-answered.xlsx"
        table = pd.read_excel(download.value.path(), dtype={"id": str})
    assert [*table["id"]] == [f"00{at}" for at in range(6)]
    assert [*table["confidence"]] == pytest.approx([output.confidence for output in whole.outputs], rel=1e-3, abs=0)
