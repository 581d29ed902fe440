"""The way through the Eval tab, for someone who has never seen it."""

import json
import re
from functools import partial

import httpx
from playwright.sync_api import expect

from evals.runs.rescoring import review
from evals.store.folder import RunFolder
from evals.types.records import Checkpoint, ScoreInfo, decisions
from tests.app.test_eval_tab import ROWS, lines, run
from tests.evals.fakes import Scripted, context_of, questions, run_into, written
from tests.evals.test_confidence import run_of
from tests.helpers import served, user, wait_until


def test_a_question_is_answered_in_place_and_the_page_remembers_the_form_and_the_run(visit, core):
    rows = [{"text": f"ticket {n}", "output": "ab"[n % 2], "label": "ab"[n % 3 % 2]} for n in range(12)]
    with served(core) as url:
        me = visit(url).open("Eval")
        me.page.set_viewport_size({"width": 1280, "height": 800})
        me.upload("\n".join(map(json.dumps, rows)), "log.jsonl")
        me.press("Reference column: label")
        expect(me.tab.locator("#size")).to_contain_text("24 outputs")
        me.cell(0, "parameters").fill("max_new_tokens=2")
        me.unfold("More options")
        me.page.evaluate("scrollTo(0, 0)")
        expect(me.tab.get_by_role("button", name="Run", exact=True)).to_be_in_viewport(ratio=1)
        run(me, "log")
        link = me.tab.get_by_role("link", name="Link to this run").get_attribute("href")
        me.press("Allow longer replies")
        expect(me.cell(0, "parameters")).to_have_value("max_new_tokens=4")
        me.wait_for_answers()
        me.page.close()

        me = visit(url, beside=me).open("Eval")
        expect(me.cell(0, "parameters")).to_have_value("max_new_tokens=4")
        me.view("Results")
        expect(me.tab.locator("#conclusion h2")).to_have_text("log")
        other = visit(url)
        other.page.goto(url + link)
        expect(other.page.locator("#conclusion h2")).to_be_visible()


def review_of(visitor, run_name):
    me = visitor.open("Eval")
    me.view("Runs")
    me.press(run_name)
    me.press("Failures and review")
    return me, me.tab.locator("#review")


def test_a_typed_answer_stays_with_its_case_when_another_card_comes(visit, core, tmp_path):
    folder = RunFolder(run_of(tmp_path, 40))
    with served(core, runs_dir=tmp_path) as url:
        me, card = review_of(visit(url), "run")
        expect(card).to_contain_text("Failure 1 of 4 · case 10")
        me.page.keyboard.press("3")
        me.page.keyboard.type("owl")
        card.get_by_role("button", name="Skip").dispatch_event("click")  # which leaves the focus in the box
        expect(card).to_contain_text("Failure 2 of 4 · case 20")
        me.page.keyboard.press("Enter")
        expect(card).to_contain_text("1 decision so far")
        assert decisions(folder.cases(), folder.reviews()) == {"10": ["owl"]}


def test_failures_are_reviewed_by_keyboard(visit, core, tmp_path):
    folder = RunFolder(run_of(tmp_path, mislabelled=(0, 30)))
    with served(core, runs_dir=tmp_path) as url:
        me = visit(url).open("Eval")
        me.view("Runs")
        me.press("run")
        expect(me.tab.locator("#overview th")).not_to_contain_text(["looping"])
        me.press("Confidence")
        me.select("The accuracy that you need", "0.8")
        expect(me.tab.locator("#section")).to_contain_text("Automate the answers")
        me.press("Failures and review")
        card, keys = me.tab.locator("#review"), me.page.keyboard
        expect(card).to_contain_text("Failure 1 of 17 · case 1 ·")
        keys.press("2")
        expect(card).to_contain_text("Failure 1 of 16 · case 31 ·")
        keys.press("3")
        keys.type("Fox\n")
        expect(me.tab.locator("#overview")).to_contain_text("2 references were corrected")
        assert [*decisions(folder.cases(), folder.reviews()).values()] == [["dog", "fox"], ["fox"]]
        keys.press("3")
        keys.type("wolf\n")
        me.press("Add wolf as a new class")
        expect(me.tab.locator("#overview")).to_contain_text("none of the file's classes: wolf.")
        for left in ("2 decisions", "1 decision so far"):
            keys.press("u")
            expect(card).to_contain_text(left)
        corrected = lines(me.download("corrected.jsonl"))
        assert corrected[0] == {"text": "animal 0", "label": "dog", "references": ["dog", "fox"], "farm": 0}

        me.press("Edit and run again")
        me.choose("Reference column", "farm")
        expect(me.tab.locator("#preview")).to_contain_text("0 of the review's 1 decision apply")
        expect(me.tab.locator("#preview")).to_contain_text("Scored by number")
        me.choose("Reference column", "automatic")
        me.choose("Prompt column", "farm")
        expect(me.tab.locator("#preview")).to_contain_text(re.compile("farm → prompt.*0 of the review's", re.DOTALL))
        me.choose("Prompt column", "text")  # a decision is about an input, so it comes back with that
        expect(me.tab.locator("#preview")).to_contain_text("text → prompt")
        expect(me.tab.locator("#preview")).not_to_contain_text("of the review's")
        me.cell(0, "parameters").fill("max_new_tokens=1")
        run(me, "rows")
        me.press("Failures and review")
        expect(card).to_contain_text("1 decision so far")
        assert lines(me.download("corrected.jsonl")) == corrected


