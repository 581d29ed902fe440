"""What only a trained model writes, in a real browser."""

import json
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


def test_granite_calls_a_tool_and_uses_its_result(visit):
    with served(Core(Settings(model="ibm-granite/granite-4.0-350m"))) as url:
        me = visit(url)
        me.unfold("System prompt")
        me.set(Tools=json.dumps([WEATHER]), max_new_tokens=40, Message="Wie ist das Wetter in Zürich?")
        me.press("Send")
        expect(me.tab.locator(".call")).to_contain_text("Calls get_weather")
        me.press("add the tool's result")
        me.field("Edit this turn").fill('{"celsius": 17}')
        assert "17" in me.write("save")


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
    """Passes TCP on to a port, until it is cut."""

    def __init__(self, port):
        self.server, self.ends = socket.create_server(("127.0.0.1", 0)), []
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def cut(self):
        for end in self.ends[:]:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self, port):
        with suppress(OSError):
            while True:
                pair = self.server.accept()[0], socket.create_connection(("127.0.0.1", port))
                self.ends += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)


def test_a_socket_that_is_cut_in_mid_reply_loses_no_text(visit, smol):
    with served(smol) as url, (cable := Cable(port_of(url))).server:
        me = visit(f"http://127.0.0.1:{cable.server.getsockname()[1]}/")
        me.unfold("Stopping")
        me.set(max_new_tokens=2000, min_new_tokens=2000, Message="Tell a story.")
        me.press("Send")
        expect(me.tab.locator(".turn .figures")).to_contain_text("tokens/s")
        me.set(Message="typed meanwhile")
        with me.page.expect_navigation():
            cable.cut()
        expect(me.field("Message")).to_have_value("typed meanwhile")
        expect(me.tab.locator(".turn.user")).to_contain_text("Tell a story.")
        expect(me.tab.locator(".turn.assistant")).to_be_visible()
