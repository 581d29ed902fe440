import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.app.visitor import TIMEOUT_MS, Visitor
from tests.helpers import require

expect.set_options(timeout=TIMEOUT_MS)
BROWSERS = ("chromium-headless-shell", "chromium", "google-chrome")  # the first takes the least CPU
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = next(filter(None, map(shutil.which, BROWSERS)), playwright.chromium.executable_path)
        require(Path(path).exists(), "Chromium on the PATH, or `playwright install chromium`")
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def visit(browser):
    """Opens a URL as a new visitor, with a browser profile of their own."""
    visitors = []

    def visit(url, beside=None, **options):
        """`beside` is a visitor in whose browser this is a second tab."""
        context = beside.page.context if beside else browser.new_context(viewport={"width": 1440, "height": 1000})
        visitors.append(Visitor(context, url, **options))
        return visitors[-1]

    yield visit
    for visitor in visitors:
        visitor.page.context.close()
    assert not [error for visitor in visitors for error in visitor.script_errors]
