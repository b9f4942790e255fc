"""Images that lie inside a larger file, and are read from it only when their bytes are needed."""

import os
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import IO, Any

from mmicl.io.images.sources import ImageSource
from mmicl.layouts.rows import Row

_SLOT: Any = vars(ImageSource)["data"]


class _Deferred(ImageSource):
    """An `ImageSource` that holds a function in place of its bytes, and calls it at each use."""

    __slots__ = ()

    @property
    def data(self) -> Any:
        held = _SLOT.__get__(self)
        return held() if callable(held) else held

    @data.setter
    def data(self, value: Any) -> None:
        _SLOT.__set__(self, value)

    def __repr__(self) -> str:
        return repr(ImageSource(**_values(self)))


def _values(image: ImageSource) -> dict[str, Any]:
    return {field.name: getattr(image, field.name) for field in fields(ImageSource)}


def deferred(read: Callable[[], bytes]) -> ImageSource:
    """An image whose bytes `read` gives."""
    held: Any = read
    return _Deferred(data=held)


class Overflow:
    """Moves rows' embedded images to a nameless temporary file, so that rows are cheap to keep."""

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def lighten(self, row: Row) -> Row:
        """The same row, holding no image's bytes. An image and its crops are written once."""
        readers: dict[int, Callable[[], bytes]] = {}
        images = list(row.pictures)
        for index, image in enumerate(images):
            if type(image) is ImageSource and (data := image.data):
                read = readers[id(data)] = readers.get(id(data)) or self._store(data)
                values: dict[str, Any] = {**_values(image), "data": read}
                images[index] = _Deferred(**values)
        return replace(row, pictures=tuple(images)) if readers else row

    def _store(self, data: bytes) -> Callable[[], bytes]:
        start = self._file.tell()
        self._file.write(data)
        self._file.flush()
        return partial(self._read, start, len(data))

    def _read(self, start: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, start)
