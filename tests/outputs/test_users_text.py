"""A user's text stays text in cards, tables and the terminal."""

import pytest
from markdown_it import MarkdownIt

from mmicl.io.errors import plain_output
from mmicl.outputs.pages import latex_text, markdown_text


@pytest.mark.parametrize(
    "text",
    [
        *("__draft__", "~~old~~ terms", "_a_ *b* `c`", "a_b_ _c", "[a](b) ![a](b)", "<b>&amp;"),
        *("# title", "- item", "+ item", "1. item", "2) item", "> quote", "---", "a|b\\", "~~~"),
    ],
)
def test_markdown_shows_it_as_it_is(text):
    opening, inline, _ = MarkdownIt("commonmark").enable("strikethrough").parse(markdown_text(text))
    assert opening.type == "paragraph_open"
    assert [(token.type, token.content) for token in inline.children] == [("text", text)]


def test_only_what_could_be_markup_is_escaped():
    assert markdown_text("coco_mini: CC-BY 4.0, -5 (#2)") == "coco_mini: CC-BY 4.0, -5 (#2)"
    assert markdown_text("$x$ :cat:\n\x1b[2J") == r"\$x\$ \:cat: \\x1b\[2J"
    assert latex_text(r"50% a_b \x{--}") == r"50\% a\_b \textbackslash{}x\{-{}-\}"


def test_the_terminal_is_shown_control_characters(capsys):
    with plain_output():
        print("a\x1b[2J\r\u202e\tkočka")
    assert capsys.readouterr().out == "a\\x1b[2J\\r\\u202e\tkočka\n"
