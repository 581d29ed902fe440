"""The playground across reloads, lost connections, Undo and double clicks."""

import json
import re

import pytest
from playwright.sync_api import expect

from handler_core.params import MAX_SEED
from tests.core.test_turn_formats import core_for
from tests.helpers import always_write, served, user, wait_until
from tests.models import tiny_core

SCHEMA = {
    "properties": {"city": {"type": "string", "maxLength": 8}},
    "required": ["city"],
    "additionalProperties": False,
}
# A preset with top_k=33, in the first release's form and under its key.
FIRST_RELEASE_PRESETS = (
    "AAAAAAAAAAAAAAAAAAAAAA==:"
    "U2FsdGVkX1/+P374dK3UW1jYRFmI8qonW1nqgK9j3Ofv7kgfgBJOlA+yRbP8OVAICx8nnaHGhyqu0ZB5o+dNi8J6E50xWD4Y1GXkEd799xQ="
)


@pytest.fixture(scope="module")
def url():
    with served(tiny_core()) as url:
        yield url


def port_of(url):
    return int(url.split(":")[-1].strip("/"))


def test_a_reload_a_dropped_network_a_restart_and_an_ended_login(visit):
    with served(tiny_core(api_key="quince")) as url:
        me = visit(url, password="quince")
        typed = {"max_new_tokens": "4000", "temperature": "3", "top_k": "500", "seed": str(MAX_SEED)}
        me.unfold("Constraints")
        me.set(regex="[a-z]{5}", **typed)
        me.say("first")
        before = me.texts()
        me.set(Message="a draft")
        me.reload()
        me.unfold("Constraints")
        for label, value in (typed | {"Message": "a draft", "regex": "[a-z]{5}"}).items():
            expect(me.field(label)).to_have_value(value)
        expect(me.tab.get_by_role("button", name="show tokens")).to_be_visible()
        assert me.texts() == before

        me.page.evaluate("window.wasNotReloaded = true")
        me.wait_for_answers()  # a connection that breaks during an event has its own test
        me.page.clock.install()
        me.page.context.set_offline(True)
        me.press("Send")
        expect(me.page.locator("#connection")).to_contain_text("try again")
        me.page.clock.run_for(2500)  # Gradio would reload after two seconds
        me.page.context.set_offline(False)
        me.write("Send")
        assert me.texts()[:3] == [*before, "a draft"] and me.page.evaluate("window.wasNotReloaded")
        before = me.texts()
    with served(tiny_core(api_key="quince"), port=port_of(url)):
        me.set(Message="third")
        me.press("Send")
        me.page.get_by_role("button", name="Log in again").click()
        me.log_in("quince")
        expect(me.field("Message")).to_have_value("third")
        expect(me.tab.locator(".turn")).to_have_count(4)
        me.write("Send")
        assert me.texts()[:5] == [*before, "third"]


def test_a_connection_that_breaks_during_a_reply_loses_no_text(visit, url):
    me = visit(url)
    me.set(max_new_tokens=3)
    me.say("first")
    before = me.texts()
    me.set(Message="second")
    me.wait_for_answers()
    me.page.route("**/queue/data?*", lambda route: route.abort(), times=1)
    with me.page.expect_navigation():  # the page reloads once it reaches the server again
        me.press("Send")
    expect(me.field("Message")).to_have_value("second")
    expect(me.tab.locator(".turn")).to_have_count(4)  # the message had reached the server
    me.say("third")
    assert me.texts()[:2] == before and me.texts()[2::2] == ["second", "third"]


