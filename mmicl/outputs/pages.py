"""Self-contained HTML pages, and text for Markdown and LaTeX. All that is shown is escaped."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from mmicl.io.errors import one_line

# Underscores inside a word mean nothing. GitHub and the Hub add ~, $ and :emoji: to Markdown.
_MARKDOWN = re.compile(
    r"(?P<inside>(?<=[^\W_])_+(?=[^\W_]))|[\\`*_~$\[\]<>|&]|(?<!\w):(?=[\w+-]+:)"
)
_STARTS_BLOCK = re.compile(r"^(\d+(?=[.)] )|(?=#+ |[-+] |-{2,}$|=+$))(.)")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}", "\\": r"\textbackslash{}", "|": r"\textbar{}"}
    | {"~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}"}
)


def render_page(package: str, template: str, values: Mapping[str, Any]) -> bytes:
    """Fill a template from a package's `html` folder. It may extend this package's `page.html`."""
    return _environment(package).get_template(template).render(values).encode()


@cache
def _environment(package: str) -> Environment:
    loader = ChoiceLoader([PackageLoader(package, "html"), PackageLoader("mmicl", "html")])
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)


def markdown_text(value: object) -> str:
    """Any value as one line that Markdown shows as it is."""
    text = _MARKDOWN.sub(_escaped, one_line(value))
    return _STARTS_BLOCK.sub(r"\1\\\2", text)


def _escaped(match: re.Match[str]) -> str:
    return match["inside"] or "".join(f"\\{character}" for character in match[0])


def latex_text(value: object) -> str:
    """Any value as one line that LaTeX shows as it is."""
    return re.sub(r"-(?=-)", "-{}", one_line(value).translate(_LATEX))
