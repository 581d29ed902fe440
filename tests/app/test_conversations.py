"""Chat and Continuation, through the page's own events: tool calls, reasoning, adapters, edits and Undo."""

import json

import pytest

from handler_core.core import Core
from handler_core.prompts import Chat
from handler_core.settings import Settings
from playground.tabs import presses
from tests.app.driver import Driver
from tests.core.test_turn_formats import CALLS, QUESTION, TOOLS, core_for, rendered
from tests.helpers import always_write, reply, user

TWO_CALLS = [{"type": "function", "id": f"call1234{at}", "function": call} for at, call in enumerate(CALLS)]
CALLING = {"role": "assistant", "content": "", "tool_calls": TWO_CALLS}


def say(me, message):
    me.set(Message=message)
    me.press("Send")


def upload(me, path, messages):
    (path / "c.jsonl").write_text(json.dumps({"messages": messages}))
    me.upload(path / "c.jsonl")


def result(at, text):
    return {"role": "tool", "content": text, "name": "search", "tool_call_id": f"call1234{at}"}


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3_5_nothink", "glm4moe"])
def test_the_model_answers_only_once_each_of_its_calls_has_a_result(family):
    core, prompts, options = core_for(family), [], {"tools": TOOLS, "enable_thinking": False}
    start = rendered(core, QUESTION, add_generation_prompt=True, **options)
    always_write(core, rendered(core, [*QUESTION, CALLING], **options).removeprefix(start) + "</s>")
    me = Driver(core)
    me.set(Tools=json.dumps(TOOLS), chat_template_kwargs='{"enable_thinking": false}', max_new_tokens=1000)
    say(me, QUESTION[0]["content"])
    assert me.boxes == ["", ""] and me.text.count("Calls search") == 2

    always_write(core, "Done</s>", prompts)
    me.click("save the results", texts=["rain", " "])
    assert "Type a result for every call" in me.text and not prompts and len(me.downloaded()) == 2
    say(me, "And now?")
    assert "its result first" in me.text and not prompts
    me.click("save the results", texts=["rain", "snow"])
    results = [{"role": "tool", "content": text} for text in ("rain", "snow")]
    assert prompts == [rendered(core, [*QUESTION, CALLING, *results], add_generation_prompt=True, **options)]

    me.click("edit", at=2)
    me.click("save", text="hail")
    assert prompts[1] == prompts[0].replace("rain", "hail") and not me.boxes


def test_a_conversation_that_lacks_one_result_is_not_answered(core, tmp_path):
    me = Driver(core)
    upload(me, tmp_path, [*QUESTION, CALLING, result(1, "snow")])
    assert me.boxes == ["", "snow"]
    me.press("Retry")
    assert "still has no result" in me.text
    me.click("save the results", texts=["rain", "snow"])
    assert me.downloaded()[:-1] == [*QUESTION, CALLING, result(0, "rain"), result(1, "snow")]


def test_the_calls_of_an_uploaded_turn_are_edited_and_keep_their_ids(core, tmp_path):
    me = Driver(core)
    upload(me, tmp_path, [*QUESTION, CALLING])
    me.click("edit")
    (text,) = me.boxes
    me.click("save", text=text.replace('"12"', '"13'))
    assert "in valid JSON" in me.text
    me.click("save", text="One will do.\n" + text.splitlines()[1])
    assert me.downloaded()[1] == CALLING | {"content": "One will do.", "tool_calls": TWO_CALLS[1:]}
    me.click("edit")
    me.click("save", text=me.boxes[0].replace('"12"', '"13"'))
    assert me.downloaded()[1]["tool_calls"] == [TWO_CALLS[1] | {"function": CALLS[1] | {"arguments": {"query": "13"}}}]


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nBern</s>"),
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Bern</s>"),
    ],
)
def test_reasoning_is_shown_apart_and_goes_back_as_the_template_has_it(family, written):
    core, prompts = core_for(family), []
    always_write(core, written, prompts)
    me = Driver(core)
    say(me, "Where is it?")
    assert "ReasoningHm. Bern" in me.text
    say(me, "Sure?")
    turns = [*QUESTION, {"role": "assistant", "content": "Bern"}, *user("Sure?")]
    assert prompts[1] == rendered(core, turns, add_generation_prompt=True)


def test_only_the_last_side_by_side_reply_can_be_swapped(tiny_dir, adapter_dirs):
    core = Core(Settings(model=tiny_dir, adapters=adapter_dirs, dtype="float32"))
    me = Driver(core)
    me.set(adapter="a", regex="[a-z]{12}", **{"Side by side with": ["adapter=b.v2"]})
    say(me, "one")
    me.set(**{"Side by side with": []})
    say(me, "two")
    assert "keep this one" not in me.buttons and "goes on from this one" in me.text
    me.click("edit", action="keep", turn="1", variant="1")  # from a page that is behind
    wanted = [reply(core, Chat(user("one")), regex="[a-z]{12}", adapter=name).text for name in ("a", "b.v2")]
    assert me.downloaded()[1]["content"] == wanted[0] != wanted[1]
    me.press("Undo")
    me.click("keep this one")
    assert me.downloaded()[1]["content"] == wanted[1]


def test_an_edited_message_is_answered_with_the_start_that_is_in_the_box(core):
    always_write(core, "!</s>")
    me = Driver(core)
    me.set(**{"Start of every reply": "old"})
    say(me, "one")
    me.set(**{"Start of every reply": "new"})
    me.click("edit", at=0)
    me.click("save", text="two")
    assert [message["content"] for message in me.downloaded()] == ["two", "new!"]


@pytest.mark.parametrize("button", ["Step", "Continue again", "Continue"])
def test_a_waiting_start_is_added_once_however_late_the_second_click_is_handled(core, button, monkeypatch):
    monkeypatch.setattr(presses, "_DOUBLE_CLICK_SECONDS", 0)
    always_write(core, "!</s>")
    me = Driver(core, "continuation")
    me.set(**{"User message": "one"})
    me.press("Continue")
    for _ in range(2):  # after Undo, the same press is a new one
        me.set(**{"Start of the reply": " and"})
        clicked = dict(me.values)
        me.press(button, clicked)
        me.press(button, clicked)
        assert me.downloaded()[-1]["content"] == "! and!" and not me["Start of the reply"]
        me.press("Undo")


def test_two_undos_neither_merge_nor_lose_a_message(core):
    me = Driver(core)
    me.set(max_new_tokens=2)
    for message in ("one", 'two\n"<b>"'):
        say(me, message)
    me.press("Undo")
    me.press("Undo")
    assert me["Message"] == "one" and 'Set aside by Undo: two "<b>"' in me.text
    me.click("put it back")
    assert me["Message"] == 'two\n"<b>"' and "Set aside by Undo: one" in me.text
    me.click("discard")
    assert me["Message"] == 'two\n"<b>"' and "Set aside" not in me.text


def test_the_figures_of_a_reply_that_went_on_count_all_of_it(core):
    me = Driver(core)
    me.set(max_new_tokens=5, ignore_eos=True)
    say(me, "one")
    me.click("go on")
    assert "length · 10 tokens" in me.text


def test_an_example_leaves_an_open_edit_open(core):
    me = Driver(core)
    me.set(max_new_tokens=2)
    say(me, "one")
    me.click("edit", at=0)
    me.press("Explain")
    assert me.boxes == ["one"] and me["Message"].startswith("Explain")
