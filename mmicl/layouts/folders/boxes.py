"""Images whose objects have boxes and labels, as rows."""

import io
import os
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from PIL import Image
from pydantic import Field

from mmicl.io.errors import UserError, first_line
from mmicl.io.images.decoding import FORMATS
from mmicl.io.images.sources import FloatBox, ImageSource
from mmicl.io.text import one_form
from mmicl.layouts.base import Rows
from mmicl.layouts.labelling import MayBeClasses
from mmicl.layouts.rows import BadRow, LeftOut, Row, convert
from mmicl.layouts.splits import most_held_out

_TURNED = (5, 6, 7, 8)
"""The EXIF orientations that swap an image's sides."""


class Object(NamedTuple):
    label: str
    box: FloatBox
    left_out: str = ""
    """Why it is not used."""


def upright_size(image: ImageSource) -> tuple[int, int]:
    """An image's width and height as it is shown, from its header."""
    try:
        with Image.open(image.path or io.BytesIO(image.data or b""), formats=FORMATS) as opened:
            turned = Image.Image.getexif(opened).get(0x0112) in _TURNED
            return opened.size[::-1] if turned else opened.size
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"the image {image.path} cannot be read: {first_line(error)}") from None


class Boxes(MayBeClasses):
    """A row for each object: its image and its crop, or, as classes, its crop alone."""

    tells_unread: ClassVar[bool] = True
    min_side: float = Field(2, ge=1)
    """Objects with a shorter side, in pixels, are left out."""

    @abstractmethod
    def annotations(self) -> Iterator[tuple[str, Any]]:
        """The place and record of each image's annotation."""

    @abstractmethod
    def objects(self, record: Any) -> tuple[Path, str | None, list[Object]]:
        """A record's image, the split that a list gives it, and its objects."""

    def read(self) -> Rows:
        for annotation in self.annotations():
            left_out: list[BadRow] = []
            yield from convert([annotation], partial(self._rows, left_out))
            yield from left_out

    def _rows(self, left_out: list[BadRow], where: str, record: Any) -> Iterator[Row]:
        path, listed, objects = self.objects(record)
        if not objects:
            raise LeftOut("it has no objects")
        scene = ImageSource(str(path))
        name = one_form(Path(os.path.relpath(path, self.image_folder)).as_posix())
        split = most_held_out([listed, self.split_of_images([scene]), listed or self.named_split])
        # Roboflow saves altered copies of one photograph as NAME.rf.HASH.jpg.
        group = path.name.partition(".rf.")[0] if ".rf." in path.name else name
        for number, (label, box, reason) in enumerate(objects, 1):
            if min(box[2] - box[0], box[3] - box[1]) < self.min_side:
                reason = f"it is smaller than {self.min_side:g} pixels"
            if reason:
                left_out.append(BadRow(f"{where}, object {number}", reason, fault=False))
                continue
            task = "classification" if self.classes else "region"
            images = (scene.crop(box),) if self.classes else (scene, scene.crop(box))
            place, key = f"{where}, object {number}", f"{name}#{number}"
            yield Row(place, key, task, images, (one_form(label),), group=group, split=split)