def test_a_review_stays_with_its_set_when_another_takes_the_lead(visit, core, tmp_path):
    backend = Scripted(lambda task: "yes" if task.case_id in ("0", "1")[: task.parameters["top_k"] - 1] else "no")
    run_into(tmp_path / "close", backend, questions(4), "a:top_k=2", "b:top_k=3")
    with served(core, runs_dir=tmp_path) as url:
        me, card = review_of(visit(url), "close")
        expect(card).to_contain_text("Reply of b")
        me.page.keyboard.press("2")
        expect(card).to_contain_text("1 decision so far")
        context = context_of(tmp_path / "close", None)
        review(context, "1", ["no"])
        me.page.keyboard.press("1")
        expect(me.tab.locator("#conclusion")).to_contain_text("take a")
        expect(me.tab.get_by_role("combobox", name="Set", exact=True)).to_have_value("b")


def test_a_remedy_changes_only_the_sets_that_need_it_and_can_be_undone(visit, core, tmp_path):
    class CutOff(Scripted):
        def generate(self, tasks, stop):
            for task in tasks:
                is_short = task.parameters["max_new_tokens"] == 3
                yield task, written("yes", finish_reason="length" if is_short else "stop", new_tokens=3)

    run_into(tmp_path / "limits", CutOff(), questions(3), "short:max_new_tokens=3", "long:max_new_tokens=40")
    with served(core, runs_dir=tmp_path) as url:
        me = visit(url).open("Eval")
        me.cell(1, "system").fill("Kısa yaz.")
        me.view("Runs")
        me.press("limits")
        me.press("Allow longer replies")
        expect(me.tab.locator("#form-message")).to_contain_text("is changed in short.")
        expect(me.cell(1, "parameters")).to_have_value("max_new_tokens=6")
        expect(me.cell(2, "parameters")).to_have_value("max_new_tokens=40")
        me.press("Bring back the form as it was")
        expect(me.cell(1, "system")).to_have_value("Kısa yaz.")
        expect(me.tab.locator("#size")).to_contain_text("Nothing to run yet")


def test_a_ballot_shows_only_what_both_sets_share(visit, core, tmp_path):
    backend = Scripted(lambda task: task.key)
    cases = [case.model_copy(update={"references": []}) for case in questions(4)]
    folder = run_into(tmp_path / "two", backend, cases, "a:system=Be kind.", "b:system=Be rude.")
    with served(core, runs_dir=tmp_path) as url:
        me = visit(url).open("Eval")
        me.view("Runs")
        me.press("two")
        me.press("Votes")
        expect(me.tab.locator("#pair")).to_contain_text("what they share")
        expect(me.tab.locator("#pair")).not_to_contain_text("Be kind")
        me.press("A is better")
        expect(me.tab.locator("#pair")).to_contain_text("in 1 blind vote")
        me.press("preferences.jsonl")
        expect(me.tab.locator("#section-message")).to_contain_text("leaves out 1 vote on replies to two different")
    (vote,) = folder.votes()
    assert vote.prompt == user(f"q{vote.case_id}")


def test_a_run_until_sure_lists_only_what_it_asked(visit, core, tmp_path):
    backend = Scripted(lambda task: "yes" if task.parameters["top_k"] == 2 else "no")
    run_into(tmp_path / "sure", backend, questions(200), "a:top_k=2", "b:top_k=3", until_sure=True)
    with served(core, runs_dir=tmp_path) as url:
        me = visit(url).open("Eval")
        me.view("Runs")
        me.press("sure")
        expect(me.tab.locator("#conclusion header")).to_contain_text("16 of 200 prompts")
        expect(me.tab.locator("#section")).to_contain_text("page 1 of 2")
        expect(me.tab.locator("#section")).not_to_contain_text("No output")


def test_a_click_counts_although_its_button_is_redrawn_under_it(visit, core):
    with served(core) as url:
        me = visit(url).open("Eval")
        me.upload(ROWS + "".join(f"q{n};a;200;k\r\n" for n in range(3000)))
        expect(me.tab.locator("#size")).to_contain_text("6,012 outputs")
        me.press("Run")
        stop = me.tab.locator("#eval-status").get_by_role("button", name="Stop")
        stop.hover()
        me.page.mouse.down()
        stop.evaluate("button => button.replaceWith(button.cloneNode(true))")
        me.page.mouse.up()
        expect(me.tab.locator("#eval-status")).to_contain_text("Stopped")


