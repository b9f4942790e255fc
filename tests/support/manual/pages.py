"""The manual's pages, and the blocks, commands and links in them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from braceexpand import braceexpand
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def _inline_tokens(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def blocks(page):
    """Fenced and indented ones. The latter count as `text`."""
    return [
        Block(f"{page.name}:{token.map[0] + 1}", _language(token), token.content)
        for token in _tokens(page)
        if token.type in ("fence", "code_block")
    ]


def _language(token):
    return token.info if token.type == "fence" else "text"


def code_spans(page):
    return [token.content for token in _inline_tokens(page) if token.type == "code_inline"]


def commands(text):
    """The words of each command, as a shell would split them and expand their braces."""
    lines = [shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines()]
    return [[each for word in line for each in _expanded(word)] for line in lines if line]


def _expanded(word):
    was_quoted = " " in word
    return [word] if was_quoted else braceexpand(word)


def commands_of(page, language):
    own = [block for block in blocks(page) if block.language == language]
    return [command for block in own for command in commands(block.text)]


def anchors(page):
    """Those that GitHub gives the headings."""
    tokens = _tokens(page)
    titles = [tokens[n + 1].content for n, each in enumerate(tokens) if each.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    tokens = [token for token in _inline_tokens(page) if token.type in ("link_open", "image")]
    links = [token.attrs.get("href") or token.attrs["src"] for token in tokens]
    return [link for link in links if "://" not in link and not _leads_somewhere(link, page)]


def _leads_somewhere(link, page):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))
