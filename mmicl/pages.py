"""Self-contained HTML pages. Everything that a template shows is escaped."""

import re
from collections.abc import Mapping
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from mmicl.media import ImageLoader, thumbnail_uri
from mmicl.prompt import Image, Prompt, Proxy, segment_text


def render_page(package: str, template: str, values: Mapping[str, Any]) -> bytes:
    """Fill a template from a package's `html` folder. It may extend this package's `page.html`."""
    loader = ChoiceLoader([PackageLoader(package, "html"), PackageLoader("mmicl", "html")])
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    return environment.get_template(template).render(values).encode()


def prompt_view(prompt: Prompt, images: ImageLoader) -> list[tuple[str, str]]:
    """A prompt as the `prompt` macro shows it: pairs of a kind and a text or picture."""
    return [
        ("image", thumbnail_uri(images(segment.hash)))
        if isinstance(segment, Image)
        else ("proxy" if isinstance(segment, Proxy) else "text", segment_text(segment))
        for segment in prompt.segments
    ]


def markdown_text(value: object) -> str:
    """Any value as one line that Markdown shows as it is."""
    return re.sub(r"[\\`*\[\]<>|&]", r"\\\g<0>", " ".join(str(value).split()))
