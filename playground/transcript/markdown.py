"""A model's Markdown as HTML. Its tags stay text, and it loads nothing from elsewhere."""

from functools import lru_cache
from typing import Any

from markdown_it import MarkdownIt
from markupsafe import Markup

_MAX_CHARACTERS = 20_000  # longer text is shown as it is, since a stream renders it ten times a second
_MAX_CELLS = 20_000  # a table is filled up with the cells that its rows lack
_CODE = '<section class="code"><button class="link" data-action="copy">copy</button><pre>{}</pre></section>'

_parser = MarkdownIt("js-default", {"breaks": True, "maxNesting": 20}).disable(["image", "reference"])


@lru_cache(maxsize=1024)
def markdown_html(text: str) -> Markup | None:
    """Render Markdown, or return None where the result would be too large."""
    return Markup(_parser.render(text)) if len(text) <= _MAX_CHARACTERS and _cells_at_most(text) <= _MAX_CELLS else None


def _cells_at_most(text: str) -> int:
    lines = text.splitlines()
    return len(lines) * max((line.count("|") for line in lines), default=0)


def _code(renderer: Any, tokens: list[Any], at: int, *_: Any) -> str:
    return str(Markup(_CODE).format(tokens[at].content))


def _link(renderer: Any, tokens: list[Any], at: int, *others: Any) -> str:
    tokens[at].attrs |= {"target": "_blank", "rel": "noopener noreferrer nofollow", "title": tokens[at].attrs["href"]}
    return renderer.renderToken(tokens, at, *others)


_parser.add_render_rule("fence", _code)
_parser.add_render_rule("code_block", _code)
_parser.add_render_rule("link_open", _link)
