"""Reading a stored data set, by position or in order."""

import hashlib
import io
import json
import re
import tarfile
import threading
import zlib
from array import array
from collections.abc import Iterator
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image
from pydantic import ValidationError

from mmicl.episodes.records import Episode
from mmicl.io.errors import UserError
from mmicl.io.files import OWNER_FILE, Folder, cache_root, fingerprint, read_cache, write_cache
from mmicl.io.images.decoding import content_hash, load_image, pixel_hash
from mmicl.io.images.sets import ImageSet
from mmicl.io.progress import track
from mmicl.io.tars import content_of
from mmicl.layouts.episode_shards import LISTING
from mmicl.shards import format as fmt

_FILE_NAME = re.compile(r"(index/)?[\w-]+\.(tar|npy)")
INDEXES_KEPT = 64
M = TypeVar("M", bound=fmt.Manifest)


def read_manifest(folder: Folder, name: str, format_name: str, kind: type[M]) -> M:
    try:
        manifest = kind.model_validate(folder.read_record(name, format_name, fmt.VERSION))
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{folder}/{name} is damaged: {problem['loc']}: {problem['msg']}") from None
    for file in manifest.files():
        if not _FILE_NAME.fullmatch(file.name):
            raise UserError(f"{folder}/{name} names a file outside it: {file.name!r}.")
    if manifest.fingerprint != fmt.fingerprint_of(manifest.episodes, manifest.media):
        raise UserError(f"{folder}/{name} is damaged: its list of shards was altered.")
    return manifest


