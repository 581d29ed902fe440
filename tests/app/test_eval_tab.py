"""The Eval tab in a real browser."""

import json
import re
import zipfile

from playwright.sync_api import expect

from tests.helpers import assert_drained, served
from tests.models import SMOL, real_reply, tiny_core

ROWS = "Question;Answer;max_new_tokens\r\n" + "".join(f"What is {n} + {n}?;{2 * n};10\r\n" for n in range(2, 6))


def upload(me, text, name="sums.csv"):
    me.tab.locator("input[type=file]").first.set_input_files(
        {"name": name, "mimeType": "text/plain", "buffer": text.encode()}
    )


def status(me):
    return me.tab.locator("#eval-status")


def test_from_a_spreadsheet_to_a_verdict_and_back_to_the_playground(visit, smol):
    with served(smol) as url:
        me = visit(url).open("Eval")
        upload(me, ROWS)
        expect(me.tab).to_contain_text("4 prompts from sums.csv. Scored by number")
        me.set(temperature=1.5, max_new_tokens=9)
        me.press("Add the panel's values as a set")
        expect(me.tab.locator("#sets")).to_contain_text("max_new_tokens=9, temperature=1.5")
        me.press("Run")
        expect(status(me)).to_contain_text("Done: 12 of 12")
        expect(me.tab.locator(".verdict")).to_have_count(2)
        expect(me.tab.locator(".plot circle")).to_have_count(3)

        outputs = [
            json.loads(line)
            for line in (me.unfold("Download and export") or me.download("results.jsonl")).read_text().splitlines()
        ]
        assert outputs[0]["text"] == real_reply(SMOL, [{"role": "user", "content": "What is 2 + 2?"}], 10)
        differing = sum(len({each["scores"]["number"] for each in outputs[at : at + 3]}) > 1 for at in range(0, 12, 3))
        me.tab.get_by_label("disagreements").check()
        expect(me.tab.locator("#matrix [data-case]")).to_have_count(differing)
        me.tab.get_by_label("all", exact=True).check()
        me.tab.locator("#matrix [data-case='1']").click()
        expect(me.tab.locator("#case section .text")).to_have_text([each["text"] for each in outputs[:3]])
        expect(me.tab.locator("#case mark").first).to_be_visible()
        assert "<svg" in me.download("report.html").read_text()
        with zipfile.ZipFile(me.download("Export")) as exported:
            assert {"handler.py", "profile.json", "handler_core/core.py"} <= set(exported.namelist())

        me.unfold("Vote blind")
        me.press("Show a pair")
        expect(me.tab.locator("#pair section")).to_have_count(2)
        preferred = me.tab.locator("#pair section .text").last.text_content()
        me.press("B is better")
        expect(me.tab.locator("#pair")).to_contain_text("in 1 blind vote")
        assert json.loads(me.download("preferences.jsonl").read_text())["chosen"][0]["content"] == preferred

        me.press("Open in the playground")
        expect(me.field("Message")).to_have_value("What is 2 + 2?")
        me.open("Chat")
        assert me.write("Send") == outputs[2]["text"]
        me.press("Add to the eval")
        expect(me.open("Eval").tab).to_contain_text("5 prompts from sums.csv")


def test_stop_keeps_what_is_done_and_visitors_see_only_their_own_runs(visit):
    core = tiny_core(batch_size=2)
    with served(core, public=True) as url:
        me = visit(url).open("Eval")
        upload(me, '{"prompt": "a"}\n{"prompt": 5}\n', "bad.jsonl")
        expect(me.tab.locator(".notice.error")).to_contain_text("line 2")
        me.press("Clear the prompts")
        expect(me.tab.locator(".notice.error")).to_have_count(0)
        upload(me, "".join(f"quince {n}\n" for n in range(2000)), "many.txt")
        expect(me.tab).to_contain_text("2,000 prompts")
        me.press("Run")
        expect(me.tab.locator("#matrix .score").first).to_be_visible()
        me.press("Stop")
        expect(status(me)).to_contain_text("Stopped at")
        assert_drained(core)
        done = re.search(r"Stopped at (\d+)", status(me).inner_text())[1]
        me.press("next")
        expect(me.tab.locator("#matrix")).to_contain_text("page 2 of 134")

        other = visit(url).open("Eval")
        other.field("Open a run").fill(me.field("Open a run").input_value())
        other.field("Open a run").press("Enter")
        expect(status(other)).to_contain_text("no such run")
        assert "quince" not in other.page.content()

        me.page.reload()
        me.open("Eval").choose("Open a run", "many-")
        expect(me.tab).to_contain_text(f"{done} of 4,000 outputs are done")
        me.press("Run")
        expect(status(me)).to_contain_text(f"{done} reused")
        me.page.close()
        assert_drained(core)


def test_tune_and_export_of_the_panel(visit):
    with served(tiny_core()) as url:
        me = visit(url).open("Eval")
        me.press("Use the example set")
        expect(me.tab).to_contain_text("24 prompts")
        me.unfold("What Tune searches")
        me.set(Budget=6000, temperature=0.3)
        me.press("Tune")
        expect(status(me)).to_contain_text("Nothing beat the baseline")
        expect(me.tab.locator(".summary")).to_contain_text("tuned")
        me.unfold("Download and export")
        me.choose("Parameters to ship", "the panel's values")
        me.tab.get_by_label("generation-config").check()
        assert json.loads(me.download("Export").read_text())["temperature"] == 0.3
