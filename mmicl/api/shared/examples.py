"""The labelled examples of `classify`, `ask` and `serve`: in files, or in memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from mmicl.api.arguments import Settings
from mmicl.api.in_memory import are_pairs, as_path
from mmicl.classifier.examples import Pairs, read_examples


class GivenExamples(NamedTuple):
    pairs: Pairs
    paths: list[Path]
    """What was read with the reader's settings, if anything."""


@contextmanager
def open_examples(examples: Any, reader: Settings) -> Iterator[GivenExamples]:
    """Their images can be read for the length of the block."""
    if are_pairs(examples):
        yield GivenExamples([(as_image(image), label) for image, label in examples], [])
        return
    with as_path("examples", examples, reader) as path:
        yield GivenExamples(read_examples(path, **reader), [Path(path)])


def as_image(given: Any) -> Any:
    """Where only an image can stand, text names its file."""
    return Path(given) if isinstance(given, str | os.PathLike) else given