def test_undo_reverses_whatever_was_done_last(visit, url):
    me = visit(url)
    me.set(max_new_tokens=3)
    me.say("one")
    me.say("two")
    whole = me.texts()
    me.tab.locator(".user [data-action=edit]").first.click()
    me.field("Edit this turn").fill(" ")
    me.press("save")
    expect(me.tab.locator(".notice.error")).to_contain_text("cannot be empty")
    me.field("Edit this turn").fill("changed")
    me.write("save")
    me.upload(json.dumps({"messages": [{"role": "system", "content": "S"}, *user("u")]}), "c.jsonl")
    expect(me.field("Message")).to_have_value("u")
    me.write("Undo")
    expect(me.field("Message")).to_have_value("")
    me.write("Undo")
    assert me.texts() == whole
    me.set(Message="a draft")
    me.write("Undo")
    expect(me.field("Message")).to_have_value("two")
    expect(me.tab.locator(".aside q")).to_have_text("a draft")

    me.open("Continuation").press("Reasoning")
    expect(me.field("Start of the reply")).to_have_value(re.compile("<think>"))
    me.set(seed=1, temperature=1)
    first = me.write("Step")
    expect(me.tab.locator(".reasoning .new")).to_be_visible()
    me.set(**{"Start of the reply": " and so"})
    assert me.write("Step").startswith(first + " and so")
    assert me.write("Undo") == first
    me.set(**{"Start of the reply": ""})
    me.press("Undo")
    expect(me.field("User message")).to_have_value("What is 12 times 12?")
    expect(me.field("Start of the reply")).to_have_value("<think>Twelve times twelve is")


def test_a_replaced_draft_and_an_unsaved_edit_come_back(visit, url):
    me = visit(url)
    me.set(max_new_tokens=3)
    me.say("one")
    me.set(Message="my draft")
    me.press("Explain")
    expect(me.field("Message")).not_to_have_value("my draft")
    me.set(Message="typed since")
    me.press("Undo")
    expect(me.field("Message")).to_have_value("my draft")
    me.wait_for_answers()
    me.reload()
    me.press("put it back")
    expect(me.field("Message")).to_have_value("typed since")

    edit = me.tab.locator(".user [data-action=edit]")
    edit.click()
    me.field("Edit this turn").fill("unsaved")
    me.reload()
    expect(me.field("Edit this turn")).to_have_value("unsaved")
    me.press("cancel")
    edit.click()
    expect(me.field("Edit this turn")).to_have_value("one")

    me.open("Completion").set(Prompt="start")
    me.write("Complete")
    me.press("edit")
    me.field("Edit this turn").fill("edited")
    me.press("Use as prompt")
    expect(me.field("Prompt")).to_have_value("edited")
    assert me.write("Complete").startswith("edited")


def test_a_double_click_sends_once(visit, url):
    me = visit(url)
    me.set(max_new_tokens=40, Message="once")
    me.tab.get_by_role("button", name="Send").dblclick(delay=60)
    expect(me.tab.locator(".assistant [data-action=edit]")).to_be_visible()
    assert len(me.texts()) == 2 and not me.tab.locator(".notice.error").count()


def test_a_schema_holds_through_a_prefill_steps_and_a_branch(visit, url):
    me = visit(url).open("Continuation")
    me.unfold("Constraints")
    me.set(
        json_schema=json.dumps(SCHEMA),
        **{"User message": "a", "Start of the reply": '{"city": "S', "Tokens per step": 2},
    )
    me.write("Step")
    assert json.loads(me.write("Continue again"))["city"].startswith("S")
    me.press("show tokens")
    me.tab.locator(".token").nth(1).click()
    me.write(me.tab.locator(".alternatives [data-action]:not(.chosen):not(:has-text('constraint'))").first)
    me.press("show text")
    expect(me.tab.locator(".token")).to_have_count(0)
    assert json.loads(me.texts()[-1])["city"].startswith("S")


def test_healing_keeps_the_length_of_its_step(visit, smol):
    with served(smol) as url:
        me = visit(url).open("Continuation")
        me.set(
            **{
                "User message": "Describe France.",
                "Start of the reply": "The capital of France is ",
                "Tokens per step": 6,
            }
        )
        me.write("Step")
        me.write("Heal it and try again")
        expect(me.tab.locator(".assistant .figures")).to_contain_text("length · 6 tokens")


def save_preset(me, name, **values):
    me.set(**values, **{"Preset name": name})
    me.panel.get_by_role("button", name="Save preset").click()
    expect(me.panel).to_contain_text(f"Saved {name}.")


