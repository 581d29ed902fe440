"""The Eval tab in a real browser."""

import csv
import json
import re
import zipfile

from playwright.sync_api import expect

from evals import load_run
from evals.datasets import BUILT_IN_SETS
from evals.store.folder import RunFolder
from evals.store.trainer_folder import with_checkpoints
from handler_core.core import Core
from handler_core.settings import Settings
from tests.app.test_nothing_is_lost import port_of
from tests.evals.fakes import Scripted, questions, run_into, write_rows
from tests.evals.test_checkpoints import GENERAL, checkpoint
from tests.helpers import assert_drained, served, user, wait_until
from tests.models import SMOL, real_reply, save_adapter, tiny_core

ROWS = "Question;Answer;max_new_tokens;kind\r\n" + "".join(
    f"What is {n} + {n}?;{2 * n};10;k{n % 2}\r\n" for n in range(2, 8)
)


def run(me, name):
    me.press("Run")
    expect(me.tab.locator("#conclusion h2")).to_have_text(name)
    expect(me.tab.locator(".recommendation")).not_to_contain_text("not finished")
    expect(me.tab.locator("#eval-status progress")).to_have_count(0)


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_from_a_spreadsheet_to_a_recommendation_and_back_to_the_playground(visit, smol):
    with served(smol) as url:
        me = visit(url)
        me.set(temperature=1.5, max_new_tokens=9)
        me.open("Eval").upload(ROWS)
        expect(me.panel).to_be_hidden()
        expect(me.tab.locator("#preview")).to_contain_text(
            re.compile("6 prompts from sums.csv.*Question → prompt", re.DOTALL)
        )
        me.cell(0, "system").fill("Be brief.")
        me.cell(0, "template").fill("Sum: {question}")
        expect(me.tab.locator("#preview .words")).to_contain_text(
            "Be brief.<|im_end|>\n<|im_start|>user\nSum: What is 2"
        )
        me.press("Add the playground's parameters as a set")
        expect(me.cell(3, "parameters")).to_have_value("max_new_tokens=9, temperature=1.5")
        expect(me.tab.locator("#size")).to_contain_text("18 outputs")
        run(me, "sums")
        expect(me.tab.locator(".plot circle")).to_have_count(3)

        outputs = lines(me.download("results.jsonl"))
        conversation = [{"role": "system", "content": "Be brief."}, *user("Sum: What is 2 + 2?")]
        assert outputs[0]["text"] == real_reply(SMOL, conversation, 10)
        expect(me.tab.locator("[data-case='1'] .cell .text")).to_have_text([each["text"] for each in outputs[:3]])
        me.press("Use and export")
        with zipfile.ZipFile(me.download("Export")) as exported:
            assert {"handler.py", "profile.json", "handler_core/core.py"} <= set(exported.namelist())
        me.select("Set", "greedy")
        me.press("Save as preset")
        expect(me.tab.locator("#section-message")).to_contain_text("“sums: greedy”")
        me.press("Use in the playground")
        assert me.ask(question="What is 2 + 2?") == outputs[0]["text"]

        me.open("Eval").press("Replies")
        me.tab.get_by_role("button", name="Compare in full").first.click()
        me.press("Open in the playground")
        expect(me.field("Message")).to_have_value("Sum: What is 2 + 2?")
        assert me.open("Chat").write("Send") == outputs[2]["text"]
        me.write("Retry")
        expect(me.tab.locator(".assistant .figures")).not_to_contain_text(f"seed {outputs[2]['seed']}")
        me.press("Add to the eval")
        me.open("Eval").view("New run")
        me.cell(0, "template").fill("")
        expect(me.tab).to_contain_text("7 prompts from sums.csv")


def test_nothing_overwrites_a_run_and_a_new_one_reuses_its_outputs(visit, core, tmp_path):
    with served(core, runs_dir=tmp_path) as url:
        me = visit(url).open("Eval")
        me.upload(ROWS)
        me.cell(0, "system").fill("first")
        me.unfold("More options")
        me.set(Repeats=2)
        expect(me.tab.locator("#size")).to_contain_text("24 outputs")
        run(me, "sums")
        first = (tmp_path / "sums" / "results.jsonl").read_bytes()
        me.view("New run")
        me.unfold("More about reading the file")
        me.set(**{"Only the first N prompts": 2})
        me.view("Results")
        me.press("Edit and run again")
        expect(me.field("Only the first N prompts")).to_have_value("")
        me.tab.locator(".set").nth(1).get_by_role("button", name="Duplicate").click()
        steps = core.engine.counters.steps
        run(me, "sums-2")
        assert len(load_run(tmp_path / "sums-2").outputs) == 36 and core.engine.counters.steps == steps

        me.press("Edit and run again")
        expect(me.tab.locator("#form-message")).to_contain_text("sums-2 stays")
        me.cell(0, "system").fill("second")
        me.cell(0, "mode").select_option("raw")
        me.choose("Scorers", "chrf")
        expect(me.tab.locator("#preview")).to_contain_text("Scored by chrf")
        expect(me.tab.locator("#preview .words")).to_have_text("<s>second\n\nWhat is 2 + 2?")
        me.upload("问题,x\na,b\n", "other.csv")
        expect(me.tab.locator("#preview .error")).to_contain_text("问题")
        me.choose("Prompt column", "问题")
        me.choose("Reference column", "x")
        me.set(Repeats=0)
        me.press("Run")
        expect(me.tab.locator("#form-problem")).to_contain_text("Repeats: ")
        me.set(Repeats=1)
        run(me, "other")
        assert (tmp_path / "sums" / "results.jsonl").read_bytes() == first

        me.view("Runs")
        me.page.on("dialog", lambda dialog: dialog.accept("kept 问题"))
        me.tab.locator("[data-name='sums']").get_by_role("button", name="Rename").click()
        me.tab.locator("[data-name='other']").get_by_role("button", name="Delete").click()
        expect(me.tab.locator(".runs h4")).to_have_text(["sums-2", "kept 问题"])
        assert sorted(each.name for each in tmp_path.iterdir()) == ["kept 问题", "sums-2"]


