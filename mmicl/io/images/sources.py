"""Where an image is to be found, before it is opened."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmicl.io.images.paths import find_file
from mmicl.io.text import text_of

DEFAULT_FRAMES = 8
FloatBox = tuple[float, float, float, float]


@dataclass(frozen=True, slots=True)
class ImageSource:
    """A file or embedded bytes; optionally a box cut from it, or one frame of it."""

    path: str = ""
    data: bytes | None = None
    box: FloatBox | None = None
    """Left, top, right, bottom, in pixels."""
    frame: tuple[int, int] | None = None
    """Frame `i` of `n`, counted from 0, spread evenly over a video."""
    name: str = field(default="", compare=False)
    """What the text calls a crop when it is not shown, such as "person". Of a query to answer,
    its path as the table writes it."""
    origin: str = field(default="", compare=False)
    """The file that it is a copy of, if that is known. Its folders may name a split."""

    @classmethod
    def at(cls, folder: Path | str, written: object) -> "ImageSource":
        """A path as a table gives it: relative to a folder, perhaps written on Windows."""
        return cls(find_file(str(folder), text_of(written)))

    @property
    def content(self) -> Path | bytes:
        """Its whole file."""
        return Path(self.path) if self.data is None else self.data

    def crop(
        self, box: Sequence[Any], name: str = "region", *, xywh: bool = False
    ) -> "ImageSource":
        left, top, right, bottom = (float(value) for value in box[:4])
        if xywh:
            right, bottom = left + right, top + bottom
        return ImageSource(self.path, self.data, (left, top, right, bottom), name=name)

    def frames(self, count: int = DEFAULT_FRAMES) -> tuple["ImageSource", ...]:
        return tuple(ImageSource(self.path, self.data, frame=(i, count)) for i in range(count))