def test_presets_of_two_browser_tabs_keep_their_seeds_and_share_one_side_by_side(visit, url):
    me = visit(url)
    other = visit(url, beside=me)
    for each, name, seed in ((me, "one", 1234567890123456789), (other, "two", MAX_SEED)):
        each.unfold("Your presets")
        save_preset(each, name, seed=seed, temperature=1.5)
    other.page.close()
    me.reload()
    for name, seed in (("two", MAX_SEED), ("one", 1234567890123456789)):
        me.choose("Preset", name)
        expect(me.field("seed")).to_have_value(str(seed))

    me.unfold("Constraints")
    me.set(seed=7, regex="[0-9]{6}")
    me.field("Preset").click()
    me.page.locator("h1").click()
    me.choose("Side by side with", "two")
    me.field("Side by side with").blur()
    me.say("a")
    columns = me.tab.locator(".variants section").all_inner_texts()
    assert len(columns) == 2 and all(re.search(r"\n\d{6}\n.*seed 7\b", each) for each in columns), columns


def test_a_preset_of_the_first_release_loads(visit, url):
    me = visit(url)
    me.page.evaluate("stored => localStorage.setItem('handler-lab-presets', stored)", FIRST_RELEASE_PRESETS)
    me.reload()
    me.choose("Preset", "mine")
    expect(me.field("top_k")).to_have_value("33")


def test_markdown_is_safe_and_tool_calls_are_shown(visit, url):
    text = (
        "**b** <img src=x onerror='window.ran=1'> ![i](http://127.0.0.1:9/i) [j](javascript:x)\n```py\n  if a < b:\n```"
    )
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    messages = [*user("a"), {"role": "assistant", "content": text}, *user("b")]
    row = {
        "messages": [
            *messages,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "rain"},
        ]
    }
    me = visit(url)
    me.upload(json.dumps(row), "c.jsonl")
    expect(me.tab.locator(".markdown strong")).to_have_text("b")
    assert me.tab.locator(".markdown pre").text_content() == "  if a < b:\n"
    assert (
        not me.tab.locator(".markdown :is(img, [href^=javascript])").count() and me.page.evaluate("window.ran") is None
    )
    expect(me.tab.locator(".call")).to_contain_text('Calls weather{ "city": "Oslo" }')
    assert me.texts()[1] == text and json.loads(me.download("Download").read_text()) == row


def test_a_stream_redraws_only_its_own_turn(visit, url):
    me = visit(url)
    messages = [{"role": role, "content": "a"} for _ in range(10) for role in ("user", "assistant")]
    me.upload(json.dumps({"messages": messages}), "c.jsonl")
    expect(me.tab.locator(".turn")).to_have_count(20)
    me.unfold("Stopping")
    me.set(max_new_tokens=150, min_new_tokens=150, Message="b")
    me.press("Send")
    expect(me.tab.locator(".turn")).to_have_count(22)
    wait_until(
        lambda: me.tab.locator(".turns").evaluate("box => box.scrollHeight - box.scrollTop - box.clientHeight < 40")
    )
    assert me.tab.locator(".turns > :last-child .turn").count() == 1


def test_an_open_edit_outlives_a_step_a_lost_connection_and_a_reload(visit, url):
    me = visit(url).open("Continuation")
    me.set(**{"User message": "one"})
    me.tab.get_by_role("button", name="Step", exact=True).dblclick()
    me.wait_for_answers()
    expect(me.tab.locator(".turn")).to_have_count(2)
    me.tab.locator(".assistant [data-action=edit]").click()
    me.field("Edit this turn").fill("mine")
    me.press("Step")
    expect(me.tab.locator(".notice.error")).to_contain_text("Save or cancel")
    me.wait_for_answers()
    me.page.context.set_offline(True)
    me.press("save")
    expect(me.page.locator("#connection")).to_contain_text("Your text is kept")
    me.page.context.set_offline(False)
    me.reload()
    expect(me.field("Edit this turn")).to_have_value("mine")
    assert me.write("save") == "mine"


