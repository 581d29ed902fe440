import re
from pathlib import Path

from playwright.sync_api import expect

from tests.helpers import wait_until


class Visitor:
    """The page, as a person uses it."""

    def __init__(self, context, url, password=None):
        context.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        self.page = context.new_page()
        self.page.set_default_timeout(40_000)
        self.script_errors = []
        self.page.on("pageerror", lambda error: self.script_errors.append(error))
        self.page.goto(url)
        if password:
            self.page.get_by_label("username").fill("me")
            self.page.get_by_label("password").fill(password)
            self.page.get_by_role("button", name="Login").click()
        self.panel = self.page.locator("#panel")
        self.open("Chat")

    def open(self, title):
        self.page.get_by_role("tab", name=title).click()
        self.tab = self.page.locator(f"#{title.lower()}")
        expect(self.tab).to_be_visible()
        return self

    def field(self, label):
        """A label's text goes on with its help."""
        return (
            self.page.get_by_label(re.compile(rf"^\s*(number input for )?{re.escape(label)}(\s|$)"))
            .locator("visible=true")
            .first
        )

    def set(self, **values):
        for name, value in values.items():
            self.field(name).fill(str(value))

    def choose(self, label, option):
        def offered():  # choices that depend on the browser's storage arrive after the page
            self.field(label).blur()
            self.field(label).click()
            self.page.wait_for_timeout(200)
            return wanted.is_visible()

        wanted = self.page.get_by_role("option", name=option).first
        wait_until(offered)
        wanted.click()

    def unfold(self, title):
        self.page.get_by_role("button", name=title).locator("visible=true").click()

    def press(self, name):
        self.tab.get_by_role("button", name=name, exact=True).last.click()

    def write(self, button):
        """Press a button, or click an element, and wait until the model has written."""
        self.tab.locator(".turns").evaluate("turns => turns.dataset.stale = 'until it is redrawn'")
        self.press(button) if isinstance(button, str) else button.click()
        expect(
            self.tab.locator(
                ".turns:not([data-stale]) .turn:last-child :is([data-action=edit], [data-action=keep])"
            ).first
        ).to_be_visible()
        return self.texts()[-1]

    def say(self, message):
        self.field("Message").fill(message)
        return self.write("Send")

    def texts(self):
        return self.tab.locator(".turn").evaluate_all(
            "turns => turns.map(turn => [...turn.querySelectorAll('.words')].map(each => each.textContent).join(''))"
        )

    def download(self, button):
        with self.page.expect_download() as download:
            self.press(button)
        return Path(download.value.path())