class Dataset:
    """A data set on a local disk or at an fsspec URL. Nothing in it is ever unpickled."""

    def __init__(self, url: str | Path) -> None:
        self.folder = Folder(url)
        if not self.folder.exists(fmt.MANIFEST):
            advice = "Run mmicl build"
            if self.folder.exists(LISTING):
                advice = "It is an export, which mmicl train, build and export-data read"
            elif self.folder.exists(OWNER_FILE):
                advice = "If its build or export was interrupted, run it again"
            raise UserError(f"{url} is not a data set: it has no {fmt.MANIFEST}. {advice}.")
        self.manifest = read_manifest(self.folder, fmt.MANIFEST, fmt.FORMAT, fmt.Manifest)
        self.episode_index = lru_cache(INDEXES_KEPT)(self._episode_index)
        self._checksums: dict[str, array[int]] = {}
        self._lock = threading.Lock()

    def shards(self, split: str) -> list[fmt.StoredFile]:
        if not self.manifest.episodes.get(split):
            have = ", ".join(self.manifest.episodes) or "none"
            raise UserError(
                f"{self.folder} has no {split} episodes. Its splits: {have}. "
                "A build's holdout and class_split decide them."
            )
        return self.manifest.episodes[split]

    def count(self, split: str) -> int:
        return sum(shard.count for shard in self.manifest.episodes.get(split, []))

    def episode(self, shard: str, position: int) -> Episode:
        entry = self.episode_index(shard)[position]
        data = self._read(shard, int(entry["offset"]), int(entry["size"]))
        return self._checked_episode(data, shard, position)

    def episodes(self, split: str) -> Iterator[Episode]:
        for shard in self.shards(split):
            yield from self.episodes_in(shard)

    def episodes_in(self, shard: fmt.StoredFile) -> Iterator[Episode]:
        for position, (_, _, data) in enumerate(self.members(shard)):
            yield self._checked_episode(data, shard.name, position)

    def all_image_bytes(self) -> Iterator[bytes]:
        for shard in self.manifest.media:
            for name, _, data in self.members(shard):
                if content_hash(data) != name.partition(".")[0]:
                    raise self.damaged(shard.name, f"image {name} does not match its hash")
                yield data

    def members(self, shard: fmt.StoredFile) -> Iterator[tuple[str, int, bytes]]:
        """The name, offset and bytes of each member of a shard."""
        count = 0
        try:
            with self.folder.open(shard.name) as stream, tarfile.open(None, "r|", stream) as tar:
                for member in tar:
                    count += 1
                    yield member.name, member.offset_data, content_of(tar, member)
        except (tarfile.TarError, FileNotFoundError) as error:
            raise self.damaged(shard.name, str(error)) from None
        if count != shard.count:
            raise self.damaged(shard.name, f"it has {count} members, not {shard.count}")

    def parse(self, data: bytes, shard: str, key: str) -> Episode:
        try:
            return Episode.from_dict(json.loads(data))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise self.damaged(shard, f"{key} cannot be read ({error!s:.100})") from None

    def locate_image(self, digest: str) -> tuple[str, int, int]:
        """The shard, offset and size of an image."""
        index, key = self._media_index, digest.encode()
        low, high = 0, len(index)
        while low < high:  # np.searchsorted would copy the whole column out of the mapped file.
            middle = (low + high) // 2
            low, high = (middle + 1, high) if index[middle]["hash"] < key else (low, middle)
        if low == len(index) or index[low]["hash"] != key:
            raise self.damaged(fmt.MEDIA_INDEX, f"image {digest} is not in it")
        _, shard, offset, size = index[low].item()
        return fmt.media_shard_name(shard), offset, size

    def image_bytes(self, digest: str) -> bytes:
        shard, offset, size = self.locate_image(digest)
        data = self._read(shard, offset, size)
        if content_hash(data) != digest:
            raise self.damaged(shard, f"image {digest} does not match its hash")
        return data

    def image(self, digest: str) -> Image.Image:
        return load_image(self.image_bytes(digest), digest)

    def training_images(self) -> ImageSet:
        """The images of the training episodes. Where no index lists them, they are decoded once."""
        if fmt.TRAINING_IMAGES in self._files:
            return ImageSet.from_bytes(self._read_whole(fmt.TRAINING_IMAGES))
        path = cache_root() / "training-images" / fingerprint(self.manifest.fingerprint)
        digest, _, data = (read_cache(path) or b"").partition(b"\n")
        if digest != content_hash(data).encode():
            data = ImageSet.of(self._training_hashes()).to_bytes()
            write_cache(path, content_hash(data).encode() + b"\n" + data)
        return ImageSet.from_bytes(data)

    def _training_hashes(self) -> Iterator[str]:
        count, seen = self.count("train"), set[str]()
        for episode in track(self.episodes("train") if count else (), "Listing images", count):
            for digest in set(episode.image_hashes()) - seen:
                seen.add(digest)
                yield digest
                yield pixel_hash(self.image(digest))

    def damaged(self, name: str, cause: str) -> UserError:
        return UserError(
            f"{self.folder}/{name} is damaged: {cause}. The same mmicl build repairs it."
        )

    def _read(self, name: str, offset: int = 0, size: int | None = None) -> bytes:
        try:
            return self.folder.read(name, offset, size)
        except FileNotFoundError:
            raise self.damaged(name, "it is missing") from None

    @cached_property
    def _files(self) -> dict[str, fmt.StoredFile]:
        return {file.name: file for file in self.manifest.files()}

    def _read_whole(self, name: str) -> bytes:
        """A file's bytes, checked if the manifest has its digest."""
        data = self._read(name)
        if name in self._files and content_hash(data) != self._files[name].sha256:
            raise self.damaged(name, "its bytes were altered")
        return data

    def _checked_episode(self, data: bytes, shard: str, position: int) -> Episode:
        """A shard is checked whole when it is first read. After that a checksum will do."""
        with self._lock:
            if shard not in self._checksums:
                self._checksums[shard] = self._check_shard(shard)
        checksums = self._checksums[shard]
        if position >= len(checksums) or zlib.crc32(data) != checksums[position]:
            raise self.damaged(shard, f"episode {position} was altered")
        return self.parse(data, shard, f"episode {position}")

    def _check_shard(self, shard: str) -> "array[int]":
        """Compare a shard with its digest in the manifest. Returns each episode's checksum."""
        digest = hashlib.sha256()
        checksums = array("I")
        place = 0
        index = self.episode_index(shard)
        try:
            with self.folder.open(shard) as stream:
                for offset, size in index[["offset", "size"]].tolist():
                    member = stream.read(offset + size - place)
                    digest.update(member)
                    checksums.append(zlib.crc32(member[-size:]))
                    place = offset + size
                digest.update(stream.read())
        except FileNotFoundError:
            raise self.damaged(shard, "it is missing") from None
        if digest.hexdigest() != self._files[shard].sha256:
            raise self.damaged(shard, "its bytes were altered")
        if len(checksums) != self._files[shard].count:
            raise self.damaged(fmt.MANIFEST, f"its count of {shard} was altered")
        return checksums

    def _episode_index(self, shard: str) -> np.ndarray:
        return self._load_index(fmt.index_name(shard), fmt.EPISODE_INDEX_TYPE, mapped=False)

    @cached_property
    def _media_index(self) -> np.ndarray:
        return self._load_index(fmt.MEDIA_INDEX, fmt.MEDIA_INDEX_TYPE, mapped=self.folder.is_local)

    def _load_index(self, name: str, dtype: np.dtype, *, mapped: bool) -> np.ndarray:
        try:
            source = self.folder.locate(name) if mapped else io.BytesIO(self._read_whole(name))
            index = np.load(source, mmap_mode="r" if mapped else None, allow_pickle=False)
        except (ValueError, EOFError, FileNotFoundError) as error:
            raise self.damaged(name, str(error)) from None
        if index.dtype != dtype:
            raise self.damaged(name, "it is not an index")
        return np.asarray(index)