def test_an_upload_is_opened_as_it_was_or_changes_nothing(visit, url):
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
    messages = [
        *user("Wetter?"),
        {"role": "assistant", "content": "", "tool_calls": [call], "reasoning_content": "Hm."},
    ]
    me = visit(url)
    me.page.set_viewport_size({"width": 1280, "height": 800})
    me.unfold("System prompt")
    expect(me.tab.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    assert me.tab.locator(".turns").bounding_box()["height"] >= 280
    me.set(**{"Template for each message": "Q: {text}"})
    me.upload(json.dumps({"messages": messages}), "c.jsonl")
    expect(me.tab.locator(".call")).to_contain_text("Calls weather")
    me.upload("milk\neggs\n", "list.txt")
    expect(me.tab.locator(".notice.error")).to_contain_text("no conversation")
    expect(me.field("Template for each message")).to_have_value("Q: {text}")
    assert json.loads(me.download("Download").read_text()) == {"messages": messages}

    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    share_gpt = [
        {"from": "human", "value": "Wetter?"},
        {"from": "function_call", "value": json.dumps(call), "thinking": "Hm."},
    ]
    for spelling in (
        [*user("Wetter?"), reply | {"thinking": "Hm."}],
        {"prompt": user("Wetter?"), "completion": [reply | {"reasoning": "Hm."}]},
        {"conversations": share_gpt},
        {"rejected": [*user("Wetter?"), {"role": "assistant", "content": "Nein."}], "chosen": messages},
    ):
        me.press("Clear")
        expect(me.tab.locator(".call")).to_have_count(0)
        me.upload(json.dumps(spelling), "c.json")
        expect(me.tab.locator(".call")).to_contain_text("Calls weather")
        assert json.loads(me.download("Download").read_text()) == {"messages": messages}
    me.upload(json.dumps({"keywords": ["a", "b"], "text": "Lista zakupów"}), "package.json")
    expect(me.tab.locator(".notice.error")).to_contain_text("no conversation")
    me.tab.locator("[data-action=edit]").last.click()
    expect(me.tab.locator(".editor")).to_be_visible()
    me.press("Add to the eval")
    expect(me.tab.locator(".notice.error")).to_contain_text("Save or cancel your edit")


def test_a_preset_applies_by_keyboard_and_not_again_after_a_reload(visit, url):
    me = visit(url)
    me.field("Preset").fill("creative")
    me.field("Preset").press("Enter")
    expect(me.field("top_p")).to_have_value("0.95")
    me.set(top_p=0.5)
    me.wait_for_answers()
    me.reload()
    me.wait_for_answers()
    expect(me.field("top_p")).to_have_value("0.5")


def test_a_reply_with_hidden_marks_is_saved_in_its_parts(visit):
    core = core_for("gptoss")
    reasoning = "<|channel|>analysis<|message|>Hm.<|end|>"
    always_write(core, reasoning + "<|start|>assistant<|channel|>final<|message|>Bern</s>")
    with served(core) as url:
        me = visit(url)
        me.field("Message").fill("Hauptstadt?")
        me.press("Send")
        expect(me.tab.locator(".turn").last).to_contain_text("Bern")
        me.wait_for_answers()
        saved = json.loads(me.download("Download").read_text())["messages"][-1]
        assert saved == {"role": "assistant", "content": "Bern", "reasoning_content": "Hm."}
        me.press("Add to the eval")
        expect(me.open("Eval").tab.locator("#preview tr").last.locator("td").last).to_have_text("Bern")
        me.open("Chat").tab.locator(".turn").last.get_by_role("button", name="edit").click()
        expect(me.field("Edit this turn")).to_have_value("Bern")
        me.field("Edit this turn").fill("Basel")
        me.tab.get_by_role("button", name="save").click()
        expect(me.field("Edit this turn")).to_be_hidden()
        assert json.loads(me.download("Download").read_text())["messages"][-1] == saved | {"content": "Basel"}

        prompts = []
        always_write(core, "Hm.<|end|><|start|>assistant<|channel|>final<|message|>Bern</s>", prompts)
        me.open("Continuation").field("User message").fill("Hauptstadt?")
        me.field("Start of the reply").fill("<think>")
        me.press("Continue")
        expect(me.tab.locator(".turn").last).to_contain_text("Bern")
        me.wait_for_answers()
        me.field("Start of the reply").fill(" oder")
        me.press("Continue")
        wait_until(lambda: len(prompts) == 2)
        assert prompts[1].endswith(reasoning + "<|start|>assistant<|channel|>final<|message|>Bern oder")
