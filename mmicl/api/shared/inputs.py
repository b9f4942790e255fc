"""The images that `classify` and `predict` answer: in files, folders, tables or memory."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mmicl.api.arguments import Settings, wrong_type
from mmicl.api.in_memory import as_table
from mmicl.api.shared.examples import as_image
from mmicl.classifier.queries import source_of
from mmicl.io.config import Section
from mmicl.io.errors import UserError
from mmicl.io.images.decoding import ImageInput
from mmicl.io.images.sources import ImageSource
from mmicl.io.tables import NoHeader
from mmicl.layouts.folders.class_folders import find_images
from mmicl.layouts.rows import BadRow, Row
from mmicl.layouts.source import Source

_IMAGES = (bytes, Image.Image, np.ndarray)
_ONLY_IMAGES = ("class_folders", "caption_files", "voc", "yolo", "coco", "coco_instances")


class ReaderSettings(Section):
    """How the examples and the inputs are read. Each setting applies to those that take it."""

    kind: str | None = None
    """The examples' layout, where it is not recognised."""
    columns: dict[str, str] = {}
    """Our column names, to the tables' where they differ: `columns.answer=breed`."""
    images: str | None = None
    """Where the tables' images are, if not beside them."""
    encoding: str | None = None
    """Of tables that are not Unicode, such as `cp1250`."""
    sheet: str | None = None
    """Of an xlsx file with several tables."""

    @property
    def reader(self) -> dict[str, Any]:
        return self.model_dump(include={*ReaderSettings.model_fields}, exclude_defaults=True)


@dataclass(frozen=True)
class Input:
    """One of the things that a caller gave."""

    name: str
    content: ImageInput
    """An image, or the path of an image, a folder or a table."""
    label: Any = None
    is_paired: bool = False
    """Whether it came as (image, label), so that it is one image."""
    is_temporary: bool = False
    """Whether it is a table in memory, which was written out."""

    @property
    def source(self) -> Path | None:
        """Its path, if that may stand for many images."""
        return self.content if isinstance(self.content, Path) and not self.is_paired else None

    def name_of(self, written: str, number: int) -> str:
        """What to call one of its images. A file that we made means nothing to the caller."""
        is_ours = self.is_temporary and written.startswith(str(Path(self.name).parent))
        return f"row {number}" if is_ours else written


def open_inputs(argument: str, images: Any, reader: Settings, stack: ExitStack) -> list[Input]:
    """From a path, a table in memory, or a list of paths, images or (image, label) pairs."""
    if isinstance(images, np.ndarray) and images.ndim == 4:
        images = list(images)
    items = [images] if isinstance(images, (str, os.PathLike, *_IMAGES)) else images
    if not isinstance(items, list | tuple) or any(isinstance(item, Mapping) for item in items):
        path = stack.enter_context(as_table(argument, images, reader))
        return [Input(str(path), path, is_temporary=True)]
    if not items:
        raise UserError("There are no images to answer.")
    inputs = []
    for number, item in enumerate(items):
        is_paired = isinstance(item, tuple | list) and len(item) == 2
        image = as_image(item[0] if is_paired else item)
        if not isinstance(image, (Path, *_IMAGES)):
            raise wrong_type(
                f"{argument}[{number}]", image, "a path, bytes, a PIL image or an array"
            )
        name = str(image) if isinstance(image, Path) else f"number {number}"
        inputs.append(Input(name, image, item[1] if is_paired else None, is_paired))
    return inputs


def own_paths(inputs: Sequence[Input]) -> list[Path]:
    """The user's own files and folders."""
    return [i.content for i in inputs if isinstance(i.content, Path) and not i.is_temporary]


def rows_or_files(path: Path, reader: Settings) -> Iterator[Row | BadRow | Path]:
    """A table's rows as they are read. Of a folder, every image, unless a table has questions."""
    if not (source := source_of(path, reader)):
        yield path
        return
    files = find_images(path) if path.is_dir() else []
    has_only_images = source.kind in _ONLY_IMAGES or (
        source.kind == "imagefolder" and not _asks_questions(source)
    )
    if files and has_only_images:
        yield from files
    elif source.kind != "class_folders" or source.refusal:
        yield from (row for row in _rows(source) if isinstance(row, Row) or row.fault)


def written_name(image: ImageSource, row: Row) -> str:
    return image.name if image.name and not image.box else image.path or row.where


def _rows(source: Source) -> Iterator[Row | BadRow]:
    optional = {"unlabelled": True} if source.takes("unlabelled") else {}
    return source.reader(unanswered=True, **optional).rows()


def _asks_questions(source: Source) -> bool:
    try:
        first = next((row for row in _rows(source) if isinstance(row, Row)), None)
    except NoHeader:  # Its tables hold something else.
        return False
    return bool(first and (first.question or first.options or len(first.pictures) > 1))
