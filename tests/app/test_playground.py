"""Chat, Completion and Continuation in a real browser, against a real model."""

import json
import re
import subprocess
import sys

import pytest
import torch
from playwright.sync_api import expect

from handler_core.core import Core
from handler_core.settings import Settings
from tests.helpers import assert_drained, reply, served, user
from tests.models import GPT2, SMOL, generate, real_reply, reference_model, tiny_core, tiny_tokenizer

FRANCE = "The capital of France is"
AWKWARD = "    def f():\n\treturn '<name> <script>window.ran = 1</script> $$x$$ ${y} {{z}} `🦦` 鬱蒼 **b**'  "


@pytest.fixture(scope="module")
def url(smol):
    with served(smol) as url:
        yield url


def said(text):
    return [{"role": "assistant", "content": text}]


def test_chat_with_retry_edit_undo_stop_and_errors(visit, url, smol):
    me = visit(url)
    expect(me.page.locator(".top")).to_contain_text(f"{SMOL} · cpu · float32")
    me.set(max_new_tokens=6)
    me.unfold("System prompt")
    me.field("System prompt").fill("Be brief.")
    system = [{"role": "system", "content": "Be brief."}]
    assert me.say("Name a fruit.") == real_reply(SMOL, system + user("Name a fruit."), 6)
    expect(me.tab.locator(".turn .figures")).to_have_text(
        re.compile(r"(length|stop) · \d tokens · [\d.]+ tokens/s · seed \d+")
    )

    me.tab.locator(".user [data-action=edit]").click()
    me.field("Edit this turn").fill("Name a city.")
    assert me.write("save") == real_reply(SMOL, system + user("Name a city."), 6)
    me.set(temperature=1.5)
    sampled = me.write("Retry")
    me.press("reuse this seed")
    expect(me.field("seed")).to_have_value(re.compile(r"\d+"))
    assert me.write("Retry") == sampled and len(me.texts()) == 2
    me.press("Clear")

    me.set(seed="lucky", Message="Name a city.")
    me.press("Send")
    expect(me.tab.locator(".notice.error")).to_contain_text("seed: Input should be a valid integer")
    expect(me.field("Message")).to_have_value("Name a city.")

    me.unfold("Stopping")
    me.set(seed=1, max_new_tokens=2000, min_new_tokens=2000)
    me.press("Send")
    expect(me.tab.locator(".turn .figures")).to_contain_text("tokens/s")
    me.press("Stop")
    expect(me.tab.locator(".turn .figures")).to_contain_text("stopped")
    assert_drained(smol)


def test_text_appears_as_written_reaches_the_next_turn_and_stays_with_its_visitor(visit, url, tmp_path):
    """Gradio's own components would drop tags and indentation, and a global would mix visitors' text."""
    me, other = visit(url), visit(url)
    me.unfold("Constraints")
    me.set(choices=json.dumps([AWKWARD]))
    assert me.say("quince " + AWKWARD) == AWKWARD
    assert me.tab.locator(".assistant .words").inner_text() == AWKWARD and me.page.evaluate("window.ran") is None
    me.set(choices="<think>Hm.</think>Done")
    me.say("Again")
    me.press("show formatted")
    expect(me.tab.locator(".reasoning .words")).to_be_hidden()
    me.unfold("What the model saw")
    conversation = [*user("quince " + AWKWARD), *said(AWKWARD), *user("Again")]
    rendered = reference_model(SMOL)[1].apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
    expect(me.tab.locator(".prompt-view .figures")).to_have_text(
        re.compile(r"\d+ prompt tokens of a context of 8,192 · \d\d+ from the cache")
    )
    expect(me.tab.locator(".prompt-view")).to_contain_text("Again")
    assert me.tab.locator(".prompt-view .words").text_content() == rendered
    saved = me.download("Download")
    assert json.loads(saved.read_text()) == {"messages": conversation + said("<think>Hm.</think>Done")}

    other.set(max_new_tokens=3)
    other.say("hello")
    other.unfold("What the model saw")
    assert "quince" not in other.page.content() + other.download("Download").read_text()
    with other.page.expect_file_chooser() as chooser:
        other.press("Upload")
    chooser.value.set_files({"name": "c.jsonl", "mimeType": "text/plain", "buffer": saved.read_bytes()})
    expect(other.tab.locator(".turn")).to_have_count(4)
    assert other.texts() == me.texts()


