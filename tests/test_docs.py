import re

from docs.reference import pages
from tests.helpers import ROOT


def test_the_reference_pages_are_what_make_docs_writes():
    assert all(path.read_text(encoding="utf-8") == text for path, text in pages().items())


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
