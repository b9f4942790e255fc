"""The labelled examples that a classifier is made from."""

from pathlib import Path

from mmicl.io.images import ImageInput
from mmicl.layouts.classes import labelled_images


def read_examples(path: str | Path) -> list[tuple[ImageInput, str]]:
    """The (image, label) pairs of class folders or a table."""
    return list(labelled_images(path))