def test_tokens_have_the_models_odds_and_a_branch_is_token_exact(visit, url):
    model, tokenizer = reference_model(SMOL)
    me = visit(url).open("Completion")
    me.set(Prompt=FRANCE, max_new_tokens=5, temperature=0.5, top_k=2, seed=1)
    me.write("Complete")
    me.press("show tokens")
    expect(me.tab.locator(".legend")).to_contain_text("over 90%")
    me.tab.locator(".token").first.click()
    expect(rows := me.tab.locator(".alternatives [data-action]")).to_have_count(8)
    ids = tokenizer.encode(FRANCE)
    with torch.no_grad():
        best = model(torch.tensor([ids])).logits[0, -1].softmax(-1).topk(8)
    filtered = [*(best.values[:2] ** 2 / (best.values[:2] ** 2).sum()), *[0] * 6]
    expected = [
        [str(int(id)), f"{p:.1%}", f"{q:.1%}", "" if q else "top_k"] for p, id, q in zip(*best, filtered, strict=True)
    ]
    assert [row.locator("td").all_text_contents()[1:] for row in rows.all()] == expected

    me.set(temperature=0)
    me.write(rows.nth(4))
    me.press("show text")
    expect(me.tab.locator(".token")).to_have_count(0)
    ids.append(int(best.indices[4]))
    assert me.texts() == [tokenizer.decode(ids + generate(model, ids, 5, eos_token_id=2))]


def test_completion_keeps_white_space_and_offers_healing(visit, url):
    me = visit(url).open("Completion")
    expect(me.page.get_by_text("Text after the gap")).to_be_hidden()
    me.set(Prompt="\n  def add(a, b):\n", max_new_tokens=5)
    me.write("Complete")
    assert me.tab.locator(".words span").all_text_contents()[:2] == [
        "\n  def add(a, b):\n",
        real_reply(SMOL, "\n  def add(a, b):\n", 5),
    ]
    me.set(Prompt=FRANCE + " ")
    assert "Paris" not in me.write("Complete")
    assert me.write("Heal it and try again").startswith(FRANCE + " Paris")


def test_continuation_steps_undoes_and_edits(visit, url):
    def expected(question, count):
        start = reference_model(SMOL)[1].apply_chat_template(user(question), add_generation_prompt=True, tokenize=False)
        return "1. Apple\n2." + real_reply(SMOL, start + "1. Apple\n2.", count)

    me = visit(url).open("Continuation")
    me.press("A list")
    expect(me.field("Start of the reply")).to_have_value("1. Apple\n2.")
    me.set(max_new_tokens=4, **{"Tokens per step": 2})
    assert me.write("Continue") == expected("Name five fruits.", 4)
    assert me.write("Continue again") == expected("Name five fruits.", 8)
    assert me.write("Step") == expected("Name five fruits.", 10)
    assert me.write("Undo") == expected("Name five fruits.", 8)
    me.tab.locator(".user [data-action=edit]").click()
    me.field("Edit this turn").fill("Name five companies.")
    me.press("save")
    expect(me.tab.locator(".user .words")).to_have_text("Name five companies.")
    assert me.texts()[-1] == expected("Name five fruits.", 8)
    me.unfold("What the model saw")
    me.write("go on")
    expect(me.tab.locator(".prompt-view")).to_contain_text("Name five companies.")


def test_side_by_side_on_one_seed(visit, url, smol):
    me = visit(url).open("Completion")
    me.set(Prompt="Once upon a time", max_new_tokens=12, seed=3)
    for variant in ("temperature=0.7", "temperature=1.2"):
        me.choose("Side by side with", variant)
        me.field("Side by side with").blur()
    me.write("Complete")
    wanted = [
        "Once upon a time" + reply(smol, "Once upon a time", max_tokens=12, seed=3, temperature=each).text
        for each in (0, 0.7, 1.2)
    ]
    assert me.tab.locator(".variants .words").all_text_contents() == wanted and len(set(wanted)) == 3
    parts = me.tab.locator(".variants .words").last.evaluate("words => [...words.childNodes].map(n => n.textContent)")
    mark = me.tab.locator(".variants mark").last.text_content()
    before = "".join(parts[: parts.index(mark)])
    assert wanted[0].startswith(before) and not wanted[0].startswith(before + mark)
    assert me.write("keep this one") == wanted[2]


