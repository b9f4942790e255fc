"""The list of some self-contained shards, and each one's index, made by reading it through."""

import json
import zlib
from typing import NamedTuple

import numpy as np

from mmicl.episodes.prompt import render
from mmicl.io.errors import UserError
from mmicl.io.files import Folder, cache_root, fingerprint, read_cache, write_cache
from mmicl.layouts.episode_shards import (
    LISTING_FORMAT,
    RECORD,
    check_episode,
    read_sample,
    tar_samples,
)
from mmicl.shards import format as fmt
from mmicl.shards.writer import describe


class Listing(fmt.Manifest):
    """A manifest without media shards."""

    format: str = LISTING_FORMAT
    images: int
    """The distinct images; or, where shards were only scanned, an upper bound on them."""

    @property
    def pictures(self) -> int:
        return self.images


class Scan(NamedTuple):
    file: fmt.StoredFile
    entries: np.ndarray
    images: int
    classes: list[str]
    made_up_labels: bool


def scan(folder: Folder, name: str) -> Scan:
    """Read a shard through, checking every episode and image."""
    rows: list[tuple[int, ...]] = []
    hashes = set[str]()
    classes = set[str]()
    made_up = False
    with folder.open(name) as stream:
        for sample in tar_samples(stream, f"{folder}/{name}"):
            try:
                episode, images = read_sample(sample.fields)
                check_episode(episode)
            except UserError as error:
                problem = f"{folder}/{name}, key {sample.key}: {str(error).rstrip('.')}."
                advice = "" if rows else " Shards of other kinds need mmicl build first."
                raise UserError(problem + advice) from None
            prompt, size = render(episode), sample.stop - sample.start
            check = zlib.crc32(sample.fields[RECORD])
            rows.append((sample.start, size, len(prompt.text), len(prompt.images), check))
            hashes.update(images)
            made_up |= bool(episode.labels)
            samples = (episode.query, *episode.demonstrations)
            classes.update(s.answers[0] for s in samples if s.task == "classification")
    index = np.array(rows, fmt.SAMPLE_INDEX_TYPE)
    return Scan(describe(folder, name, len(rows)), index, len(hashes), sorted(classes), made_up)


def cached_scan(folder: Folder, name: str) -> Scan:
    """As `scan`, kept in the cache until the shard changes."""
    key = fingerprint(["v1", folder.url, name, folder.fs.ukey(folder.locate(name))])
    path = cache_root() / "shards" / f"{key}.json"
    try:
        file, rows, *facts = json.loads(read_cache(path) or b"")
    except ValueError:
        scanned = scan(folder, name)
        write_cache(
            path, json.dumps([dict(scanned.file), scanned.entries.tolist(), *scanned[2:]]).encode()
        )
        return scanned
    index = np.array([*map(tuple, rows)], fmt.SAMPLE_INDEX_TYPE)
    return Scan(fmt.StoredFile(**file), index, *facts)


def of_scans(scans: dict[str, list[Scan]]) -> Listing:
    """The list of each split's shards."""
    every = [shard for shards in scans.values() for shard in shards]
    classes = {
        split: sorted({name for shard in shards for name in shard.classes})
        for split, shards in scans.items()
    }
    episodes = {split: [shard.file for shard in shards] for split, shards in scans.items()}
    return Listing(
        fingerprint=fmt.fingerprint_of(episodes, []),
        episodes=episodes,
        media=[],
        indexes=[],
        sources={},
        settings={},
        classes={split: names for split, names in classes.items() if names},
        made_up_labels=any(shard.made_up_labels for shard in every),
        images=sum(shard.images for shard in every),
    )
