"""A set of images, known by their hashes alone: those that a model was trained on."""

import io
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from mmicl.io.images.bank import ImageBank

_KEY_TYPE = np.dtype("<u8")
_KEY_DIGITS = 16


@dataclass(frozen=True, eq=False)
class ImageSet:
    """For each image, 64 bits of its pixel hash and 64 of its content hash.

    The pixel hash finds it in any file. The content hash also finds the copy that a data set
    keeps of it, whose pixels differ where a photograph had to be turned and compressed again.
    """

    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, _KEY_TYPE))
    """Sorted, and each once."""

    @classmethod
    def of(cls, hashes: Iterable[str | bytes]) -> "ImageSet":
        """From pixel hashes and content hashes, in any order."""
        return cls(np.unique(np.fromiter(map(_key, hashes), _KEY_TYPE)))

    @classmethod
    def from_bytes(cls, data: bytes) -> "ImageSet":
        """From what `to_bytes` gave, once that is known to be whole."""
        return cls(np.load(io.BytesIO(data), allow_pickle=False))

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        np.save(buffer, self.keys, allow_pickle=False)
        return buffer.getvalue()

    def __bool__(self) -> bool:
        return len(self.keys) > 0

    def __or__(self, other: "ImageSet") -> "ImageSet":
        return ImageSet(np.union1d(self.keys, other.keys))

    def __contains__(self, digest: str) -> bool:
        """Whether it has a pixel hash or a content hash."""
        key = np.uint64(_key(digest))
        place = int(np.searchsorted(self.keys, key))
        return place < len(self.keys) and bool(self.keys[place] == key)

    def holds(self, bank: ImageBank, digest: str) -> bool:
        """Whether an image of a bank is among these, whatever file or object it came in."""
        return bool(self) and (digest in self or bank.pixel_hash(digest) in self)


def _key(digest: str | bytes) -> int:
    return int(digest[:_KEY_DIGITS], 16)
