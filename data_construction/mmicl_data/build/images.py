"""The distinct images of a build: listing them, and checking and hashing them in parallel."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
import PIL

from mmicl.episodes.records import ImageRef
from mmicl.io.errors import UserError
from mmicl.io.files import cache_root, fingerprint, read_cache, write_cache
from mmicl.io.images.bank import ImageReader, whole_pixels
from mmicl.io.images.decoding import MAX_IMAGE_BYTES, content_hash, perceptual_hash, pixel_hash
from mmicl.io.images.deep import chosen_range
from mmicl.io.images.pages import first_page_suffices
from mmicl.io.images.sources import ImageSource
from mmicl.io.progress import Progress
from mmicl.layouts.own_files import RECENT_IMAGES
from mmicl_data.build.executors import Executor
from mmicl_data.build.spool import Spool

CHUNK = 128
_PROBE_VERSION = 2
Finding = tuple[str, str, int, int] | str
"""An image's content hash, pixel hash, stored size and perceptual hash; or its problem."""


class ImageList:
    """Numbers images in order of first mention."""

    def __init__(self) -> None:
        self._records, self._embedded = Spool(), Spool()
        self._numbers: dict[bytes, int] = {}
        self._blobs: dict[str, int] = {}
        self._origins: set[int] = set()
        self._recent = lru_cache(RECENT_IMAGES)(lambda path: self._add(ImageSource(path)))

    def __len__(self) -> int:
        return len(self._records)

    def add(self, image: ImageSource) -> int:
        """Raises `UserError` at once for a file that is missing, or data that is too large."""
        if image.path and not image.box and not image.frame and image.data is None:
            return self._recent(image.path)
        return self._add(image)

    def _add(self, image: ImageSource) -> int:
        data = image.data  # It may be read from a file at each use.
        content = "" if data is None else content_hash(data)
        key = repr((image.path, content, image.box, image.frame)).encode(errors="replace")
        key = hashlib.blake2b(key, digest_size=15).digest()
        if (number := self._numbers.get(key)) is None:
            state, blob = content or _file_state(image), None
            if data is not None:
                if len(data) > MAX_IMAGE_BYTES:
                    raise UserError(f"an embedded image is larger than {MAX_IMAGE_BYTES >> 20} MB")
                if (blob := self._blobs.get(content)) is None:
                    blob = self._blobs[content] = self._embedded.append(data)
            record = [image.path, image.box, image.frame, state, blob]
            number = self._numbers[key] = self._records.append_json(record)
            if image.box or image.frame:
                self._origins.add(number)
        return number

    def seal(self) -> None:
        """Free the memory that only adding needs."""
        self._numbers.clear()
        self._blobs.clear()

    def __getitem__(self, number: int) -> ImageSource:
        path, box, frame, _, blob = json.loads(self._records[number])
        data = None if blob is None else self._embedded[blob]
        return ImageSource(path, data, box and tuple(box), frame and tuple(frame))

    def reference(self, number: int, digest: str) -> str | ImageRef:
        """Just the hash for a whole image, which is much quicker to send to a worker."""
        if number not in self._origins:
            return digest
        path, box, frame, *_ = json.loads(self._records[number])
        parent = Path(path).name or "embedded"
        return ImageRef(digest, parent, box and whole_pixels(box), frame and frame[0])

    def state(self, numbers: range) -> str:
        """Changes when any of these images does."""
        return content_hash(b"".join(self._records[number] for number in numbers))

    def close(self) -> None:
        self._records.close()
        self._embedded.close()


def _file_state(image: ImageSource) -> list[int]:
    try:
        status = os.stat(image.path)  # noqa: PTH116
    except (OSError, ValueError):
        kind = "video" if image.frame else "image"
        raise UserError(f"{kind} {image.path:.300} does not exist") from None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@dataclass(frozen=True)
class Findings:
    """For each image, by its number."""

    hashes: np.ndarray
    pixel_hashes: np.ndarray
    sizes: np.ndarray
    perceptual: np.ndarray
    problems: dict[int, str]

    def hash(self, number: int) -> str:
        return str(self.hashes[number].decode())

    @cached_property
    def originals(self) -> np.ndarray:
        """The number of the first image that it is a copy of, by its pixels or its stored bytes."""
        kinds = [np.unique(h, return_inverse=True)[1] for h in (self.hashes, self.pixel_hashes)]
        originals, count = np.arange(len(self.hashes)), len(self.hashes)
        while True:
            before = originals
            for kind in kinds:
                first = np.full(count, count)
                np.minimum.at(first, kind, originals)
                originals = first[kind]
            if np.array_equal(originals, before):
                return originals


def examine(images: ImageList, executor: Executor, *, perceptual: bool) -> Findings:
    """Decode and hash every image. Findings are cached in chunks, so a rerun is quick."""
    total = len(images)
    hashes, pixels, sizes, alike = (np.zeros(total, kind) for kind in ("S64", "S32", "<u4", "<u8"))
    problems: dict[int, str] = {}
    settings = [_PROBE_VERSION, PIL.__version__, perceptual, chosen_range(), first_page_suffices()]
    chunks = [range(start, min(start + CHUNK, total)) for start in range(0, total, CHUNK)]

    def path(chunk: range) -> Path:
        name = fingerprint([*settings, images.state(chunk)])
        return cache_root() / "pictures" / name[:2] / f"{name}.json"

    def tasks() -> Iterator[Callable[[], list[Finding]]]:
        for chunk in chunks:
            try:
                yield partial(list, json.loads(read_cache(path(chunk)) or b""))
            except ValueError:
                yield partial(_examine, [images[number] for number in chunk], perceptual)

    with Progress("Checking images", total) as progress:
        for chunk, results in zip(chunks, executor.run(tasks()), strict=True):
            for number, result in zip(chunk, results, strict=True):
                if isinstance(result, str):
                    problems[number] = result
                else:
                    hashes[number], pixels[number], sizes[number], alike[number] = result
            # A problem may pass, as when a disk was busy, so only clean chunks are remembered.
            if problems.keys().isdisjoint(chunk):
                write_cache(path(chunk), json.dumps(results).encode())
            progress.advance(len(chunk))
    return Findings(hashes, pixels, sizes, alike, problems)


def _examine(images: list[ImageSource], perceptual: bool) -> list[Finding]:
    reader = ImageReader()

    def finding(image: ImageSource) -> Finding:
        try:
            data, shown = reader.read_with_pixels(image)
            alike = perceptual_hash(shown) if perceptual else 0
            return content_hash(data), pixel_hash(shown), len(data), alike
        except UserError as error:
            return str(error)

    return [finding(image) for image in images]