def test_typed_sets_and_added_exchanges_outlive_a_reload_an_edit_and_a_rename(visit, core, tmp_path):
    with served(core, runs_dir=tmp_path) as url:
        me = visit(url).open("Eval")
        me.upload(ROWS)
        me.cell(1, "parameters").fill("stop=END\ntemperature=0")
        me.cell(2, "system").fill("Be brief.")
        me.page.wait_for_function("handlerLab.saved('Eval sets')?.includes('Be brief.')")
        me.cell(2, "system").dispatch_event("input")  # one that changes nothing is followed by no save of the whole
        me.reload()
        expect(me.cell(2, "system")).to_have_value("Be brief.")
        run(me, "sums")
        assert RunFolder(tmp_path / "sums").manifest().sets[0].parameters == {"stop": ["END"], "temperature": 0}

        me.open("Chat").set(max_new_tokens=2)
        me.say("one more")
        me.press("Add to the eval")
        expect(me.page.get_by_text("1 so far")).to_be_visible()
        me.open("Eval").press("Edit and run again")
        expect(me.tab.locator("#form-message")).to_contain_text("sums stays")
        me.view("Runs")
        me.page.on("dialog", lambda dialog: dialog.accept("renamed"))
        me.press("Rename")
        expect(me.tab.locator(".runs h4")).to_have_text(["renamed"])
        me.view("New run")
        run(me, "sums")
        assert len(load_run(tmp_path / "sums").outputs) == 14


def test_filters_downloads_and_votes_follow_the_screen_even_after_a_restart(visit, tmp_path):
    cases = [case.model_copy(update={"columns": {"kind": f"k{int(case.id) % 2}"}}) for case in questions(40)]
    fails = {2: range(0), 3: range(12), 4: range(30, 40)}
    backend = Scripted(
        lambda task: f"{'no' if int(task.case_id) in fails[task.parameters['top_k']] else 'yes'} {task.key}"
    )
    folder = run_into(
        tmp_path / "old", backend, cases, "a:top_k=2", "b:top_k=3", "c:top_k=4", scorers=["contains", "f1"]
    )
    with served(tiny_core(), runs_dir=tmp_path) as url:
        me = visit(url).open("Eval")
        me.view("Runs")
        me.press("old")
        me.press("Next")
        expect(me.tab.locator("#section")).to_contain_text("page 2 of 3")
        me.select("Baseline", "c")
        me.select("Score", "f1")
        me.select("Slice by", "kind")
        expect(me.tab.locator("#section")).to_contain_text("kind: k1")
        me.press("Replies")
        me.select("Slice", "k1")
        me.select("Show", "worse")
        me.field("Search").fill("Q1")
        expect(me.tab.locator(".matrix > article")).to_have_count(2)
    with served(tiny_core(), runs_dir=tmp_path, port=port_of(url)):
        me.reload()
        expect(me.tab.locator(".matrix > article")).to_have_count(2)
        with me.download("results.csv").open(encoding="utf-8-sig") as file:
            assert {row["case_id"] for row in csv.DictReader(file)} == {"1", "11"}
        assert re.search(
            r"a is better than c\.</b><small>f1 .*kind: k1", me.download("report.html").read_text(), re.DOTALL
        )
        me.press("Votes")
        me.press("preferences.jsonl")
        expect(me.tab.locator("#section-message")).to_contain_text("No vote")

        me.select("Vote blind: compare the baseline with", "a")
        shown = me.tab.locator("#pair section .text")
        expect(shown).to_have_count(2)
        other = shown.all_text_contents()
        me.select("Vote blind: compare the baseline with", "b")
        expect(shown).not_to_have_text(other)
        preferred = shown.last.text_content()
        me.tab.get_by_role("button", name="B is better").evaluate(
            "b => { b.click(); setTimeout(() => b.click(), 250) }"
        )
        expect(me.tab.locator("#pair")).to_contain_text("in 1 blind vote")
        assert [row["chosen"][0]["content"] for row in lines(me.download("preferences.jsonl"))] == [preferred]
        assert [{*vote.sets} for vote in folder.votes()] == [{"b", "c"}]
        me.select("Vote blind: compare the baseline with", "a")
        expect(shown).to_have_text(other)
        expect(me.tab.get_by_role("button", name="Undo the last vote")).to_have_count(0)
        me.select("Vote blind: compare the baseline with", "b")
        me.press("Undo the last vote")
        expect(shown.last).to_have_text(preferred)
        assert not folder.votes()


