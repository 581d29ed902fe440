"""What only a trained model writes, in a real browser."""

import json
import re
import socket
import threading
from contextlib import suppress

from playwright.sync_api import expect

from handler_core.core import Core
from handler_core.settings import Settings
from tests.app.test_nothing_is_lost import port_of
from tests.helpers import served

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


def test_granite_makes_two_calls_and_uses_both_results(visit):
    with served(Core(Settings(model="ibm-granite/granite-4.0-350m"))) as url:
        me = visit(url)
        me.unfold("System prompt")
        me.set(Tools=json.dumps([WEATHER]), max_new_tokens=70, Message="What is the weather in Zurich and in Oslo?")
        me.press("Send")
        me.field("Result of call 1").fill('{"celsius": 17}')
        me.press("save the results")
        expect(me.tab.locator(".notice.error")).to_contain_text("a result for every call")
        me.field("Result of call 2").fill('{"celsius": 4}')
        assert re.search(r"\b17\b.*\b4\b", me.write("save the results"), re.DOTALL)


def test_markdown_lists_and_code_are_drawn(visit, core):
    reply = "1. one\n2. two\n   - inner\n\n```python\n    indented = '<b>'\n```"
    with served(core) as url:
        me = visit(url)
        turns = [{"role": "user", "content": "List?"}, {"role": "assistant", "content": reply}]
        me.upload(json.dumps({"messages": turns}), "c.jsonl")
        expect(me.tab.locator(".markdown ol > li")).to_have_count(2)
        expect(me.tab.locator(".markdown ol ul > li")).to_have_css("list-style-type", "circle")
        assert me.tab.locator(".code pre").text_content().rstrip() == "    indented = '<b>'"


class Cable:
    """Passes TCP on to a port, except while it is cut."""

    def __init__(self, port):
        self.server, self.ends = socket.create_server(("127.0.0.1", 0)), []
        self.is_cut = False
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def cut(self):
        self.is_cut = True
        for end in self.ends[:]:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self, port):
        with suppress(OSError):
            while True:
                browser = self.server.accept()[0]
                if self.is_cut:
                    browser.close()
                    continue
                pair = browser, socket.create_connection(("127.0.0.1", port))
                self.ends += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


def test_all_that_is_typed_during_an_outage_is_kept(visit, smol):
    with served(smol) as url, (cable := Cable(port_of(url))).server:
        me = visit(f"http://127.0.0.1:{cable.server.getsockname()[1]}/")
        me.open("Eval").open("Chat").unfold("Stopping")  # each part of the page is loaded when it is first shown
        me.set(max_new_tokens=2000, min_new_tokens=2000, Message="Tell a story.")
        me.press("Send")
        expect(me.tab.locator(".turn .figures")).to_contain_text("tokens/s")
        cable.cut()
        expect(me.page.locator("#connection")).to_contain_text("The connection is lost")
        typed = {"Message": "typed meanwhile", "top_k": "33", "seed": "7"}
        me.set(**typed)
        me.field("ignore_eos").check()
        me.page.get_by_label("range slider for Slider of top_p").fill("0.5")
        me.field("Side by side with").fill("top_k=5")
        me.field("Side by side with").press("Enter")
        me.open("Eval").cell(1, "system").fill("Be brief.")
        me.tab.get_by_label("Find a better prompt").check()
        with me.page.expect_navigation():
            cable.is_cut = False
        expect(me.tab.get_by_label("Find a better prompt")).to_be_checked()
        expect(me.cell(1, "system")).to_have_value("Be brief.")
        me.open("Chat").unfold("Stopping")
        for label, value in (typed | {"top_p": "0.5"}).items():
            expect(me.field(label)).to_have_value(value)
        expect(me.field("ignore_eos")).to_be_checked()
        expect(me.panel.locator(".token")).to_contain_text("top_k=5")
        expect(me.tab.locator(".turn.user")).to_contain_text("Tell a story.")
        expect(me.tab.locator(".turn.assistant")).to_be_visible()
