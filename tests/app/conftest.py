import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.app.visitor import Visitor
from tests.helpers import require

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("google-chrome") or playwright.chromium.executable_path
        require(Path(path).exists(), "Chromium on the PATH, or `playwright install chromium`")
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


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
