"""Filling in the templates of model cards."""

from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mmicl.outputs.pages import markdown_text


def render_card(template: str, values: Mapping[str, Any]) -> str:
    environment = Environment(
        loader=PackageLoader("mmicl.release", "."), undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"text": markdown_text, "python": _python}
    return environment.get_template(template).render(values) + "\n"


def _python(value: object) -> str:
    """A literal that cannot end its block of code."""
    return ascii(value).replace("`", "\\x60")