@pytest.mark.parametrize(
    "title",
    ["Chat", "Completion", "Continuation"],
)
def test_the_copied_code_gives_the_tabs_reply(visit, url, title):
    me, typed = visit(url).open(title), {"Chat": "", "Completion": 'It\'s "$HOME"', "Continuation": "Well,"}[title]
    me.unfold("More sampling")
    me.set(max_new_tokens=8, temperature=1.1, min_p=0.02)
    fields = {
        "Chat": {"Message": "It's `$HOME`?"},
        "Completion": {"Prompt": typed},
        "Continuation": {"User message": "Hi", "Start of the reply": typed},
    }
    me.set(**fields[title])
    new = me.write({"Chat": "Send", "Completion": "Complete", "Continuation": "Continue"}[title]).removeprefix(typed)
    me.unfold("This request as code")
    me.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    for name in ("gradio_client", "openai", "curl"):
        me.tab.locator(f"[data-snippet={name}] [data-action=copy]").click()
        code = me.page.evaluate("navigator.clipboard.readText()")
        printed = subprocess.check_output(
            ["sh", "-c", code] if name == "curl" else [sys.executable, "-c", code], text=True
        )
        if name == "curl":
            (choice,) = json.loads(printed)["choices"]
            assert choice.get("message", {"content": choice.get("text")})["content"] == new
        else:
            assert re.sub(r"^Loaded as API.*\n", "", printed) == new + "\n"


def test_presets_survive_a_restart_and_a_key_gives_a_login(visit):
    with served(tiny_core(api_key="quince", profile="code")) as url:
        me = visit(url, password="quince")
        expect(me.field("temperature")).to_have_value("0.2")
        me.choose("Preset", "creative")
        expect(me.field("temperature")).to_have_value("1")
        me.set(top_k=64)
        me.unfold("Stopping")
        me.unfold("Your presets")
        me.set(stop="\\n\nEND", **{"Preset name": "mine"})
        me.panel.get_by_role("button", name="Save preset").click()
        expect(me.panel).to_contain_text("Saved mine.")
        me.page.goto("about:blank")
    with served(tiny_core(), port=int(url.split(":")[-1].strip("/"))):
        me.page.goto(url)
        me.choose("Preset", "mine")
        expect(me.field("top_k")).to_have_value("64")
        me.unfold("Stopping")
        expect(me.field("stop")).to_have_value("\\n\nEND")


def test_a_model_without_a_template_says_so_and_completes(visit, gpt2):
    with served(gpt2) as url:
        me = visit(url)
        expect(me.tab.locator(".notice").first).to_contain_text("no chat template")
        me.open("Completion").set(Prompt="The sky is", max_new_tokens=4)
        assert me.write("Complete") == "The sky is" + real_reply(GPT2, "The sky is", 4)


def test_warnings_about_the_template_and_filling_in_the_middle(visit):
    template = "{{ bos_token * 2 }}{% for m in messages if m.role != 'system' %}{{ m.content }}<|end|>{% endfor %}"
    core = tiny_core(
        tokenizer=tiny_tokenizer(template, ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]), profile="continuation"
    )
    with served(core) as url:
        me = visit(url)
        me.say("a")
        me.unfold("What the model saw")
        for warning in ("double BOS", "drops a system turn", "does not list as an EOS"):
            expect(me.tab).to_contain_text(warning)
        me.open("Completion").set(Prompt="before", **{"Text after the gap": "after"})
        assert re.fullmatch("before.*after", me.write("Complete"), re.DOTALL)
        me.unfold("What the model saw")
        expect(me.tab.locator(".prompt-view .words")).to_have_text("<s><fim_prefix>before<fim_suffix>after<fim_middle>")


def test_adapters_side_by_side(visit, tiny_dir, adapter_dirs):
    core = Core(Settings(model=tiny_dir, adapters=adapter_dirs, dtype="float32"))
    with served(core) as url:
        me = visit(url).open("Completion")
        me.unfold("Constraints")
        me.set(Prompt="x", regex="[a-z]{12}")
        me.choose("adapter", "b.v2")
        me.choose("Side by side with", "adapter=base")
        me.field("Side by side with").blur()
        me.write("Complete")
        wanted = ["x" + reply(core, "x", regex="[a-z]{12}", adapter=name).text for name in ("b.v2", "base")]
        assert me.tab.locator(".variants .words").all_text_contents() == wanted and len(set(wanted)) == 2
