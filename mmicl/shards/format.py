"""The names, records and index layouts of a stored data set."""

import io
import json
from typing import Any

import numpy as np
from pydantic import BaseModel

from mmicl.episodes.prompt import render
from mmicl.episodes.records import Episode
from mmicl.io.files import fingerprint

FORMAT = "mmicl-dataset"
VERSION = 1
MANIFEST = "manifest.json"
MEDIA_INDEX = "index/media.npy"
TRAINING_IMAGES = "index/training-images.npy"
SPLITS = ("train", "validation", "test")

# `characters` and `images` let a batch plan group episodes by length without reading them.
EPISODE_INDEX_TYPE = np.dtype(
    [("offset", "<u8"), ("size", "<u4"), ("characters", "<u4"), ("images", "<u4")]
)
# For self-contained shards. An entry spans all of a sample's members; `crc32` is of its record.
SAMPLE_INDEX_TYPE = np.dtype([*EPISODE_INDEX_TYPE.descr, ("crc32", "<u4")])
# Sorted by hash.
MEDIA_INDEX_TYPE = np.dtype([("hash", "S64"), ("shard", "<u4"), ("offset", "<u8"), ("size", "<u4")])


class StoredFile(BaseModel):
    name: str
    count: int
    bytes: int
    sha256: str


class Manifest(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    fingerprint: str
    """A digest of every shard, so of all that training can see."""
    episodes: dict[str, list[StoredFile]]
    media: list[StoredFile]
    indexes: list[StoredFile]
    sources: dict[str, dict[str, Any]]
    settings: dict[str, Any]
    classes: dict[str, list[str]] = {}
    """For N-way sources, the classes of each split."""
    made_up_labels: bool = False

    def files(self) -> list[StoredFile]:
        shards = [shard for split in self.episodes.values() for shard in split]
        return [*shards, *self.media, *self.indexes]

    @property
    def pictures(self) -> int:
        return sum(shard.count for shard in self.media)

    @property
    def dropped(self) -> int:
        return sum(sum(source["dropped"].values()) for source in self.sources.values())

    @property
    def size(self) -> int:
        return sum(file.bytes for file in self.files())


def fingerprint_of(episodes: dict[str, list[StoredFile]], media: list[StoredFile]) -> str:
    return fingerprint([shard.sha256 for shards in (*episodes.values(), media) for shard in shards])


def episode_shard_name(split: str, number: int) -> str:
    return f"episodes-{split}-{number:06}.tar"


def media_shard_name(number: int) -> str:
    return f"media-{number:06}.tar"


def index_name(shard: str) -> str:
    return f"index/{shard.removesuffix('.tar')}.npy"


def episode_key(split: str, number: int) -> str:
    """Keys are generated: webdataset ends a key at its first dot, and users' ids may have one."""
    return f"{split}-{number:09}"


def episode_record(episode: Episode) -> dict[str, Any]:
    """What a shard holds: the structure, and its rendering for readers without this library."""
    prompt = render(episode)
    rendered = {"input_text": prompt.text, "output_text": prompt.target, "images": prompt.images}
    return rendered | episode.to_dict()


def encode_record(record: dict[str, Any]) -> bytes:
    return json.dumps(record, ensure_ascii=False, separators=(",", ":")).encode()


def encode_index(index: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, index, allow_pickle=False)
    return buffer.getvalue()