CONTRAST = """element => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d"), layers = [];
    let opacity = 1;
    for (let at = element; at; at = at.parentElement) {
        layers.unshift(getComputedStyle(at).backgroundColor);
        opacity *= getComputedStyle(at).opacity;
    }
    const luminanceAfter = (colors, alpha) => {
        canvas.globalAlpha = alpha;
        for (const color of colors) { canvas.fillStyle = color; canvas.fillRect(0, 0, 1, 1); }
        const linear = [...canvas.getImageData(0, 0, 1, 1).data].map(byte => ((byte / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05;
    };
    const ratio = luminanceAfter(["white", ...layers], 1) / luminanceAfter([getComputedStyle(element).color], opacity);
    return Math.max(ratio, 1 / ratio);
}"""


def test_each_finding_has_a_button_and_the_page_speaks_plainly(visit, core, tmp_path):
    class CutOff(Scripted):
        def generate(self, tasks, stop):
            return ((task, written("yes", finish_reason="length", new_tokens=1)) for task in tasks)

    folder = run_into(tmp_path / "seen", CutOff(), questions(3), "a:top_k=2", "b:top_k=3")
    folder.update_manifest(folder.manifest().model_copy(update={"train_overlap": {"0": "exactly", "1": "nearly"}}))
    with served(core, runs_dir=tmp_path) as url:
        me = visit(url).open("Eval")
        me.view("Runs")
        me.press("seen")
        expect(me.tab.locator(".finding")).to_have_count(3)
        expect(me.tab.locator(".finding p:not(:has(button))")).to_have_count(0)
        me.press("Show only the other rows")
        expect(me.tab.locator("#sections")).to_contain_text("1 of 3 prompts")
        me.press("Compare in full")
        for is_dark in (False, True):
            me.page.evaluate("isDark => document.body.classList.toggle('dark', isDark)", is_dark)
            for fault in (me.tab.locator(".fault").first, me.tab.locator("#case .fault").first):
                wait_until(lambda fault=fault: fault.evaluate(CONTRAST) > 4.5)  # the theme fades in
        words = me.page.locator("body").inner_text()
        assert not re.search(r"batched runner|\s--[a-z]|\b1 (ties|prompts|tokens)|profile: stock", words)
        me.select("Show", "failures")
        expect(me.tab.locator("#sections")).to_contain_text("0 of 3 prompts")


def test_an_overfitted_checkpoint_is_named_and_its_button_chooses_the_best_before_it(visit, core, tmp_path):
    losses = {"early": (10, 1.0, 0.9), "best": (20, 0.5, 0.4), "late": (30, 0.1, 0.8)}  # step, training, held-out
    folder = run_into(tmp_path / "trained", Scripted(lambda task: "yes"), questions(12), *losses)
    manifest, outputs = folder.manifest(), folder.outputs()
    manifest.scores["loss"] = ScoreInfo(evidence="likelihood", lower_is_better=True)
    manifest.sets = [
        eval_set.model_copy(update={"checkpoint": Checkpoint(step=step, training_loss=loss)})
        for eval_set, (step, loss, _) in zip(manifest.sets, losses.values(), strict=True)
    ]
    for output in outputs:
        output.scores["loss"] = losses[output.set][2] * (1 + int(output.case_id) / 100)
    folder.commit(manifest, folder.cases(), outputs, [])
    with served(core, runs_dir=tmp_path) as url:
        me = visit(url).open("Eval")
        me.view("Runs")
        me.press("trained")
        expect(me.tab.locator(".finding", has_text="overfitted")).to_contain_text("late is overfitted: since best")
        me.press("Use best")
        expect(me.tab.get_by_role("combobox", name="Set", exact=True)).to_have_value("best")


def test_the_review_of_a_large_run_hurts_no_request(visit, core, tmp_path):
    run_into(tmp_path / "large", Scripted(lambda task: "no"), questions(3000), "a")
    with served(core, runs_dir=tmp_path) as url:
        neighbour = partial(httpx.post, url, json={"inputs": "the fox", "max_new_tokens": 3}, timeout=10)
        alone, me = neighbour().json(), visit(url).open("Eval")
        me.view("Runs")
        me.press("large")
        me.press("Failures and review")
        expect(me.tab.locator("#review")).to_contain_text("Failure 1 of")
        me.page.keyboard.press("2")

        def is_rescored():
            assert neighbour().json() == alone
            return "1 reference was corrected" in me.tab.locator("#overview").inner_text()

        wait_until(is_rescored, 60)
