"""Images by content hash, and their stored bytes: a whole file, a crop, or a video frame."""

import bisect
import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mmicl.io.errors import UserError
from mmicl.io.images.decoding import (
    MAX_IMAGE_PIXELS,
    ImageInput,
    content_hash,
    encode_image,
    load_image,
    pixel_hash,
    read_image_file,
    stored_and_shown,
    stored_extension,
    stored_form,
)
from mmicl.io.images.sources import FloatBox, ImageSource

BOX_TOLERANCE = 2.0
"""Published boxes often pass an edge by a pixel or so. Those are clipped; others are errors."""
# Playlists and concatenation scripts, which make FFmpeg open other files and URLs, are not here.
_CONTAINERS = "mov,mp4,m4a,3gp,3g2,mj2,matroska,webm,avi,mpeg,mpegts,flv,ogg,asf,gif"


class ImageReader:
    """Remembers the last scene and clip that it decoded, since their parts come together."""

    def __init__(self) -> None:
        self._key: object = None
        self._decoded: list[Image.Image] = []

    def read(self, source: ImageSource, *, check: bool = True) -> tuple[bytes, str]:
        """The stored bytes and their extension."""
        if source.box is None and source.frame is None:
            return stored_form(_file_bytes(source), _name(source), check=check)
        return encode_image(self._part(source), lossless=False)

    def read_with_pixels(self, source: ImageSource) -> tuple[bytes, Image.Image]:
        """The stored bytes, and the image as it was before any compression of ours."""
        if source.box is None and source.frame is None:
            return stored_and_shown(_file_bytes(source), _name(source))
        part = self._part(source)
        return encode_image(part, lossless=False)[0], part

    def _part(self, source: ImageSource) -> Image.Image:
        """A crop or a frame."""
        name = _name(source)
        index, count = source.frame or (0, 0)
        if (key := (source.path, source.data, count)) != self._key:
            self._decoded = (
                read_frames(source, count) if count else [load_image(_file_bytes(source), name)]
            )
            self._key = key
        image = self._decoded[index]
        return image.crop(_clip(source.box, image.size, name)) if source.box else image

    def read_again(self, image: ImageSource, digest: str) -> tuple[bytes, str]:
        """As `read`, for an image whose hash is known. A file kept as it is, is not decoded."""
        if image.box is None and image.frame is None:
            data = _file_bytes(image)
            if content_hash(data) == digest:
                return data, stored_extension(data)
        data, extension = self.read(image, check=False)
        if content_hash(data) != digest:
            raise UserError(f"image {image.path} changed while it was in use. Run it again.")
        return data, extension


class ImageBank:
    """Images outside a data set, by content hash. Files are read again when they are asked for.

    Calling it is an `ImageLoader`.
    """

    def __init__(self) -> None:
        self._reader = ImageReader()
        self._hashes: dict[ImageSource, str] = {}
        self._sources: dict[str, ImageSource | Image.Image] = {}
        self._pixel_hashes: dict[str, str] = {}

    def add(self, source: ImageSource | ImageInput) -> str:
        """Check an image and return its hash: for a file, the one a data set would give it."""
        if isinstance(source, ImageSource):  # Rows often share one.
            if source not in self._hashes:
                self._hashes[source] = content_hash(self._reader.read(source)[0])
            digest = self._hashes[source]
        elif isinstance(source, Image.Image | np.ndarray):
            source = load_image(source)
            digest = pixel_hash(source)
        elif isinstance(source, Path):
            source = ImageSource(str(source))
            digest = content_hash(self._reader.read(source)[0])
        elif isinstance(source, bytes):
            digest = content_hash(stored_form(source, "given as bytes")[0])
            source = ImageSource(data=source)
        else:
            kind = type(source).__name__
            raise UserError(
                f"An image must be a pathlib.Path, bytes, a PIL image or a NumPy array, not {kind}."
            )
        self._sources[digest] = source
        return digest

    def add_checked(self, digest: str, file: Path, pixels: str) -> None:
        """Take a file in its stored form, whose content hash and pixel hash are known."""
        self._sources[digest] = ImageSource(str(file))
        self._pixel_hashes[digest] = pixels

    def take(self, other: "ImageBank", digest: str) -> None:
        """Know one of another bank's images too."""
        self._sources.setdefault(digest, other._sources[digest])
        self._pixel_hashes.setdefault(digest, other.pixel_hash(digest))

    def pixel_hash(self, digest: str) -> str:
        """The same for all of the bank's images that have the same pixels. It decodes once."""
        source = self._sources[digest]
        if isinstance(source, Image.Image):
            return digest
        if digest not in self._pixel_hashes:
            self._pixel_hashes[digest] = pixel_hash(self._reader.read_with_pixels(source)[1])
        return self._pixel_hashes[digest]

    def stored(self, digest: str) -> tuple[bytes, str]:
        """The bytes and their extension."""
        source = self._sources[digest]
        if isinstance(source, Image.Image):
            return encode_image(source, lossless=True)
        return self._reader.read_again(source, digest)

    def __call__(self, digest: str) -> Image.Image:
        source = self._sources[digest]
        return source if isinstance(source, Image.Image) else load_image(self.stored(digest)[0])


