"""A prompt as pages show it."""

from mmicl.episodes.prompt import Image, Prompt, Proxy, segment_text
from mmicl.io.images.decoding import ImageLoader, thumbnail_uri


def prompt_view(prompt: Prompt, images: ImageLoader) -> list[tuple[str, str]]:
    """A prompt as the `prompt` macro shows it: pairs of a kind and a text or image."""
    return [
        ("image", thumbnail_uri(images(segment.hash)))
        if isinstance(segment, Image)
        else ("proxy" if isinstance(segment, Proxy) else "text", segment_text(segment))
        for segment in prompt.segments
    ]
