"""Images as a user's own tables and chats give them: paths, embedded data, and addresses."""

import base64
import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, TypeGuard
from urllib.parse import unquote

from mmicl.io.errors import UserError, first_line, shorten
from mmicl.io.files import cache_root, write_bytes
from mmicl.io.images.decoding import MAX_IMAGE_BYTES, stored_form
from mmicl.io.images.paths import find_file
from mmicl.io.images.sources import ImageSource
from mmicl.io.ledger import ignore
from mmicl.io.text import text_of
from mmicl.layouts.base import Layout

DOWNLOAD_SECONDS = 30
ORIGIN = "copy_of"
"""Beside the `path` of a temporary file, the key of the user's own file."""
RECENT_IMAGES = 4096
"""How many paths a reader remembers, since rows often share an image."""

# How JPEG, PNG, GIF, WebP, BMP and TIFF files begin in base64.
_BASE64 = re.compile(r"(?:/9j/|iVBORw|R0lGOD|UklGR|Qk|SUkq|TU0A)[A-Za-z0-9+/=\s]{64,}")
# Label Studio's addresses. It puts eight digits before the name of a file that is uploaded.
_SERVED = re.compile(
    r"(?:https?://[^/]+)?/data/"
    r"(?:upload/(?:[0-9]+/)?((?:[0-9a-f]{8}-)?(.+))|local-files/?\?d=(.+))"
)


def image_from(value: Any, folder: Path) -> ImageSource:
    """An image from a path, bytes, base64, a `data:` URI, or the `{bytes, path}` of `datasets`."""
    value = _unwrapped(value)
    return ImageSource(data=value) if isinstance(value, bytes) else ImageSource.at(folder, value)


def is_name(value: Any) -> TypeGuard[str]:
    """Whether a value is a text short enough to be a path."""
    return isinstance(value, str) and len(value) < 4096


def is_path(value: Any) -> TypeGuard[str]:
    """Whether a value names an image's file or address, and is not the image itself."""
    return is_name(value) and not value.startswith("data:") and not is_base64_image(value)


def is_base64_image(value: Any) -> bool:
    return isinstance(value, str) and _BASE64.fullmatch(value) is not None


def _unwrapped(value: Any) -> bytes | str:
    """An image's bytes, or else its path or address."""
    if isinstance(value, dict):
        ignore(value, ["path", "detail"])  # A name beside the bytes, and a hint for a server.
        if not (inner := value.get("bytes") or value.get("path") or value.get("url")):
            raise UserError(f"the image {shorten(value)} has no bytes, path or url")
        value = inner
    if isinstance(value, str) and (value.startswith("data:") or is_base64_image(value)):
        try:
            return base64.b64decode(value.rpartition(",")[2])
        except ValueError:
            raise UserError(f"the image {shorten(value)} is not valid base64") from None
    return value if isinstance(value, bytes) else text_of(value)


class OwnFiles(Layout):
    """A layout for files that users write, or that their tools write for them."""

    tells_unread: ClassVar[bool] = True

    download: bool = False
    """Fetch the images that are given as http or https addresses, once, into the cache."""

    def image(self, value: Any, folder: Path, others: Iterable[Path] = ()) -> ImageSource:
        """The image that a cell or field gives. A path is sought in `folder`, then in `others`."""
        image = self._find(_unwrapped(value), folder, others)
        if isinstance(value, dict):
            origin = value.get("path" if value.get("bytes") else ORIGIN)
            if is_name(origin):
                return replace(image, origin=str(folder / origin.replace("\\", "/")))
        return image

    def _find(self, written: bytes | str, folder: Path, others: Iterable[Path]) -> ImageSource:
        if isinstance(written, bytes):
            return ImageSource(data=written)
        if self.download and written.startswith(("http://", "https://")):
            return ImageSource(str(_downloaded(written)))
        if _is_file(plain := os.path.join(folder, written)):  # noqa: PTH118 - the usual case
            return ImageSource(plain)
        folders, missing = (folder, *others), ""
        for name in self._spellings(written):
            first = find_file(str(folder), name)
            if _is_file(first):
                return ImageSource(first)
            elsewhere = [path for f in folders[1:] if _is_file(path := find_file(str(f), name))]
            if len(elsewhere) > 1:
                raise UserError(
                    f"{shorten(written)} could be {' or '.join(elsewhere)}. Set images=…"
                )
            if elsewhere:
                return ImageSource(elsewhere[0])
            missing = missing or first
        if _SERVED.fullmatch(written):
            raise UserError(
                f"{shorten(written)} is in Label Studio's own storage. Set images=FOLDER to the "
                "folder that was uploaded, or to Label Studio's media/upload"
            )
        return ImageSource(missing)

    def _spellings(self, written: str) -> Iterable[str]:
        """The path as written; then, if it is another machine's, ever shorter ends of it."""
        served = _SERVED.fullmatch(written)
        if not served or "://" not in written:
            yield written
        if served or (self.images and written.startswith("/")):
            parts = (unquote(served[3] or written) if served else written).split("/")
            yield from filter(None, ("/".join(parts[start:]) for start in range(len(parts))))
        if served and served[2]:
            yield unquote(served[2])


def _is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - Path.is_file raises for a name that is too long


def _downloaded(url: str) -> Path:
    from http.client import HTTPException
    from urllib.request import urlopen

    path = cache_root() / "downloads" / hashlib.sha256(url.encode()).hexdigest()
    if not path.is_file():
        try:
            with urlopen(url, timeout=DOWNLOAD_SECONDS) as reply:
                data = reply.read(MAX_IMAGE_BYTES + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise UserError(f"{shorten(url, 200)} cannot be fetched: {first_line(error)}") from None
        if len(data) > MAX_IMAGE_BYTES:
            raise UserError(f"{shorten(url, 200)} is larger than {MAX_IMAGE_BYTES >> 20} MB")
        stored_form(data, shorten(url, 200))  # An error page or half a file is not kept.
        write_bytes(path, data)
    return path