def _name(image: ImageSource) -> str:
    return image.path or "embedded in the row"


def _file_bytes(image: ImageSource) -> bytes:
    return read_image_file(image.path) if image.data is None else image.data


def whole_pixels(box: FloatBox) -> tuple[int, int, int, int]:
    return math.floor(box[0]), math.floor(box[1]), math.ceil(box[2]), math.ceil(box[3])


def _clip(box: FloatBox, size: tuple[int, int], name: str) -> tuple[int, int, int, int]:
    left, top, right, bottom = box
    width, height = size
    inside = (
        min(left, top) >= -BOX_TOLERANCE and max(right - width, bottom - height) <= BOX_TOLERANCE
    )
    clipped = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
    if not (inside and clipped[0] < clipped[2] and clipped[1] < clipped[3]):
        shown = [round(value, 1) for value in box]
        raise UserError(f"the box {shown} is empty or outside image {name} ({width}×{height})")
    return whole_pixels(clipped)


def read_frames(image: ImageSource, count: int) -> list[Image.Image]:
    """The frames on screen at i/(count + 1) of a clip's duration, for i = 1…count."""
    import av

    name = _name(image)
    if image.data is None and not Path(image.path).is_file():
        raise UserError(f"video {name} does not exist")
    try:
        file = Path(image.path).open("rb") if image.data is None else io.BytesIO(image.data)  # noqa: SIM115
        with file, av.open(file, "r", options={"format_whitelist": _CONTAINERS}) as container:
            return _spread_frames(container, count, name)
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"video {name} is damaged: {cause}") from None


def _spread_frames(container: Any, count: int, name: str) -> list[Image.Image]:
    if not container.streams.video:
        raise UserError(f"video {name} has no images")
    stream = container.streams.video[0]
    if stream.width * stream.height > MAX_IMAGE_PIXELS:
        raise UserError(f"video {name} has more than {MAX_IMAGE_PIXELS:,} pixels in a frame")
    # Packets give the timeline without decoding. A frame is then known by its rank in time.
    packets = [(p.pts, p.dts, p.is_discard) for p in container.demux(stream) if p.size]
    if not packets or len(packets) < 0.9 * stream.frames:
        raise UserError(f"video {name} is cut short: {len(packets)} of {stream.frames} frames")
    stamps = [dts if pts is None else pts for pts, dts, hidden in packets if not hidden]
    times = list(range(len(stamps))) if None in stamps else sorted(stamps)
    duration = (times[-1] - times[0]) * len(times) / max(len(times) - 1, 1)
    moments = [times[0] + duration * i / (count + 1) for i in range(1, count + 1)]
    ranks = [bisect.bisect_right(times, moment) - 1 for moment in moments]
    container.seek(0)
    frames: list[Image.Image] = []
    for rank, frame in enumerate(container.decode(stream)):
        if rank in ranks:
            frames += [frame.to_image().rotate(frame.rotation, expand=True)] * ranks.count(rank)
        if len(frames) == count:
            return frames
    raise UserError(f"video {name} is damaged: only part of it can be decoded")