def test_a_run_goes_on_without_its_page_and_visitors_see_only_their_own(visit):
    core = tiny_core(batch_size=2)
    with served(core, public=True) as url:
        me = visit(url).open("Eval")
        me.upload('{"prompt": "a"}\n{"prompt": 5}\n', "bad.jsonl")
        expect(me.tab.locator(".notice.error")).to_contain_text(re.compile("line 2.*“Skip rows", re.DOTALL))
        me.upload("".join(f"quince {n}\n" for n in range(2000)), "many.txt")
        expect(me.tab).to_contain_text("2,000 prompts")
        me.press("Run")
        expect(me.tab.locator("#eval-status progress")).to_be_visible()
        me.page.close()
        steps = core.engine.counters.steps
        me = visit(url, beside=me).open("Eval")
        wait_until(lambda: core.engine.counters.steps > steps + 50)
        me.view("Runs")
        expect(me.tab.locator(".runs progress")).to_be_visible()
        me.press("Stop")
        expect(me.tab.locator(".runs .state")).to_have_text("Stopped")
        assert_drained(core)
        done = re.search(r"(\d+) of 4,000", me.tab.locator(".runs").inner_text())[1]

        other = visit(url).open("Eval")
        other.view("Runs")
        expect(other.tab.locator(".runs")).to_contain_text("No runs yet")
        me.press("Resume")
        expect(me.tab.locator(".runs")).to_contain_text(f"{done} reused")


def test_until_sure_a_reopened_tuning_and_the_panels_export(visit):
    with served(tiny_core()) as url:
        me = visit(url).open("Eval")
        me.press("Use the example set")
        expect(me.tab).to_contain_text("24 prompts")
        me.tab.get_by_label("Stop as soon as").check()
        expect(me.tab.locator("#size")).to_contain_text("At most 48 outputs")
        run(me, "example")
        me.view("New run")
        me.tab.get_by_label("Find a better prompt").check()
        me.unfold("More options")
        me.set(Budget=10)
        me.press("Run")
        expect(me.tab.locator("#eval-status")).to_contain_text("too small")
        me.page.on("dialog", lambda dialog: dialog.accept("6000"))
        me.press("Raise the budget and resume")
        expect(me.tab.locator("#conclusion")).to_contain_text("Nothing beat the baseline")
        me.press("The prompt found")
        expect(me.tab.locator("#section .given")).to_be_visible()
        me.press("Edit and run again")
        expect(me.cell(2, "name")).to_have_value("tuned")
        expect(me.tab.locator("#size")).to_contain_text("24 prompts × 3 sets")
        me.press("Run")
        expect(me.tab.locator("#conclusion")).to_contain_text("A search chose tuned on 12 of 24 test rows")
        me.open("Chat").set(temperature=0.3)
        me.unfold("Export these values")
        me.panel.get_by_label("generation-config").check()
        me.tab = me.panel
        assert json.loads(me.download("Export").read_text())["temperature"] == 0.3


def test_one_question_compares_the_checkpoints_of_a_training(visit, tiny_dir, tmp_path, monkeypatch):
    monkeypatch.setitem(BUILT_IN_SETS, "general", write_rows(tmp_path / "general.jsonl", GENERAL))
    for step in (1, 2):
        checkpoint(tmp_path, step, lambda at, step=step: save_adapter(at, tiny_dir, step))
    with served(Core(with_checkpoints(Settings(model=str(tmp_path / "training")))), runs_dir=tmp_path / "runs") as url:
        me = visit(url).open("Eval")
        me.upload(ROWS)
        expect(me.tab).to_contain_text("6 prompts")
        me.tab.get_by_label("Compare checkpoints").check()
        expect(me.tab.locator("#size")).to_contain_text(f"{3 * (6 + len(GENERAL))} outputs")
        expect(me.cell(1, "name")).to_be_hidden()
        run(me, "sums")
        expect(me.tab.locator(".plot")).to_have_count(4)
        me.press("Use and export")
        me.select("Set", "checkpoint-1")
        me.press("Use in the playground")
        outputs = load_run(tmp_path / "runs" / "sums").outputs
        assert me.ask(input="What is 2 + 2?") == outputs[outputs["set"] == "checkpoint-1"]["text"].iloc[0]
