import re
from pathlib import Path

from playwright.sync_api import expect

from tests.helpers import wait_until

TIMEOUT_MS = 60_000  # long, since the browser shares two cores with the app and with other tests
# Gradio keeps one stream open for all events, sometimes long after the last has ended. So the page counts the events
# themselves: each is open from its request until the stream says that it is complete.
_COUNT_EVENTS = """
window.openEvents = {asked: 0, joined: new Set(), completed: new Set()}
const plainFetch = window.fetch
window.fetch = async (url, options) => {
    const address = String(url.url ?? url)
    const counts = /gradio_api\\/(queue\\/join|upload\\?)/.test(address)
    openEvents.asked += counts
    try {
        const response = await plainFetch(url, options)
        if (address.includes("queue/join") && response.ok)
            openEvents.joined.add((await response.clone().json()).event_id)
        if (address.includes("queue/data") && response.ok) watch(response.clone())
        return response
    } finally {
        openEvents.asked -= counts
    }
}
async function watch(response) {
    let rest = ""
    try {
        for await (const text of response.body.pipeThrough(new TextDecoderStream())) {
            const lines = (rest + text).split("\\n")
            rest = lines.pop()
            for (const line of lines.filter(line => line.includes('"process_completed"')))
                openEvents.completed.add(JSON.parse(line.slice(5)).event_id)
        }
    } catch {}  // the page has closed the stream
}
"""


class Visitor:
    """The page, as a person uses it."""

    def __init__(self, context, url, password=None, tab="Chat"):
        self.page = context.new_page()
        self.page.set_default_timeout(TIMEOUT_MS)
        self.script_errors = []
        self.page.on("pageerror", lambda error: self.script_errors.append(error))
        self.page.add_init_script(_COUNT_EVENTS)
        self.page.goto(url)
        if password:
            self.log_in(password)
        self.panel = self.page.locator("#panel")
        if tab:
            self.open(tab)

    def log_in(self, password):
        self.page.get_by_label("username").fill("me")
        self.page.get_by_label("password").fill(password)
        self.page.get_by_role("button", name="Login").click()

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
            self.wait_for_answers()  # Gradio's open list can throw when its choices change under it
            self.field(label).click()
            self.wait_for_frames()
            return wanted.is_visible()

        wanted = self.page.get_by_role("option", name=option).first
        wait_until(offered, TIMEOUT_MS / 1000)
        wanted.click()

    def unfold(self, title):
        self.page.get_by_role("button", name=title).locator("visible=true").click()
        self.wait_for_answers()  # its fields get their values just after they appear

    def press(self, name):
        self.tab.get_by_role("button", name=name, exact=True).last.click()

    def write(self, button):
        """Press a button, or click an element, and wait until the model has written."""
        self.tab.locator(".turn, .hint").last.evaluate("turn => turn.dataset.stale = 'until it is redrawn'")
        self.press(button) if isinstance(button, str) else button.click()
        last = ".turns > :last-child .turn:not([data-stale])"
        expect(self.tab.locator(f"{last} :is([data-action=edit], [data-action=keep])").first).to_be_visible()
        return self.texts()[-1]

    def say(self, message):
        self.field("Message").fill(message)
        return self.write("Send")

    def ask(self, **fields):
        """Fill in the Task tab, which must be open, and return its answer."""
        self.tab = self.page.locator("#task")
        for name, text in fields.items():
            self.tab.locator(f"textarea[name={name}]").fill(text)
        self.press("Answer")
        return self.tab.locator(".prompt-view .new").text_content()

    def texts(self):
        """Exactly as written."""
        while count := (formatted := self.tab.locator(".turn:has(.markdown)")).count():
            formatted.first.locator("[data-way=text]").click()
            expect(formatted).to_have_count(count - 1)
        return self.tab.locator(".turn").evaluate_all(
            "turns => turns.map(turn => [...turn.querySelectorAll('.words')].map(each => each.textContent).join(''))"
        )

    def upload(self, text, name="sums.csv"):
        file = {"name": name, "mimeType": "text/plain", "buffer": text.encode()}
        self.tab.locator("#new-run input[type=file], [data-testid=Upload-upload-button]").set_input_files(file)
        self.wait_for_answers()

    def view(self, title):
        self.tab.get_by_role("tab", name=title, exact=True).click()

    def select(self, label, value):
        self.tab.get_by_label(label, exact=True).select_option(value)

    def cell(self, row, name):
        """Of the editor of sets, whose first row is common to all."""
        return self.tab.locator(".set").nth(row).locator(f"[name={name}]")

    def reload(self):
        self.page.reload()
        expect(self.tab).to_be_visible()

    def wait_for_frames(self):
        """Until the page has drawn what it was told to. Unlike a pause, this waits longer on a busy machine."""
        self.page.evaluate("async () => { for (let n = 0; n < 15; n++) await new Promise(requestAnimationFrame) }")

    def wait_for_answers(self):
        """Until the page waits for no event. One event can start another, so it looks twice."""

        def is_idle():
            self.wait_for_frames()
            return self.page.evaluate("!openEvents.asked && openEvents.joined.isSubsetOf(openEvents.completed)")

        wait_until(lambda: is_idle() and is_idle(), TIMEOUT_MS / 1000)

    def download(self, button):
        with self.page.expect_download() as download:
            self.press(button)
        return Path(download.value.path())
